"""Ops that select elements by index."""

from dataclasses import dataclass

import numpy as np

from ulna.errors import InputError, ShapeError
from ulna.ir.dims import minimum
from ulna.ir.guards import require_at_least
from ulna.ir.types import Array, TensorType
from ulna.ops.movement import Movement
from ulna.ops.reduction import validate_axes


def validate_indices(indices: Array, size: int, allow_negative: bool = True) -> None:
    """Raise `InputError` if an index is out of range for an axis of `size`."""
    minimum_index = -size if allow_negative else 0
    invalid_indices = indices[(indices < minimum_index) | (indices >= size)]
    if invalid_indices.size:
        raise InputError(f"the index {invalid_indices.flat[0]} is outside an axis of size {size}")


@dataclass(frozen=True)
class Gather(Movement):
    """Replace an axis by the axes of `indices`."""

    axis: int
    allow_negative: bool = True
    """If true, a negative index counts from the end. Otherwise it is an error."""

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        if indices.dtype.kind not in "iu":
            raise ShapeError(f"indices must be integers, not {indices.dtype}")
        message = f"axis {self.axis} of {x} is empty, so it cannot be indexed by {indices}"
        require_at_least(x.shape[self.axis], minimum(indices.size, 1), message)
        return x.with_shape(*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :])

    def evaluate(self, x: Array, indices: Array) -> Array:
        validate_indices(indices, x.shape[self.axis], self.allow_negative)
        return np.asarray(np.take(x, indices.astype(np.intp), self.axis), x.dtype)
