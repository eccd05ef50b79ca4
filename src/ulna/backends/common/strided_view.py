"""Tensors as strided views of buffers, so that rearranging a tensor copies no data."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ulna.ir.dims import Dim, Shape, multiply_dims
from ulna.ir.types import DType, TensorType
from ulna.ops.movement import match_reshape_axes


@dataclass(frozen=True)
class StridedView:
    """A tensor whose element `index` is at `offset + dot(index, strides)` in `buffer`.

    `strides` and `offset` count elements. Each backend subclasses this with its buffer type.
    """

    shape: Shape
    strides: Shape
    offset: Dim
    buffer: object
    dtype: DType
    """The type of the tensor's values, which the buffer may store in another type."""

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def is_same_memory(self, other: Self) -> bool:
        """Whether `other`, which has the same shape, has every element at the same address."""
        if self.buffer is not other.buffer or self.offset != other.offset:
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or stride == other_stride for size, stride, other_stride in axes)

    def transpose(self, order: Sequence[int]) -> Self:
        shape = [self.shape[axis] for axis in order]
        strides = [self.strides[axis] for axis in order]
        return self._with_axes(shape, strides)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Self:
        shape = list(self.shape)
        shape[axis] = count
        strides = list(self.strides)
        strides[axis] *= step
        offset = self.offset + start * self.strides[axis]
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Shape) -> Self:
        axes = zip(self.shape, self.strides, strict=True)
        trailing_strides = [0 if size == 1 else stride for size, stride in axes]
        new_axis_count = len(shape) - len(self.shape)
        return self._with_axes(shape, [0] * new_axis_count + trailing_strides)

    def with_unit_axes(self, shape: Shape) -> Self:
        """Reshape to a `shape` that differs from the view's only in axes of size 1."""
        axes = zip(self.shape, self.strides, strict=True)
        strides = (stride for size, stride in axes if size != 1)
        return self._with_axes(shape, [0 if size == 1 else next(strides) for size in shape])

    def try_reshape(self, shape: Shape) -> Self | None:
        """Reshape to `shape`, or return `None` if no strides can express the result."""
        if shape == self.shape:
            return self
        axis_groups = match_reshape_axes(self.shape, shape)
        if axis_groups is None:
            if self.strides != compute_contiguous_strides(self.shape):
                return None
            return self._with_axes(shape, compute_contiguous_strides(shape))
        strides: list[Dim] = [0] * len(shape)
        for old_axes, new_axes in axis_groups:
            coalesced = coalesce_axes([(self.shape[axis], self.strides[axis]) for axis in old_axes])
            if len(coalesced) > 1:
                return None
            _, stride = coalesced[0]
            for axis in reversed(new_axes):
                strides[axis] = stride
                stride *= shape[axis]
        return self._with_axes(shape, strides)

    def _with_axes(self, shape: Sequence[Dim], strides: Sequence[Dim]) -> Self:
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides))


def coalesce_axes(axes: Sequence[tuple[Dim, Dim]]) -> list[tuple[Dim, Dim]]:
    """Drop the `(size, stride)` axes of size 1, and merge neighbors that one stride can address."""
    coalesced: list[tuple[Dim, Dim]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if coalesced and coalesced[-1][1] == size * stride:
            outer_size, _ = coalesced.pop()
            size *= outer_size
        coalesced.append((size, stride))
    return coalesced


def compute_contiguous_strides(shape: Sequence[Dim]) -> Shape:
    """Return the row-major strides of `shape`, in elements."""
    return tuple(multiply_dims(shape[axis + 1 :]) for axis in range(len(shape)))
