"""An integer range whose length depends on the data."""

from dataclasses import dataclass

import numpy as np

from ulna._limits import limits
from ulna.errors import InputError, ShapeError
from ulna.ir.nodes import Op
from ulna.ir.types import INT64, Array, TensorType


@dataclass(frozen=True)
class DynamicRange(Op):
    """`range(start, limit, delta)` of three scalars. `result_type` has the length's symbol."""

    result_type: TensorType
    foldable = False

    def infer(self, start: TensorType, limit: TensorType, delta: TensorType) -> TensorType:
        if not start == limit == delta or start.shape or start.dtype.kind != "i":
            raise ShapeError(
                f"a range needs integer scalars of one type, not {start}, {limit} and {delta}"
            )
        return self.result_type

    def evaluate(self, start: Array, limit: Array, delta: Array) -> Array:
        if delta == 0:
            raise InputError("the model cannot take these inputs: a range's delta must not be zero")
        count = max(-((start.item() - limit.item()) // delta.item()), 0)
        limits.enforce("memory", count * INT64.itemsize, "a tensor's size in bytes")
        values: Array = np.arange(count, dtype=INT64) * delta + start
        return values.astype(start.dtype, copy=False)
