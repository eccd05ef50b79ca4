"""Softmax along the last axis. The exponentials of one pixel are kept in the workspace."""

import math

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.reduction import emit_channel_reduction
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import StorageFormat
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.types import FLOAT32


class SoftmaxKernel(Kernel):
    name = "softmax"

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        self.source = self.add_read(self.get_operand(0))
        self.workspace_bytes = self.output.channels * FLOAT32.itemsize

    def estimate_cycles(self) -> float:
        pixel_count = get_size_hint(self.rows * self.output.width)
        return super().estimate_cycles() + 8 * self.estimate_vector_count() + 50 * pixel_count

    def emit(self, builder: KernelBuilder) -> None:
        channel_count = builder.load_dim(self.output.channels)
        block_sizes = [4 * builder.lane_count, builder.lane_count]
        exponentials = StridedPointer(builder.scratch, FLOAT32, StorageFormat(FLOAT32), 0, 1)
        for row, pixel_count in builder.emit_row_run_loop([self.source, *self.epilogue_views]):
            source_row = builder.get_row_pointer(self.source, row)
            epilogue = self.make_epilogue(builder, row)
            for pixel in builder.emit_for(0, pixel_count):
                source = source_row.advance(pixel)
                scale = 1 / _emit_exponentials(builder, source, exponentials, channel_count)
                for channel, count in builder.emit_blocked_loop(channel_count, block_sizes):
                    lanes = map_lanes_per_pixel(1, count, builder.lane_count)
                    results = [x * scale for x in exponentials.advance(0, channel).load(lanes)]
                    epilogue.advance(pixel, channel).store(lanes, results)


def _emit_exponentials(
    builder: KernelBuilder, source: StridedPointer, output: StridedPointer, channel_count: Index
) -> Value:
    """Store `exp(x - max(x))` for one pixel of `source` to `output`, and return its sum."""
    maximum = emit_channel_reduction(
        builder, source, channel_count, "max", lambda x, *_: x, FLOAT32
    )

    def emit_exponential(x: Value, channel: Index, count: int) -> Value:
        result = builder.math.exp2((x - maximum) * (1 / math.log(2)))
        lanes = map_lanes_per_pixel(1, count, builder.lane_count)
        output.advance(0, channel).store(lanes, [result])
        return result

    return emit_channel_reduction(builder, source, channel_count, "sum", emit_exponential, FLOAT32)
