"""Layer and RMS normalization along the last axis. The scale and the shift are the epilogue."""

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.common.normalization import Normalize
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.reduction import emit_channel_reduction, emit_channel_reductions
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.types import FLOAT32


class NormalizationKernel(Kernel):
    """Computes the statistics of one pixel, and normalizes it while it is in the L1 cache."""

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        op = group.nodes[0].op
        assert isinstance(op, Normalize)
        self.op = op
        self.name = "layer norm" if op.subtracts_mean else "rms norm"
        self.source = self.add_read(self.get_operand(0))

    def estimate_cycles(self) -> float:
        pixel_count = get_size_hint(self.rows * self.output.width)
        return super().estimate_cycles() + 2 * self.estimate_vector_count() + 80 * pixel_count

    def emit(self, builder: KernelBuilder) -> None:
        channel_count = builder.load_dim(self.output.channels)
        block_sizes = [4 * builder.lane_count, builder.lane_count]
        emit_statistics = _emit_moments if self.op.subtracts_mean else _emit_mean_square
        for row, pixel_count in builder.emit_row_run_loop([self.source, *self.epilogue_views]):
            source_row = builder.get_row_pointer(self.source, row)
            epilogue = self.make_epilogue(builder, row)
            for pixel in builder.emit_for(0, pixel_count):
                source = source_row.advance(pixel)
                mean_terms, mean_square = emit_statistics(builder, source, channel_count)
                factor = 1 / builder.math.sqrt(mean_square + self.op.epsilon)
                for channel, count in builder.emit_blocked_loop(channel_count, block_sizes):
                    lanes = map_lanes_per_pixel(1, count, builder.lane_count)
                    vectors = source.advance(0, channel).load(lanes)
                    for mean_term in mean_terms:
                        vectors = [x - mean_term for x in vectors]
                    epilogue.advance(pixel, channel).store(lanes, [x * factor for x in vectors])


def _emit_mean_square(
    builder: KernelBuilder, source: StridedPointer, channel_count: Index
) -> tuple[list[Value], Value]:
    """Return the mean square of one pixel, in the form of `_emit_moments` for a mean of zero."""
    square_sum = emit_channel_reduction(
        builder, source, channel_count, "sum", lambda x, *_: x * x, FLOAT32
    )
    return [], square_sum / _convert_count(builder, channel_count)


def _emit_moments(
    builder: KernelBuilder, source: StridedPointer, channel_count: Index
) -> tuple[list[Value], Value]:
    """Return the mean of one pixel as the sum of two terms, and its variance.

    This is the corrected two-pass algorithm. The second term is the rounding error of the first,
    which is significant if the mean is large compared with the standard deviation.
    """
    count = _convert_count(builder, channel_count)
    channel_sum = emit_channel_reduction(
        builder, source, channel_count, "sum", lambda x, *_: x, FLOAT32
    )
    mean = channel_sum / count

    def emit_terms(x: Value, *_: Index) -> list[Value]:
        deviation = x - mean
        return [deviation, deviation * deviation]

    deviation_sum, square_sum = emit_channel_reductions(
        builder, source, channel_count, [("sum", FLOAT32)] * 2, emit_terms
    )
    mean_error = deviation_sum / count
    variance = builder.math.maximum(square_sum / count - mean_error * mean_error, 0)
    return [mean, mean_error], variance


def _convert_count(builder: KernelBuilder, count: Index) -> Value:
    return builder.make_index(count).convert(FLOAT32).splat(builder.lane_count)
