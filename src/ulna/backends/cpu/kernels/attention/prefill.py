"""Attention for many queries, with one query in each vector lane.

The softmax then needs no reduction across lanes, and keys and values are read by broadcasts, so
they need no transposition and no particular head size. A block of queries is transposed into the
workspace as tiles. Each block of keys and values is packed once, and multiplied by all the tiles.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Final, NamedTuple

from ulna.backends.cpu.kernels.attention import softmax
from ulna.backends.cpu.kernels.attention.operands import (
    FLOAT_BYTES,
    AttentionOperands,
    Head,
    emit_row_loads,
    get_matrix_pointer,
    load_broadcast,
    load_columns,
    load_vector,
    make_floats,
)
from ulna.backends.cpu.kernels.attention.prefetch import Prefetcher
from ulna.backends.cpu.kernels.attention.prefill_layout import KEY_BLOCK, PrefillLayout
from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer
from ulna.backends.cpu.kernels.views import View
from ulna.codegen.llvm.shuffles import reduce_lanes, transpose_vectors
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64

_K_UNROLL: Final = 4


class _Tile(NamedTuple):
    tile_index: Index
    first_query: Index
    state: Pointer
    """The tile's part of the workspace."""


class _KeyRange(NamedTuple):
    """The keys `origin + start` to `origin + end`, of the packed block that begins at `origin`."""

    origin: Value
    start: Index
    end: Index


class _PackedMatrix(NamedTuple):
    """Some keys, or some channels of the values, as the left operand of the microkernel."""

    pointer: Pointer
    row_count: int
    row_bytes: int
    column_bytes: int


class PrefillEmitter:
    """Emits the attention of one `head` for the block of queries that begins at `first_query`."""

    def __init__(
        self,
        builder: KernelBuilder,
        operands: AttentionOperands,
        layout: PrefillLayout,
        head: Head,
        first_query: Index,
    ) -> None:
        self._builder = builder
        self._operands = operands
        self._layout = layout
        self._head = head
        self._first_query = first_query
        query_count = builder.load_dim(operands.query.shape[2])
        self._end_query = builder.emit_min(first_query + layout.block_queries, query_count)
        self._scores = builder.scratch + layout.scores
        self._vector_offsets = range(0, layout.row_bytes, builder.target.vector_bytes)

    def emit_block(self) -> None:
        builder = self._builder
        operands = self._operands
        layout = self._layout
        key_start, key_end = self._initialize_tiles()
        for index in builder.emit_for(key_start, key_end, KEY_BLOCK):
            origin = builder.make_index(index)
            key_count = builder.emit_min(key_end - origin, KEY_BLOCK)
            block = _KeyRange(origin, 0, key_count)
            self._pack_rows(operands.key, block, layout.keys, layout.key_row_bytes)
            self._pack_rows(operands.value, block, layout.values, layout.value_row_bytes)
            prefetcher = Prefetcher(builder, operands, self._head, origin, key_end)
            for tile in self._emit_tile_loop():
                self._update_tile(tile, block, prefetcher)
        for tile in self._emit_tile_loop():
            self._store_tile(tile)

    def _emit_tile_loop(self) -> Iterator[_Tile]:
        layout = self._layout
        query_count = self._end_query - self._first_query
        for offset in self._builder.emit_for(0, query_count, layout.tile_queries):
            index = offset // layout.tile_queries
            state = self._builder.scratch + layout.tiles + index * layout.tile_bytes
            yield _Tile(index, self._first_query + offset, state)

    def _initialize_tiles(self) -> tuple[Value, Value]:
        """Pack the queries and reset the sums. Return the range of keys that any query reads."""
        builder = self._builder
        operands = self._operands
        layout = self._layout
        block_start = builder.make_variable(builder.make_index(2**31))
        block_end = builder.make_variable(builder.make_index(0))
        query_scale = softmax.get_query_scale(operands.op)
        queries = get_matrix_pointer(builder, operands.query, self._head)
        for tile in self._emit_tile_loop():
            for offset, vector in self._emit_transposed_loads(queries, tile, 0, operands.head_size):
                (tile.state + layout.queries + offset).store(vector * query_scale)
            for row in builder.emit_for(0, operands.value_size):
                self._fill_row(tile.state + layout.accumulators + row * layout.row_bytes, 0)
            self._fill_row(tile.state + layout.maximums, softmax.INITIAL_MAXIMUM)
            self._fill_row(tile.state + layout.denominators, 0)
            for lane in builder.emit_for(0, layout.tile_queries):
                query = builder.emit_min(tile.first_query + lane, self._end_query - 1)
                start, end = operands.load_key_range(builder, self._head.batch, query)
                for offset, bound in (layout.key_starts, start), (layout.key_ends, end):
                    pointer = tile.state + offset + lane * INT32.itemsize
                    pointer.store(builder.make_index(bound).convert(INT32))
                block_start.value = builder.math.minimum(block_start.value, start)
                block_end.value = builder.math.maximum(block_end.value, end)
        return block_start.value, block_end.value

    def _pack_rows(self, view: View, keys: _KeyRange, offset: int, row_bytes: int) -> None:
        """Copy the rows `keys` of `view` to `offset` in the workspace."""
        builder = self._builder
        size = view.shape[3]
        assert isinstance(size, int)
        rows = get_matrix_pointer(builder, view, self._operands.get_key_head(self._head))
        for row in builder.emit_for(keys.start, keys.end):
            packed_row = builder.scratch + offset + row * row_bytes
            source = rows.advance(keys.origin + row)
            for column_offset, vector in emit_row_loads(builder, source, size):
                (packed_row + column_offset).store(vector)

    def _update_tile(self, tile: _Tile, block: _KeyRange, prefetcher: Prefetcher) -> None:
        """Add the keys of `block` to the sums of `tile`, skipping those that no query reads."""
        builder = self._builder
        layout = self._layout
        starts = self._load_bounds(tile.state + layout.key_starts, block.origin)
        ends = self._load_bounds(tile.state + layout.key_ends, block.origin)
        start = builder.math.maximum(_reduce_bounds(starts, builder.math.minimum), block.start)
        end = builder.math.minimum(_reduce_bounds(ends, builder.math.maximum), block.end)
        with builder.emit_if(start < end):
            keys = _KeyRange(block.origin, start, end)
            self._compute_scores(tile, keys, prefetcher)
            self._transform_scores(tile, keys)
            if self._operands.key_start.shape[2] != 1 or self._operands.key_end.shape[2] != 1:
                self._mask_scores(keys, starts, ends)
            self._convert_scores_to_terms(tile, keys)
            self._accumulate_values(tile, keys)

    def _compute_scores(self, tile: _Tile, keys: _KeyRange, prefetcher: Prefetcher) -> None:
        layout = self._layout
        for key in self._builder.emit_for(keys.start, keys.end, layout.microkernel_rows):
            prefetcher.prefetch_rows(tile.tile_index, key, layout.microkernel_rows)
            first_row = self._builder.scratch + layout.keys + key * layout.key_row_bytes
            lhs = _PackedMatrix(
                first_row, layout.microkernel_rows, layout.key_row_bytes, FLOAT_BYTES
            )
            queries = tile.state + layout.queries
            products = self._multiply_tile(lhs, queries, self._operands.head_size)
            for offset, product in products.items():
                (self._scores + key * layout.row_bytes + offset).store(product)

    def _transform_scores(self, tile: _Tile, keys: _KeyRange) -> None:
        """Apply the soft cap and the modifiers."""
        builder = self._builder
        op = self._operands.op
        if op.softcap:
            for _, pointers in self._emit_score_loop(keys):
                for pointer in pointers:
                    pointer.store(softmax.apply_softcap(builder, op, load_vector(pointer)))
        for view in self._operands.modifiers:
            source = get_matrix_pointer(builder, view, self._head).advance(0, keys.origin)
            if view.shape[2] == 1 or view.strides[2] == 0:
                for key, pointers in self._emit_score_loop(keys):
                    modifier = load_columns(source.advance(0, key), 1)
                    for pointer in pointers:
                        pointer.store(softmax.apply_modifier(op, load_vector(pointer), modifier))
                continue
            for offset, vector in self._emit_transposed_loads(source, tile, keys.start, keys.end):
                pointer = self._scores + offset
                modifier = vector != 0 if view.dtype == BOOL else vector
                pointer.store(softmax.apply_modifier(op, load_vector(pointer), modifier))

    def _mask_scores(self, keys: _KeyRange, starts: Sequence[Value], ends: Sequence[Value]) -> None:
        """Set the scores outside each query's range of keys to -inf."""
        builder = self._builder
        has_late_start = _reduce_bounds(starts, builder.math.maximum) > keys.start
        has_early_end = _reduce_bounds(ends, builder.math.minimum) < keys.end
        with builder.emit_if(has_late_start | has_early_end):
            for key, pointers in self._emit_score_loop(keys):
                key_vector = builder.make_index(key).convert(INT32).splat(builder.lane_count)
                for pointer, start, end in zip(pointers, starts, ends, strict=True):
                    is_in_range = (key_vector >= start) & (key_vector < end)
                    pointer.store(is_in_range.select(load_vector(pointer), -math.inf))

    def _convert_scores_to_terms(self, tile: _Tile, keys: _KeyRange) -> None:
        """Update the maximums and the denominators, and store the earlier sums' corrections."""
        builder = self._builder
        layout = self._layout
        old_maximums = self._load_row(tile.state + layout.maximums)
        maximums = [builder.make_variable(maximum) for maximum in old_maximums]
        for _, pointers in self._emit_score_loop(keys):
            for pointer, maximum in zip(pointers, maximums, strict=True):
                maximum.value = softmax.update_maximum(maximum.value, load_vector(pointer))
        denominators = [builder.make_variable(make_floats(builder, 0)) for _ in maximums]
        for _, pointers in self._emit_score_loop(keys):
            for pointer, maximum, denominator in zip(pointers, maximums, denominators, strict=True):
                term = softmax.compute_term(builder, load_vector(pointer), maximum.value)
                pointer.store(term)
                denominator.value += term
        for index, offset in enumerate(self._vector_offsets):
            correction = softmax.compute_term(builder, old_maximums[index], maximums[index].value)
            (builder.scratch + layout.corrections + offset).store(correction)
            (tile.state + layout.maximums + offset).store(maximums[index].value)
            self._correct_and_add(
                tile.state + layout.denominators, offset, denominators[index].value
            )

    def _accumulate_values(self, tile: _Tile, keys: _KeyRange) -> None:
        builder = self._builder
        layout = self._layout
        values = builder.scratch + layout.values + keys.start * layout.value_row_bytes
        terms = self._scores + keys.start * layout.row_bytes
        key_count = keys.end - keys.start
        value_size = self._operands.value_size
        for channel, count in builder.emit_blocked_loop(value_size, [layout.microkernel_rows]):
            first_column = values + channel * FLOAT_BYTES
            lhs = _PackedMatrix(first_column, count, FLOAT_BYTES, layout.value_row_bytes)
            products = self._multiply_tile(lhs, terms, key_count)
            accumulators = tile.state + layout.accumulators + channel * layout.row_bytes
            for offset, product in products.items():
                self._correct_and_add(accumulators, offset, product)

    def _correct_and_add(self, rows: Pointer, offset: int, addend: Value) -> None:
        """Rescale the sums at `offset` in `rows` to the new maximums, and add `addend`."""
        builder = self._builder
        corrections = builder.scratch + self._layout.corrections
        correction = load_vector(corrections + offset % self._layout.row_bytes)
        pointer = rows + offset
        pointer.store(builder.math.multiply_add(load_vector(pointer), correction, addend))

    def _multiply_tile(self, lhs: _PackedMatrix, rhs: Pointer, k_size: Index) -> dict[int, Value]:
        """Multiply `lhs` by `k_size` tile rows at `rhs`. Return vectors by byte offset."""
        builder = self._builder
        row_bytes = self._layout.row_bytes
        accumulators = {
            row * row_bytes + offset: builder.make_variable(make_floats(builder, 0))
            for row in range(lhs.row_count)
            for offset in self._vector_offsets
        }
        for first_k, step_count in builder.emit_exact_blocked_loop(0, k_size, _K_UNROLL):
            lhs_columns = lhs.pointer + first_k * lhs.column_bytes
            rhs_rows = rhs + first_k * row_bytes
            for step in range(step_count):
                rhs_vectors = self._load_row(rhs_rows + step * row_bytes)
                for row in range(lhs.row_count):
                    lhs_offset = row * lhs.row_bytes + step * lhs.column_bytes
                    lhs_value = load_broadcast(lhs_columns + lhs_offset)
                    for offset, rhs_vector in zip(self._vector_offsets, rhs_vectors, strict=True):
                        accumulator = accumulators[row * row_bytes + offset]
                        accumulator.value = builder.math.multiply_add(
                            lhs_value, rhs_vector, accumulator.value
                        )
        return {offset: accumulator.value for offset, accumulator in accumulators.items()}

    def _store_tile(self, tile: _Tile) -> None:
        """Transpose the sums to one row per query, in the packed values' memory, and store them."""
        builder = self._builder
        layout = self._layout
        lane_count = builder.lane_count
        results = builder.scratch + layout.values
        for lane in builder.emit_for(0, layout.tile_queries, lane_count):
            for channel in builder.emit_for(0, self._operands.value_size, lane_count):
                source = tile.state + layout.accumulators + channel * layout.row_bytes
                source += lane * FLOAT_BYTES
                rows = [load_vector(source + row * layout.row_bytes) for row in range(lane_count)]
                destination = results + lane * layout.value_row_bytes + channel * FLOAT_BYTES
                for row, vector in enumerate(transpose_vectors(rows)):
                    (destination + row * layout.value_row_bytes).store(vector)
        query_count = builder.emit_min(self._end_query - tile.first_query, layout.tile_queries)
        for lane in builder.emit_for(0, query_count):
            denominator = load_broadcast(tile.state + layout.denominators + lane * FLOAT_BYTES)
            row_pointer = results + lane * layout.value_row_bytes
            query = tile.first_query + lane
            self._operands.store_result(builder, self._head, query, row_pointer, denominator)

    def _emit_transposed_loads(
        self, matrix: StridedPointer, tile: _Tile, start: Index, end: Index
    ) -> Iterator[tuple[Index, Value]]:
        """Load the columns `start` to `end` of the tile's rows of `matrix`, as float32.

        Yield each vector of queries with its byte offset in an array of one tile row per column.
        Lanes past the last query repeat it.
        """
        builder = self._builder
        lane_count = builder.lane_count
        for first_lane in builder.emit_for(0, self._layout.tile_queries, lane_count):
            first_query = tile.first_query + first_lane
            rows = [
                matrix.advance(builder.emit_min(first_query + lane, self._end_query - 1))
                for lane in range(lane_count)
            ]
            for column, count in builder.emit_exact_blocked_loop(start, end, lane_count):
                vectors = [load_columns(row.advance(0, column), count) for row in rows]
                vectors = [vector.convert(FLOAT32) for vector in vectors]
                offset = column * self._layout.row_bytes + first_lane * FLOAT_BYTES
                for index, vector in enumerate(transpose_vectors(vectors)[:count]):
                    yield offset + index * self._layout.row_bytes, vector

    def _emit_score_loop(self, keys: _KeyRange) -> Iterator[tuple[Index, list[Pointer]]]:
        """Emit a loop over `keys`. Yield each one, and a pointer to each vector of its scores."""
        for key in self._builder.emit_for(keys.start, keys.end):
            row = self._scores + key * self._layout.row_bytes
            yield key, [row + offset for offset in self._vector_offsets]

    def _load_bounds(self, row: Pointer, origin: Value) -> list[Value]:
        """Load a tile row of key indices, relative to `origin`."""
        origin_vector = origin.convert(INT32).splat(self._builder.lane_count)
        return [vector.bitcast(INT32) - origin_vector for vector in self._load_row(row)]

    def _load_row(self, row: Pointer) -> list[Value]:
        return [load_vector(row + offset) for offset in self._vector_offsets]

    def _fill_row(self, row: Pointer, value: float) -> None:
        for offset in self._vector_offsets:
            (row + offset).store(make_floats(self._builder, value))


def _reduce_bounds(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    return reduce_lanes(reduce(combine, vectors), combine).extract_lane(0).convert(INT64)
