"""Emits the run-time test of `WinogradGuard` for one block of outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from ulna.backends.common.winograd import MAX_WINDOW_RATIO, OUTPUT_TILE_SIZES, compute_guard
from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32, INT32, Array
from ulna.ops.window import Window

_ROW_LANES: Final = max(OUTPUT_TILE_SIZES)
"""Window sums are held in vectors with one lane for each output row of the block."""
_COLUMN_BYTES: Final = _ROW_LANES * FLOAT32.itemsize


class BlockGuard:
    """Holds the constants of the guard, and emits the test."""

    def __init__(
        self, allocator: BufferAllocator, weights: Array, window: Window, block: tuple[int, ...]
    ) -> None:
        """`window` is the convolution's, and `block` the height and width of its output block."""
        guard = compute_guard(weights)
        assert guard is not None
        self.window = window
        self.block = block
        self.channel_count = weights.shape[-1]
        self.peak_scales = IterationView(allocator.get_view(Constant(guard.peak_scales)))
        self.sum_scales = IterationView(allocator.get_view(Constant(guard.sum_scales)))
        self.input_limit_bits = int(np.float32(guard.input_limit).view(INT32))

    def emit_test(
        self,
        builder: KernelBuilder,
        rows: Sequence[StridedPointer],
        valid_rows: Index,
        valid_columns: Index,
    ) -> Value:
        """Return whether the input tile that starts at `rows` may use Winograd.

        `valid_rows` and `valid_columns` count the outputs from the block to the image's edges.
        """
        column_count = (self.block[1] - 1) * self.window.strides[1] + self.window.kernel[1]
        column_sums = builder.allocate_stack(column_count * _COLUMN_BYTES)
        zero = builder.make_constant(0, FLOAT32, builder.lane_count)
        peak = builder.make_variable(zero)
        max_input = builder.make_variable(zero)
        for x in builder.emit_for(0, column_count):
            pixel_sums = [builder.make_variable(zero) for _ in rows]
            for channel, count in builder.emit_blocked_loop(
                self.channel_count, [builder.lane_count]
            ):
                lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
                sum_scale, peak_scale = (
                    builder.get_row_pointer(scales).advance(0, channel).load(lane_maps)[0]
                    for scales in (self.sum_scales, self.peak_scales)
                )
                magnitudes = [
                    builder.math.abs(row.advance(x, channel).load(lane_maps)[0]) for row in rows
                ]
                for pixel_sum, magnitude in zip(pixel_sums, magnitudes, strict=True):
                    pixel_sum.value = builder.target.multiply_add(
                        magnitude, sum_scale, pixel_sum.value
                    )
                max_magnitude = functools.reduce(_emit_max, magnitudes)
                max_input.value = _emit_max(max_input.value, max_magnitude)
                peak.value = _emit_max(peak.value, max_magnitude * peak_scale)
            vertical_sums = self._emit_vertical_sums([pixel_sum.value for pixel_sum in pixel_sums])
            (column_sums + x * _COLUMN_BYTES).store(vertical_sums)

        columns = [
            (column_sums + x * _COLUMN_BYTES).load(FLOAT32, _ROW_LANES) for x in range(column_count)
        ]
        window_sums = self._emit_window_sums(columns, axis=1)
        overflows = builder.emit_any(max_input.value.bitcast(INT32) >= self.input_limit_bits)
        is_unbalanced = self._emit_comparison(
            builder, window_sums, peak.value, valid_rows, valid_columns
        )
        return ~(overflows | is_unbalanced)

    def _emit_window_sums(self, values: Sequence[Value], axis: int) -> list[Value]:
        """Sum the `values` under each of the block's windows along `axis`."""
        stride = self.window.strides[axis]
        size = self.window.kernel[axis]
        return [
            functools.reduce(Value.__add__, values[index * stride :][:size])
            for index in range(self.block[axis])
        ]

    def _emit_vertical_sums(self, pixel_sums: Sequence[Value]) -> Value:
        """Return a vector whose lane `y` sums all lanes of the pixels under output row `y`."""
        vectors = [_reduce_to_row_lanes(vector, Value.__add__) for vector in pixel_sums]
        vectors = self._emit_window_sums(vectors, axis=0)
        vectors += vectors[-1:] * (_ROW_LANES - len(vectors))
        even = range(0, 2 * _ROW_LANES, 2)
        odd = range(1, 2 * _ROW_LANES, 2)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [
                left.shuffle(even, right) + left.shuffle(odd, right) for left, right in pairs
            ]
        return vectors[0]

    def _emit_comparison(
        self,
        builder: KernelBuilder,
        window_sums: Sequence[Value],
        peak: Value,
        valid_rows: Index,
        valid_columns: Index,
    ) -> Value:
        """Return whether the window sum of any output inside the image is too small."""
        max_sum = functools.reduce(_emit_max, window_sums)
        threshold = _emit_max(
            _reduce_to_row_lanes(peak, _emit_max), max_sum * (1 / MAX_WINDOW_RATIO)
        )
        for distance in (2, 1):
            swapped = threshold.shuffle([lane ^ distance for lane in range(_ROW_LANES)])
            threshold = _emit_max(threshold, swapped)
        min_sum = window_sums[0]
        for x, window_sum in enumerate(window_sums[1:], 1):
            smaller = (window_sum < min_sum).select(window_sum, min_sum)
            min_sum = (builder.make_index(valid_columns) > x).select(smaller, min_sum)
        row_count = builder.make_index(valid_rows).convert(INT32).splat(_ROW_LANES)
        is_valid_row = builder.make_vector(np.arange(_ROW_LANES, dtype=INT32)) < row_count
        return builder.emit_any((min_sum < threshold) & is_valid_row)


def _emit_max(left: Value, right: Value) -> Value:
    """Compare non-negative floats by their bits, which orders NaN above infinity."""
    left_bits = left.bitcast(INT32)
    right_bits = right.bitcast(INT32)
    return left.builder.emit_intrinsic("smax", left_bits, left_bits, right_bits).bitcast(FLOAT32)


def _reduce_to_row_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the halves of `vector` until it has `_ROW_LANES` lanes."""
    while vector.lane_count > _ROW_LANES:
        half = vector.lane_count // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector
