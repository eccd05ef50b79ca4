"""Generates WGSL: typed values, statements, and the functions that elementwise formulas call."""
