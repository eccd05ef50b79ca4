"""A pointwise strategy that skips zero input channels. After a ReLU, about half are zero.

Adjacent pixels tend to be zero in the same channels, so a tile with a small `mr` visits only the
channels that are nonzero in any of its pixels. It adds the same nonzero terms in the same order as
the dense strategy.
"""

import dataclasses
import functools
from typing import Final

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.cost_model import select_config
from ulna.backends.cpu.kernels.gemm.loop_nest import GemmLoopNest
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel, Panel
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.strategies.packed_lhs import (
    PixelBlock,
    compute_block_size,
    emit_block_loop,
    get_pointwise_weights,
)
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.gemm.weights.registry import select_weight_format
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_per_pixel
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Node
from ulna.ir.types import INT64
from ulna.ops.activation import Clip
from ulna.ops.elementwise import Mul
from ulna.ops.movement import Movement
from ulna.ops.pooling import MaxPool

_WORD_BITS: Final = 64
_MIN_CHANNEL_COUNT: Final = 64
_MAX_PRODUCER_DEPTH: Final = 4


class SparseStrategy:
    """The record of a pixel is a bitmask of its nonzero channels."""

    label = "sparse"

    @staticmethod
    def is_applicable(problem: GemmProblem) -> bool:
        target = problem.kernel.target
        if target.has_indexed_multiply or not _is_rectified(problem.node.inputs[0]):
            return False
        weights = get_pointwise_weights(problem.node)
        if weights is None:
            return False
        filter_count, channel_count = weights.shape
        return bool(filter_count >= 2 * target.lane_count and channel_count >= _MIN_CHANNEL_COUNT)

    def __init__(self, problem: GemmProblem) -> None:
        shape = dataclasses.replace(problem.make_shape(allows_k_split=False), skips_zeros=True)
        config, self.cycles_per_pixel = select_config(shape, problem.kernel.target)
        self.weights = select_weight_format(problem).pack(problem, config)
        self.loops = GemmLoopNest.from_config(problem, config)
        self.channel_count = get_size_hint(problem.channel_count)
        self.record_bytes = -(-self.channel_count // _WORD_BITS) * INT64.itemsize
        self.block_size = compute_block_size(self.loops, self.channel_count * problem.lhs_itemsize)
        self.workspace_bytes = self.block_size * self.record_bytes

    def emit(self, builder: KernelBuilder) -> None:
        for block in emit_block_loop(builder, self.loops, self.block_size):
            self._emit_pack_lhs(builder, block)
            for filters in self.loops.emit_panel_loop(builder):
                self._emit_panel(builder, block, filters)

    def _emit_pack_lhs(self, builder: KernelBuilder, block: PixelBlock) -> None:
        """Write the bitmask of each pixel of `block`."""
        lane_count = builder.lane_count
        for pixel in builder.emit_for(0, block.pixel_count):
            for channel, count in builder.emit_blocked_loop(self.channel_count, [_WORD_BITS]):
                lane_maps = map_lanes_per_pixel(1, count, lane_count)
                vectors = block.lhs.advance(pixel, channel).load(lane_maps)
                masks = (
                    (vector != 0).to_bitmask() << index * lane_count
                    for index, vector in enumerate(vectors)
                )
                word = functools.reduce(Value.__or__, masks)
                if count < _WORD_BITS:
                    word &= (1 << count) - 1
                (builder.scratch + pixel * self.record_bytes + channel // 8).store(word)

    def _emit_panel(self, builder: KernelBuilder, block: PixelBlock, filters: FilterBlock) -> None:
        panel = self.weights.get_panel(builder, filters, pixel_count=block.pixel_count)
        for pixel, mr in self.loops.emit_tile_loop(builder, block.pixel_count):
            epilogue = block.epilogue.advance(pixel, filters.first)
            with self.loops.emit_tile(
                builder, epilogue, filters.first, mr, filters.size
            ) as microkernel:
                self._emit_k_loop(builder, microkernel, block, pixel, panel)

    def _emit_k_loop(
        self,
        builder: KernelBuilder,
        microkernel: GemmMicrokernel,
        block: PixelBlock,
        first_pixel: Index,
        panel: Panel,
    ) -> None:
        """Emit one step for each set bit in the union of the tile's bitmasks."""
        rows = range(microkernel.mr)
        records = builder.scratch + first_pixel * self.record_bytes
        pending = builder.make_variable(builder.make_index(0))
        for first_channel in builder.emit_for(0, self.channel_count, _WORD_BITS):
            words = (
                (records + row * self.record_bytes + first_channel // 8).load() for row in rows
            )
            pending.value = functools.reduce(Value.__or__, words)
            with builder.emit_while(lambda: pending.value != 0):
                mask = pending.value
                channel = builder.emit_intrinsic("cttz", mask, mask, "i1 true") + first_channel
                pending.value = mask & (mask - 1)
                base = block.lhs.advance(first_pixel, channel)
                pixels = [base.advance(row).pointer for row in rows]
                microkernel.emit_steps(pixels, 1, panel(channel))


def _is_rectified(node: Node, max_depth: int = _MAX_PRODUCER_DEPTH) -> bool:
    """Return whether the zeros of a ReLU reach `node` through at most `max_depth` other ops."""
    match node.op:
        case Clip(lower_bound, _):
            return lower_bound == 0
        case Mul() if max_depth:
            return any(_is_rectified(factor, max_depth - 1) for factor in node.inputs)
        case Movement() | MaxPool() if max_depth:
            return _is_rectified(node.inputs[0], max_depth - 1)
    return False
