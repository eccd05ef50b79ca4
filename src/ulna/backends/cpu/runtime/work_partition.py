"""Divides each pipeline into tasks, which are the units that threads claim.

A pipeline's rows and channel blocks form a grid with one *cell* per thread. Each cell is divided
into the same number of tasks, so an even split of the tasks gives every thread its own cell. A task
has one work item per call. All functions take arrays with one element per pipeline.
"""

from typing import Final, NamedTuple

import numpy as np

from ulna.backends.cpu.runtime.dim_table import divide_up
from ulna.ir.types import INT64, Array

MIN_CYCLES_PER_THREAD: Final = 4_000
"""Minimum estimated cycles per cell. Below this, dispatch latency exceeds the parallel speedup."""
MAX_TASK_OVERHEAD: Final = 0.02
"""The fraction of a cell's cycles that dividing it into tasks for load balancing may add."""
_MAX_TASK_OVERHEAD_WITH_SLOW_CORES: Final = 0.3
"""Where some cores have half the speed, undivided cells take half as long again as necessary."""
_BALANCED_TASK_COUNT: Final = 6
"""A cell with this many tasks is not divided further."""
_MAX_ROW_TILES: Final = 1 << 15
"""Limits the row tiles of all cells together, since the dispatcher's task indices have 16 bits."""
_CYCLES_PER_WORK_ITEM: Final = 250
"""The cost of claiming a work item and calling its kernel."""
_SHORT_RANGE_STALL_FACTOR: Final = 3
"""A short row range has less arithmetic to hide the reads of its weights, and a partial tile."""


class Workloads(NamedTuple):
    """The iteration spaces and costs of pipelines. `Pipeline` documents the last three fields."""

    row_unit_count: Array
    """The number of groups of `row_granularity` rows. It and `block_count` are at least 1."""
    block_count: Array
    cycles: Array
    weight_cycles: Array
    input_fraction: Array
    packing_fraction: Array


class Machine(NamedTuple):
    max_thread_count: int
    has_slow_cores: bool = False


class ThreadGrids(NamedTuple):
    """The number of cells along each axis, and the estimated cycles of the largest cell."""

    row_cell_count: Array
    block_cell_count: Array
    cycles: Array


class TaskGrids(NamedTuple):
    """Each cell has `row_tile_count` tiles of `tile_units` row units, by `block_range_count`."""

    row_unit_count: Array
    block_count: Array
    row_cell_count: Array
    block_cell_count: Array
    tile_units: Array
    row_tile_count: Array
    block_range_count: Array
    is_aligned: Array
    """Whether tiles start at multiples of `tile_units`, so that they do not wrap in a ring."""

    @property
    def thread_count(self) -> Array:
        count: Array = self.row_cell_count * self.block_cell_count
        return count

    @property
    def task_count(self) -> Array:
        count: Array = self.thread_count * self.row_tile_count * self.block_range_count
        return count


class TaskRanges(NamedTuple):
    """The row units and the channel blocks of tasks. A task that pads its cell has no rows."""

    unit_start: Array
    unit_end: Array
    block_start: Array
    block_end: Array


def select_thread_grids(workloads: Workloads, max_thread_count: int) -> ThreadGrids:
    """Select the grids of at most `max_thread_count` cells whose largest cell is fastest.

    Cells with the same channel blocks read the same weights, and cells with the same rows read and
    pack the same input.
    """
    row_units, blocks, cycles, weight_cycles, input_fraction, packing_fraction = workloads
    thread_count: Array = np.minimum(cycles // MIN_CYCLES_PER_THREAD, max_thread_count)
    thread_count = np.maximum(thread_count.astype(INT64), 1)
    # One row per candidate. Equal estimates resolve to the first, which has the most row cells.
    candidates: Array = np.arange(max_thread_count, 0, -1)[:, None]
    max_row_cells: Array = np.minimum(thread_count, row_units)
    row_cells: Array = np.minimum(candidates, max_row_cells)
    block_cells: Array = np.minimum(thread_count // row_cells, blocks)
    row_fraction: Array = divide_up(row_units, row_cells) / row_units
    block_fraction: Array = divide_up(blocks, block_cells) / blocks
    row_cycles: Array = cycles * row_fraction
    repeated_cycles: Array = row_cycles * (input_fraction + packing_fraction) * (1 - block_fraction)
    cell_cycles: Array = (row_cycles + weight_cycles) * block_fraction + repeated_cycles
    best = cell_cycles.argmin(axis=0), np.arange(len(cycles))
    return ThreadGrids(row_cells[best], block_cells[best], cell_cycles[best])


def select_task_grids(
    workloads: Workloads, tile_units: Array, call_count: Array, machine: Machine
) -> TaskGrids:
    """Divide the pipelines of `call_count` calls into row tiles of at most `tile_units` units."""
    row_units, blocks, *_ = workloads
    max_thread_count, has_slow_cores = machine
    if max_thread_count > 1:
        threads = select_thread_grids(workloads, max_thread_count)
        row_cells, block_cells, _ = threads
    else:
        row_cells = block_cells = np.ones_like(blocks)
    block_ranges: Array = np.ones_like(blocks)
    cell_units = divide_up(row_units, row_cells)
    min_tile_units = divide_up(row_units * block_cells, _MAX_ROW_TILES)
    tile_units = np.maximum(tile_units, min_tile_units)
    tile_units = np.minimum(tile_units, cell_units)
    if max_thread_count > 1:
        overhead = _MAX_TASK_OVERHEAD_WITH_SLOW_CORES if has_slow_cores else MAX_TASK_OVERHEAD
        tile_units, block_ranges = _subdivide_cells(
            workloads, threads, tile_units, call_count, overhead
        )
    row_tiles = divide_up(cell_units, tile_units)
    is_aligned: Array = (call_count > 1) & (row_tiles > 2)
    row_tiles += is_aligned & (row_cells > 1)  # A cell can start in the middle of a tile.
    return TaskGrids(
        row_units, blocks, row_cells, block_cells, tile_units, row_tiles, block_ranges, is_aligned
    )


def _subdivide_cells(
    workloads: Workloads,
    threads: ThreadGrids,
    tile_units: Array,
    call_count: Array,
    overhead: float,
) -> tuple[Array, Array]:
    """Give idle threads tasks to steal, along the axis that affords more within `overhead`.

    Return the new `tile_units`, and the number of channel block ranges per cell.
    """
    row_cells, block_cells, cell_cycles = threads
    cell_units = divide_up(workloads.row_unit_count, row_cells)
    row_tiles = divide_up(cell_units, tile_units)
    budget: Array = cell_cycles * overhead * (row_cells * block_cells > 1)

    stall_cycles: Array = workloads.weight_cycles * _SHORT_RANGE_STALL_FACTOR / block_cells
    row_range_cycles: Array = stall_cycles + call_count * _CYCLES_PER_WORK_ITEM
    max_row_ranges: Array = np.minimum(cell_units, _BALANCED_TASK_COUNT)
    row_ranges: Array = np.minimum(row_tiles + budget // row_range_cycles, max_row_ranges)

    packing_cycles: Array = workloads.cycles * workloads.packing_fraction / row_cells
    block_range_cycles: Array = packing_cycles + row_tiles * _CYCLES_PER_WORK_ITEM
    cell_blocks: Array = workloads.block_count // block_cells
    max_block_ranges: Array = np.minimum(cell_blocks, -(-_BALANCED_TASK_COUNT // row_tiles))
    block_ranges: Array = np.minimum(1 + budget // block_range_cycles, max_block_ranges)

    splits_rows: Array = (row_ranges > row_tiles) & (row_ranges >= row_tiles * block_ranges)
    shorter_tile_units = divide_up(cell_units, row_ranges.astype(INT64))
    tile_units = np.where(splits_rows, shorter_tile_units, tile_units)
    block_ranges = np.where(splits_rows, 1, block_ranges)
    return tile_units, block_ranges.astype(INT64)


def compute_task_ranges(grids: TaskGrids, pipelines: Array, tasks: Array) -> TaskRanges:
    """Return the ranges of task `tasks[i]` of pipeline `pipelines[i]`, for each `i`.

    Tasks are ordered by row cell, block cell, row tile and block range.
    """
    grids = TaskGrids(*np.array(grids).take(pipelines, axis=1))
    tile, block_range = np.divmod(tasks, grids.block_range_count)
    cell, row_tile = np.divmod(tile, grids.row_tile_count)
    row_cell, block_cell = np.divmod(cell, grids.block_cell_count)

    cell_start, cell_end = _split_evenly(grids.row_unit_count, grids.row_cell_count, row_cell)
    origin: Array = cell_start - cell_start % grids.tile_units * grids.is_aligned
    tile_start: Array = origin + row_tile * grids.tile_units
    unit_end: Array = np.minimum(tile_start + grids.tile_units, cell_end)
    unit_start: Array = np.maximum(tile_start, cell_start)

    range_count: Array = grids.block_cell_count * grids.block_range_count
    range_index: Array = block_cell * grids.block_range_count + block_range
    block_start, block_end = _split_evenly(grids.block_count, range_count, range_index)
    return TaskRanges(np.minimum(unit_start, unit_end), unit_end, block_start, block_end)


def _split_evenly(size: Array, part_count: Array, part_index: Array) -> tuple[Array, Array]:
    scaled_start: Array = size * part_index
    return scaled_start // part_count, (scaled_start + size) // part_count
