"""An exact int8 strategy that accumulates in 16 bits, for targets without an int8 dot product.

`pmaddubsw` and a 16-bit addition compute twice the products of `pmaddwd` and a 32-bit addition.
But the first saturates, and the second wraps around. This strategy makes both harmless:

- The unsigned operand is `w - offset`. The signed one is `x - center`, where the center is the
  pixel's mean. Most such values are small, because a tensor's outliers determine its scale.
- Each int16 sums one chunk of K, and is then added to an int32. It starts at
  `offset * sum(x - center)`, so it ends at `sum((x - center) * w)` modulo 2**16.
- The packer proves from the norms of both operands that this sum fits in an int16. It splits any
  other chunk into two small digits, which doubles the work for that chunk of that pixel.
"""

from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.cost_model import select_config
from ulna.backends.cpu.kernels.gemm.loop_nest import GemmLoopNest
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel, Panel
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.strategies import acc16_lhs
from ulna.backends.cpu.kernels.gemm.strategies.acc16_lhs import RADIX, Acc16LhsPacker
from ulna.backends.cpu.kernels.gemm.strategies.packed_lhs import (
    PixelBlock,
    allocate_vector,
    compute_block_size,
    emit_block_loop,
    load_per_filter,
)
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights, is_memory_bound
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock, GemmWeights
from ulna.codegen.llvm.target import I8_U8_ACC16, I16_DOT2
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.types import INT16, INT32, INT64, UINT8, Array
from ulna.ops.linear import LinearOp

_MIN_CHANNEL_COUNT: Final = 128
_MAX_CHANNEL_COUNT: Final = 1 << 16
_MIN_FILTER_COUNT: Final = 128
"""With fewer filters, packing a pixel costs about what the strategy saves."""
_CHUNK_LENGTHS: Final = 64, 32
_TYPICAL_MAGNITUDE: Final = 20
"""A typical chunk must fit without splitting if the root mean square of its values is this."""
_OVERHEAD_RATIO: Final = 1.15
"""The cycles with packing, widening and extra segments, relative to the multiplications alone."""


class Acc16Strategy:
    """The int32 accumulators of a tile are on the stack, and the int16 ones in registers."""

    label = "acc16"

    @staticmethod
    def is_applicable(problem: GemmProblem) -> bool:
        weights = problem.constant_weights
        is_pointwise = problem.window.is_pointwise and problem.group_count == 1
        if weights is None or not is_pointwise or not problem.kernel.target.has_byte_pair_multiply:
            return False
        if problem.arithmetic.instruction != I16_DOT2 or problem.node.inputs[0].dtype.itemsize > 1:
            return False
        _, filter_count, _, channel_count = weights.shape
        is_fetch_bound = is_memory_bound(problem) and weights.size > problem.kernel.target.l2_bytes
        return (
            filter_count >= _MIN_FILTER_COUNT
            and _MIN_CHANNEL_COUNT <= channel_count <= _MAX_CHANNEL_COUNT
            and (is_fetch_bound or not _has_rectified_input(problem))
            and int(weights.max(initial=0)) - int(weights.min(initial=0)) <= np.iinfo(UINT8).max
            and _select_chunks(weights[0, :, 0]) is not None
        )

    def __init__(self, problem: GemmProblem) -> None:
        allocator = problem.kernel.allocator
        shape = problem.make_shape(allows_k_split=False, instruction=I8_U8_ACC16)
        config, cycles_per_pixel = select_config(shape, allocator.target)
        self.cycles_per_pixel = _OVERHEAD_RATIO * cycles_per_pixel
        self.loops = GemmLoopNest.from_config(problem, config)

        assert problem.constant_weights is not None
        weights = problem.constant_weights[0, :, 0]
        chunks = _select_chunks(weights)
        assert chunks is not None
        # Any offset that leaves bytes is exact. Layers with the same one can share their code.
        offset = min(max(-128, int(weights.max()) - 255), int(weights.min()))
        self.packer = Acc16LhsPacker(allocator, weights.shape[1], *chunks, offset)
        self.block_size = compute_block_size(self.loops, weights.shape[1])
        self.workspace_bytes = self.block_size * self.packer.record_bytes
        self.weight_sums = allocate_vector(allocator, weights.sum(1, INT32), INT32)
        chunk_length = self.packer.chunk_length
        packed_shape = 1, len(weights), 1, self.packer.chunk_count * chunk_length

        def make_weights() -> Array:
            unsigned = (weights.astype(INT16, copy=False) - offset).astype(UINT8)
            return _pad_channels(unsigned, chunk_length).reshape(packed_shape)

        self.weights: GemmWeights = PackedWeights(
            allocator, config, packed_shape, UINT8, make_weights, problem.pixel_count
        )

    def emit(self, builder: KernelBuilder) -> None:
        for block in emit_block_loop(builder, self.loops, self.block_size):
            for pixel in builder.emit_for(0, block.pixel_count):
                record = builder.scratch + pixel * self.packer.record_bytes
                self.packer.emit_record(builder, block.lhs.advance(pixel).pointer, record)
            for filters in self.loops.emit_panel_loop(builder):
                self._emit_panel(builder, block, filters)

    def _emit_panel(self, builder: KernelBuilder, block: PixelBlock, filters: FilterBlock) -> None:
        panel = self.weights.get_panel(builder, filters, pixel_count=block.pixel_count)
        config = self.loops.config
        vector_bytes = builder.target.vector_bytes
        buffer = builder.allocate_stack(config.mr * config.nr_vectors * vector_bytes)
        record_bytes = self.packer.record_bytes
        for pixel, mr in self.loops.emit_tile_loop(builder, block.pixel_count):
            first_record = builder.scratch + pixel * record_bytes
            weight_sums = load_per_filter(builder, self.weight_sums, filters)
            for row in range(mr):
                center = (first_record + row * record_bytes + acc16_lhs.CENTER_OFFSET).load(INT32)
                for index, weight_sum in enumerate(weight_sums):
                    pointer = self._get_accumulator_pointer(builder, buffer, row, index)
                    pointer.store(center.splat(builder.lane_count) * weight_sum)
            for chunk in builder.emit_for(0, self.packer.chunk_count):
                first_segment = self.packer.get_segment(first_record, chunk)
                segments = [first_segment + row * record_bytes for row in range(mr)]
                self._emit_chunk(builder, segments, chunk, panel, filters, buffer, factor=1)
            for extra_row in builder.emit_for(0, mr):
                row_buffer = self._get_accumulator_pointer(builder, buffer, extra_row, 0)
                record = first_record + extra_row * record_bytes
                self._emit_extra_segments(builder, record, panel, filters, row_buffer)
            epilogue = block.epilogue.advance(pixel, filters.first)
            with self.loops.emit_tile(builder, epilogue, filters.first, mr, filters.size) as result:
                for row, accumulators in enumerate(result.accumulators):
                    for index, accumulator in enumerate(accumulators):
                        pointer = self._get_accumulator_pointer(builder, buffer, row, index)
                        accumulator.value += pointer.load(INT32, builder.lane_count)

    def _emit_extra_segments(
        self,
        builder: KernelBuilder,
        record: Pointer,
        panel: Panel,
        filters: FilterBlock,
        buffer: Pointer,
    ) -> None:
        """Add the high digits of one pixel to its int32 accumulators in `buffer`."""
        extra_count = (record + acc16_lhs.EXTRA_COUNT_OFFSET).load(INT32).convert(INT64)
        for index in builder.emit_for(0, extra_count):
            segment = self.packer.get_segment(record, index + self.packer.chunk_count)
            chunk = (segment + acc16_lhs.CHUNK_INDEX_OFFSET).load(INT32).convert(INT64)
            self._emit_chunk(builder, [segment], chunk, panel, filters, buffer, factor=RADIX)

    def _emit_chunk(
        self,
        builder: KernelBuilder,
        segments: Sequence[Pointer],
        chunk: Index,
        panel: Panel,
        filters: FilterBlock,
        buffer: Pointer,
        factor: int,
    ) -> None:
        """Add `factor` times the products of one segment per pixel to the int32 `buffer`."""
        config = self.loops.config
        microkernel = GemmMicrokernel(builder, config, len(segments), filters.size)
        for segment, accumulators in zip(segments, microkernel.accumulators, strict=True):
            initial_sums = (segment + acc16_lhs.INITIAL_SUMS_OFFSET).load(INT32)
            for accumulator in accumulators:
                accumulator.value = initial_sums.splat(builder.lane_count)
        step_count = self.packer.chunk_length // config.kr
        unroll_factor = 2 if len(segments) > 1 else 4
        for step in builder.emit_for(0, step_count, unroll_factor):
            offset = step * config.kr
            pixels = [segment + offset + acc16_lhs.VALUES_OFFSET for segment in segments]
            microkernel.emit_steps(pixels, unroll_factor, panel(chunk * step_count + step))
        for row, accumulators in enumerate(microkernel.accumulators):
            for index, accumulator in enumerate(accumulators):
                halves = accumulator.value.bitcast(INT16)
                pointer = self._get_accumulator_pointer(builder, buffer, row, index)
                wide = pointer.load(INT32, builder.lane_count)
                pointer.store(
                    builder.target.accumulate(I16_DOT2, wide, halves, halves.coerce(factor))
                )

    def _get_accumulator_pointer(
        self, builder: KernelBuilder, buffer: Pointer, row: Index, vector_index: int
    ) -> Pointer:
        index = row * self.loops.config.nr_vectors + vector_index
        return buffer + index * builder.target.vector_bytes


def _has_rectified_input(problem: GemmProblem) -> bool:
    """Return whether a statically quantized layer reads the result of a ReLU.

    Such a tensor uses its whole range, so that most chunks would be split.
    """
    node = problem.node
    assert isinstance(node.op, LinearOp)
    is_requantized = problem.kernel.group.result.dtype.itemsize == 1
    return is_requantized and node.op.zero_point == np.iinfo(node.inputs[0].dtype).min


def _select_chunks(weights: Array) -> tuple[int, Array] | None:
    """Return the longest chunk length that suits `weights`, and the limit of each chunk."""
    for chunk_length in _CHUNK_LENGTHS:
        padded = _pad_channels(weights, chunk_length)
        limits = acc16_lhs.compute_max_square_sums(padded, chunk_length)
        term_count = chunk_length // 2
        fits_any_digit = limits.min() >= term_count * RADIX**2
        if fits_any_digit and np.median(limits) >= term_count * _TYPICAL_MAGNITUDE**2:
            return chunk_length, limits
    return None


def _pad_channels(weights: Array, multiple: int) -> Array:
    padding = -weights.shape[1] % multiple
    return np.pad(weights, [(0, 0), (0, padding)]) if padding else weights
