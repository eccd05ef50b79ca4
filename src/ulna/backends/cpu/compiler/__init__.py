"""Compiles a graph into a `Program` for one CPU target."""
