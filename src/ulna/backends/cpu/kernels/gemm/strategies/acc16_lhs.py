"""Packs the left operand of the acc16 strategy into segments whose sums provably fit in int16.

The record of a pixel is a header and then one segment for each chunk of K, which holds the
chunk's channels minus the pixel's center. A chunk that is too large is split into two digits,
`low + RADIX * high`. Its segment holds the low digit, and an extra segment holds the high digit.
"""

import functools
from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.views import IterationView
from ulna.codegen.llvm.shuffles import concatenate, reduce_lanes
from ulna.codegen.llvm.target import I16_DOT2
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32, INT8, INT16, INT32, Array

_RADIX_BITS: Final = 4
RADIX: Final = 1 << _RADIX_BITS
"""No digit of a value in -255..255 exceeds this in magnitude."""

CENTER_OFFSET: Final = 0
"""The byte offset, in a record, of the int32 that was subtracted from all channels."""
EXTRA_COUNT_OFFSET: Final = 4
"""The byte offset, in a record, of the int32 count of its extra segments."""
_HEADER_BYTES: Final = 8

INITIAL_SUMS_OFFSET: Final = 0
"""The byte offset, in a segment, of the two int16 values that cancel the weights' offset."""
CHUNK_INDEX_OFFSET: Final = 4
"""The byte offset, in an extra segment, of the int32 index of its chunk."""
VALUES_OFFSET: Final = 8

_MAX_MAGNITUDE: Final = 127
"""Limits each value and the sum of each pair, so that no pair of products saturates."""


class Acc16LhsPacker:
    """Writes the record of a pixel. Its input is int16, with a range of at most 256 values."""

    def __init__(
        self,
        allocator: BufferAllocator,
        channel_count: int,
        chunk_length: int,
        max_square_sums: Array,
        weight_offset: int,
    ) -> None:
        """`max_square_sums` limits, for each chunk, the sum of squares of either half of a lane."""
        self.channel_count = channel_count
        self.chunk_length = chunk_length
        self.chunk_count = len(max_square_sums)
        self.weight_offset = weight_offset
        self._segment_bytes = VALUES_OFFSET + chunk_length
        self.record_bytes = _HEADER_BYTES + 2 * self.chunk_count * self._segment_bytes
        self._vector_length = allocator.target.vector_bytes // INT16.itemsize
        self._limits = IterationView(allocator.get_view(Constant(max_square_sums, INT32)))

    def get_segment(self, record: Pointer, index: Index) -> Pointer:
        """Return segment `index` of `record`. The extra segments start at `chunk_count`."""
        return record + _HEADER_BYTES + index * self._segment_bytes

    def emit_record(self, builder: KernelBuilder, pixel: Pointer, record: Pointer) -> None:
        center = self._emit_mean(builder, pixel)
        (record + CENTER_OFFSET).store(center)
        centers = center.convert(INT16).splat(self._vector_length)
        extra_count = builder.make_variable(builder.make_index(0))
        for channel, count in builder.emit_blocked_loop(self.channel_count, [self.chunk_length]):
            chunk = builder.make_index(channel // self.chunk_length)
            vectors = self._load_chunk(pixel + channel * INT16.itemsize, count, centers)
            segment = self.get_segment(record, chunk)
            self._emit_segment(builder, segment, vectors)
            with builder.emit_if(self._emit_overflow_test(builder, vectors, chunk)):
                high_digits = [x + RADIX // 2 >> _RADIX_BITS for x in vectors]
                pairs = zip(vectors, high_digits, strict=True)
                self._emit_segment(builder, segment, [x - high * RADIX for x, high in pairs])
                extra_segment = self.get_segment(record, extra_count.value + self.chunk_count)
                self._emit_segment(builder, extra_segment, high_digits)
                (extra_segment + CHUNK_INDEX_OFFSET).store(chunk.convert(INT32))
                extra_count.value += 1
        (record + EXTRA_COUNT_OFFSET).store(extra_count.value.convert(INT32))

    def _emit_mean(self, builder: KernelBuilder, pixel: Pointer) -> Value:
        """Return the rounded mean of the pixel's channels, as an int32 scalar."""
        accumulator = builder.make_variable(builder.make_constant(0, INT32, builder.lane_count))
        for channel, count in builder.emit_blocked_loop(self.channel_count, [self._vector_length]):
            x = (pixel + channel * INT16.itemsize).load(INT16, self._vector_length, count)
            accumulator.value = builder.target.accumulate(
                I16_DOT2, accumulator.value, x, x.coerce(1)
            )
        channel_sum = reduce_lanes(accumulator.value, Value.__add__).convert(FLOAT32)
        return builder.target.round(channel_sum * (1 / self.channel_count)).extract_lane(0)

    def _load_chunk(self, pointer: Pointer, channel_count: int, centers: Value) -> list[Value]:
        """Load `channel_count` channels minus `centers`, and pad them to a chunk with zeros."""
        vectors = []
        for start in range(0, channel_count, self._vector_length):
            count = min(channel_count - start, self._vector_length)
            x = (pointer + start * INT16.itemsize).load(INT16, self._vector_length, count)
            vectors.append((x - centers).resize(count).resize(self._vector_length))
        padding_count = self.chunk_length // self._vector_length - len(vectors)
        return vectors + [centers.coerce(0)] * padding_count

    def _emit_segment(
        self, builder: KernelBuilder, segment: Pointer, vectors: Sequence[Value]
    ) -> None:
        (segment + VALUES_OFFSET).store(concatenate(vectors).convert(INT8))
        accumulator = functools.reduce(Value.__add__, vectors)
        products = _multiply_pairs(builder, accumulator, accumulator.coerce(self.weight_offset))
        (segment + INITIAL_SUMS_OFFSET).store(_reduce_to_halves(products).convert(INT16))

    def _emit_overflow_test(
        self, builder: KernelBuilder, vectors: Sequence[Value], chunk: Index
    ) -> Value:
        """Return whether a pair of products might saturate, or a sum might exceed int16."""
        squares = [_multiply_pairs(builder, x, x) for x in vectors]
        square_sums = _reduce_to_halves(functools.reduce(Value.__add__, squares))
        limit = builder.get_row_pointer(self._limits).advance(0, chunk).pointer.load(INT32)
        pair_sums = [_multiply_pairs(builder, x, x.coerce(1)) for x in vectors]
        magnitudes = [
            builder.emit_intrinsic("abs", x, x, "i1 false").bitcast(INT16)
            for x in (*vectors, *pair_sums)
        ]
        # The limit is one below a power of two, so the union of the bits stands for the maximum.
        saturates = functools.reduce(Value.__or__, magnitudes) > _MAX_MAGNITUDE
        return builder.emit_any(saturates) | builder.emit_any(square_sums > limit.splat(2))


def compute_max_square_sums(weights: Array, chunk_length: int) -> Array:
    """Compute the limits for `Acc16LhsPacker` from `[filter, channel]` weights of full chunks.

    By the Cauchy-Schwarz inequality, `sum(x * w)**2 <= sum(x * x) * sum(w * w)`.
    """
    squares = np.square(weights, dtype=INT32).reshape(len(weights), -1, chunk_length // 4, 4)
    lane_sums: Array = np.einsum("fcsi->fci", squares)
    half_sums: Array = lane_sums[..., ::2] + lane_sums[..., 1::2]
    largest: Array = half_sums.max(0).max(1, initial=1)
    return np.iinfo(INT16).max ** 2 // largest


def _multiply_pairs(builder: KernelBuilder, x: Value, y: Value) -> Value:
    """Return the int32 sums of adjacent products of two int16 vectors."""
    zeros = builder.make_constant(0, INT32, builder.lane_count)
    return builder.target.accumulate(I16_DOT2, zeros, x, y)


def _reduce_to_halves(vector: Value) -> Value:
    """Return the sum of the even lanes and that of the odd lanes."""
    while vector.lane_count > 2:
        half = vector.lane_count // 2
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector
