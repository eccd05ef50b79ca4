"""Assigns offsets to a program's buffers, in the arena and in each thread's scratch memory."""

from typing import Final, NamedTuple

import numpy as np

from ulna.backends.common import memory_planner
from ulna.backends.cpu.runtime.dim_table import DimTable, make_int_array
from ulna.backends.cpu.runtime.program import MemorySpace, Program
from ulna.backends.cpu.runtime.scheduler import Schedule
from ulna.ir.types import INT64, Array
from ulna.platform.memory import CACHE_LINE_BYTES

ERROR_STATUS_BYTES: Final = CACHE_LINE_BYTES
"""The arena starts with a kernel's error status, of three words: a flag, an index and a size."""


class MemoryLayout(NamedTuple):
    """The arrays have one element per buffer."""

    sizes: Array
    offsets: Array
    """The offset of each buffer in its memory space."""
    ring_capacities: Array
    """Row `r` of a ring buffer is stored at index `(r + ring_offset) % ring_capacity`."""
    ring_offsets: Array
    scratch_start: int
    """The offset of the first thread's scratch memory in the arena."""
    scratch_stride: int


class MemoryLayoutBuilder:
    """Lays out the memory of `program`, whose dimensions it adds to `dims`."""

    def __init__(self, program: Program, dims: DimTable) -> None:
        self._size_indices = dims.add_dims(buffer.size for buffer in program.buffers)
        self._workspace_indices = dims.add_dims(call.workspace_bytes for call in program.calls)
        self._fixed_offsets = make_int_array(buffer.offset for buffer in program.buffers)
        self._first_calls = make_int_array(pipeline.first for pipeline in program.pipelines)
        first_uses: dict[int, int] = {}
        last_uses: dict[int, int] = {}
        ring_pipelines: dict[int, int] = {}
        ring_writes: list[tuple[int, int]] = []
        for pipeline_index, pipeline in enumerate(program.pipelines):
            for call_index in range(pipeline.first, pipeline.last + 1):
                call = program.calls[call_index]
                for buffer in call.accessed_buffers:
                    if program.buffers[buffer].space == MemorySpace.ARENA:
                        first_uses.setdefault(buffer, pipeline_index)
                        last_uses[buffer] = pipeline_index
                for buffer in call.writes:
                    if program.buffers[buffer].space == MemorySpace.SCRATCH:
                        ring_pipelines[buffer] = pipeline_index
                        ring_writes.append((buffer, call_index))
        self._arena_buffers = make_int_array(first_uses)
        self._first_uses = list(first_uses.values())
        self._last_uses = list(last_uses.values())
        self._ring_buffers = make_int_array(ring_pipelines)
        self._ring_pipelines = make_int_array(ring_pipelines.values())
        self._first_rings: Array = self._ring_pipelines.searchsorted(self._ring_pipelines)
        """For each ring buffer, the position of the first one of its pipeline."""
        self._written_rings = make_int_array(buffer for buffer, _ in ring_writes)
        self._ring_writers = make_int_array(call_index for _, call_index in ring_writes)

    def build_layout(self, dim_values: Array, schedule: Schedule) -> MemoryLayout:
        sizes: Array = dim_values[self._size_indices]
        offsets = self._fixed_offsets.copy()
        arena_sizes = pad_size(sizes[self._arena_buffers]).tolist()
        lifetimes = zip(self._first_uses, self._last_uses, arena_sizes, strict=True)
        arena_offsets, scratch_start = memory_planner.assign_offsets(lifetimes, ERROR_STATUS_BYTES)
        offsets[self._arena_buffers] = arena_offsets

        workspace_sizes = pad_size(dim_values[self._workspace_indices])
        scratch_stride = int(workspace_sizes.max(initial=0))
        capacities: Array = np.ones(len(sizes), INT64)
        ring_offsets: Array = np.zeros(len(sizes), INT64)
        if len(self._ring_buffers):
            writer_capacities: Array = schedule.ring_capacities[self._ring_writers]
            np.maximum.at(capacities, self._written_rings, writer_capacities)
            ring_offsets[self._written_rings] = schedule.ring_offsets[self._ring_writers]
            ring_offsets %= capacities
            ring_sizes = pad_size((sizes * capacities)[self._ring_buffers])
            starts = self._assign_ring_offsets(ring_sizes, workspace_sizes)
            offsets[self._ring_buffers] = starts
            scratch_stride = max(scratch_stride, int((starts + ring_sizes).max()))
        return MemoryLayout(sizes, offsets, capacities, ring_offsets, scratch_start, scratch_stride)

    def _assign_ring_offsets(self, ring_sizes: Array, workspace_sizes: Array) -> Array:
        """All ring buffers of a pipeline are live together, after its kernels' shared workspace."""
        pipeline_workspaces: Array = np.maximum.reduceat(workspace_sizes, self._first_calls)
        starts: Array = ring_sizes.cumsum() - ring_sizes
        starts += pipeline_workspaces[self._ring_pipelines] - starts[self._first_rings]
        return starts


def pad_size[T: (int, Array)](size: T) -> T:
    """Round `size` up to a cache line, and add one line for overreads."""
    padded_size: T = (size + (2 * CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES
    return padded_size
