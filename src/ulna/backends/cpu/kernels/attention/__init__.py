"""Fused attention, and the update of its key-value cache."""
