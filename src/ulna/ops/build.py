"""Builders for the small subgraphs that importers and passes commonly create."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Final

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import ShapeError
from ulna.ir.dims import Dim, ceil_div, maximum, minimum, multiply_dims, require_static
from ulna.ir.guards import require_at_least, require_equal, specialize_condition
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import DType
from ulna.ops.elementwise import Add, Cast, Div, Function, Mul, Sub
from ulna.ops.generators import DimValues, Iota
from ulna.ops.indexing import Gather
from ulna.ops.linear import Dense, MatMul
from ulna.ops.movement import Reshape, Slice, Transpose
from ulna.ops.reduction import Reduce

_UNBOUNDED_INDEX: Final = 1 << 30
"""Exporters write a huge bound for "to the end". Dynamic dimensions are assumed to be smaller."""


def make_constant_like(x: Node, value: ArrayLike) -> Constant:
    """Return a constant with the dtype of `x`."""
    return Constant(value, x.dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast(dtype)(x)


def make_zeros(x: Node, channel_count: Dim) -> Constant:
    """Return a zero bias with the dtype of `x`."""
    if not isinstance(channel_count, int):
        raise ShapeError(f"the number of output channels must be static, but is {channel_count}")
    return make_constant_like(x, np.zeros(channel_count))


def make_dim_value(dim: Dim) -> Node:
    """Return the value of `dim` as an int64 scalar."""
    return reshape(DimValues((dim,))())


def make_axis_indices(shape: Sequence[Dim], axis: int) -> Node:
    """Return the indices along `axis` of `shape`, with size 1 on every other axis."""
    sizes = (size if index == axis else 1 for index, size in enumerate(shape))
    return reshape(Iota(shape[axis])(), *sizes)


def normalize_axis(rank: int, axis: int) -> int:
    """Convert `axis`, which may be negative, to the range `[0, rank)`."""
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return int(axis) % rank


def reshape(x: Node, *shape: Dim) -> Node:
    """Reshape `x`. One size may be -1, and is then inferred from the element count."""
    if shape.count(-1) > 1:
        raise ShapeError(f"the shape {list(shape)} has more than one size of -1")
    if -1 in shape:
        inferred_size = x.type.size // multiply_dims(size for size in shape if size != -1)
        shape = tuple(inferred_size if size == -1 else size for size in shape)
    return x if shape == x.shape else Reshape(shape)(x)


def transpose(x: Node, *order: int) -> Node:
    return x if order == tuple(range(x.rank)) else Transpose(order)(x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.rank))
    order.insert(normalize_axis(x.rank, destination), order.pop(normalize_axis(x.rank, source)))
    return transpose(x, *order)


def to_channels_last(x: Node) -> Node:
    return move_axis(x, 1, -1)


def to_channels_first(x: Node) -> Node:
    return move_axis(x, -1, 1)


def squeeze(x: Node, axes: Iterable[int]) -> Node:
    removed_axes = {normalize_axis(x.rank, axis) for axis in axes}
    return Reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in removed_axes))(x)


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    shape = list(x.shape)
    for axis in sorted(normalize_axis(x.rank + len(axes), axis) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, *shape)


def expand_to_rank(x: Node, rank: int) -> Node:
    """Prepend axes of size 1 until `x` has `rank` axes, as broadcasting does."""
    return reshape(x, *(1,) * (rank - x.rank), *x.shape)


def slice_axis(x: Node, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Node:
    """Return `x[start:stop:step]` along `axis`. Bounds may be negative or out of range."""
    axis = normalize_axis(x.rank, axis)
    size = x.shape[axis]
    if not step:
        raise ShapeError("a slice cannot have a step of zero")
    step = max(-_UNBOUNDED_INDEX, min(step, _UNBOUNDED_INDEX))
    min_index, max_index = (0, size) if step > 0 else (-1, size - 1)

    def clamp_bound(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, int) and not isinstance(size, int) and abs(bound) >= _UNBOUNDED_INDEX:
            return max_index if bound > 0 else min_index
        if specialize_condition(bound, ">=", 0):
            return minimum(bound, max_index)
        return maximum(bound + size, min_index)

    begin = clamp_bound(start, min_index if step > 0 else max_index)
    end = clamp_bound(stop, max_index if step > 0 else min_index)
    count = maximum(ceil_div(end - begin if step > 0 else begin - end, abs(step)), 0)
    return x if (begin, count, step) == (0, size, 1) else Slice(axis, begin, count, step)(x)


def split(x: Node, axis: int, sizes: Sequence[Dim]) -> list[Node]:
    """Split `x` along `axis` into consecutive slices of `sizes`."""
    axis = normalize_axis(x.rank, axis)
    reshape(x, *x.type.with_axis(axis, sum(sizes)).shape)  # Validates the sum of `sizes`.
    starts = accumulate(sizes, initial=0)
    return [Slice(axis, start, size)(x) for start, size in zip(starts, sizes, strict=False)]


def gather_nd(x: Node, indices: Node, batch_rank: int = 0) -> Node:
    """Index `x` by each row of `indices`. The two share their first `batch_rank` axes."""
    message = f"{indices.type} cannot index {x.type}"
    if not 0 <= batch_rank < min(x.rank, indices.rank):
        raise ShapeError(message)
    (index_depth,) = require_static(indices.shape[-1:])
    if not 0 < index_depth <= x.rank - batch_rank:
        raise ShapeError(message)
    for axis in range(batch_rank):
        require_equal(x.shape[axis], indices.shape[axis], message)
    coordinates = [make_axis_indices(indices.shape[:-1], axis) for axis in range(batch_rank)]
    for axis, column in enumerate(split(indices, -1, [1] * index_depth), batch_rank):
        coordinates.append(_normalize_indices(squeeze(column, [-1]), x.shape[axis]))
    return _gather_coordinates(x, coordinates)


def gather_elements(x: Node, indices: Node, axis: int) -> Node:
    """Build NumPy's `take_along_axis`, except that the other axes of `indices` may be shorter."""
    return _gather_coordinates(x, make_element_coordinates(x, indices, axis))


def make_element_coordinates(x: Node, indices: Node, axis: int) -> list[Node]:
    """Return, for each axis of `x`, the coordinates of the elements that `indices` selects."""
    message = f"{indices.type} cannot index axis {axis} of {x.type}"
    axis = normalize_axis(x.rank, axis)
    if indices.rank != x.rank:
        raise ShapeError(message)
    coordinates = []
    for other_axis, size in enumerate(x.shape):
        if other_axis == axis:
            coordinates.append(_normalize_indices(indices, size))
        else:
            require_at_least(size, indices.shape[other_axis], message)
            coordinates.append(make_axis_indices(indices.shape, other_axis))
    return coordinates


def _normalize_indices(indices: Node, size: Dim) -> Node:
    """Gather from `0..size`, which wraps negative indices and rejects those out of range."""
    return Gather(0)(Iota(size)(), indices)


def _gather_coordinates(x: Node, coordinates: Sequence[Node]) -> Node:
    """Return `x[*coordinates]`. The coordinates must be in range."""
    offset = coordinates[0]
    for coordinate, size in zip(coordinates[1:], x.shape[1:], strict=False):
        offset = Add()(Mul()(offset, make_dim_value(size)), coordinate)
    index_depth = len(coordinates)
    rows = reshape(x, multiply_dims(x.shape[:index_depth]), *x.shape[index_depth:])
    return Gather(0)(rows, offset)


def matmul(left: Node, right: Node) -> Node:
    """Build NumPy's matrix product, in which either operand may be a vector."""
    if right.rank == 1:
        return squeeze(matmul(left, unsqueeze(right, [1])), [-1])
    if right.rank == 2 and isinstance(right.shape[1], int) and left.dtype.kind == "f":
        return Dense()(left, transpose(right, 1, 0), make_zeros(left, right.shape[1]))
    if left.rank == 1:
        return squeeze(MatMul()(unsqueeze(left, [0]), right), [-2])
    return MatMul()(left, right)


def standardize(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    """Normalize to zero mean and unit variance over `axes`, for layer, group and instance norms."""
    reduce_mean = Reduce("mean", tuple(axes))
    centered = Sub()(x, reduce_mean(x))
    variance = reduce_mean(Mul()(centered, centered))
    return Div()(centered, Function("sqrt")(Add()(variance, make_constant_like(x, epsilon))))
