"""Compiles a graph into compute shaders and a buffer assignment."""
