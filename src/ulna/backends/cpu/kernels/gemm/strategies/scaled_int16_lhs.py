"""Quantizes float32 vectors to int16 for `precision="mixed16"`, each with its own scale.

A vector is scaled until either its largest element is 32,767 or its Euclidean norm is about
46,000. By the Cauchy-Schwarz inequality, no partial sum of a product of two overflows an int32.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.strategies.dense import emit_pointer_loop
from ulna.codegen.llvm.shuffles import reduce_lanes
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.types import FLOAT32, FLOAT64, INT16, INT32, Array

_MAX_ELEMENT: Final = 32_767
_MAX_NORM: Final = 46_000
"""Below `sqrt(2**31)` by a margin for the rounding errors of computing a norm."""
_MIN_PEAK: Final = 2.0**-110
"""A vector is scaled as if its largest element were at least this, so that its scale is normal."""
_VECTORS_PER_ITERATION: Final = 4
_MAGNITUDE_MASK: Final = 0x7FFF_FFFF


def _compute_max_norm(k_size: int) -> float:
    """Compute the limit on the norm before rounding, which adds up to 1/2 to each element."""
    return _MAX_NORM - math.sqrt(k_size) / 2


def compute_filter_scales(filters: Array) -> Array:
    """Compute the float32 scale of each row of the finite matrix `filters`."""
    peaks: Array = np.maximum(filters.max(1), -filters.min(1))
    square_sums: Array = np.einsum("fk,fk->f", filters, filters, dtype=FLOAT64)
    peak_scales: Array = np.maximum(peaks, _MIN_PEAK) / _MAX_ELEMENT
    norm_scales: Array = np.sqrt(square_sums) / _compute_max_norm(filters.shape[1])
    scales: Array = np.maximum(peak_scales, norm_scales)
    return scales.astype(FLOAT32)


class ScaledInt16LhsPacker:
    """Writes the record of an output pixel: the K elements under its window, and their scale."""

    def __init__(self, problem: GemmProblem) -> None:
        self.problem = problem
        self.run_length = get_size_hint(problem.run_length)
        self.k_size = problem.run_count * self.run_length
        # The last store of a run writes a full vector, which ends in zeros.
        self.scale_offset = self.k_size * INT16.itemsize + problem.kernel.target.vector_bytes
        self.record_bytes = self.scale_offset + problem.kernel.target.vector_bytes

    def emit_record(
        self, builder: KernelBuilder, window_rows: Sequence[Pointer], record: Pointer
    ) -> None:
        """Quantize the window at `window_rows`. The scale is NaN if an element is not finite."""
        peak = self._emit_peak(builder, window_rows)
        # Both factors are normal numbers, whatever the finite `peak`.
        peak_scale = peak * (1 / _MAX_ELEMENT)
        peak_factor = 1 / peak_scale
        norm = self._emit_norm(builder, window_rows, peak_factor)
        norm_scale = builder.target.maximum(
            norm * (1 / _compute_max_norm(self.k_size)), norm.coerce(1)
        )
        (record + self.scale_offset).store((peak_scale * norm_scale).extract_lane(0))
        factor = peak_factor / norm_scale
        for index, vectors in self._emit_vector_loop(builder, window_rows):
            rounded = [builder.target.round(x * factor) for x in vectors]
            rounded += [rounded[0].coerce(0)] * (len(rounded) % 2)
            for first in range(0, len(rounded), 2):
                packed = builder.target.narrow(
                    rounded[first : first + 2], 0, -_MAX_ELEMENT - 1, _MAX_ELEMENT, INT16
                )
                (record + (index + first * builder.lane_count) * INT16.itemsize).store(packed)

    def _emit_peak(self, builder: KernelBuilder, window_rows: Sequence[Pointer]) -> Value:
        """Return the largest magnitude in every lane. By its bits, NaN exceeds infinity."""

        def emit_max(left: Value, right: Value) -> Value:
            return builder.emit_intrinsic("smax", left, left, right)

        min_peak = builder.make_constant(_MIN_PEAK, FLOAT32, builder.lane_count)
        peak_bits = builder.make_variable(min_peak.bitcast(INT32))
        for _, vectors in self._emit_vector_loop(builder, window_rows):
            magnitudes = [x.bitcast(INT32) & _MAGNITUDE_MASK for x in vectors]
            peak_bits.value = functools.reduce(emit_max, [*magnitudes, peak_bits.value])
        return reduce_lanes(peak_bits.value, emit_max).bitcast(FLOAT32)

    def _emit_norm(
        self, builder: KernelBuilder, window_rows: Sequence[Pointer], factor: Value
    ) -> Value:
        """Return the Euclidean norm of the window times `factor`, in every lane."""
        square_sums = [
            builder.make_variable(factor.coerce(0)) for _ in range(_VECTORS_PER_ITERATION)
        ]
        for _, vectors in self._emit_vector_loop(builder, window_rows):
            for square_sum, x in zip(square_sums, vectors, strict=False):
                scaled = x * factor
                square_sum.value = builder.target.multiply_add(scaled, scaled, square_sum.value)
        lane_sums = functools.reduce(Value.__add__, [variable.value for variable in square_sums])
        square_norm = reduce_lanes(lane_sums, Value.__add__)
        return builder.emit_intrinsic("sqrt", square_norm, square_norm)

    def _emit_vector_loop(
        self, builder: KernelBuilder, window_rows: Sequence[Pointer]
    ) -> Iterator[tuple[Index, list[Value]]]:
        """Yield consecutive vectors of each run, padded with zeros, and their first index in K."""
        problem = self.problem
        lane_count = builder.lane_count
        block_sizes = [_VECTORS_PER_ITERATION * lane_count]
        dilation_bytes = problem.load_stride_bytes(builder, problem.window.dilations[1])
        for row_index, window_row in emit_pointer_loop(builder, window_rows, unroll=False):
            for column in builder.emit_for(0, problem.runs_per_row):
                run = window_row + builder.emit_mul(column, dilation_bytes)
                run_start = (row_index * problem.runs_per_row + column) * self.run_length
                for first, count in builder.emit_blocked_loop(self.run_length, block_sizes):
                    vectors = [
                        (run + (first + start) * FLOAT32.itemsize).load(
                            FLOAT32, lane_count, min(count - start, lane_count)
                        )
                        for start in range(0, count, lane_count)
                    ]
                    yield run_start + first, vectors
