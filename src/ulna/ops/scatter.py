"""Scatter and cumulative ops, in which a result element may combine several updates."""

from dataclasses import dataclass
from typing import ClassVar, Final, Literal

import numpy as np

from ulna.errors import InputError, ShapeError
from ulna.ir.dims import require_static
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import INT64, Array, TensorType
from ulna.ops.elementwise import require_same_dtype
from ulna.ops.indexing import validate_indices
from ulna.ops.reduction import get_sum_dtype, validate_axes

type Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS: Final = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class ScatterND(Op):
    """A copy of a tensor, with an update for each row of `indices`, which index its first axes."""

    reduction: Reduction = "none"
    """A mean counts the old value once, and rounds integers down."""

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        message = f"{x} cannot be updated by {updates} at {indices}"
        if not indices.rank or indices.dtype.kind not in "iu":
            raise ShapeError(message)
        (index_depth,) = require_static(indices.shape[-1:])
        expected_shape = *indices.shape[:-1], *x.shape[index_depth:]
        if not 0 < index_depth <= x.rank or len(expected_shape) != updates.rank:
            raise ShapeError(message)
        for size, expected_size in zip(updates.shape, expected_shape, strict=True):
            require_equal(size, expected_size, message)
        return x.with_dtype(require_same_dtype(x.dtype, updates.dtype))

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        coordinates = tuple(np.moveaxis(indices, -1, 0))
        for axis_indices, size in zip(coordinates, x.shape, strict=False):
            validate_indices(np.asarray(axis_indices), size)
        result = np.array(x)
        if self.reduction == "none":
            result[coordinates] = updates
        elif self.reduction == "mean":
            accumulators = x.astype(get_sum_dtype(x.dtype))
            counts = np.ones(x.shape, INT64)
            np.add.at(accumulators, coordinates, updates)
            np.add.at(counts, coordinates, 1)
            result[...] = accumulators / counts if x.dtype.kind == "f" else accumulators // counts
        else:
            _REDUCTIONS[self.reduction].at(result, coordinates, updates)
        return result


@dataclass(frozen=True)
class Cumulative(Op):
    """A prefix reduction along `axis`. If `exclusive`, a result omits the element at its index."""

    reduction: ClassVar[np.ufunc]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        return x

    def evaluate(self, x: Array) -> Array:
        step = -1 if self.reverse else 1
        rows = np.moveaxis(x, self.axis, 0)[::step]
        accumulators = self.reduction.accumulate(rows, dtype=x.dtype)
        if self.exclusive:
            accumulators = np.concatenate(
                [np.full_like(rows[:1], self.reduction.identity), accumulators[:-1]]
            )
        return np.moveaxis(accumulators[::step], 0, self.axis)


@dataclass(frozen=True)
class CumSum(Cumulative):
    reduction = np.add


@dataclass(frozen=True)
class CumProd(Cumulative):
    reduction = np.multiply


@dataclass(frozen=True)
class TensorScatter(Op):
    """A copy of a cache, with each batch item's update written along `axis` at its start index."""

    axis: int
    is_circular: bool

    def infer(self, cache: TensorType, update: TensorType, starts: TensorType) -> TensorType:
        message = f"axis {self.axis} of {cache} cannot be updated by {update} at {starts}"
        if not 0 < self.axis < cache.rank or (update.rank, starts.rank) != (cache.rank, 1):
            raise ShapeError(message)
        require_equal(starts.shape[0], cache.shape[0], message)
        require_at_least(cache.shape[self.axis], update.shape[self.axis], message)
        for axis in set(range(cache.rank)) - {self.axis}:
            require_equal(update.shape[axis], cache.shape[axis], message)
        return cache.with_dtype(require_same_dtype(cache.dtype, update.dtype))

    def evaluate(self, cache: Array, update: Array, starts: Array) -> Array:
        capacity = cache.shape[self.axis]
        length = update.shape[self.axis]
        is_invalid = (starts < 0) | ((starts > capacity - length) & (not self.is_circular))
        if is_invalid.any():
            raise InputError(
                f"{length} elements cannot be written at index {starts[is_invalid][0]} "
                f"of an axis of size {capacity}"
            )
        positions = (starts[:, None] % capacity + np.arange(length)) % capacity
        result = np.array(cache)
        batch = np.arange(len(cache))[:, None]
        result.swapaxes(1, self.axis)[batch, positions] = update.swapaxes(1, self.axis)
        return result
