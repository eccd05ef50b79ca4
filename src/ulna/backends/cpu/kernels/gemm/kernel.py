"""The kernel of `Conv`, `Dense` and `MatMul`. It selects a strategy, and delegates to it."""

import math
from typing import Final

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.gemm.arithmetic import select_arithmetic
from ulna.backends.cpu.kernels.gemm.problem import (
    GemmProblem,
    get_channel_count,
    get_window,
    view_as_matrix_batch,
)
from ulna.backends.cpu.kernels.gemm.strategies.registry import select_strategy
from ulna.backends.cpu.kernels.views import LayoutConstraint, RowPadding, StorageFormat
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import get_size_hint, require_static
from ulna.ir.nodes import Node
from ulna.ops.linear import MatMul

MAX_WINDOW_ROWS: Final = 256
"""The kernel emits the address of each row of the window, so this bounds its code size."""


class GemmKernel(Kernel):
    """Computes `MatMul`, and `Conv` or `Dense` with constant or run-time weights."""

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        sizes = get_window(node).kernel
        # `transpose_tall_conv` swaps the axes of a 2-D window that has few enough columns.
        row_count = min(sizes) if len(sizes) == 2 else math.prod(sizes[:-1])
        if row_count > MAX_WINDOW_ROWS:
            return f"the window has {row_count} rows; the maximum is {MAX_WINDOW_ROWS}"
        return None

    @classmethod
    def get_layout_constraint(cls, node: Node, operand: int, target: Target) -> LayoutConstraint:
        arithmetic = select_arithmetic(node, target)
        instruction = arithmetic.instruction
        if operand > 0:
            dtype = instruction.rhs_dtype if operand == 1 else node.dtype
            return LayoutConstraint(StorageFormat(dtype), contiguous=True)
        pads = get_window(node).pads[1]
        min_kr = instruction.group_size * instruction.row_count
        return LayoutConstraint(
            arithmetic.storage_format,
            contiguous=True,
            row_padding=RowPadding(*pads, arithmetic.zero_point) if pads != (0, 0) else None,
            overread=get_size_hint(get_channel_count(node)) < min_kr,
        )

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        if isinstance(group.nodes[0].op, MatMul):
            super().__init__(group, allocator, view_as_matrix_batch)
        else:
            super().__init__(group, allocator)
        self.problem = GemmProblem.from_kernel(self)
        self.strategy = select_strategy(self.problem)
        self.name = self.strategy.label
        self.tile = str(self.strategy.loops.config)
        self.channel_block_count = self.problem.group_count * self.strategy.loops.panels_per_group
        self.weight_bytes = self.strategy.weights.nbytes
        self.workspace_bytes = self.strategy.workspace_bytes
        mr = self.strategy.loops.config.mr
        if signal := self.problem.signal:
            (used_bytes,) = require_static([self.strategy.workspace_bytes])
            self.workspace_bytes = signal.reserve_workspace(used_bytes, mr, self.target.l2_bytes)
        if self.output.width == 1 and self.problem.can_merge_rows:  # Each row is one pixel.
            self.row_granularity = mr

    def estimate_cycles(self) -> float:
        pixel_count = get_size_hint(self.problem.pixel_count)
        gemm_cycles = pixel_count * self.problem.group_count * self.strategy.cycles_per_pixel
        return gemm_cycles + super().estimate_cycles() / 2

    def emit(self, builder: KernelBuilder) -> None:
        signal = self.problem.signal
        for _ in signal.emit_block_loop(builder) if signal else [None]:
            self.strategy.emit(builder)
