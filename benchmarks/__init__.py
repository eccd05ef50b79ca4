"""Benchmarks against other engines. Each script runs as `python -m benchmarks.NAME`."""
