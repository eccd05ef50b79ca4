"""Addresses the operands and the result of one attention node in generated code."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from ulna.backends.cpu.kernels.base import Kernel, KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import View
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.types import FLOAT32
from ulna.ops.attention import Attention, get_group_size
from ulna.platform.memory import CACHE_LINE_BYTES

FLOAT_BYTES: Final = FLOAT32.itemsize
_COPY_UNROLL: Final = 8


class Head(NamedTuple):
    """One head of one batch item."""

    batch: Index
    head: Index


@dataclass(frozen=True)
class AttentionOperands:
    """The views of the operands of `op`. `kernel` stores the result, through its epilogue."""

    op: Attention
    kernel: Kernel
    query: View
    key: View
    value: View
    key_start: View
    key_end: View
    modifiers: Sequence[View]

    @property
    def head_size(self) -> int:
        return get_size_hint(self.query.shape[3])

    @property
    def value_size(self) -> int:
        return get_size_hint(self.value.shape[3])

    @property
    def group_size(self) -> int:
        return get_size_hint(get_group_size(self.query.type, self.key.type))

    def get_key_head(self, query_head: Head) -> Head:
        return Head(query_head.batch, query_head.head // self.group_size)

    def load_key_range(
        self, builder: KernelBuilder, batch: Index, query: Index
    ) -> tuple[Index, Index]:
        """Load the start and the end of the keys of `query`, clamped to the keys that exist."""
        key_count = builder.load_dim(self.key.shape[2])

        def load_bound(view: View) -> Index:
            bound = get_matrix_pointer(builder, view, Head(batch, 0)).advance(query).pointer.load()
            return builder.emit_min(builder.emit_max(bound, 0), key_count)

        return load_bound(self.key_start), load_bound(self.key_end)

    def store_result(
        self,
        builder: KernelBuilder,
        head: Head,
        query: Index,
        accumulators: Pointer,
        denominator: Value,
    ) -> None:
        """Store the floats at `accumulators`, divided by the softmax's `denominator`."""
        row = builder.emit_mul(head.batch, builder.load_dim(self.query.shape[2])) + query
        epilogue = self.kernel.make_epilogue(builder, row).advance(head.head)
        key_count = builder.load_dim(self.key.shape[2])
        if isinstance(key_count, Value):  # Without any keys the result is an empty sum, not NaN.
            denominator = (key_count == 0).select(1, denominator)
        reciprocal = 1 / denominator
        for channel, count in builder.emit_blocked_loop(self.value_size, [builder.lane_count]):
            result = load_vector(accumulators + channel * FLOAT_BYTES) * reciprocal
            if self.op.zero_rows == "masked":
                result = (denominator == 0).select(0, result)
            elif self.op.zero_rows == "undefined":
                result = (denominator > 0).select(result, 0)
            lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
            epilogue.advance(0, channel).store(lane_maps, [result])


class WorkspaceAllocator:
    """Assigns byte offsets in the workspace to arrays of 32-bit elements."""

    def __init__(self) -> None:
        self.byte_count = 0

    def allocate_array(self, element_count: int) -> int:
        offset = self.byte_count
        self.byte_count += round_up(element_count * FLOAT_BYTES, CACHE_LINE_BYTES)
        return offset


def get_matrix_pointer(builder: KernelBuilder, view: View, head: Head) -> StridedPointer:
    """Return a pointer to the matrix of `head` in a `view` of rank 4. Axes of size 1 broadcast."""
    batch_stride, head_stride, row_stride, column_stride = (
        builder.load_dim(stride) for stride in view.broadcast(view.shape).strides
    )
    offset = builder.emit_mul(head.batch, batch_stride) + builder.emit_mul(head.head, head_stride)
    pointer = builder.get_pointer(view) + offset * view.storage_format.dtype.itemsize
    return StridedPointer(pointer, view.dtype, view.storage_format, row_stride, column_stride)


def load_columns(source: StridedPointer, count: int) -> Value:
    """Load the next `count` elements of a row into the first lanes of a vector."""
    (vector,) = source.load(map_lanes_per_pixel(1, count, source.pointer.builder.lane_count))
    return vector


def emit_row_loads(
    builder: KernelBuilder, source: StridedPointer, size: int
) -> Iterator[tuple[Index, Value]]:
    """Emit a loop over a row of `size` elements. Yield each vector and its byte offset."""
    lane_count = builder.lane_count
    for start, count in builder.emit_blocked_loop(size, [_COPY_UNROLL * lane_count]):
        vectors = source.advance(0, start).load(map_lanes_per_pixel(1, count, lane_count))
        for index, vector in enumerate(vectors):
            yield start * FLOAT_BYTES + index * lane_count * FLOAT_BYTES, vector


def load_vector(pointer: Pointer) -> Value:
    return pointer.load(FLOAT32, pointer.builder.lane_count)


def load_broadcast(pointer: Pointer) -> Value:
    return pointer.load(FLOAT32).splat(pointer.builder.lane_count)


def make_floats(builder: KernelBuilder, value: float) -> Value:
    return builder.make_constant(value, FLOAT32, builder.lane_count)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
