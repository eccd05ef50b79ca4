"""Detects the tiles that fail the `WinogradGuard`, and overwrites their outputs with direct sums.

Detection and recomputation share one dispatch. A separate buffer of flags would be a fifth storage
binding, after the input, the output, the constants and the epilogue's operand.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna.backends.common.winograd import MAX_WINDOW_RATIO, WinogradGuard
from ulna.backends.gpu.kernels.context import KernelContext, OutputVector
from ulna.backends.gpu.kernels.gemm_config import LOAD_COST
from ulna.backends.gpu.kernels.images import Image, OutputTiling, Pixel
from ulna.backends.gpu.kernels.rows import Row, emit_lane_mask
from ulna.backends.gpu.kernels.shader import MAX_LOOP_ITERATIONS, ShaderBuilder
from ulna.backends.gpu.kernels.views import View
from ulna.backends.gpu.kernels.weights import get_constant_weights
from ulna.backends.gpu.target import DEFAULT_WORKGROUP_SIZE
from ulna.codegen.wgsl.builder import Variable
from ulna.codegen.wgsl.math import convert_value
from ulna.codegen.wgsl.values import LANE_COUNT, MAGNITUDE_MASK, Index, Value
from ulna.ir.dims import ceil_div, get_size_hint, multiply_dims, require_static
from ulna.ir.types import BOOL, FLOAT32, INT32, Array, TensorType
from ulna.ops.linear import Conv

_KERNEL_SIZE: Final = 3
_TAP_COUNT: Final = _KERNEL_SIZE**2
_GUARD_OPERATIONS: Final = 3
"""Vec4 operations on each loaded vec4: absolute value, maximum and dot product."""


class WinogradFallback:
    """`split_k` invocations share each tile: its input channels, and then its outputs."""

    def __init__(self, context: KernelContext, tiling: OutputTiling) -> None:
        self._context = context
        self._tiling = tiling
        self._tile_count = get_size_hint(multiply_dims(tiling.tile_counts))
        self._input_tile_size = tiling.width + _KERNEL_SIZE - 1
        self._filter_count, _, _, self._channel_count = require_static(context.node.inputs[1].shape)
        self._vec4_count = get_size_hint(ceil_div(self._channel_count, LANE_COUNT))
        self._split_k = 1
        while self._split_k < DEFAULT_WORKGROUP_SIZE and (
            self._is_underused() or not self.fits_loop_limit()
        ):
            self._split_k *= 2

    def fits_loop_limit(self) -> bool:
        """Return whether an upper bound of `WgslBuilder.iteration_count` is within the limit."""
        work_items = self._tiling.height * ceil_div(self._filter_count, LANE_COUNT)
        outer_iterations = get_size_hint(ceil_div(work_items, self._split_k)) + 1
        inner_iterations = (_TAP_COUNT + 1) * (self._vec4_count + 3)
        return (outer_iterations + 1) * inner_iterations <= MAX_LOOP_ITERATIONS

    def estimate_cost(self) -> int:
        """Return the cost when every tile passes, in the units of `estimate_gemm_cost`."""
        vec4_cost = self._input_tile_size**2 * (LOAD_COST + _GUARD_OPERATIONS)
        return vec4_cost * max(
            self._tile_count * self._vec4_count, self._context.target.min_invocation_count
        )

    def emit_shader(self, source: View, guard: WinogradGuard) -> None:
        assert isinstance(self._context.node.op, Conv)
        with self._context.emit_shader(DEFAULT_WORKGROUP_SIZE) as builder:
            image = Image(builder, source, self._context.node.op.window)
            tile = builder.emit_launch(
                *self._tiling.tile_counts, split_k=self._split_k, are_splits_adjacent=True
            )
            with builder.emit_if(builder.is_active & self._emit_guard(builder, image, tile, guard)):
                self._emit_direct_sums(builder, image, tile)

    def _is_underused(self) -> bool:
        is_idle = self._tile_count * self._split_k < self._context.target.min_invocation_count
        return is_idle and self._split_k < self._vec4_count

    def _emit_guard(
        self, builder: ShaderBuilder, image: Image, tile: Sequence[Index], guard: WinogradGuard
    ) -> Value:
        """Return whether `tile` fails `guard`, in each invocation that shares the tile."""
        tiling = self._tiling
        size = self._input_tile_size
        origin = tile[1] * tiling.height, tile[2] * tiling.width
        scales = Row.from_index(
            builder, View.from_array(np.stack([guard.peak_scales, guard.sum_scales]))
        )
        zero = builder.make_constant(0, FLOAT32, 1)
        pixel_sums = {(y, x): Variable(zero) for y in range(size) for x in range(size)}
        peak = Variable(zero.splat())
        over_limit = Variable(zero.splat())
        limit_bits = int(np.float32(guard.input_limit).view(INT32))

        for vec4_index in builder.emit_for(self._vec4_count, builder.split_index, builder.split_k):
            sum_scales = scales.advance_rows(1).load_vec4(vec4_index)
            largest_bits = builder.make_constant(0, INT32)
            for offset, pixel_sum in pixel_sums.items():
                inputs = self._load_vec4(
                    builder, image.locate_pixel(tile[0], origin, offset), vec4_index
                )
                bits = inputs.bitcast(INT32) & MAGNITUDE_MASK
                largest_bits = largest_bits.call("max", bits)
                scaled_sum = builder.emit_pure(
                    f"dot({bits.bitcast(FLOAT32)}, {sum_scales})", FLOAT32, 1
                )
                pixel_sum.store(pixel_sum.load() + scaled_sum)
            scaled_peak = largest_bits.bitcast(FLOAT32) * scales.load_vec4(vec4_index)
            peak.store(peak.load().call("max", scaled_peak))
            over_limit.store(over_limit.load() + convert_value(largest_bits >= limit_bits, FLOAT32))

        peaks, over_limit_counts = builder.reduce_splits([peak.load(), over_limit.load()], "max")
        tile_peak = functools.reduce(_emit_maximum, map(peaks.extract_lane, range(LANE_COUNT)))
        window_sums = self._sum_windows(builder, pixel_sums)
        largest_sum = functools.reduce(_emit_maximum, window_sums.values())
        required_sum = _emit_maximum(tile_peak, largest_sum * (1 / MAX_WINDOW_RATIO))
        is_unsafe = builder.emit_pure(f"any({over_limit_counts > 0})", BOOL, 1)
        for (y, x), window_sum in window_sums.items():
            _, is_inside = tiling.locate_pixel(builder, tile, y, x)
            is_unsafe |= is_inside & (window_sum < required_sum)
        return is_unsafe

    def _sum_windows(
        self, builder: ShaderBuilder, pixel_sums: dict[tuple[int, int], Variable]
    ) -> dict[tuple[int, int], Value]:
        """Sum `pixel_sums` over each output's window, and over the invocations of the tile."""
        positions = [(y, x) for y in range(self._tiling.height) for x in range(self._tiling.width)]
        values = {offset: pixel_sum.load() for offset, pixel_sum in pixel_sums.items()}
        taps = list(np.ndindex(_KERNEL_SIZE, _KERNEL_SIZE))
        partial_sums = [
            functools.reduce(Value.__add__, (values[y + dy, x + dx] for dy, dx in taps))
            for y, x in positions
        ]
        vectors = [
            builder.make_vec4(lanes)
            for lanes in itertools.batched(partial_sums, LANE_COUNT, strict=True)
        ]
        combined = builder.reduce_splits(vectors, "sum")
        window_sums = (
            vector.extract_lane(lane) for vector in combined for lane in range(LANE_COUNT)
        )
        return dict(zip(positions, window_sums, strict=True))

    def _emit_direct_sums(
        self, builder: ShaderBuilder, image: Image, tile: Sequence[Index]
    ) -> None:
        """Each iteration computes one row of the tile, for one vec4 of filters."""
        context = self._context
        tiling = self._tiling
        weights = Row.from_index(builder, self._pack_weights())
        biases = Row.from_index(builder, context.get_operand(2))
        for item in builder.emit_for(
            tiling.height * context.output.vec4_count, builder.split_index, builder.split_k
        ):
            y, filter_index = builder.unravel_index(item, tiling.height, context.output.vec4_count)
            origin = tile[1] * tiling.height + y, tile[2] * tiling.width
            accumulators = [Variable(biases.load_vec4(filter_index)) for _ in range(tiling.width)]
            for tap, (dy, dx) in image.emit_tap_loop():
                pixels = [
                    image.locate_pixel(tile[0], origin, (dy, dx + x)) for x in range(tiling.width)
                ]
                for vec4_index in builder.emit_for(self._vec4_count):
                    first_row = (tap * self._vec4_count + vec4_index) * LANE_COUNT
                    for pixel, accumulator in zip(pixels, accumulators, strict=True):
                        inputs = self._load_vec4(builder, pixel, vec4_index)
                        for lane in range(LANE_COUNT):
                            factors = weights.advance_rows(first_row + lane).load_vec4(filter_index)
                            accumulator.add_product(inputs.extract_lane(lane), factors)
            results = []
            for x, accumulator in enumerate(accumulators):
                row_index, is_inside = tiling.locate_pixel(builder, tile, y, x)
                results.append(OutputVector(row_index, filter_index, accumulator.load(), is_inside))
            context.store_results(builder, results)

    def _load_vec4(self, builder: ShaderBuilder, pixel: Pixel, vec4_index: Index) -> Value:
        """Load four channels. Lanes past the last channel may hold any bits, and become 0."""
        inputs = pixel.load_centered(vec4_index)
        mask = emit_lane_mask(builder, vec4_index, self._channel_count)
        return inputs if mask is None else mask.select(inputs, 0)

    def _pack_weights(self) -> View:
        """Return `[taps * channels, filters]`, with the channels zero-padded to a multiple of 4."""
        weights = get_constant_weights(self._context.node)
        shape = _TAP_COUNT * self._vec4_count * LANE_COUNT, self._filter_count

        def pad_weights() -> Array:
            padded = np.pad(weights, [(0, 0)] * 3 + [(0, -self._channel_count % LANE_COUNT)])
            return padded.transpose(1, 2, 3, 0).reshape(shape)

        return View.from_content(TensorType(shape, FLOAT32), pad_weights)


def _emit_maximum(left: Value, right: Value) -> Value:
    return left.call("max", right)
