"""Derives the rows of a pipeline's earlier calls from the rows that their consumers read.

In each task, a call computes only the rows that its consumers need next, so intermediate rows stay
in cache and fit a small ring buffer. A task is *warm* if its thread has just run the previous task.
A *cold* task starts earlier, to recompute the rows that the thread's ring buffers lack.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np

from ulna.backends.cpu.runtime.dim_table import divide_up, enumerate_segments, make_int_array
from ulna.backends.cpu.runtime.program import Program, RowMap
from ulna.ir.dims import Dim, DimEvaluator
from ulna.ir.types import INT64, Array

_SAME_ROW: Final = 0
"""The row map index of an edge whose output rows read the input rows with the same index."""


class CallRows(NamedTuple):
    """Arrays with one element per call. A call's work items are consecutive, in task order."""

    row_count: Array
    row_granularity: Array
    first_item: Array
    task_count: Array
    is_parallel: Array


class ItemRows(NamedTuple):
    """Arrays with one element per work item."""

    start: Array
    end: Array
    cold_start: Array
    """The first row of a cold task. No row before it is live, even in a serial pipeline."""


class _Edge(NamedTuple):
    level: int
    """The number of calls after `producer` in its pipeline."""
    producer: int
    consumer: int
    row_map_index: int


class RowDependencies:
    """The reads between the calls of each pipeline, which are resolved level by level."""

    def __init__(self, program: Program) -> None:
        self._row_maps: dict[tuple[RowMap, Dim], int] = {}
        """The index of each row map with its consumer's row count, after `_SAME_ROW`."""
        edges = sorted(self._find_edges(program))
        self._producers = make_int_array(edge.producer for edge in edges)
        self._consumers = make_int_array(edge.consumer for edge in edges)
        self._row_map_indices = make_int_array(edge.row_map_index for edge in edges)
        levels = make_int_array(edge.level for edge in edges)
        self._level_starts: Array = np.flatnonzero(np.diff(levels, prepend=0))
        self.has_consumer: Array = np.zeros(len(program.calls), bool)
        self.has_consumer[self._producers] = True

    def _find_edges(self, program: Program) -> set[_Edge]:
        edges = set()
        for pipeline in program.pipelines:
            # An earlier call that reads the same concatenation reads a different slice of it.
            earlier_writers: dict[int, list[int]] = defaultdict(list)
            for consumer in range(pipeline.first, pipeline.last + 1):
                call = program.calls[consumer]
                for buffer, row_map in call.reads:
                    for producer in earlier_writers[buffer]:
                        index = _SAME_ROW
                        if row_map is not None:
                            key = row_map, call.rows
                            index = self._row_maps.setdefault(key, len(self._row_maps) + 1)
                        edges.add(_Edge(pipeline.last - producer, producer, consumer, index))
                for buffer in call.writes:
                    earlier_writers[buffer].append(consumer)
        return edges

    def propagate_rows(self, calls: CallRows, min_ends: Array, evaluator: DimEvaluator) -> ItemRows:
        """Return the rows of all work items, given the row that each must at least reach."""
        edge_starts, edges, tasks = enumerate_segments(calls.task_count[self._producers])
        producers: Array = self._producers[edges]
        producer_items: Array = calls.first_item[producers] + tasks
        consumer_items: Array = calls.first_item[self._consumers][edges] + tasks
        lookup = self._build_lookup(self._row_map_indices[edges], evaluator)
        boundaries = [*edge_starts[self._level_starts].tolist(), len(edges)]
        levels = [slice(start, end) for start, end in pairwise(boundaries)]

        ends = min_ends.copy()
        granularities: Array = calls.row_granularity[producers]
        row_counts: Array = calls.row_count[producers]
        for level in levels:
            rows = lookup.map_rows(lookup.ends, level, ends[consumer_items[level]])
            rows = divide_up(rows, granularities[level]) * granularities[level]
            np.maximum.at(ends, producer_items[level], np.minimum(rows, row_counts[level]))

        starts: Array = np.empty_like(ends)
        starts[1:] = ends[:-1]
        starts[calls.first_item] = 0
        cold_starts = starts.copy()
        # Only the first task of a serial pipeline is cold, so its ring buffers can be smaller.
        is_parallel: Array = calls.is_parallel[producers]
        warm_rows: Array = starts[consumer_items]
        for level in levels:
            cold_rows: Array = cold_starts[consumer_items[level]]
            rows = np.where(is_parallel[level], cold_rows, warm_rows[level])
            rows = lookup.map_rows(lookup.starts, level, rows)
            np.minimum.at(cold_starts, producer_items[level], rows)
        return ItemRows(starts, ends, cold_starts)

    def _build_lookup(self, row_map_indices: Array, evaluator: DimEvaluator) -> _RowLookup:
        tables: list[Array] = [np.zeros((2, 1), INT64)]
        for row_map, row_count in self._row_maps:
            tables.append(_tabulate_input_rows(row_map, evaluator(row_count), evaluator))
        lengths = make_int_array(table.shape[1] for table in tables)
        offsets: Array = lengths.cumsum() - lengths
        starts, ends = np.concatenate(tables, axis=1)
        return _RowLookup(starts, ends, offsets[row_map_indices], row_map_indices != _SAME_ROW)


class _RowLookup(NamedTuple):
    """The concatenated tables of all row maps, and each edge's offset in them."""

    starts: Array
    ends: Array
    offsets: Array
    is_mapped: Array

    def map_rows(self, table: Array, level: slice, output_rows: Array) -> Array:
        """Look up the `output_rows` of the edges of `level` in `table`, if they have a row map."""
        input_rows: Array = table.take(self.offsets[level] + output_rows, mode="clip")
        return np.where(self.is_mapped[level], input_rows, output_rows)


def _tabulate_input_rows(row_map: RowMap, row_count: int, evaluator: DimEvaluator) -> Array:
    """Extend `row_map` from one image to all `row_count` output rows of the batch.

    Output rows `start` to `end` read the input rows `table[0, start]` to `table[1, end]`.
    """
    table: Array = np.zeros((2, row_count + 1), INT64)
    if row_count:
        starts, ends = row_map.compute_input_rows(evaluator)
        height = evaluator(row_map.height)
        image_count = row_count // len(starts)
        if image_count > 1:
            image_offsets: Array = np.arange(image_count)[:, None] * height
            starts = (image_offsets + starts).ravel()
            ends = (image_offsets + ends).ravel()
        table[0, :-1] = starts
        table[0, -1] = image_count * height
        table[1, 1:] = ends
    return table
