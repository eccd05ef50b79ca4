"""The direct sum for one block of outputs whose inputs fail the Winograd guard."""

import dataclasses
import math
from collections.abc import Sequence

from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.gemm.config import GemmConfig, GemmShape
from ulna.backends.cpu.kernels.gemm.cost_model import enumerate_configs, select_config
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel, Panel
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.codegen.llvm.target import F32
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.types import FLOAT32, INT64, Array
from ulna.ops.window import Window


class DirectBlock:
    """An implicit GEMM whose M is the pixels of one block, with the untransformed weights."""

    def __init__(
        self,
        allocator: BufferAllocator,
        weights: Array,
        window: Window,
        block: tuple[int, ...],
        outer_config: GemmConfig,
    ) -> None:
        """`outer_config` is that of the Winograd GEMM. Its panels are split into smaller ones."""
        self.window = window
        self.block_width = block[1]
        self.pixel_count = math.prod(block)
        self.outer_nr = outer_config.nr
        self.tap_count = math.prod(window.kernel)
        self.channel_count = weights.shape[-1]
        shape = GemmShape(
            instruction=F32,
            pixel_count=self.pixel_count,
            filter_count=self.outer_nr,
            run_length=self.channel_count,
            run_count=self.tap_count,
            allows_k_split=True,
        )
        candidates = [
            config
            for config in enumerate_configs(shape, allocator.target)
            if config.k_split == outer_config.k_split
            and self.pixel_count % config.mr == 0
            and self.outer_nr % config.nr == 0
        ]
        candidates.append(dataclasses.replace(outer_config, mr=1))
        self.config, _ = select_config(shape, allocator.target, candidates)
        runs = weights.reshape(1, len(weights), self.tap_count, self.channel_count)
        self.weights = PackedWeights(allocator, self.config, runs.shape, FLOAT32, lambda: runs)

    def emit_panel(
        self,
        builder: KernelBuilder,
        rows: Sequence[StridedPointer],
        results: StridedPointer,
        first_filter: Index,
    ) -> None:
        """Multiply the input tile at `rows` by one outer panel, into row-major `results`."""
        row_table = builder.allocate_stack(len(rows) * INT64.itemsize)
        for y, row in enumerate(rows):
            (row_table + y * INT64.itemsize).store(row.pointer)
        config = self.config
        lane_maps = map_lanes_per_pixel(config.mr, config.nr, builder.lane_count)
        for offset in builder.emit_for(0, self.outer_nr, config.nr):
            panel = self.weights.get_panel(builder, FilterBlock(first_filter + offset, config.nr))
            for pixel in builder.emit_for(0, self.pixel_count, config.mr):
                microkernel = self._emit_tile(builder, rows[0], row_table, pixel, panel)
                results.advance(pixel, offset).store(lane_maps, microkernel.emit_results(lane_maps))

    def _emit_tile(
        self,
        builder: KernelBuilder,
        first_row: StridedPointer,
        row_table: Pointer,
        first_pixel: Index,
        panel: Panel,
    ) -> GemmMicrokernel:
        """Accumulate one tile. The rows in `row_table` have the strides of `first_row`."""
        config = self.config
        stride_y, stride_x = self.window.strides
        step_count = self.channel_count // config.kr
        microkernel = GemmMicrokernel(builder, config, config.mr, config.nr)
        positions = [
            builder.emit_divmod(first_pixel + index, self.block_width) for index in range(config.mr)
        ]
        for tap in builder.emit_for(0, self.tap_count):
            tap_y, tap_x = builder.emit_divmod(tap, self.window.kernel[1])
            sources = []
            for y, x in positions:
                row = (row_table + (y * stride_y + tap_y) * INT64.itemsize).load_pointer()
                sources.append(first_row.with_pointer(row).advance(x * stride_x + tap_x))
            for step, count in builder.emit_blocked_loop(step_count, [microkernel.k_unroll]):
                pixels = [source.advance(0, step * config.kr).pointer for source in sources]
                microkernel.emit_steps(pixels, count, panel(tap * step_count + step))
        return microkernel
