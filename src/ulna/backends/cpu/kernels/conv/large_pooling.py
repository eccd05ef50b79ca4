"""Pooling over a window too large to unroll. Its loops visit only the taps inside the image."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.conv.pooling import get_unsupported_pool_reason
from ulna.backends.cpu.kernels.strided_pointer import LaneMap, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import LayoutConstraint
from ulna.codegen.llvm.math import get_register_dtype
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import ceil_div, get_size_hint
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32
from ulna.ops.pooling import MaxPool, Pool
from ulna.ops.reduction import get_lowest_value


class _TapRange(NamedTuple):
    """The input indices that one output reads along one axis."""

    start: Value
    stop: Value
    step: int
    tap_count: Value

    def emit_loop(self, builder: KernelBuilder) -> Iterator[Index]:
        return builder.emit_for(self.start, self.stop, self.step)


class LargePoolingKernel(Kernel):
    """Computes a `MaxPool` or an `AveragePool` one output vector at a time."""

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        return get_unsupported_pool_reason(node)

    @classmethod
    def get_layout_constraint(cls, node: Node, operand: int, target: Target) -> LayoutConstraint:
        return LayoutConstraint(contiguous=True)

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        pool = group.nodes[0].op
        assert isinstance(pool, Pool)
        self.window = pool.window
        self.is_max = isinstance(pool, MaxPool)
        self.name = "max pool" if self.is_max else "average pool"
        self.image = self.add_read(self.get_operand(0), is_streamable=False)
        self.channel_block_count = ceil_div(self.output.channels, self.target.lane_count)

    def estimate_cycles(self) -> float:
        axes = zip(self.window.kernel, self.image.view.shape[1:3], strict=True)
        tap_count = math.prod(min(taps, get_size_hint(size)) for taps, size in axes)
        vector_count = get_size_hint(self.rows * self.output.width * self.channel_block_count)
        return super().estimate_cycles() + vector_count * tap_count

    def emit(self, builder: KernelBuilder) -> None:
        for row in builder.emit_row_loop():
            batch_index, output_y = builder.emit_divmod(
                row, builder.load_dim(self.output.view.shape[1])
            )
            first_row = builder.emit_mul(batch_index, builder.load_dim(self.image.view.shape[1]))
            rows = self._emit_tap_range(builder, 0, output_y)
            epilogue = self.make_epilogue(builder, row)
            for channel, count in builder.emit_channel_block_loop(
                self, self.output.channels, [builder.lane_count]
            ):
                lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
                for output_x in builder.emit_for(0, builder.load_dim(self.output.width)):
                    columns = self._emit_tap_range(builder, 1, output_x)
                    result = self._emit_window(
                        builder, first_row, rows, columns, channel, lane_maps
                    )
                    epilogue.advance(output_x, channel).store(lane_maps, [result])

    def _emit_tap_range(self, builder: KernelBuilder, axis: int, output: Index) -> _TapRange:
        """Clip the window of index `output` along `axis` to the image."""
        window = self.window
        dilation = window.dilations[axis]
        origin = builder.make_index(
            output * window.strides[axis] - builder.load_dim(window.pads[axis][0])
        )
        skipped_taps = builder.emit_max(0 - origin + (dilation - 1), 0) // dilation
        start = origin + skipped_taps * dilation
        size = builder.load_dim(self.image.view.shape[1 + axis])
        stop = builder.make_index(builder.emit_min(origin + window.spans[axis], size))
        tap_count = builder.make_index(
            builder.emit_max(stop - start + (dilation - 1), 0) // dilation
        )
        return _TapRange(start, stop, dilation, tap_count)

    def _emit_window(
        self,
        builder: KernelBuilder,
        first_row: Index,
        rows: _TapRange,
        columns: _TapRange,
        channel: Index,
        lane_maps: Sequence[LaneMap],
    ) -> Value:
        """Reduce one window. `first_row` is the first input row of its image."""
        dtype = self.image.view.dtype
        identity = get_lowest_value(dtype) if self.is_max else 0
        accumulator = builder.make_variable(
            builder.make_constant(identity, get_register_dtype(dtype), builder.lane_count)
        )
        for y in rows.emit_loop(builder):
            source = builder.get_row_pointer(self.image, first_row + y)
            for x in columns.emit_loop(builder):
                (value,) = source.advance(x, channel).load(lane_maps)
                if self.is_max:
                    accumulator.value = builder.math.maximum(accumulator.value, value)
                else:
                    accumulator.value = accumulator.value + value
        if self.is_max:
            return accumulator.value
        divisor = builder.make_index(builder.emit_max(rows.tap_count * columns.tap_count, 1))
        return accumulator.value.convert(FLOAT32) / divisor.convert(FLOAT32).splat(
            builder.lane_count
        )
