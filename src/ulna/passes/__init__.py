"""Target-independent graph optimization. Every backend receives the same optimized graph."""

from ulna.passes.pipeline import optimize

__all__ = ["optimize"]
