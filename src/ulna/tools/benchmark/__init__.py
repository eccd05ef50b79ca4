"""Measures latency, startup time and memory, alone and against other engines."""
