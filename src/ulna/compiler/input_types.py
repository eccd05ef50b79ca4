"""Derives the types of a graph's inputs from the model's declared tensor specs."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import Final

import numpy as np

from ulna.ir.dims import Dim, make_symbol
from ulna.ir.types import OpaqueType, TensorSpec, TensorType

DEFAULT_SIZE_HINT: Final = 256
"""The size hint of a dynamic dimension other than the batch, before `calibrate_size_hints`."""
_MAX_SYMBOL_NAME_LENGTH: Final = 32


class StaticDims(Enum):
    """The dynamic dimensions that are specialized to their sizes in the actual inputs."""

    NONE = auto()
    SIZE_ONE = auto()
    ALL = auto()


def make_input_types(
    specs: Sequence[TensorSpec],
    values: Sequence[object] | None = None,
    static_dims: StaticDims = StaticDims.NONE,
) -> list[TensorType]:
    """Return the types of `specs`, with a symbol for each dimension that remains dynamic.

    `values`, if provided, are the actual inputs.
    """
    dim_factory = _DimFactory(static_dims)
    types: list[TensorType] = []
    for spec, value in zip(specs, values or [None] * len(specs), strict=True):
        if isinstance(value, np.ndarray):
            declared_shape = (None,) * value.ndim if spec.opaque else spec.shape
            shape = tuple(
                dim_factory.make_dim(spec, axis, declared, actual)
                for axis, (declared, actual) in enumerate(
                    zip(declared_shape, value.shape, strict=True)
                )
            )
            types.append(TensorType(shape, value.dtype))
        elif spec.opaque:
            types.append(OpaqueType((), spec.dtype))
        else:
            shape = tuple(
                dim_factory.make_dim(spec, axis, declared, None)
                for axis, declared in enumerate(spec.shape)
            )
            types.append(TensorType(shape, spec.dtype))
    return types


class _DimFactory:
    """Creates one uniquely named symbol per distinct dynamic dimension."""

    def __init__(self, static_dims: StaticDims) -> None:
        self._static_dims = static_dims
        self._symbols: dict[tuple[object, ...], Dim] = {}
        self._symbol_names: set[str] = set()

    def make_dim(
        self, spec: TensorSpec, axis: int, declared: int | str | None, actual: int | None
    ) -> Dim:
        if isinstance(declared, int):
            return declared
        if actual is not None and self._is_static(actual):
            return actual
        # Dimensions with equal names share a symbol, unless their actual sizes differ.
        key = (declared, actual) if declared else (spec.name, axis, None)
        if key not in self._symbols:
            name = self._make_unique_name(declared or f"{spec.name}_{axis}")
            is_batch = axis == 0 and len(spec.shape) != 1
            self._symbols[key] = make_symbol(name, 1 if is_batch else DEFAULT_SIZE_HINT)
        return self._symbols[key]

    def _is_static(self, size: int) -> bool:
        if self._static_dims is StaticDims.SIZE_ONE:
            return size == 1
        return self._static_dims is StaticDims.ALL

    def _make_unique_name(self, declared_name: str) -> str:
        name = re.sub(r"\W", "_", declared_name, flags=re.ASCII)[-_MAX_SYMBOL_NAME_LENGTH:]
        if not name.isidentifier() or name in self._symbol_names:
            name = f"size.{len(self._symbols)}"
        self._symbol_names.add(name)
        return name
