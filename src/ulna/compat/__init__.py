"""Compatibility layers for the Python APIs of other engines: `onnxruntime` and `litert`."""

from ulna.compat.settings import overrides

__all__ = ["overrides"]
