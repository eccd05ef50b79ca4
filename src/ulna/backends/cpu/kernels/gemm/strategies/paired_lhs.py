"""Packs the left operand of the paired strategy: scales each pixel, and tests its accuracy.

The record of a pixel holds its scaled channels, and then a trailer of one vector.
"""

from collections.abc import Callable
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.gemm.strategies.packed_lhs import PixelBlock, allocate_vector
from ulna.backends.cpu.kernels.gemm.strategies.paired_weights import NormalizedWeights
from ulna.backends.cpu.kernels.reduction import emit_channel_reduction
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView
from ulna.codegen.llvm.shuffles import reduce_lanes
from ulna.codegen.llvm.target import clamp
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import FLOAT32, INT32

PAIR_SUM_OFFSET: Final = 0
"""The byte offset, in the trailer, of the pixel's sum of `x0 x1`."""
SCALE_OFFSET: Final = 4
"""The byte offset, in the trailer, of the power of two that the pixel was divided by."""
FALLBACK_FLAG_OFFSET: Final = 8
"""The byte offset, in the trailer, of an int32 that is 1 if the pixel needs the direct sum."""

_EXPONENT_MASK: Final = 0x7F80_0000
_EXPONENT_UNIT: Final = 0x0080_0000
_MAX_EXPONENT_BITS: Final = (127 + 40) * _EXPONENT_UNIT
"""A pixel is divided by at most 2**40, so that small channels do not underflow beside outliers."""
_MIN_MAGNITUDE: Final = 2.0**-100
_MAX_PAIR_NORM: Final = 512
"""The L2 norm of a scaled pixel's `x0 x1` must be below this, and below twice the channel count."""
_MIN_TERM_COUNT: Final = 6
"""The magnitude of a scaled pixel must be spread over about this many channels."""


class PairedLhsPacker:
    """Writes a block's records, followed by a flag that is set if any pixel needs the fallback."""

    def __init__(
        self, allocator: BufferAllocator, weights: NormalizedWeights, block_size: int
    ) -> None:
        target = allocator.target
        self.channel_count = len(weights.channel_scales)
        self.trailer_offset = -(-self.channel_count // target.lane_count) * target.vector_bytes
        self.record_bytes = self.trailer_offset + target.vector_bytes
        self.block_flag_offset = block_size * self.record_bytes
        self.workspace_bytes = self.block_flag_offset + target.vector_bytes
        dense_scales = np.abs(weights.channel_scales) * weights.find_dense_channels()
        is_paired = np.arange(self.channel_count + target.lane_count) < 2 * weights.triple_count
        self._channel_scales = allocate_vector(allocator, weights.channel_scales)
        self._dense_scales = allocate_vector(allocator, dense_scales)
        # Both lanes of a pair compute its product, so each contributes half.
        self._pair_factors = allocate_vector(allocator, np.where(is_paired, 0.5, 0))

    def emit_pack_lhs(self, builder: KernelBuilder, block: PixelBlock) -> None:
        needs_fallback = builder.make_variable(builder.make_constant(0, INT32))
        for pixel in builder.emit_for(0, block.pixel_count):
            record = builder.scratch + pixel * self.record_bytes
            needs_fallback.value |= self._emit_record(builder, block.lhs.advance(pixel), record)
        (builder.scratch + self.block_flag_offset).store(needs_fallback.value)

    def _emit_record(self, builder: KernelBuilder, pixel: StridedPointer, record: Pointer) -> Value:
        """Write the record of one pixel, and return its fallback flag."""
        magnitude, error_ratio = self._emit_scaling(builder, pixel, record, self._dense_scales)
        flag = record + self.trailer_offset + FALLBACK_FLAG_OFFSET
        flag.store(builder.make_constant(0, INT32))
        with builder.emit_if(~((magnitude > _MIN_MAGNITUDE) & (error_ratio < 1))):
            # Channels that are not dense may have overflowed, so rescale over all channels.
            magnitude, _ = self._emit_scaling(builder, pixel, record, self._channel_scales)
            flag.store((magnitude != 0).convert(INT32))
        return flag.load(INT32)

    def _emit_scaling(
        self, builder: KernelBuilder, pixel: StridedPointer, record: Pointer, scales: IterationView
    ) -> tuple[Value, Value]:
        """Write `pixel` to `record`, scaled so that the mean of `|x * scales|` is about 1.

        Return the sum of `|x * scales|` before scaling, and a ratio that must be below 1 for
        pairing: the scaled pixel's sums of `(x0 x1)**2` and of `x * x`, each over its limit.
        """
        lane_count = builder.lane_count
        magnitude = self._emit_sum(builder, pixel, scales, lambda x, *_: builder.math.abs(x))
        # The factor 1.4, about sqrt(2), turns the truncation to a power of two into rounding.
        scale_bits = (magnitude * (1.4 / self.channel_count)).bitcast(INT32) & _EXPONENT_MASK
        scale_bits = clamp(scale_bits, _EXPONENT_UNIT, _MAX_EXPONENT_BITS)
        inverse_scale = (_EXPONENT_MASK - _EXPONENT_UNIT - scale_bits).bitcast(FLOAT32)
        error_bound = builder.make_variable(inverse_scale.coerce(0))
        square_factor = _MIN_TERM_COUNT / self.channel_count**2
        pair_limit = min(2 * self.channel_count, _MAX_PAIR_NORM) ** 2 / 2

        def emit_scaled_vector(x: Value, channel: Index, count: int) -> Value:
            """Write one vector of the record, and return the products of its pairs."""
            x = x.resize(count).resize(lane_count) * inverse_scale
            (record + channel * FLOAT32.itemsize).store(x)
            factors = builder.get_row_pointer(self._pair_factors).advance(0, channel).pointer
            products = x * factors.load(FLOAT32, lane_count)
            products *= x.shuffle([lane ^ 1 for lane in range(lane_count)])
            error_bound.value += builder.target.multiply_add(
                x * (square_factor * pair_limit), x, products * products
            )
            return products

        pair_sum = self._emit_sum(builder, pixel, self._channel_scales, emit_scaled_vector)
        trailer = record + self.trailer_offset
        (trailer + PAIR_SUM_OFFSET).store(pair_sum.extract_lane(0))
        # A scale of 0 removes the rounding error of `w0 w1` from a pixel of zeros.
        (trailer + SCALE_OFFSET).store(
            (magnitude.extract_lane(0) != 0).select(scale_bits.extract_lane(0), 0)
        )
        scalar_magnitude = magnitude.extract_lane(0)
        total_bound = reduce_lanes(error_bound.value, Value.__add__).extract_lane(0)
        return scalar_magnitude, total_bound * (1 / pair_limit)

    def _emit_sum(
        self,
        builder: KernelBuilder,
        pixel: StridedPointer,
        scales: IterationView,
        emit_term: Callable[[Value, Index, int], Value],
    ) -> Value:
        """Sum `emit_term(x * scales, first_channel, channel_count)` over the vectors of `pixel`."""

        def emit_scaled_term(x: Value, channel: Index, count: int) -> Value:
            lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
            (scale,) = builder.get_row_pointer(scales).advance(0, channel).load(lane_maps)
            return emit_term(x * scale, channel, count)

        return emit_channel_reduction(
            builder, pixel, self.channel_count, "sum", emit_scaled_term, FLOAT32
        )
