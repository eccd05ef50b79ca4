"""The loops over panels and tiles, and the bias and epilogue of a tile. Strategies share them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from ulna.backends.cpu.kernels.base import Epilogue, KernelBuilder
from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_packed, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView
from ulna.codegen.llvm.values import Index
from ulna.ir.dims import Dim, ceil_div, get_size_hint
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32

_MIN_TERMS_TO_ADD_BIAS_LAST: Final = 32
"""Accumulating onto the bias saves an addition, but a large bias coarsens every rounding."""
MIN_BLOCK_PIXELS: Final = 64
"""Enough pixels to amortize one pass over the weights."""
_BLOCKS_PER_L2: Final = 3

type PixelRange = tuple[Index, Index]
"""A start that is a multiple of `mr`, and an end."""


@dataclass(frozen=True)
class GemmLoopNest:
    """Emits the loops of one GEMM with one register tile."""

    problem: GemmProblem
    config: GemmConfig
    bias: IterationView | None
    """The bias in the accumulator dtype, or `None` if it is absent or zero."""

    @staticmethod
    def from_config(problem: GemmProblem, config: GemmConfig) -> GemmLoopNest:
        """Build the loop nest, and allocate or register the read of the bias."""
        return GemmLoopNest(problem, config, _prepare_bias(problem))

    @property
    def panels_per_group(self) -> Dim:
        return ceil_div(self.problem.filter_count, self.config.nr)

    def emit_column_block_loop(
        self, builder: KernelBuilder
    ) -> Iterator[tuple[PixelRange | None, Index]]:
        """Split long rows, such as those of a 1-D signal, into blocks that stay in the L2 cache.

        Yield each block, or `None` if rows are not split, and the work item's pixels in it. The
        scheduler's row tiles do the same for an image.
        """
        problem = self.problem
        width = builder.load_dim(problem.kernel.output.width)
        row_count = builder.end_row - builder.first_row
        block_size = self._select_column_block_size()
        if block_size is None:
            yield None, row_count * width
            return
        run_length = row_count * width if problem.can_merge_rows else width
        for start in builder.emit_for(0, run_length, block_size):
            pixel_count = builder.emit_min(run_length - start, block_size)
            if not problem.can_merge_rows:
                pixel_count *= row_count
            yield (start, start + block_size), pixel_count

    def _select_column_block_size(self) -> int | None:
        problem = self.problem
        output = problem.kernel.output
        if problem.group_count * self.panels_per_group == 1 or output.width == 1:
            return None
        pixel_bytes = get_size_hint(problem.channel_count * problem.group_count)
        pixel_bytes *= problem.lhs_itemsize
        pixel_bytes *= problem.window.kernel[0] * problem.window.strides[1]
        block_size = problem.kernel.target.l2_bytes // _BLOCKS_PER_L2 // pixel_bytes
        block_size = max(block_size, MIN_BLOCK_PIXELS)
        block_size += -block_size % self.config.mr
        is_dynamic_signal = output.view.shape[-3] == 1 and not isinstance(output.width, int)
        is_long = is_dynamic_signal or get_size_hint(output.width) >= 2 * block_size
        return block_size if is_long else None

    def emit_panel_loop(self, builder: KernelBuilder) -> Iterator[FilterBlock]:
        """Yield the filters of each panel of the work item."""
        problem = self.problem
        nr = self.config.nr
        sizes = list(dict.fromkeys([nr, builder.lane_count]))
        if problem.group_count == 1:
            blocks = builder.emit_channel_block_loop(problem.kernel, problem.filter_count, sizes)
            for first, count in blocks:
                yield FilterBlock(first, count)
            return
        for index in builder.emit_for(builder.first_channel_block, builder.end_channel_block):
            group, panel = builder.emit_divmod(index, builder.load_dim(self.panels_per_group))
            bounds = None if self.panels_per_group == 1 else (panel * nr, (panel + 1) * nr)
            filter_count = builder.load_dim(problem.filter_count)
            for first, count in builder.emit_blocked_loop(filter_count, sizes, bounds):
                yield FilterBlock(first, count, group)

    def emit_tile_loop(
        self, builder: KernelBuilder, pixel_count: Index, block: PixelRange | None = None
    ) -> Iterator[tuple[Index, int]]:
        """Yield the first pixel and the `mr` of each tile of `pixel_count` pixels in `block`."""
        if block:
            block = builder.emit_min(block[0], pixel_count), builder.emit_min(block[1], pixel_count)
        width = self.problem.kernel.output.width
        min_pixel_count = width if isinstance(width, int) else 1
        sizes = [self.config.mr]
        remainder_mr = self.config.compute_remainder_mr(builder.target.costs)
        if min_pixel_count % self.config.mr and remainder_mr < self.config.mr:
            sizes.append(remainder_mr)
        return builder.emit_blocked_loop(pixel_count, sizes, block, min_pixel_count)

    @contextmanager
    def emit_tile(
        self, builder: KernelBuilder, epilogue: Epilogue, channel: Index, mr: int, filter_count: int
    ) -> Iterator[GemmMicrokernel]:
        """Yield a microkernel to accumulate into, then add the bias and run `epilogue`.

        `channel` is the first output channel of the tile, counted over all groups.
        """
        lane_count = builder.lane_count
        adds_bias_last = self._should_add_bias_last()
        bias = builder.get_row_pointer(self.bias).advance(0, channel) if self.bias else None
        initial_values = []
        if bias and not adds_bias_last:
            initial_values = bias.load(map_lanes_per_pixel(1, filter_count, lane_count))
        microkernel = GemmMicrokernel(builder, self.config, mr, filter_count, initial_values)
        yield microkernel
        if self.config.k_split > 1 and filter_count <= lane_count // 2:
            lane_maps = map_lanes_packed(mr, filter_count, lane_count)
        else:
            lane_maps = map_lanes_per_pixel(mr, filter_count, lane_count)
        results = microkernel.emit_results(lane_maps)
        if bias and adds_bias_last:
            operands = zip(results, bias.load(lane_maps), strict=True)
            results = [result + bias_vector for result, bias_vector in operands]
        epilogue.store(lane_maps, results)

    def _should_add_bias_last(self) -> bool:
        problem = self.problem
        if self.config.k_split > 1:
            return True
        term_count = math.prod(problem.window.kernel) * get_size_hint(problem.channel_count)
        return problem.node.dtype == FLOAT32 and term_count >= _MIN_TERMS_TO_ADD_BIAS_LAST


def _prepare_bias(problem: GemmProblem) -> IterationView | None:
    kernel = problem.kernel
    if problem.is_matmul:
        return None
    match problem.node.inputs:
        case [_, Constant(weights), Constant(bias)]:
            bias = problem.arithmetic.compensate_bias(bias, weights)
            return IterationView(kernel.allocator.get_view(Constant(bias))) if bias.any() else None
    return kernel.add_read(kernel.get_operand(2), is_streamable=False)
