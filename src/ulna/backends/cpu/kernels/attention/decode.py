"""Attention for a few queries, with the channels of a key or a value in the vector lanes.

Keys and values are read where they are. Each block of them comes from memory once, and then serves
all the queries, and all the heads of its group, from the first-level cache.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ulna.backends.cpu.kernels.attention import softmax
from ulna.backends.cpu.kernels.attention.operands import (
    FLOAT_BYTES,
    AttentionOperands,
    Head,
    WorkspaceAllocator,
    emit_row_loads,
    get_matrix_pointer,
    load_broadcast,
    load_columns,
    load_vector,
    make_floats,
    round_up,
)
from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.codegen.llvm.shuffles import reduce_lanes
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.platform.memory import CACHE_LINE_BYTES

_MAX_KEY_BLOCK: Final = 128
_VALUE_VECTOR_COUNT: Final = 8
"""The number of accumulators for the weighted sum of the values."""
_CHANNEL_UNROLL: Final = 2


class DecodeLayout:
    """The byte offsets of the arrays in the workspace, for up to `max_query_count` queries."""

    def __init__(self, target: Target, operands: AttentionOperands, max_query_count: int) -> None:
        lane_count = target.lane_count
        row_bytes = max(operands.head_size, operands.value_size) * FLOAT_BYTES
        cached_row_count = max(target.l1_bytes // 2 // row_bytes, 1)
        self.key_block = round_up(min(cached_row_count, _MAX_KEY_BLOCK), lane_count)
        state = WorkspaceAllocator()
        self.scores = state.allocate_array(self.key_block + lane_count)
        self.correction = state.allocate_array(lane_count)
        self.query = state.allocate_array(round_up(operands.head_size, lane_count))
        self.accumulators = state.allocate_array(round_up(operands.value_size, lane_count))
        self.maximum = state.allocate_array(lane_count)
        self.denominators = state.allocate_array(lane_count)
        self.state_bytes = state.byte_count
        self.workspace_bytes = max_query_count * operands.group_size * self.state_bytes


class _Query(NamedTuple):
    head: Head
    position: Index
    state: Pointer
    """The query's part of the workspace."""
    scores: Pointer


class DecodeEmitter:
    """Emits all queries of `head_count` heads from `first_head`, which share one key head."""

    def __init__(
        self,
        builder: KernelBuilder,
        operands: AttentionOperands,
        layout: DecodeLayout,
        first_head: Head,
        head_count: Index,
    ) -> None:
        self._builder = builder
        self._operands = operands
        self._layout = layout
        self._first_head = first_head
        self._head_count = head_count
        key_head = operands.get_key_head(first_head)
        self._keys = get_matrix_pointer(builder, operands.key, key_head)
        self._values = get_matrix_pointer(builder, operands.value, key_head)

    def emit_heads(self) -> None:
        builder = self._builder
        layout = self._layout
        key_start, key_end = self._initialize_queries()
        for origin in builder.emit_for(key_start, key_end, layout.key_block):
            for query, first_key, key_count in self._emit_reader_loop(origin):
                self._compute_scores(query, first_key, key_count)
                self._convert_scores_to_terms(query, key_count)
            for query, first_key, key_count in self._emit_reader_loop(origin):
                self._accumulate_values(query, first_key, key_count)
        for query in self._emit_query_loop():
            denominator = reduce_lanes(
                load_vector(query.state + layout.denominators), Value.__add__
            )
            accumulators = query.state + layout.accumulators
            self._operands.store_result(
                builder, query.head, query.position, accumulators, denominator
            )

    def _emit_query_loop(self) -> Iterator[_Query]:
        builder = self._builder
        layout = self._layout
        batch, first_head = self._first_head
        for position in builder.emit_for(0, builder.load_dim(self._operands.query.shape[2])):
            for offset in builder.emit_for(0, self._head_count):
                index = position * self._operands.group_size + offset
                state = builder.scratch + index * layout.state_bytes
                yield _Query(
                    Head(batch, first_head + offset), position, state, state + layout.scores
                )

    def _emit_reader_loop(self, origin: Index) -> Iterator[tuple[_Query, Index, Value]]:
        """Yield each query that reads the block at `origin`, its first key and its key count."""
        builder = self._builder
        for query in self._emit_query_loop():
            start, end = self._load_key_range(query)
            start = builder.emit_max(start, origin)
            end = builder.emit_min(end, origin + self._layout.key_block)
            key_count = builder.make_index(end - start)
            with builder.emit_if(key_count > 0):
                yield query, start, key_count

    def _load_key_range(self, query: _Query) -> tuple[Index, Index]:
        return self._operands.load_key_range(self._builder, query.head.batch, query.position)

    def _initialize_queries(self) -> tuple[Value, Value]:
        """Scale the queries and reset the sums. Return the range of keys that any query reads."""
        builder = self._builder
        operands = self._operands
        layout = self._layout
        key_start = builder.make_variable(builder.make_index(2**31))
        key_end = builder.make_variable(builder.make_index(0))
        query_scale = softmax.get_query_scale(operands.op)
        zeros = make_floats(builder, 0)
        for query in self._emit_query_loop():
            row = get_matrix_pointer(builder, operands.query, query.head).advance(query.position)
            for offset, vector in emit_row_loads(builder, row, operands.head_size):
                (query.state + layout.query + offset).store(vector * query_scale)
            for channel in builder.emit_for(0, operands.value_size, builder.lane_count):
                (query.state + layout.accumulators + channel * FLOAT_BYTES).store(zeros)
            (query.state + layout.maximum).store(make_floats(builder, softmax.INITIAL_MAXIMUM))
            (query.state + layout.denominators).store(zeros)
            start, end = self._load_key_range(query)
            key_start.value = builder.math.minimum(key_start.value, start)
            key_end.value = builder.math.maximum(key_end.value, end)
        return key_start.value, key_end.value

    def _compute_scores(self, query: _Query, first_key: Index, key_count: Value) -> None:
        """Store the scores of `key_count` keys, followed by a vector of -inf."""
        builder = self._builder
        op = self._operands.op
        value_size = self._operands.value_size
        for offset, count in builder.emit_exact_blocked_loop(0, key_count, builder.lane_count):
            key = first_key + offset
            for row in range(count):
                self._prefetch_row(query, self._values.advance(key).advance(row), value_size)
            scores = softmax.apply_softcap(builder, op, self._multiply_keys(query, key, count))
            for view in self._operands.modifiers:
                source = get_matrix_pointer(builder, view, query.head).advance(query.position, key)
                scores = softmax.apply_modifier(op, scores, load_columns(source, count))
            (query.scores + offset * FLOAT_BYTES).store(scores)
        (query.scores + key_count * FLOAT_BYTES).store(make_floats(builder, -math.inf))

    def _multiply_keys(self, query: _Query, first_key: Index, key_count: int) -> Value:
        """Return the dot products of `query` with `key_count` keys, one in each lane."""
        builder = self._builder
        lane_count = builder.lane_count
        accumulators = [builder.make_variable(make_floats(builder, 0)) for _ in range(key_count)]
        block_sizes = [_CHANNEL_UNROLL * lane_count]
        for channel, count in builder.emit_blocked_loop(self._operands.head_size, block_sizes):
            for offset in range(0, count, lane_count):
                column = channel + offset
                query_vector = load_vector(query.state + self._layout.query + column * FLOAT_BYTES)
                width = min(count - offset, lane_count)
                lane_maps = map_lanes_per_pixel(key_count, width, lane_count)
                key_vectors = self._keys.advance(first_key, column).load(lane_maps)
                for accumulator, key_vector in zip(accumulators, key_vectors, strict=True):
                    updated = builder.math.multiply_add(query_vector, key_vector, accumulator.value)
                    if width < lane_count:  # The lanes past `width` are undefined.
                        lanes = [lane + lane_count * (lane >= width) for lane in range(lane_count)]
                        updated = updated.shuffle(lanes, accumulator.value)
                    accumulator.value = updated
        return _sum_each_vector([accumulator.value for accumulator in accumulators])

    def _convert_scores_to_terms(self, query: _Query, key_count: Value) -> None:
        """Update the maximum and the denominators, and store the earlier sums' correction."""
        builder = self._builder
        maximum_pointer = query.state + self._layout.maximum
        denominators_pointer = query.state + self._layout.denominators
        old_maximum = load_vector(maximum_pointer)
        maximums = builder.make_variable(old_maximum)
        for key in builder.emit_for(0, key_count, builder.lane_count):
            scores = load_vector(query.scores + key * FLOAT_BYTES)
            maximums.value = softmax.update_maximum(maximums.value, scores)
        maximum = reduce_lanes(maximums.value, softmax.update_maximum)
        maximum_pointer.store(maximum)
        correction = softmax.compute_term(builder, old_maximum, maximum)
        denominators = builder.make_variable(load_vector(denominators_pointer) * correction)
        for key in builder.emit_for(0, key_count, builder.lane_count):
            pointer = query.scores + key * FLOAT_BYTES
            terms = softmax.compute_term(builder, load_vector(pointer), maximum)
            pointer.store(terms)
            denominators.value += terms
        denominators_pointer.store(denominators.value)
        (query.state + self._layout.correction).store(correction)

    def _accumulate_values(self, query: _Query, first_key: Index, key_count: Value) -> None:
        builder = self._builder
        correction = load_vector(query.state + self._layout.correction)
        lane_count = builder.lane_count
        block_sizes = [_VALUE_VECTOR_COUNT * lane_count]
        for channel, count in builder.emit_blocked_loop(self._operands.value_size, block_sizes):
            lane_maps = map_lanes_per_pixel(1, count, lane_count)
            row = query.state + self._layout.accumulators + channel * FLOAT_BYTES
            pointers = [row + column * FLOAT_BYTES for column in range(0, count, lane_count)]
            accumulators = [
                builder.make_variable(load_vector(pointer) * correction) for pointer in pointers
            ]
            for offset in builder.emit_for(0, key_count):
                key = first_key + offset
                next_keys = self._keys.advance(key + self._layout.key_block, channel)
                self._prefetch_row(query, next_keys, count)
                term = load_broadcast(query.scores + offset * FLOAT_BYTES)
                vectors = self._values.advance(key, channel).load(lane_maps)
                for accumulator, vector in zip(accumulators, vectors, strict=True):
                    accumulator.value = builder.math.multiply_add(term, vector, accumulator.value)
            for pointer, accumulator in zip(pointers, accumulators, strict=True):
                pointer.store(accumulator.value)

    def _prefetch_row(self, query: _Query, row: StridedPointer, channel_count: int) -> None:
        """Prefetch a part of `row`. The heads of a group divide it, to keep the memory busy."""
        line_count = math.ceil(channel_count * row.storage_dtype.itemsize / CACHE_LINE_BYTES)
        lines_per_head = math.ceil(line_count / self._operands.group_size)
        first_line = (query.head.head - self._first_head.head) * lines_per_head
        pointer = row.pointer + first_line * CACHE_LINE_BYTES
        for line in range(lines_per_head):
            (pointer + line * CACHE_LINE_BYTES).prefetch(level=2)


def _sum_each_vector(vectors: Sequence[Value]) -> Value:
    """Return the sum of vector `n` in lane `n`. There is one vector, or one for each lane."""
    if len(vectors) == 1:
        return reduce_lanes(vectors[0], Value.__add__)
    lane_count = len(vectors)
    distance = 1
    while len(vectors) > 1:
        # Lanes with the bit `distance` clear keep the left vector's sums, and the others the right.
        kept = [lane + lane_count * bool(lane & distance) for lane in range(lane_count)]
        partners = [source ^ distance for source in kept]
        vectors = [
            left.shuffle(kept, right) + left.shuffle(partners, right)
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        distance *= 2
    return vectors[0]
