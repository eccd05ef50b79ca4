"""The general strategy: an implicit GEMM that reads the left operand in place."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Final

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.cost_model import select_config
from ulna.backends.cpu.kernels.gemm.loop_nest import GemmLoopNest, PixelRange
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel, Panel
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.weights.native import NativeFormat
from ulna.backends.cpu.kernels.gemm.weights.registry import select_weight_format
from ulna.backends.cpu.kernels.gemm.weights.unpacked import CopiedPanels
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.dims import Dim, ceil_div, get_size_hint
from ulna.ir.types import INT64

_MAX_UNROLLED_MULTIPLIES: Final = 128
"""A K loop of at most this many multiply instructions is unrolled completely."""
_MAX_SLIDING_COLUMNS: Final = 7


class DenseStrategy:
    """Loops over panels, then rows, then tiles, so that a panel stays in cache for all pixels."""

    @staticmethod
    def is_applicable(problem: GemmProblem) -> bool:
        return True

    def __init__(self, problem: GemmProblem) -> None:
        self.problem = problem
        self.label = _get_label(problem)
        weight_format = select_weight_format(problem)
        shape = dataclasses.replace(
            problem.make_shape(allows_k_split=weight_format.allows_k_split),
            allows_reloads=isinstance(weight_format, NativeFormat),
            sliding_column_count=_count_sliding_columns(problem),
        )
        self.config, self.cycles_per_pixel = select_config(shape, problem.kernel.target)
        self.weights = weight_format.pack(problem, self.config)
        self.workspace_bytes: Dim = 0
        if isinstance(self.weights, CopiedPanels):
            self.workspace_bytes = self.weights.workspace_bytes
        self.loops = GemmLoopNest.from_config(problem, self.config)

    def emit(self, builder: KernelBuilder) -> None:
        self.problem.emit_row_padding(builder)
        for block, pixel_count in self.loops.emit_column_block_loop(builder):
            self._emit_block(builder, block, pixel_count)

    def _emit_block(
        self, builder: KernelBuilder, block: PixelRange | None, block_pixel_count: Index
    ) -> None:
        problem = self.problem
        emit_k_loop = self._emit_sliding_k_loop if self._can_slide() else self._emit_k_loop
        for filters in self.loops.emit_panel_loop(builder):
            channel = filters.group * builder.load_dim(problem.filter_count) + filters.first
            panel = None
            if not self.weights.varies_by_row:
                panel = self.weights.get_panel(builder, filters, pixel_count=block_pixel_count)
            for row, pixel_count in problem.emit_row_loop(builder):
                window_rows = problem.emit_window_rows(builder, row, filters.group)
                epilogue = problem.kernel.make_epilogue(builder, row).advance(0, channel)
                row_panel = panel or self.weights.get_panel(builder, filters, row=row)
                for pixel, mr in self.loops.emit_tile_loop(builder, pixel_count, block):
                    stride_bytes = problem.load_stride_bytes(builder, problem.window.strides[1])
                    tile_offset = builder.emit_mul(pixel, stride_bytes)
                    with self.loops.emit_tile(
                        builder, epilogue.advance(pixel), channel, mr, filters.size
                    ) as microkernel:
                        emit_k_loop(builder, microkernel, window_rows, tile_offset, row_panel)

    def _can_slide(self) -> bool:
        """Return whether the columns of the window can share each load of a pixel.

        Without that, a tile of one vector of filters needs a load for every multiply.
        """
        column_count = _count_sliding_columns(self.problem)
        return (
            self.config.nr_vectors == 1
            and column_count > 1
            and get_size_hint(self.problem.channel_count) % self.config.kr == 0
            and self.config.mr + column_count + 2 <= self.problem.kernel.target.register_count
        )

    def _emit_sliding_k_loop(
        self,
        builder: KernelBuilder,
        microkernel: GemmMicrokernel,
        window_rows: Sequence[Pointer],
        tile_offset: Index,
        panel: Panel,
    ) -> None:
        """Loop over window rows and channels, with the window's columns unrolled in each step."""
        step_count = get_size_hint(self.problem.channel_count) // self.config.kr
        column_count = self.problem.window.kernel[1]
        for row_index, window_row in emit_pointer_loop(builder, window_rows, unroll=False):
            for step in builder.emit_for(0, step_count):
                load_weights = panel(row_index * step_count * column_count + step)
                weights = [[load_weights(column * step_count, 0)] for column in range(column_count)]
                first_pixel = window_row + tile_offset + step * microkernel.step_bytes
                stride_bytes = self.problem.load_stride_bytes(builder, 1)
                microkernel.emit_sliding_step(first_pixel, stride_bytes, weights)

    def _emit_k_loop(
        self,
        builder: KernelBuilder,
        microkernel: GemmMicrokernel,
        window_rows: Sequence[Pointer],
        tile_offset: Index,
        panel: Panel,
    ) -> None:
        """Loop over window rows, the runs of each row, and the steps of each run."""
        problem = self.problem
        kr = self.config.kr
        step_count = builder.load_dim(ceil_div(problem.run_length, kr))
        stride_bytes = problem.load_stride_bytes(builder, problem.window.strides[1])
        dilation_bytes = problem.load_stride_bytes(builder, problem.window.dilations[1])
        unroll_factors, unrolls_runs = self._select_unrolling(microkernel, step_count)
        overlap = 0  # The elements that the last step of a run repeats; see `pack_panels`.
        if isinstance(step_count, int) and step_count > 1:
            overlap = -get_size_hint(problem.run_length) % kr

        def emit_steps(run: Pointer, run_step: Index, step: Index, count: int, rewind: int) -> None:
            base = run + (step * kr - rewind) * problem.lhs_itemsize
            pixels = [base + builder.emit_mul(row, stride_bytes) for row in range(microkernel.mr)]
            microkernel.emit_steps(pixels, count, panel(run_step + step))

        run_count = problem.runs_per_row
        for row_index, window_row in emit_pointer_loop(builder, window_rows, unroll=unrolls_runs):
            for column in range(run_count) if unrolls_runs else builder.emit_for(0, run_count):
                run = window_row + tile_offset + builder.emit_mul(column, dilation_bytes)
                run_step = (row_index * run_count + column) * step_count
                aligned_step_count = step_count - 1 if overlap else step_count
                for step, count in builder.emit_blocked_loop(aligned_step_count, unroll_factors):
                    emit_steps(run, run_step, step, count, rewind=0)
                if overlap:
                    emit_steps(run, run_step, aligned_step_count, 1, rewind=overlap)

    def _select_unrolling(
        self, microkernel: GemmMicrokernel, step_count: Index
    ) -> tuple[list[int], bool]:
        """Return the unroll factors of the loop over steps, and whether to unroll all runs."""
        if isinstance(step_count, int):
            multiply_count = step_count * microkernel.multiplies_per_step
            if multiply_count <= _MAX_UNROLLED_MULTIPLIES:
                run_count = self.problem.run_count
                return [step_count], multiply_count * run_count <= _MAX_UNROLLED_MULTIPLIES
        return list(dict.fromkeys([microkernel.k_unroll, 1])), False


def _count_sliding_columns(problem: GemmProblem) -> int:
    """Count the columns of the window that can share each load of a pixel."""
    window = problem.window
    can_slide = (
        not problem.kernel.target.has_indexed_multiply
        and window.strides[1] == window.dilations[1] == 1
        and window.kernel[1] <= _MAX_SLIDING_COLUMNS
    )
    return window.kernel[1] if can_slide else 1


def _get_label(problem: GemmProblem) -> str:
    if problem.is_matmul:
        return "matmul"
    return "pointwise" if problem.window.is_pointwise else "conv"


def emit_pointer_loop(
    builder: KernelBuilder, pointers: Sequence[Pointer], *, unroll: bool
) -> Iterator[tuple[Index, Pointer]]:
    """Enumerate `pointers`, either unrolled or in a loop over an indirection table."""
    if unroll or len(pointers) == 1:
        yield from enumerate(pointers)
        return
    table = builder.allocate_stack(len(pointers) * INT64.itemsize)
    for slot, pointer in enumerate(pointers):
        (table + slot * INT64.itemsize).store(pointer)
    for index in builder.emit_for(0, len(pointers)):
        yield index, (table + index * INT64.itemsize).load_pointer()
