"""Max and average pooling. Each input column is reduced once, for all outputs that share it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.conv.column_tiling import select_tile_width
from ulna.backends.cpu.kernels.conv.sliding_window import (
    RowTaps,
    SlidingWindowKernel,
    WindowTileConfig,
)
from ulna.backends.cpu.kernels.views import LayoutConstraint, View
from ulna.codegen.llvm.math import get_register_dtype
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32
from ulna.ops.linear import get_max_magnitude
from ulna.ops.pooling import MaxPool, Pool
from ulna.ops.reduction import get_lowest_value

_MAX_UNROLLED_TAPS: Final = 1024
_MAX_TAPS_PER_TILE: Final = 200
_MAX_TILE_WIDTH: Final = 8


class PoolingKernel(SlidingWindowKernel):
    """Computes a `MaxPool` or an `AveragePool` with an unrolled window."""

    @classmethod
    def is_applicable(cls, node: Node, target: Target) -> bool:
        """Return whether the window is small enough to emit code for each tap, even in padding."""
        assert isinstance(node.op, Pool)
        window = node.op.window
        tap_count = max(window.kernel) if is_separable(node) else math.prod(window.kernel)
        image_size = node.inputs[0].shape[1:-1]
        return tap_count <= _MAX_UNROLLED_TAPS and not window.exceeds_image(image_size)

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        return get_unsupported_pool_reason(node)

    @classmethod
    def get_layout_constraint(cls, node: Node, operand: int, target: Target) -> LayoutConstraint:
        return LayoutConstraint(contiguous=True)

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        node = group.nodes[0]
        assert isinstance(node.op, Pool)
        window = node.op.window
        self.is_max = isinstance(node.op, MaxPool)
        self.name = "max pool" if self.is_max else "average pool"
        constraint = self.get_layout_constraint(node, 0, allocator.target)
        image = allocator.get_view(node.inputs[0], constraint)
        self.register_dtype = get_register_dtype(image.dtype)
        max_width = min(_MAX_TILE_WIDTH, _MAX_TAPS_PER_TILE // math.prod(window.kernel))
        width = select_tile_width(node.shape[2], max_width)
        config = WindowTileConfig(height=1, width=width, row_group_size=window.kernel[0])
        fill_value = _get_lowest_stored_value(image) if self.is_max else 0
        super().__init__(group, allocator, window, config, fill_value)

    def make_reducer(self, builder: KernelBuilder, channel: Index, count: int) -> _PoolingReducer:
        return _PoolingReducer(self, builder)


@dataclass
class _PoolingReducer:
    """Reduces the values as they are stored, and applies the storage offset once at the end."""

    kernel: PoolingKernel
    builder: KernelBuilder

    def merge_rows(self, rows: Sequence[Value]) -> Sequence[Value]:
        values = (row.convert(self.kernel.register_dtype) for row in rows)
        return [functools.reduce(self._emit_combine, values)]

    def accumulate(
        self,
        accumulator: Value | None,
        operand: Value | None,
        taps: RowTaps,
        column: int,
        vector_index: int,
    ) -> Value | None:
        if operand is None:
            return accumulator
        if accumulator is None:
            return operand
        return self._emit_combine(accumulator, operand)

    def finalize(self, accumulator: Value | None, emit_tap_count: Callable[[], Index]) -> Value:
        builder = self.builder
        image = self.kernel.input
        dtype = self.kernel.register_dtype
        offset = image.view.storage_format.offset
        if accumulator is None:
            accumulator = builder.make_constant(image.fill_value, dtype, builder.lane_count)
        if self.kernel.is_max:
            if offset == 0:
                return accumulator
            return builder.math.maximum(accumulator + offset, get_lowest_value(image.view.dtype))
        tap_count = builder.make_index(emit_tap_count()).convert(dtype).splat(builder.lane_count)
        if offset != 0:
            accumulator += tap_count * offset
        return accumulator.convert(FLOAT32) / builder.math.maximum(tap_count, 1).convert(FLOAT32)

    def _emit_combine(self, left: Value, right: Value) -> Value:
        return self.builder.math.maximum(left, right) if self.kernel.is_max else left + right


def _get_lowest_stored_value(view: View) -> float:
    """Return the padding of a max pool. Integers that are stored as floats need a finite one."""
    storage_format = view.storage_format
    lowest: float = get_lowest_value(storage_format.dtype)
    if storage_format.dtype.kind == "f" and view.dtype.kind != "f":
        lowest = get_lowest_value(view.dtype) - storage_format.offset
    return lowest


def get_unsupported_pool_reason(pool: Node) -> str | None:
    """Return why neither pooling kernel can compute `pool`, or `None`."""
    assert isinstance(pool.op, Pool)
    image = pool.inputs[0]
    if image.dtype != FLOAT32 and (image.dtype.kind not in "iu" or image.dtype.itemsize > 2):
        return f"the input is {image.dtype}; pooling requires float32, or 8- or 16-bit integers"
    if is_separable(pool):
        return None
    axes = zip(pool.op.window.kernel, image.shape[1:-1], strict=True)
    tap_count = math.prod(min(taps, size) if isinstance(size, int) else taps for taps, size in axes)
    if tap_count * get_max_magnitude(image.dtype, 0) >= 1 << 31:
        return f"a sum of {tap_count} values of {image.dtype} can overflow int32"
    return None


def is_separable(pool: Node) -> bool:
    """Return whether the axes may be pooled one at a time. An integer mean must round only once."""
    return isinstance(pool.op, MaxPool) or pool.inputs[0].dtype.kind == "f"
