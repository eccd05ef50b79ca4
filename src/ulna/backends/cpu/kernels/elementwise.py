"""Fused elementwise ops and copies, whose operands may be broadcast, strided or transposed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import (
    BufferAllocator,
    Kernel,
    KernelBuilder,
    is_scalar_constant,
)
from ulna.backends.cpu.kernels.strided_pointer import LaneMap, map_lanes_packed, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView, View
from ulna.codegen.llvm.values import Index
from ulna.ir.dims import Shape, get_size_hint
from ulna.ir.nodes import Constant
from ulna.ops.elementwise import Copy

_MIN_ALIASING_STRIDE: Final = 1024
"""Rows this many elements apart may map to one cache set, which may have only eight ways."""
_UNROLL_FACTOR: Final = 4


class ElementwiseKernel(Kernel):
    """Computes a fusion group that has no anchor."""

    name = "elementwise"

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        shape = group.result.shape
        operands = sorted(group.operands, key=lambda operand: isinstance(operand, Constant))
        operand_views = [
            allocator.get_view(operand).broadcast(shape)
            for operand in operands
            if not is_scalar_constant(operand)
        ]
        output_view = allocator.get_output_view(group.result)
        super().__init__(group, allocator, _select_iteration_order(operand_views, output_view))
        self.is_copy = [node.op for node in group.epilogue] == [Copy()] and bool(self.operands)
        if self.is_copy:
            self.name = "copy"

    def emit(self, builder: KernelBuilder) -> None:
        views = self.epilogue_views
        storage_formats = {view.view.storage_format for view in views}
        is_raw_copy = self.is_copy and len(storage_formats) == 1
        lane_count = builder.lane_count
        if is_raw_copy:  # Elements that are not converted fill the register, however narrow.
            lane_count = self.target.vector_bytes // storage_formats.pop().dtype.itemsize
        for row, pixel_count in builder.emit_row_run_loop(views):
            row_epilogue = self.make_epilogue(builder, row)
            for pixel, channel, lanes in emit_tile_loop(builder, views, pixel_count, lane_count):
                epilogue = row_epilogue.advance(pixel, channel)
                if is_raw_copy:
                    (source,) = epilogue.operands.values()
                    vectors = source.load_raw(lanes, lane_count)
                    for lane_map, vector in zip(lanes, vectors, strict=True):
                        epilogue.output.store_raw([lane_map], vector)
                else:
                    epilogue.store(lanes)


def emit_tile_loop(
    builder: KernelBuilder, views: Sequence[IterationView], pixel_count: Index, lane_count: int
) -> Iterator[tuple[Index, Index, Sequence[LaneMap]]]:
    """Cover `pixel_count` pixels of `views`, the output first, by tiles that suit their strides.

    Yields each tile's first pixel, its first channel, and the lane maps of its vectors.
    """
    output, *operands = views
    channel_count = builder.load_dim(output.channels)
    if output.channels != 1 and all(map(_is_flat, views)):
        block_sizes = _UNROLL_FACTOR * lane_count, lane_count
        for start, count in builder.emit_blocked_loop(pixel_count * channel_count, block_sizes):
            yield 0, start, map_lanes_per_pixel(1, count, lane_count)
        return
    transposed = [x for x in operands if x.pixel_stride == 1 and x.channel_stride not in (0, 1)]
    heights, widths = _select_tile_sizes(output, lane_count, transposes=bool(transposed))
    # The inner loop follows the larger stride's rows, so that few cache lines are live at once.
    output_stride = get_size_hint(output.pixel_stride)
    if any(get_size_hint(view.channel_stride) > output_stride for view in transposed):
        tiles = (
            (pixel_block, channel_block)
            for channel_block in builder.emit_blocked_loop(channel_count, widths)
            for pixel_block in builder.emit_blocked_loop(pixel_count, heights)
        )
    else:
        tiles = (
            (pixel_block, channel_block)
            for pixel_block in builder.emit_blocked_loop(pixel_count, heights)
            for channel_block in builder.emit_blocked_loop(channel_count, widths)
        )
    for (pixel, height), (channel, width) in tiles:
        is_contiguous = output.pixel_stride == output.channels == width
        map_lanes = map_lanes_packed if is_contiguous and height > 1 else map_lanes_per_pixel
        yield pixel, channel, map_lanes(height, width, lane_count)


def _select_tile_sizes(
    output: IterationView, lane_count: int, *, transposes: bool
) -> tuple[list[int], list[int]]:
    """Return the tile heights in pixels and widths in channels, largest first."""
    unrolled_sizes = [_UNROLL_FACTOR * lane_count, lane_count]
    height = 1
    widths = unrolled_sizes
    if transposes:
        may_alias = get_size_hint(output.pixel_stride) >= _MIN_ALIASING_STRIDE
        height = min(lane_count, 8 if may_alias else 16)
        widths = [lane_count]
    channel_count = output.channels
    if output.pixel_stride == channel_count and isinstance(channel_count, int):
        if channel_count == 1:
            return unrolled_sizes, widths
        if channel_count < lane_count and channel_count <= 8:  # Several pixels fill the vectors.
            height = max(height, lane_count // math.gcd(channel_count, lane_count))
    return [height], widths


def _is_flat(view: IterationView) -> bool:
    """Return whether the pixels and channels of a row can be iterated as one axis."""
    is_single_pixel = view.rows == 1 and view.width == 1
    has_contiguous_pixels = view.pixel_stride == view.channels * view.channel_stride
    return view.channel_stride in (0, 1) and (is_single_pixel or has_contiguous_pixels)


def _select_iteration_order(operands: Sequence[View], output: View) -> Callable[[View], View]:
    """Return a function that rearranges a view of the output's shape for iteration."""
    shape = output.shape
    if len(shape) > 4:  # Such ranks come from channel shuffles, and have mergeable axes.
        shape = _merge_axes(shape, [*operands, output])

    def reshape(view: View) -> View:
        reshaped = view.try_reshape(shape)
        assert reshaped is not None, f"a view of shape {view.shape} cannot be iterated as {shape}"
        return reshaped

    # The axis along which a transposed operand is contiguous becomes the pixel axis.
    candidates = (_find_transposed_axis(reshape(view)) for view in operands)
    pixel_axis = next((axis for axis in candidates if axis is not None), None)
    if pixel_axis is None:
        return reshape
    channel_axis = max(axis for axis, size in enumerate(shape) if size != 1)
    inner_axes = pixel_axis, channel_axis
    order = [*(axis for axis in range(len(shape)) if axis not in inner_axes), *inner_axes]
    iteration_shape = _pad_to_rank_4(tuple(shape[axis] for axis in order))
    return lambda view: reshape(view).transpose(order).broadcast(iteration_shape)


def _find_transposed_axis(view: View) -> int | None:
    """Return the axis of stride 1, if the innermost axis is neither contiguous nor broadcast."""
    axes = [axis for axis, size in enumerate(view.shape) if size != 1]
    if not axes or view.strides[axes[-1]] in (0, 1):
        return None
    return next((axis for axis in axes if view.strides[axis] == 1), None)


def _merge_axes(shape: Shape, views: Sequence[View]) -> Shape:
    """Merge adjacent axes of `shape` wherever all `views` allow it, down to rank 4."""
    sizes = tuple(size for size in shape if size != 1)
    for axis in reversed(range(1, len(sizes))):
        merged = (*sizes[: axis - 1], sizes[axis - 1] * sizes[axis], *sizes[axis + 1 :])
        if len(sizes) > 4 and all(view.try_reshape(merged) for view in views):
            sizes = merged
    return _pad_to_rank_4(sizes)


def _pad_to_rank_4(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape
