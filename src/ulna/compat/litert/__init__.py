"""LiteRT's Python API, implemented on Ulna: `from ulna.compat.litert import Interpreter`."""

from ulna.compat.litert.interpreter import (
    Delegate,
    Interpreter,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)

__version__ = "2.5.1"
"""The release of `ai_edge_litert` that the contract tests run against."""

__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
