"""Conversions between tensors and maps. A map is a Python `dict`."""

import itertools
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Final

import numpy as np

from ulna.errors import InputError, ShapeError
from ulna.ir.dims import require_static
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import Array, DType, OpaqueType, TensorType
from ulna.ops.ml.lookup import Key, Vocabulary

_MIN_COLUMNWISE_ROWS: Final = 8
_PYTHON_TYPES: Final[dict[str, type]] = {"O": str, "i": Integral, "f": Real}
"""The Python type of a map's values, by the kind of its dtype."""


@dataclass(frozen=True)
class ZipMap(Op):
    """A list with one map per row, from `keys` to the row's elements."""

    keys: Vocabulary = field(repr=False)

    def infer(self, x: TensorType) -> TensorType:
        message = f"there are {len(self.keys.entries)} class labels, but the input is {x}"
        if x.rank != 2:
            raise ShapeError(message)
        require_equal(x.shape[1], len(self.keys.entries), message)
        return OpaqueType((), np.dtype(object))

    def evaluate(self, x: Array) -> list[dict[Key, float]]:
        keys = self.keys.entries
        if len(x) < _MIN_COLUMNWISE_ROWS:
            return [dict(zip(keys, row, strict=True)) for row in x.tolist()]
        # Copying a template and then filling whole columns is several times faster per row.
        maps = list(map(dict.copy, itertools.repeat(dict.fromkeys(keys, 0.0), len(x))))
        for key, column in zip(keys, x.T.tolist(), strict=True):
            for row_map, value in zip(maps, column, strict=True):
                row_map[key] = value
        return maps


@dataclass(frozen=True)
class VectorizeMap(Op):
    """One row with a map's value for each of `keys`, or 0 or "" where it has none."""

    keys: Vocabulary = field(repr=False)
    dtype: DType

    def infer(self, mapping: TensorType) -> TensorType:
        return TensorType((1, len(self.keys.entries)), self.dtype)

    def evaluate(self, mapping: object) -> Array:
        keys = self.keys.entries
        entries = _validate_map(mapping, str if isinstance(keys[0], str) else Integral, self.dtype)
        default = "" if self.dtype.hasobject else 0
        return np.array([[entries.get(key, default) for key in keys]], self.dtype)


@dataclass(frozen=True)
class CastMap(Op):
    """One row with the values of a map from integers, converted to the dtype of `result`.

    If `is_sparse`, each key is a column index. Otherwise the values are in the order of the keys.
    """

    value_dtype: DType
    result: TensorType
    is_sparse: bool

    def infer(self, mapping: TensorType) -> TensorType:
        return self.result

    def evaluate(self, mapping: object) -> Array:
        entries = _validate_map(mapping, Integral, self.value_dtype)
        keys = sorted(entries)
        values = self._convert(np.array([entries[key] for key in keys], self.value_dtype))
        if not self.is_sparse:
            return values[np.newaxis]
        columns = np.array(keys, np.int64)
        if columns.min(initial=0) < 0:
            raise InputError(f"the keys of a sparse map cannot be negative, but one is {keys[0]}")
        padding = "0.f" if values.dtype.hasobject else 0  # The string is ONNX Runtime's.
        row = np.full(require_static(self.result.shape), padding, values.dtype)
        is_inside = columns < row.size
        row[0, columns[is_inside]] = values[is_inside]
        return row

    def _convert(self, values: Array) -> Array:
        if self.result.dtype.hasobject and not values.dtype.hasobject:
            return np.array([f"{value:f}" for value in values.tolist()], object)
        try:
            return values.astype(self.result.dtype)
        except ValueError as error:
            raise InputError(f"a map's value is not a {self.result.dtype}: {error}") from error


def _validate_map(mapping: object, key_type: type, dtype: DType) -> dict[Key, Key]:
    if not isinstance(mapping, dict):
        raise InputError(f"a map must be a dict, not {type(mapping).__name__}")
    value_type = _PYTHON_TYPES[dtype.kind]
    for key, value in mapping.items():
        if not isinstance(key, key_type) or not isinstance(value, value_type):
            raise InputError(
                f"the map must be from {key_type.__name__} to {value_type.__name__}, "
                f"but has the entry {key!r}: {value!r}"
            )
    return mapping
