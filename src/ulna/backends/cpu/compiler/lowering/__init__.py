"""Rewrites that lower a graph to the ops that have cpu kernels."""
