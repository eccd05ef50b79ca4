"""Loads, caches and runs models. The compiler is imported only on a cache miss."""
