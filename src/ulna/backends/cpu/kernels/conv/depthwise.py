"""Depthwise convolution with one filter per channel.

On a target with an int8 dot instruction, four input rows are interleaved, so that one instruction
accumulates a column of the window. Other integer sums use float32, which is exact up to 2**24.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.conv.column_tiling import select_tile_width
from ulna.backends.cpu.kernels.conv.sliding_window import (
    RowTaps,
    SlidingWindowKernel,
    WindowTileConfig,
)
from ulna.backends.cpu.kernels.gemm.arithmetic import GemmArithmetic
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import LayoutConstraint, StorageFormat, View
from ulna.codegen.llvm.lazy_values import IntegerAsFloat
from ulna.codegen.llvm.target import F32, I32, I64, DotInstruction, Target
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, FLOAT64, INT8, INT64, Array, TensorType
from ulna.ops.linear import Conv, is_depthwise
from ulna.ops.window import Window
from ulna.platform.memory import CACHE_LINE_BYTES

_MAX_UNROLLED_TAPS: Final = 1024
_MAX_TAPS_PER_TILE_ROW: Final = 400
"""Bounds the code size of a tile."""
_MAX_EXACT_FLOAT32_INTEGER: Final = 1 << 24


class DepthwiseKernel(SlidingWindowKernel):
    """Computes a `Conv` in which each group has one input channel and one filter."""

    name = "depthwise"

    @classmethod
    def is_applicable(cls, node: Node, target: Target) -> bool:
        """Return whether `node` is depthwise, with few enough taps to emit code for each."""
        tap_count = math.prod(map(get_size_hint, node.inputs[1].shape[1:-1]))
        return is_depthwise(node) and tap_count <= _MAX_UNROLLED_TAPS

    @classmethod
    def get_layout_constraint(cls, node: Node, operand: int, target: Target) -> LayoutConstraint:
        if operand > 0:
            return LayoutConstraint(StorageFormat(node.dtype), contiguous=True)
        storage_format = _select_arithmetic(node, target).storage_format
        # Aligned pixels load faster, but padding a pixel below one vector wastes too much memory.
        alignment = target.lane_count if get_size_hint(node.shape[-1]) > target.lane_count else 1
        return LayoutConstraint(storage_format, contiguous=True, pixel_multiple=alignment)

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        node = self.node = group.nodes[0]
        assert isinstance(node.op, Conv)
        window = node.op.window
        self.arithmetic = _select_arithmetic(node, allocator.target)
        config = _select_config(node, window, self.arithmetic.instruction, allocator.target)
        self.has_packed_weights = all(isinstance(operand, Constant) for operand in node.inputs[1:])
        super().__init__(
            group,
            allocator,
            window,
            config,
            self.arithmetic.zero_point,
            can_pack_pixels=self.has_packed_weights,
        )
        self.tap_patterns: list[RowTaps]
        """The distinct `RowTaps` of the tile. The weights hold one entry for each."""
        match node.inputs:
            case [_, Constant(weights), Constant(bias)]:
                self.tap_patterns = [*dict.fromkeys(taps for row in self.row_taps for taps in row)]
                weight_view = self._pack_weights(weights)
                bias = self.arithmetic.compensate_bias(bias, weights)
                bias_view = allocator.get_view(Constant(np.tile(bias, self.pixels_per_vector)))
            case [_, weights_node, _]:
                self.tap_patterns = [(row,) for row in range(window.kernel[0])]
                transposed = allocator.get_view(weights_node).transpose((3, 1, 2, 0))
                constraint = LayoutConstraint(StorageFormat(FLOAT32))
                weight_view = allocator.copy_view(transposed, constraint)
                bias_view = self.get_operand(2)
        self.bias = self.add_read(bias_view, is_streamable=False)
        self.weights = self.add_read(weight_view, is_streamable=False)

    def _pack_weights(self, weights: Array) -> View:
        """Pack OHWI `weights` as `[addend, tap pattern, column, channel * row of the group]`."""
        instruction = self.arithmetic.instruction
        weights = np.tile(weights, (self.pixels_per_vector, 1, 1, 1))
        addends = _split_into_int8(weights) if instruction.rhs_dtype == INT8 else [weights]
        channel_count, _, column_count, _ = weights.shape
        padded_channel_count = channel_count + -channel_count % self.channel_block_size
        outer_shape = (len(addends), len(self.tap_patterns), column_count)
        packed_shape = (*outer_shape, padded_channel_count * instruction.group_size)

        def pack_weights() -> Array:
            shape = (*outer_shape, padded_channel_count, instruction.group_size)
            packed = np.zeros(shape, instruction.rhs_dtype)
            for destination, addend in zip(packed, addends, strict=True):
                for pattern, taps in enumerate(self.tap_patterns):
                    for slot, row in enumerate(taps):
                        if row is not None:
                            destination[pattern, :, :channel_count, slot] = addend[:, row, :, 0].T
            return packed

        packed_type = TensorType(packed_shape, instruction.rhs_dtype)
        self.weight_bytes = get_size_hint(packed_type.nbytes)
        return self.allocator.allocate_weights(packed_type, pack_weights)

    def make_reducer(self, builder: KernelBuilder, channel: Index, count: int) -> _DepthwiseReducer:
        return _DepthwiseReducer(self, builder, channel, count * self.pixels_per_vector)


class _DepthwiseReducer:
    """Multiplies each tap by its weight, and accumulates onto the bias."""

    def __init__(
        self, kernel: DepthwiseKernel, builder: KernelBuilder, channel: Index, element_count: int
    ) -> None:
        """Load the bias and, for a column-major tile, all weights, outside the loop over tiles."""
        self.kernel = kernel
        self.builder = builder
        self.instruction = kernel.arithmetic.instruction
        self.lane_maps = map_lanes_per_pixel(1, element_count, builder.lane_count)
        self.bias_pointer = builder.get_row_pointer(kernel.bias).advance(0, channel)
        self.bias = self.bias_pointer.load(self.lane_maps)
        weights = builder.get_row_pointer(kernel.weights)
        self.weight_pointer = weights.advance(0, channel * self.instruction.group_size).pointer
        self.hoisted_weights: dict[tuple[RowTaps, int, int], list[Value]] = {}
        if kernel.config.is_column_major:
            self.hoisted_weights = {
                (taps, column, index): self._load_weights(taps, column, index)
                for taps in kernel.tap_patterns
                for column in range(kernel.window.kernel[1])
                for index in range(len(self.lane_maps))
            }

    def merge_rows(self, rows: Sequence[Value]) -> Sequence[Value]:
        if self.instruction.group_size > 1:
            # A short row group repeats its last row, which has zero weights.
            filler = [rows[-1]] * (self.instruction.group_size - len(rows))
            return self.builder.target.interleave([*rows, *filler])
        (row,) = rows
        lane_count = self.builder.lane_count
        starts = range(0, row.lane_count, lane_count)
        return [row.shuffle(range(start, start + lane_count)) for start in starts]

    def accumulate(
        self,
        accumulator: Value | None,
        operand: Value | None,
        taps: RowTaps,
        column: int,
        vector_index: int,
    ) -> Value:
        builder = self.builder
        instruction = self.instruction
        if accumulator is None:
            accumulator = self._emit_initial_value(vector_index)
        if operand is None:
            zero_point = self.kernel.arithmetic.zero_point
            if zero_point == 0:
                return accumulator
            lane_count = builder.lane_count * instruction.group_size
            operand = builder.make_constant(zero_point, instruction.lhs_dtype, lane_count)
        key = (taps, column, vector_index)
        for weights in self.hoisted_weights.get(key) or self._load_weights(*key):
            accumulator = builder.target.accumulate(instruction, accumulator, operand, weights)
        return accumulator

    def finalize(self, accumulator: Value | None, emit_tap_count: Callable[[], Index]) -> Value:
        assert accumulator is not None
        if accumulator.dtype != self.kernel.node.dtype:
            return IntegerAsFloat(accumulator)
        return accumulator

    def _emit_initial_value(self, vector_index: int) -> Value:
        """Return the bias. Without move elimination, a reload is cheaper than a register copy."""
        bias = self.bias[vector_index]
        is_full_vector = len(self.lane_maps[vector_index]) == bias.lane_count
        if self.builder.target.has_move_elimination or not is_full_vector:
            return bias
        pointer = self.bias_pointer.advance(0, vector_index * bias.lane_count).pointer
        return pointer.load_volatile(bias)

    def _load_weights(self, taps: RowTaps, column: int, vector_index: int) -> list[Value]:
        """Load one weight vector from each addend."""
        kernel = self.kernel
        dtype = self.instruction.rhs_dtype
        lane_count = self.builder.lane_count * self.instruction.group_size
        # Packed weights are padded to full vectors, and run-time weights are not.
        count = lane_count if kernel.has_packed_weights else len(self.lane_maps[vector_index])
        addend_count, pattern_count, column_count, length = map(
            get_size_hint, kernel.weights.view.shape
        )
        pattern = kernel.tap_patterns.index(taps)
        vectors = []
        for addend in range(addend_count):
            entry = (addend * pattern_count + pattern) * column_count + column
            offset = (entry * length + vector_index * lane_count) * dtype.itemsize
            vectors.append((self.weight_pointer + offset).load(dtype, lane_count, count))
        return vectors


def _split_into_int8(weights: Array) -> list[Array]:
    """Return arrays in the int8 range whose sum is `weights`. Nine bits need two or three."""
    addends = [weights.clip(-128, 127)]
    while (residual := weights - sum(addends)).any():
        addends.append(residual.clip(-128, 127))
    return addends


def _select_arithmetic(node: Node, target: Target) -> GemmArithmetic:
    return GemmArithmetic.from_instruction(_select_instruction(node, target), node)


def _select_instruction(node: Node, target: Target) -> DotInstruction:
    """Select the fastest instruction that computes the sums of `node` exactly."""
    match node.inputs:
        case [image, Constant(weights), Constant(bias)] if node.dtype.kind == "i":
            if node.dtype == INT64:
                return I64
            if target.int8_dot and image.dtype.itemsize == 1 and np.abs(weights).max() <= 256:
                return dataclasses.replace(target.int8_dot, row_count=1)
            filter_norms = np.abs(weights).reshape(len(weights), -1).sum(1, FLOAT64)
            bounds = filter_norms * 256.0**image.dtype.itemsize + np.abs(bias.astype(FLOAT64))
            return F32 if bounds.max() <= _MAX_EXACT_FLOAT32_INTEGER else I32
    return F32


def _select_config(
    node: Node, window: Window, instruction: DotInstruction, target: Target
) -> WindowTileConfig:
    """Select the largest tile whose accumulators, and if possible weights, fit in registers."""
    _, output_height, _, channel_count = map(get_size_hint, node.shape)
    tap_count = math.prod(window.kernel)
    max_width = _MAX_TAPS_PER_TILE_ROW // tap_count
    register_count = target.register_count * 4 // instruction.accumulator_dtype.itemsize - 3
    has_many_registers = register_count > 16
    has_unit_row_steps = window.strides[0] == window.dilations[0] == 1
    outputs_share_rows = has_unit_row_steps and min(window.kernel[0], output_height) > 1
    if instruction.group_size > 1:
        # Interleaving dominates, so each column is interleaved once, even if weights spill.
        return WindowTileConfig(
            height=2 if outputs_share_rows else 1,
            width=select_tile_width(node.shape[2], min(8, max_width)),
            channel_vectors=2 if has_many_registers and channel_count > target.lane_count else 1,
            row_group_size=instruction.group_size,
        )

    if instruction == F32 and target.vector_bytes * 2 == CACHE_LINE_BYTES and output_height > 1:
        if config := _select_half_line_config(node, window, target):
            return config

    live_column_count = -(-window.spans[1] // window.strides[1])
    max_height = (register_count - tap_count) // live_column_count
    if max_height <= 0:  # The weights do not fit, so only one row of them is live at a time.
        height = 2 if outputs_share_rows and has_many_registers else 1
        max_width = min((register_count - window.kernel[1]) // height, 8, max_width)
        width = select_tile_width(node.shape[2], max_width)
        return WindowTileConfig(height=height, width=width, is_column_major=False)

    # Narrow vectors are limited by loads, so a larger tile shares each load among more outputs.
    is_large = target.lane_count <= 4 and (output_height % 4 == 0 or output_height > 32)
    height = 1
    if outputs_share_rows and has_many_registers:
        height = min(4 if is_large else 2, max_height)
    width = select_tile_width(node.shape[2], min(14 if is_large else 8, max_width))
    return WindowTileConfig(height=height, width=width)


def _select_half_line_config(node: Node, window: Window, target: Target) -> WindowTileConfig | None:
    """Select a tile of 8 accumulators for vectors of half a cache line, if it applies.

    A tile of one row and one vector fetches each line of the input six times from the L2 cache.
    """
    channel_count = get_size_hint(node.shape[-1])
    line_channels = 2 * target.lane_count
    fills_lines = channel_count % line_channels == 0 or channel_count > 3 * line_channels
    if window.kernel == (3, 3) and fills_lines:
        return WindowTileConfig(height=2, width=2, channel_vectors=2, is_column_major=False)
    if window.kernel == (5, 5) and window.strides[0] == window.dilations[0] == 1:
        width = select_tile_width(node.shape[2], 4)
        return WindowTileConfig(height=2, width=width, is_column_major=False)
    return None
