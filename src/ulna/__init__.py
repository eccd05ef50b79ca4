"""Ulna: a neural-network inference engine that compiles ONNX and TFLite models for this machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ulna._limits import limits
from ulna._pickle_v1 import provide_pickled_names
from ulna.errors import (
    BackendError,
    InputError,
    LimitError,
    ModelError,
    UlnaError,
    UnsupportedError,
)
from ulna.ir.types import Quantization
from ulna.runtime.model import Model, compile, load, restore_model

if TYPE_CHECKING:
    from ulna import nn
    from ulna.formats.custom import register_op
    from ulna.generation.generator import Generator
    from ulna.nn import Input
    from ulna.quantization.api import quantize
    from ulna.tools.aot.api import compile_file
    from ulna.tools.batch.predictor import Predictor
    from ulna.tools.tuning import tune

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "Generator",
    "Input",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "Predictor",
    "Quantization",
    "UlnaError",
    "UnsupportedError",
    "compile",
    "compile_file",
    "limits",
    "load",
    "nn",
    "quantize",
    "register_op",
    "restore_model",
    "tune",
]

restore_model.__module__ = __name__  # Pickles refer to it by its public name.
provide_pickled_names("ulna.formats", "ulna.ir", "ulna.runtime")

_LAZY_EXPORTS = {
    "Generator": "ulna.generation.generator",
    "Input": "ulna.nn",
    "Predictor": "ulna.tools.batch.predictor",
    "compile_file": "ulna.tools.aot.api",
    "quantize": "ulna.quantization.api",
    "register_op": "ulna.formats.custom",
    "tune": "ulna.tools.tuning",
}
"""The module of each export that is imported on first use, because a warm start needs none."""


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("ulna.nn")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'ulna' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)
