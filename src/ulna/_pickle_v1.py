"""Resolves the internal names in version 1 pickles, so that the code is free to rename them.

A name that no longer exists resolves to a record, which only keeps the pickled fields.
`runtime.serialization` reads those fields, from a record and from a current class alike.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Final, Self

_PICKLED_NAMES: Final = {
    "ulna.formats.file": ("ModelFile", "Piece"),
    "ulna.ir.source": ("Signature",),
    "ulna.ir.types": ("Port", "Quantization"),
    "ulna.nn.functions": (
        *("_concatenate", "_mean", "_pool", "_reshape"),
        *("_resize", "_softmax", "_transpose"),
    ),
    "ulna.nn.network": ("Network",),
    "ulna.nn.options": ("activate",),
    "ulna.nn.tensor": ("Layer",),
    "ulna.nn.weighted": ("_conv", "_dense"),
    "ulna.ops.activation": ("Clip", "PRelu"),
    "ulna.ops.build": ("matmul",),
    "ulna.ops.elementwise": ("Add", "Copy", "Div", "Max", "Min", "Mul", "Sub"),
    "ulna.ops.movement": ("Pad",),
    "ulna.ops.pooling": ("AveragePool", "MaxPool"),
    "ulna.runtime.engine": ("FileOrigin",),
    "ulna.runtime.model": ("Model",),
    "ulna.runtime.settings": ("Settings",),
    "ulna.tools.batch.predictor": ("Predictor",),
}
_PUBLIC_NAMES: Final = ("Model", "Predictor", "Quantization")
_NAMED_TUPLES: Final = ("FileOrigin", "Piece")


class _Record:
    def __call__(self) -> None:
        """Never called: `functools.partial` only requires that a pickled op be callable."""


class _TupleRecord(tuple[object, ...]):
    def __new__(cls, *fields: object) -> Self:
        return super().__new__(cls, fields)


def provide_pickled_names(*packages: str) -> None:
    """Make each name under `packages` importable. Call it once they may be imported."""
    for module_name, names in _PICKLED_NAMES.items():
        if module_name.rpartition(".")[0] not in packages:
            continue
        if module_name not in sys.modules and find_spec(module_name) is None:
            sys.modules[module_name] = ModuleType(module_name)
        namespace = vars(import_module(module_name))
        if not namespace.keys() >= set(names):
            namespace["__getattr__"] = partial(_resolve_name, module_name)


def _resolve_name(module_name: str, name: str) -> object:
    if name not in _PICKLED_NAMES[module_name]:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    if name in _PUBLIC_NAMES:
        return getattr(sys.modules["ulna"], name)
    return _TupleRecord if name in _NAMED_TUPLES else _Record
