"""Ops that keep a subset of the slices along one axis. The subset's size depends on the data."""

import math
from dataclasses import dataclass, field

import numpy as np

from ulna.ir.nodes import Op
from ulna.ir.types import INT64, Array, TensorType, TupleType
from ulna.ops.reduction import validate_axes
from ulna.ops.selection import make_dynamic_index_type


@dataclass(frozen=True)
class Compress(Op):
    """The slices whose condition is true. The shorter of the axis and the condition applies."""

    axis: int
    index_type: TensorType = field(default_factory=make_dynamic_index_type, repr=False)

    def infer(self, x: TensorType, condition: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        return x.with_axis(self.axis, self.index_type.size)

    def evaluate(self, x: Array, condition: Array) -> Array:
        return np.compress(condition.ravel()[: x.shape[self.axis]], x, self.axis)


@dataclass(frozen=True)
class Unique(Op):
    """The distinct slices, their first indices, each slice's index among them, and their counts."""

    axis: int
    is_sorted: bool
    """Whether the order is ascending, or that of first occurrence."""
    index_type: TensorType = field(default_factory=make_dynamic_index_type, repr=False)

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        values = x.with_axis(self.axis, self.index_type.size)
        inverse = TensorType((x.shape[self.axis],), INT64)
        return TupleType.from_members(values, self.index_type, inverse, self.index_type)

    def evaluate(self, x: Array) -> tuple[Array, ...]:
        slices = np.moveaxis(x, self.axis, 0)
        keys = slices
        key_axis = None
        if x.ndim > 1:  # NumPy cannot compare rows of strings, so compare the elements' ranks.
            _, ranks = np.unique(slices, return_inverse=True)
            keys = ranks.reshape(len(slices), math.prod(slices.shape[1:]))
            key_axis = 0
        _, first_indices, inverse, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True, axis=key_axis
        )
        inverse = inverse.ravel()
        if not self.is_sorted:
            order = first_indices.argsort()
            first_indices = first_indices[order]
            inverse = order.argsort()[inverse]
            counts = counts[order]
        return x.take(first_indices, self.axis), *(
            y.astype(INT64) for y in (first_indices, inverse, counts)
        )
