"""Operators of both file formats, built from simpler ops so that they use existing kernels."""

import functools
import math
from collections.abc import Sequence

from ulna.errors import ShapeError
from ulna.ir.dims import Dim, Shape
from ulna.ir.guards import specialize_dim
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT64
from ulna.ops import build
from ulna.ops.elementwise import Add, Compare, Function, Mul, Sub, Where
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast, Pad, Slice
from ulna.ops.reduction import Reduce


def tile(x: Node, repeats: Sequence[Dim]) -> Node:
    """Concatenate `repeats[axis]` copies of `x` along each axis."""
    if len(repeats) != x.rank:
        raise ShapeError(
            f"repeats is {list(repeats)}, but must have one entry per axis of {x.type}"
        )
    for axis, count in enumerate(repeats):
        if count != 1:
            broadcast_shape = (*x.shape[:axis], count, *x.shape[axis:])
            copies = Broadcast(broadcast_shape)(build.unsqueeze(x, [axis]))
            x = build.reshape(copies, *x.type.with_axis(axis, count * x.shape[axis]).shape)
    return x


def depth_to_space(image: Node, block_size: int, depth_first: bool = False) -> Node:
    """Expand each pixel of an NHWC image to a block of `block_size` by `block_size` pixels.

    The channels are ordered as `[row, column, depth]`, or `[depth, row, column]` if `depth_first`.
    """
    batch, height, width, channels = _validate_block_image(image, block_size)
    depth = channels // block_size**2
    if depth_first:
        blocks = build.reshape(image, batch, height, width, depth, block_size, block_size)
        rows = build.transpose(blocks, 0, 1, 4, 2, 5, 3)
    else:
        blocks = build.reshape(image, batch, height, width, block_size, block_size, depth)
        rows = build.transpose(blocks, 0, 1, 3, 2, 4, 5)
    return build.reshape(rows, batch, height * block_size, width * block_size, depth)


def space_to_depth(image: Node, block_size: int, depth_first: bool = False) -> Node:
    """Build the inverse of `depth_to_space`."""
    batch, height, width, depth = _validate_block_image(image, block_size)
    output_height = height // block_size
    output_width = width // block_size
    rows = build.reshape(image, batch, output_height, block_size, output_width, block_size, depth)
    order = (0, 1, 3, 5, 2, 4) if depth_first else (0, 1, 3, 2, 4, 5)
    blocks = build.transpose(rows, *order)
    return build.reshape(blocks, batch, output_height, output_width, depth * block_size**2)


def _validate_block_image(image: Node, block_size: int) -> Shape:
    if image.rank != 4:
        raise ShapeError(f"the image must have rank 4, but is {image.type}")
    if block_size < 1:
        raise ShapeError(f"the block size must be positive, but is {block_size}")
    return image.shape


def log_softmax(x: Node, axis: int) -> Node:
    axes = (build.normalize_axis(x.rank, axis),)
    shifted = Sub()(x, Reduce("max", axes)(x))
    return Sub()(shifted, Function("log")(Reduce("sum", axes)(Function("exp")(shifted))))


def local_response_norm(
    x: Node, before: int, after: int, bias: float, alpha: float, beta: float
) -> Node:
    """Build `x / (bias + alpha * sum(x ** 2)) ** beta`.

    The sum is along the last axis, from `before` channels below to `after` channels above.
    """
    channel_count = specialize_dim(x.shape[build.normalize_axis(x.rank, -1)])
    before = min(before, channel_count)
    after = min(after, channel_count)
    pads = ((0, 0),) * (x.rank - 1) + ((before, after),)
    squares = Pad(pads)(Mul()(x, x), build.make_constant_like(x, 0))
    taps = (Slice(x.rank - 1, start, channel_count)(squares) for start in range(before + after + 1))
    scaled_sum = Mul()(functools.reduce(Add(), taps), build.make_constant_like(x, alpha))
    base = Add()(scaled_sum, build.make_constant_like(x, bias))
    exponent = Mul()(Function("log")(base), build.make_constant_like(x, -beta))
    return Mul()(x, Function("exp")(exponent))


def one_hot(indices: Node, depth: Dim, on_value: Node, off_value: Node, axis: int) -> Node:
    """Add an axis that is `on_value` at each index. An index outside `[0, depth)` selects none."""
    axis = build.normalize_axis(indices.rank + 1, axis)
    column = build.unsqueeze(build.cast(indices, INT64), [axis])
    classes = build.make_axis_indices(column.type.with_axis(axis, depth).shape, axis)
    is_selected = Compare("==")(column, classes)
    return Where()(is_selected, build.reshape(on_value), build.reshape(off_value))


def make_range(start: Node, step: Node, count: Dim) -> Node:
    """Return `start + index * step` for each index below `count`."""
    indices = build.cast(Iota(count)(), start.dtype)
    return Add()(Mul()(indices, build.reshape(step)), build.reshape(start))


def reverse_sequences(x: Node, lengths: Node) -> Node:
    """Reverse the first `lengths[b]` time steps of each `x[:, b]`."""
    time_index = build.make_axis_indices(x.shape[:2], 0)
    batch_index = build.make_axis_indices(x.shape[:2], 1)
    last_index = Sub()(build.reshape(build.cast(lengths, INT64), x.shape[1]), Constant(1))
    is_reversed = Compare("<=")(time_index, last_index)
    source_index = Where()(is_reversed, Sub()(last_index, time_index), time_index)
    rows = build.reshape(x, x.shape[0] * x.shape[1], *x.shape[2:])
    row_index = Add()(Mul()(source_index, build.make_dim_value(x.shape[1])), batch_index)
    return Gather(0)(rows, row_index)


def space_to_batch(x: Node, block_shape: Sequence[int]) -> Node:
    """Move each offset within a spatial block into a separate batch item."""
    end_axis = 1 + len(block_shape)
    block_counts: list[Dim] = []
    split_shape: list[Dim] = []
    for size, block_size in zip(x.shape[1:end_axis], block_shape, strict=True):
        block_counts.append(size // block_size)
        split_shape += [size // block_size, block_size]
    blocks = build.reshape(x, x.shape[0], *split_shape, *x.shape[end_axis:])
    blocks = build.transpose(blocks, *_compute_block_permutation(len(block_shape), blocks.rank))
    batch = x.shape[0] * math.prod(block_shape)
    return build.reshape(blocks, batch, *block_counts, *x.shape[end_axis:])


def batch_to_space(x: Node, block_shape: Sequence[int]) -> Node:
    """Build the inverse of `space_to_batch`."""
    batch = x.shape[0] // math.prod(block_shape)
    end_axis = 1 + len(block_shape)
    sizes = [count * size for count, size in zip(x.shape[1:end_axis], block_shape, strict=True)]
    blocks = build.reshape(x, *block_shape, batch, *x.shape[1:])
    order = _compute_block_permutation(len(block_shape), blocks.rank)
    blocks = build.transpose(blocks, *map(order.index, range(blocks.rank)))
    return build.reshape(blocks, batch, *sizes, *x.shape[end_axis:])


def _compute_block_permutation(spatial_rank: int, rank: int) -> list[int]:
    """Return the order from `[batch, outer, inner, ...]` to `[inner..., batch, outer...]`."""
    end_axis = 1 + 2 * spatial_rank
    return [*range(2, end_axis, 2), 0, *range(1, end_axis, 2), *range(end_axis, rank)]
