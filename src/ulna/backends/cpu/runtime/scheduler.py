"""Schedules a program at concrete dimensions: its tasks, their work items, and the ring buffers.

The constructor tabulates what no dimension changes. Scheduling then takes a fixed number of array
operations per level of the deepest pipeline, however many calls the program has.
"""

import enum
import math
from typing import Final, NamedTuple

import numpy as np

from ulna.backends.cpu.runtime import work_partition
from ulna.backends.cpu.runtime.dim_table import (
    DimTable,
    divide_up,
    enumerate_segments,
    make_int_array,
)
from ulna.backends.cpu.runtime.program import Program
from ulna.backends.cpu.runtime.row_dependencies import CallRows, ItemRows, RowDependencies
from ulna.backends.cpu.runtime.work_partition import Machine, TaskGrids, Workloads
from ulna.errors import LimitError
from ulna.ir.dims import DimEvaluator
from ulna.ir.types import INT32, INT64, Array

MIN_PARALLEL_CYCLES: Final = 60_000
"""A program with fewer estimated cycles runs on the calling thread only."""
_MAX_INDEX: Final = 2**31 - 1
_MAX_COLD_START_COST: Final = 255


class PipelineField(enum.IntEnum):
    """The int64 fields of a pipeline."""

    FIRST_ITEM = 0
    """The work item of `call` in `task` has the index `FIRST_ITEM + call * TASK_COUNT + task`."""
    CALL_COUNT = 1
    TASK_COUNT = 2
    THREAD_COUNT = 3
    COLD_START_COST = 4
    """The extra time that a cold task takes, as a multiple of the time of a warm task."""


class WorkItemField(enum.IntEnum):
    """The int32 fields of a work item. One without rows is skipped."""

    CALL = 0
    """The call's index in a `Schedule`, and the offset of its record in a command buffer."""
    ROW_START = 1
    ROW_END = 2
    BLOCK_START = 3
    BLOCK_END = 4
    COLD_ROW_START = 5


class Schedule(NamedTuple):
    pipelines: Array
    """A matrix with the columns of `PipelineField`."""
    work_items: Array
    """A matrix with the columns of `WorkItemField`."""
    ring_capacities: Array
    """For each call, the rows that a ring buffer of its output must hold."""
    ring_offsets: Array
    """For each call, the bias of the row indices that keeps its tiles from wrapping in a ring."""
    cycles: float

    @property
    def thread_count(self) -> int:
        return int(self.pipelines[:, PipelineField.THREAD_COUNT].max(initial=1))


class Scheduler:
    """Schedules `program`, whose dimensions it adds to `dims`."""

    def __init__(self, program: Program, dims: DimTable) -> None:
        calls = program.calls
        pipelines = program.pipelines
        self._row_count_indices = dims.add_dims(call.rows for call in calls)
        self._block_count_indices = dims.add_dims(call.channel_block_count for call in calls)
        self._output_size_indices = dims.add_dims(call.output_bytes for call in calls)
        self._granularities = make_int_array(call.row_granularity for call in calls)
        self._cycles_per_byte: Array = np.array([call.cycles_per_byte for call in calls])

        self._first_calls = make_int_array(pipeline.first for pipeline in pipelines)
        self._last_calls = make_int_array(pipeline.last for pipeline in pipelines)
        self._call_counts: Array = self._last_calls - self._first_calls + 1
        _, self._call_pipelines, _ = enumerate_segments(self._call_counts)
        self._is_pipelined: Array = self._call_counts[self._call_pipelines] > 1
        tile_sizes = [x.row_tile_bytes or math.inf for x in pipelines]
        self._tile_bytes: Array = np.array(tile_sizes, float)
        costs = [(x.weight_cycles, x.input_fraction, x.packing_fraction) for x in pipelines]
        self._split_costs: Array = np.array(costs, float).reshape(-1, 3).T
        self._dependencies = RowDependencies(program) if self._is_pipelined.any() else None

    def build_schedule(
        self, dim_values: Array, evaluator: DimEvaluator, machine: Machine
    ) -> Schedule:
        """Schedule the program for the `dim_values` of the dimension table."""
        output_sizes: Array = dim_values[self._output_size_indices]
        has_output: Array = output_sizes > 0
        row_counts: Array = dim_values[self._row_count_indices] * has_output
        block_counts: Array = dim_values[self._block_count_indices] * has_output
        if max(row_counts.max(initial=0), block_counts.max(initial=0)) > _MAX_INDEX:
            raise LimitError(
                "a tensor has more than 2**31 rows, which the cpu backend cannot index"
            )
        call_cycles: Array = output_sizes * self._cycles_per_byte
        cycles = float(call_cycles.sum())
        if cycles <= MIN_PARALLEL_CYCLES:
            machine = Machine(max_thread_count=1)
        is_serial = machine.max_thread_count == 1
        if is_serial and (output_sizes[self._last_calls] <= self._tile_bytes).all():
            return self._build_untiled_schedule(row_counts, block_counts, cycles)
        grids = self._select_grids(row_counts, block_counts, output_sizes, call_cycles, machine)

        pipelines: Array = np.zeros((len(self._call_counts), len(PipelineField)), INT64)
        pipelines[:, PipelineField.CALL_COUNT] = self._call_counts
        pipelines[:, PipelineField.TASK_COUNT] = grids.task_count
        pipelines[:, PipelineField.THREAD_COUNT] = grids.thread_count
        task_counts: Array = pipelines[self._call_pipelines, PipelineField.TASK_COUNT]
        first_items, work_items = self._build_work_items(grids, task_counts, row_counts)
        pipelines[:, PipelineField.FIRST_ITEM] = first_items[self._first_calls]
        if self._dependencies is None:
            return Schedule(pipelines, work_items, row_counts, np.zeros_like(row_counts), cycles)

        is_parallel: Array = pipelines[self._call_pipelines, PipelineField.THREAD_COUNT] > 1
        calls = CallRows(row_counts, self._granularities, first_items, task_counts, is_parallel)
        rows = self._resolve_pipelined_items(work_items, calls, block_counts, evaluator)
        if not is_serial:
            cold_start_costs = self._estimate_cold_start_costs(rows, calls, call_cycles)
            pipelines[:, PipelineField.COLD_START_COST] = cold_start_costs
        capacities, offsets = _compute_ring_layouts(
            rows, calls, grids.is_aligned[self._call_pipelines]
        )
        return Schedule(pipelines, work_items, capacities, offsets, cycles)

    def _build_untiled_schedule(
        self, row_counts: Array, block_counts: Array, cycles: float
    ) -> Schedule:
        """Give each call one work item. This is the usual schedule where binding time matters."""
        pipelines: Array = np.zeros((len(self._call_counts), len(PipelineField)), INT64)
        pipelines[:, PipelineField.FIRST_ITEM] = self._first_calls
        pipelines[:, PipelineField.CALL_COUNT] = self._call_counts
        pipelines[:, PipelineField.TASK_COUNT] = 1
        pipelines[:, PipelineField.THREAD_COUNT] = 1
        work_items: Array = np.zeros((len(row_counts), len(WorkItemField)), INT32)
        work_items[:, WorkItemField.CALL] = np.arange(len(row_counts))
        work_items[:, WorkItemField.ROW_END] = row_counts
        work_items[:, WorkItemField.BLOCK_END] = block_counts
        return Schedule(pipelines, work_items, row_counts, np.zeros_like(row_counts), cycles)

    def _select_grids(
        self,
        row_counts: Array,
        block_counts: Array,
        output_sizes: Array,
        call_cycles: Array,
        machine: Machine,
    ) -> TaskGrids:
        """Divide the iteration space of each pipeline's last call. An empty one has one row."""
        last_calls = self._last_calls
        rows: Array = np.maximum(row_counts[last_calls], 1)
        granularities: Array = self._granularities[last_calls]
        blocks: Array = np.where(self._call_counts == 1, block_counts[last_calls], 1)
        cycles: Array = np.add.reduceat(call_cycles, self._first_calls)
        row_units = divide_up(rows, granularities)
        workloads = Workloads(row_units, np.maximum(blocks, 1), cycles, *self._split_costs)
        last_output_sizes: Array = np.maximum(output_sizes[last_calls], 1)
        tile_rows: Array = np.minimum(self._tile_bytes * rows / last_output_sizes, rows)
        tile_units = divide_up(tile_rows.astype(INT64), granularities)
        return work_partition.select_task_grids(workloads, tile_units, self._call_counts, machine)

    def _build_work_items(
        self, grids: TaskGrids, task_counts: Array, row_counts: Array
    ) -> tuple[Array, Array]:
        """Return each call's first work item, and the work items with their last call's ranges."""
        first_items, item_calls, tasks = enumerate_segments(task_counts)
        item_pipelines: Array = self._call_pipelines[item_calls]
        ranges = work_partition.compute_task_ranges(grids, item_pipelines, tasks)
        last_calls: Array = self._last_calls[item_pipelines]
        granularities: Array = self._granularities[last_calls]
        row_ends: Array = np.minimum(ranges.unit_end * granularities, row_counts[last_calls])
        row_starts: Array = np.minimum(ranges.unit_start * granularities, row_ends)
        columns = item_calls, row_starts, row_ends, ranges.block_start, ranges.block_end, row_starts
        return first_items, np.array(columns, INT32).T

    def _resolve_pipelined_items(
        self, work_items: Array, calls: CallRows, block_counts: Array, evaluator: DimEvaluator
    ) -> ItemRows:
        """In pipelines of several calls, replace the last call's ranges by each call's own."""
        assert self._dependencies is not None
        item_calls: Array = work_items[:, WorkItemField.CALL].astype(INT64)
        row_counts: Array = calls.row_count[item_calls]
        last_row_counts: Array = calls.row_count[self._last_calls[self._call_pipelines]][item_calls]
        last_ends: Array = work_items[:, WorkItemField.ROW_END]
        # A call without consumers keeps pace with the last. Every call ends at its final row.
        granularities: Array = self._granularities[item_calls]
        paced_ends: Array = last_ends * row_counts // np.maximum(last_row_counts, 1)
        paced_ends = divide_up(paced_ends, granularities) * granularities
        paced_ends *= ~self._dependencies.has_consumer[item_calls]
        min_ends: Array = np.minimum(paced_ends, row_counts)
        min_ends = np.where(last_ends == last_row_counts, row_counts, min_ends)
        rows = self._dependencies.propagate_rows(calls, min_ends, evaluator)

        is_pipelined: Array = self._is_pipelined[item_calls]
        columns = {
            WorkItemField.ROW_START: rows.start,
            WorkItemField.ROW_END: rows.end,
            WorkItemField.BLOCK_END: block_counts[item_calls],
            WorkItemField.COLD_ROW_START: rows.cold_start,
        }
        for field, values in columns.items():
            np.copyto(work_items[:, field], values, where=is_pipelined)
        return rows

    def _estimate_cold_start_costs(
        self, rows: ItemRows, calls: CallRows, call_cycles: Array
    ) -> Array:
        """Divide the cycles of all the rows that cold tasks add by those of the pipeline."""
        extra_rows: Array = np.add.reduceat(rows.start - rows.cold_start, calls.first_item)
        call_extra_cycles: Array = extra_rows * call_cycles / np.maximum(calls.row_count, 1)
        extra_cycles: Array = np.add.reduceat(call_extra_cycles, self._first_calls)
        cycles: Array = np.add.reduceat(call_cycles, self._first_calls)
        costs: Array = np.rint(extra_cycles / (cycles + 1))
        limited_costs: Array = np.minimum(costs, _MAX_COLD_START_COST)
        return limited_costs


def _compute_ring_layouts(
    rows: ItemRows, calls: CallRows, is_aligned: Array
) -> tuple[Array, Array]:
    """Return capacities that fit the live rows, and offsets with which no steady tile wraps."""
    capacities: Array = np.maximum.reduceat(rows.end - rows.cold_start, calls.first_item)
    second_items: Array = calls.first_item + is_aligned
    second_starts: Array = rows.start[second_items]
    tile_heights: Array = (rows.end[second_items] - second_starts) * is_aligned
    tile_heights = np.maximum(tile_heights, 1)
    return divide_up(capacities, tile_heights) * tile_heights, -second_starts
