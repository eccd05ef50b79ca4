"""Kernel generators. `compiler/kernel_selection.py` registers the ops that each computes."""
