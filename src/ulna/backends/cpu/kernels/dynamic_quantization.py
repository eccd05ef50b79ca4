"""The scale and the zero point of dynamic quantization, from one pass over the tensor.

`RowRange` is pipelined with the tensor's producer. `QuantizationParameters` then reads only two
values of each row.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.reduction import emit_channel_reductions
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT32, INT32, UINT8, Array, TensorType, TupleType
from ulna.ops.quantization import DynamicScale, DynamicZeroPoint

_UINT32: Final = np.dtype(np.uint32)
_SIGN_BIT: Final = 1 << 31


@dataclass(frozen=True)
class RowRange(Op):
    """Replace the last axis by its minimum and its maximum, which are extended to include zero."""

    def infer(self, x: TensorType) -> TensorType:
        return x.with_axis(x.rank - 1, 2)

    def evaluate(self, x: Array) -> Array:
        return np.stack([x.min(-1, initial=0), x.max(-1, initial=0)], -1)


@dataclass(frozen=True)
class QuantizationParameters(Op):
    """The `DynamicScale` and the `DynamicZeroPoint` of the range of a vector."""

    def infer(self, x: TensorType) -> TupleType:
        return TupleType.from_members(TensorType((), FLOAT32), TensorType((), UINT8))

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        bounds = np.asarray(x.min()), np.asarray(x.max())
        return DynamicScale().evaluate(*bounds), DynamicZeroPoint().evaluate(*bounds)


class _RangeKernel(Kernel):
    """The base class of the kernels that find the range of each pixel's channels."""

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        self.source = self.add_read(self.get_operand(0))

    def estimate_cycles(self) -> float:
        vector_count = get_size_hint(self.source.view.type.size) / self.target.lane_count
        return vector_count + 15 * get_size_hint(self.rows * self.output.width)

    def emit_range(self, builder: KernelBuilder, source: StridedPointer) -> tuple[Value, Value]:
        """Return `min(x, 0)` and `max(x, 0)` over the channels. A NaN is passed to one of them.

        As signed integers, the bits of positive floats are ordered by magnitude, above those of
        negative floats. As unsigned integers, the reverse holds. Each takes one instruction.
        """

        def emit_terms(x: Value, *_: Index) -> list[Value]:
            return [x.bitcast(_UINT32), x.bitcast(INT32)]

        channel_count = builder.load_dim(self.source.channels)
        reductions = [("max", _UINT32), ("max", INT32)]
        low, high = emit_channel_reductions(builder, source, channel_count, reductions, emit_terms)
        low = builder.math.maximum(low, _SIGN_BIT)
        high = builder.math.maximum(high, 0)
        return low.bitcast(FLOAT32), high.bitcast(FLOAT32)


class RowRangeKernel(_RangeKernel):
    name = "range"

    def emit(self, builder: KernelBuilder) -> None:
        lanes = map_lanes_per_pixel(1, 2, builder.lane_count)
        mask = [0, builder.lane_count, *[None] * (builder.lane_count - 2)]
        for row, pixel_count in builder.emit_row_run_loop([self.source, *self.epilogue_views]):
            source_row = builder.get_row_pointer(self.source, row)
            epilogue = self.make_epilogue(builder, row)
            for pixel in builder.emit_for(0, pixel_count):
                low, high = self.emit_range(builder, source_row.advance(pixel))
                epilogue.advance(pixel).store(lanes, [low.shuffle(mask, high)])


class QuantizationParametersKernel(_RangeKernel):
    name = "scale and zero point"

    def emit(self, builder: KernelBuilder) -> None:
        bounds = self.emit_range(builder, builder.get_row_pointer(self.source))
        lanes = map_lanes_per_pixel(1, 1, builder.lane_count)
        for op, output in zip((DynamicScale(), DynamicZeroPoint()), self.outputs, strict=True):
            builder.get_row_pointer(output).store(lanes, [op.formula(builder.math, *bounds)])
