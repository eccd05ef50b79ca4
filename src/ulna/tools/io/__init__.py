"""Converts files to model inputs, and model outputs to predictions."""
