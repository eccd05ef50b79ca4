"""Ops without operands, whose values depend only on dimensions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulna.ir.dims import Dim, Shape, require_static
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Op
from ulna.ir.types import INT64, Array, DType, TensorType


class Generator(Op):
    """An op that a backend may evaluate when the dimensions are bound, and treat as a constant."""


@dataclass(frozen=True)
class DimValues(Generator):
    """The values of dimensions, as an int64 vector."""

    values: Shape
    label = "SizeValues"

    def infer(self) -> TensorType:
        return TensorType((len(self.values),), INT64)

    def evaluate(self) -> Array:
        return np.array(require_static(self.values), INT64)


@dataclass(frozen=True)
class Iota(Generator):
    """The integers from 0 to `count - 1`, as int64."""

    count: Dim

    def infer(self) -> TensorType:
        require_at_least(self.count, 0, f"a range cannot have the negative length {self.count}")
        return TensorType((self.count,), INT64)

    def evaluate(self) -> Array:
        return np.arange(*require_static([self.count]), dtype=INT64)


@dataclass(frozen=True)
class Fill(Generator):
    """A vector of `count` copies of `value`."""

    count: Dim
    value: float
    dtype: DType
    label = "Filled"

    def infer(self) -> TensorType:
        return TensorType((self.count,), self.dtype)

    def evaluate(self) -> Array:
        return np.full(require_static([self.count]), self.value, self.dtype)


@dataclass(frozen=True)
class PadSourceIndices(Generator):
    """The source index of each element along an axis of `size` that is padded in `mode`."""

    size: Dim
    before: Dim
    after: Dim
    mode: Literal["edge", "reflect", "symmetric", "wrap"]
    label = "PaddedPositions"

    def infer(self) -> TensorType:
        return TensorType((self.before + self.size + self.after,), INT64)

    def evaluate(self) -> Array:
        size, before, after = require_static([self.size, self.before, self.after])
        return np.pad(np.arange(size, dtype=INT64), (before, after), self.mode)
