"""Reductions, and other ops that read entire axes."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Op
from ulna.ir.types import BOOL, FLOAT32, FLOAT64, INT64, Array, DType, TensorType


def validate_axes(x: TensorType, *axes: int) -> None:
    """Raise `ShapeError` unless `axes` are distinct, and in the range `[0, x.rank)`."""
    if len(set(axes)) != len(axes) or not all(0 <= axis < x.rank for axis in axes):
        raise ShapeError(f"{x} has no axes {list(axes)}")


def get_lowest_value(dtype: DType) -> Any:
    """Return the identity of a maximum reduction."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min
    return False if dtype == BOOL else -np.inf


def get_highest_value(dtype: DType) -> Any:
    """Return the identity of a minimum reduction."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max
    return True if dtype == BOOL else np.inf


def get_sum_dtype(dtype: DType) -> DType:
    return INT64 if dtype.kind in "iu" else FLOAT64


def get_mean_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype.kind in "iu" else dtype


@dataclass(frozen=True)
class Reduce(Op):
    """Reduce `axes` to size 1. A mean of integers is their exact sum, divided in float32."""

    kind: Literal["sum", "mean", "max", "min", "prod"]
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, *self.axes)
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(shape, get_mean_dtype(x.dtype) if self.kind == "mean" else x.dtype)

    def evaluate(self, x: Array) -> Array:
        if self.kind == "max":
            return np.asarray(x.max(self.axes, keepdims=True, initial=get_lowest_value(x.dtype)))
        if self.kind == "min":
            return np.asarray(x.min(self.axes, keepdims=True, initial=get_highest_value(x.dtype)))
        if self.kind == "prod":
            return np.asarray(x.prod(self.axes, x.dtype, keepdims=True))
        accumulator = x.sum(self.axes, get_sum_dtype(x.dtype), keepdims=True)
        if self.kind == "sum":
            return np.asarray(accumulator).astype(x.dtype)
        count = np.prod([x.shape[axis] for axis in self.axes])
        if x.dtype.kind in "iu":
            return np.asarray(accumulator.astype(FLOAT32) / np.float32(count))
        return np.asarray(accumulator / count, x.dtype)


@dataclass(frozen=True)
class ArgExtreme(Op):
    """The index of the first maximum, or the first minimum, along `axis`, which gets size 1."""

    axis: int
    largest: bool = True

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        require_at_least(
            x.shape[self.axis], 1, f"axis {self.axis} of {x} is empty, so it has no extremum"
        )
        return x.with_axis(self.axis, 1).with_dtype(INT64)

    def evaluate(self, x: Array) -> Array:
        find_index = np.argmax if self.largest else np.argmin
        return np.asarray(find_index(x, self.axis, keepdims=True), INT64)


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        return x

    def evaluate(self, x: Array) -> Array:
        widened = x.astype(np.promote_types(x.dtype, FLOAT32))
        exponentials = np.exp(widened - widened.max(self.axis, keepdims=True, initial=-np.inf))
        return np.asarray(
            exponentials / exponentials.sum(self.axis, FLOAT64, keepdims=True), x.dtype
        )
