"""Generates the dispatcher, which executes a command buffer on a pool of threads."""
