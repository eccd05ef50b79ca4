"""The strategy of `precision="mixed16"`: a float32 GEMM that is computed in scaled int16.

Filters are quantized at compile time, and the window of each output pixel at run time. The int32
sums are exact, so a result depends on neither the tile nor the other pixels.
"""

import dataclasses
from collections.abc import Iterator
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import Epilogue, KernelBuilder
from ulna.backends.cpu.kernels.gemm.cost_model import select_config
from ulna.backends.cpu.kernels.gemm.loop_nest import GemmLoopNest
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel, Panel
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.strategies.packed_lhs import (
    allocate_vector,
    compute_block_size,
    emit_pixel_range_loop,
    emit_scaled_store,
)
from ulna.backends.cpu.kernels.gemm.strategies.scaled_int16_lhs import (
    ScaledInt16LhsPacker,
    compute_filter_scales,
)
from ulna.backends.cpu.kernels.gemm.strategies.sparse import SparseStrategy
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock, GemmWeights
from ulna.codegen.llvm.target import I16_DOT2, Target
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.types import FLOAT32, INT16, Array

_MAX_K_SIZE: Final = 1 << 16
_MAX_CYCLE_RATIO: Final = 0.9
"""A layer gives up precision only below this fraction of its cycles in float32."""
_SPARSE_CYCLE_RATIO: Final = 0.8
"""The cycles of the sparse strategy, relative to the dense one."""


def estimate_cycle_ratio(k_size: int, filter_count: int, target: Target) -> float:
    """Estimate the cycles of this strategy, relative to those of a dense float32 GEMM."""
    costs = target.costs
    input_vectors = k_size / target.lane_count
    output_vectors = -(-filter_count // target.lane_count)
    conversion_cycles = (
        costs.int16_cycles_per_pixel
        + costs.int16_cycles_per_input_vector * input_vectors
        + costs.int16_cycles_per_output_vector * output_vectors
    )
    float_cycles = k_size * output_vectors / costs.multiplies_per_cycle
    multiply_ratio = 1 / 2 if target.is_fused(I16_DOT2) else costs.unfused_int16_cycle_ratio
    return multiply_ratio + conversion_cycles / float_cycles


class ScaledInt16Strategy:
    """Packs the windows of a block of pixels, from several rows if rows are short."""

    label = "int16"

    @staticmethod
    def is_applicable(problem: GemmProblem) -> bool:
        target = problem.kernel.target
        if not target.use_mixed16 or problem.node.dtype != FLOAT32 or problem.group_count != 1:
            return False
        weights = problem.constant_weights
        if weights is None or (k_size := weights[0, 0].size) > _MAX_K_SIZE:
            return False
        float_ratio = _SPARSE_CYCLE_RATIO if SparseStrategy.is_applicable(problem) else 1
        int16_ratio = estimate_cycle_ratio(k_size, weights.shape[1], target)
        return int16_ratio < _MAX_CYCLE_RATIO * float_ratio and bool(np.isfinite(weights).all())

    def __init__(self, problem: GemmProblem) -> None:
        allocator = problem.kernel.allocator
        self.problem = problem
        self.packer = ScaledInt16LhsPacker(problem)
        k_size = self.packer.k_size
        shape = problem.make_shape(allows_k_split=False, instruction=I16_DOT2)
        shape = dataclasses.replace(shape, run_length=k_size, run_count=1, allows_reloads=True)
        config, self.cycles_per_pixel = select_config(shape, allocator.target)
        self.loops = GemmLoopNest.from_config(problem, config)
        self.block_size = compute_block_size(self.loops, self.packer.record_bytes)
        self.workspace_bytes = self.block_size * self.packer.record_bytes
        self.step_count = -(-k_size // config.kr)

        assert problem.constant_weights is not None
        filters = problem.constant_weights.reshape(-1, k_size)
        scales = compute_filter_scales(filters)
        self.filter_scales = allocate_vector(allocator, scales)
        packed_shape = 1, len(filters), 1, self.step_count * config.kr

        def make_weights() -> Array:
            quantized = np.zeros(packed_shape, INT16)
            quantized[0, :, 0, :k_size] = np.rint(filters / scales[:, None])
            return quantized

        self.weights: GemmWeights = PackedWeights(
            allocator, config, packed_shape, INT16, make_weights, problem.pixel_count
        )

    def emit(self, builder: KernelBuilder) -> None:
        problem = self.problem
        problem.emit_row_padding(builder)
        for first_row, row_count, start, pixel_count in self._emit_block_loop(builder):
            row_bytes = pixel_count * self.packer.record_bytes
            stride_bytes = problem.load_stride_bytes(builder, problem.window.strides[1])
            for row in builder.emit_for(0, row_count):
                window_rows = problem.emit_window_rows(builder, first_row + row, 0)
                for pixel in builder.emit_for(0, pixel_count):
                    offset = builder.emit_mul(start + pixel, stride_bytes)
                    record = builder.scratch + row * row_bytes + pixel * self.packer.record_bytes
                    self.packer.emit_record(builder, [x + offset for x in window_rows], record)
            for filters in self.loops.emit_panel_loop(builder):
                panel = self.weights.get_panel(
                    builder, filters, pixel_count=row_count * pixel_count
                )
                for row in builder.emit_for(0, row_count):
                    epilogue = problem.kernel.make_epilogue(builder, first_row + row)
                    epilogue = epilogue.advance(start, filters.first)
                    records = builder.scratch + row * row_bytes
                    self._emit_row(builder, records, pixel_count, panel, filters, epilogue)

    def _emit_block_loop(
        self, builder: KernelBuilder
    ) -> Iterator[tuple[Index, Index, Index, Index]]:
        """Yield the first row, the row count, the first pixel and the pixels per row of a block."""
        problem = self.problem
        if problem.can_merge_rows:
            for row, run_length in problem.emit_row_loop(builder):
                ranges = emit_pixel_range_loop(builder, self.loops, run_length, self.block_size)
                yield from ((row, 1, start, count) for start, count in ranges)
            return
        width = builder.load_dim(problem.kernel.output.width)
        rows_per_block = builder.emit_max(self.block_size // width, 1)
        block_count = (builder.end_row - builder.first_row + rows_per_block - 1) // rows_per_block
        for block in builder.emit_for(0, block_count):
            first_row = builder.first_row + block * rows_per_block
            row_count = builder.emit_min(builder.end_row - first_row, rows_per_block)
            if isinstance(width, int) and width <= self.block_size:
                yield first_row, row_count, 0, width
            else:
                ranges = emit_pixel_range_loop(builder, self.loops, width, self.block_size)
                yield from ((first_row, row_count, start, count) for start, count in ranges)

    def _emit_row(
        self,
        builder: KernelBuilder,
        records: Pointer,
        pixel_count: Index,
        panel: Panel,
        filters: FilterBlock,
        epilogue: Epilogue,
    ) -> None:
        """Multiply `pixel_count` consecutive records by one panel."""
        record_bytes = self.packer.record_bytes
        for pixel, mr in self.loops.emit_tile_loop(builder, pixel_count):
            first_record = records + pixel * record_bytes
            microkernel = GemmMicrokernel(builder, self.loops.config, mr, filters.size)
            for step, count in builder.emit_blocked_loop(self.step_count, [microkernel.k_unroll]):
                base = first_record + step * microkernel.step_bytes
                pixels = [base + row * record_bytes for row in range(mr)]
                microkernel.emit_steps(pixels, count, panel(step))
            scales = [
                first_record + row * record_bytes + self.packer.scale_offset for row in range(mr)
            ]
            products = [
                [accumulator.value.convert(FLOAT32) for accumulator in row]
                for row in microkernel.accumulators
            ]
            emit_scaled_store(
                builder,
                self.loops,
                products,
                scales,
                self.filter_scales,
                filters,
                epilogue.advance(pixel),
            )
