"""Support for strategies that preprocess the left operand into the workspace.

They work on blocks of pixels, like the `mc` loop of BLIS: a block is packed once, into one record
per pixel, and then multiplied by every panel.
"""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np

from ulna.backends.cpu.kernels.base import BufferAllocator, Epilogue, KernelBuilder
from ulna.backends.cpu.kernels.gemm.loop_nest import MIN_BLOCK_PIXELS, GemmLoopNest
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, Array, DType
from ulna.ops.linear import Conv, Dense

_MAX_BLOCK_PIXELS: Final = 256


class PixelBlock(NamedTuple):
    """Consecutive pixels that are packed together. Both pointers are at the first of them."""

    lhs: StridedPointer
    epilogue: Epilogue
    pixel_count: Index


def compute_block_size(loops: GemmLoopNest, pixel_bytes: int) -> int:
    """Compute the pixels per block: a multiple of `mr` that fills an eighth of the L2 cache."""
    pixel_count = loops.problem.kernel.target.l2_bytes // 8 // pixel_bytes
    pixel_count = max(MIN_BLOCK_PIXELS, min(pixel_count, _MAX_BLOCK_PIXELS))
    return pixel_count + -pixel_count % loops.config.mr


def emit_block_loop(
    builder: KernelBuilder, loops: GemmLoopNest, block_size: int
) -> Iterator[PixelBlock]:
    """Yield the blocks of the work item, for a pointwise problem."""
    problem = loops.problem
    for row, pixel_count in problem.emit_row_loop(builder):
        for start, count in emit_pixel_range_loop(builder, loops, pixel_count, block_size):
            lhs = builder.get_row_pointer(problem.lhs, row).advance(start)
            yield PixelBlock(lhs, problem.kernel.make_epilogue(builder, row).advance(start), count)


def emit_pixel_range_loop(
    builder: KernelBuilder, loops: GemmLoopNest, pixel_count: Index, block_size: int
) -> Iterator[tuple[Index, Index]]:
    """Yield the start and the size of each block. The last one extends backward to hold a tile."""
    width = loops.problem.kernel.output.width
    min_pixel_count = 1
    if isinstance(width, int):
        min_pixel_count = min(width, loops.config.compute_remainder_mr(builder.target.costs))
    for aligned_start in builder.emit_for(0, pixel_count, block_size):
        start = builder.emit_min(aligned_start, pixel_count - min_pixel_count)
        yield start, builder.make_index(builder.emit_min(pixel_count - start, block_size))


def emit_scaled_store(
    builder: KernelBuilder,
    loops: GemmLoopNest,
    products: Sequence[Sequence[Value]],
    pixel_scales: Sequence[Pointer],
    filter_scales: IterationView,
    filters: FilterBlock,
    epilogue: Epilogue,
) -> None:
    """Scale a tile's `products` per pixel and per filter, add the bias, and run `epilogue`."""
    filter_vectors = load_per_filter(builder, filter_scales, filters)
    if loops.bias:
        biases = load_per_filter(builder, loops.bias, filters)
    else:
        biases = [filter_vectors[0].coerce(0)] * len(filter_vectors)
    results = []
    for scale_pointer, row in zip(pixel_scales, products, strict=True):
        pixel_scale = load_broadcast(scale_pointer)
        results += [
            builder.target.multiply_add(value * filter_scale, pixel_scale, bias)
            for value, filter_scale, bias in zip(row, filter_vectors, biases, strict=True)
        ]
    epilogue.store(map_lanes_per_pixel(len(products), filters.size, builder.lane_count), results)


def allocate_vector(
    allocator: BufferAllocator, values: Array, dtype: DType = FLOAT32
) -> IterationView:
    """Allocate a constant vector."""
    return IterationView(allocator.get_view(Constant(values, dtype)))


def load_per_filter(
    builder: KernelBuilder, values: IterationView, filters: FilterBlock
) -> list[Value]:
    """Load the elements of the per-filter vector `values` that belong to `filters`."""
    lane_maps = map_lanes_per_pixel(1, filters.size, builder.lane_count)
    return builder.get_row_pointer(values).advance(0, filters.first).load(lane_maps)


def load_broadcast(pointer: Pointer) -> Value:
    return pointer.load(FLOAT32).splat(pointer.builder.lane_count)


def get_pointwise_weights(node: Node) -> Array | None:
    """Return `[filter, channel]` weights, if `node` is pointwise with finite float32 constants."""
    match node:
        case Node(Conv(groups=1) | Dense() as op, [_, Constant(weights), Constant()]):
            is_pointwise = isinstance(op, Dense) or op.window.is_pointwise
            if is_pointwise and node.dtype == FLOAT32 and np.isfinite(weights).all():
                return weights.reshape(len(weights), -1)
    return None
