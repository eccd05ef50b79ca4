"""Binds a program to concrete dimensions, as the command buffer that the dispatcher executes.

The buffer holds, in order: a header, one record per kernel call (the function's index and its
arguments), the pipelines, the work items, and the constants that depend on the dimensions. It holds
no address, so concurrent calls can share it, and an object file can contain it.
"""

import enum
from collections import defaultdict
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna._limits import limits
from ulna.backends.cpu.runtime.dim_table import DimTable, make_int_array
from ulna.backends.cpu.runtime.memory_layout import MemoryLayout, MemoryLayoutBuilder, pad_size
from ulna.backends.cpu.runtime.program import (
    BufferAddress,
    KernelArgument,
    Program,
    RingCapacity,
    RingOffset,
)
from ulna.backends.cpu.runtime.scheduler import PipelineField, Schedule, Scheduler, WorkItemField
from ulna.backends.cpu.runtime.work_partition import Machine
from ulna.ir.dims import Dim, DimEvaluator
from ulna.ir.types import INT32, INT64, UINT8, Array
from ulna.ops.generators import Fill
from ulna.platform import memory, topology

CACHE_LINE_BYTES: Final = memory.CACHE_LINE_BYTES
"""The alignment of each buffer, and the padding after it that kernels may overread."""
WORD_BYTES: Final = INT64.itemsize
PIPELINE_BYTES: Final = len(PipelineField) * WORD_BYTES
WORK_ITEM_BYTES: Final = len(WorkItemField) * INT32.itemsize
TRACE_RECORD_BYTES: Final = 3 * WORD_BYTES
_MIN_GIL_RELEASE_CYCLES: Final = 20_000
"""A shorter program keeps the GIL, since reacquiring it from a busy interpreter can take 5 ms."""


class Header(enum.IntEnum):
    """The index of each word of the header. Positions are byte offsets in the command buffer."""

    PIPELINES_START = 0
    WORK_ITEMS_START = 1
    """The pipelines end here."""
    THREAD_COUNT = 2
    SCRATCH_START = 3
    """The offset of the first thread's scratch memory in the arena."""
    SCRATCH_STRIDE = 4
    RELEASES_GIL = 5
    TRACE_START = 6
    """If nonzero, where the dispatcher writes each work item's thread, start and end time."""


@dataclass(frozen=True)
class CommandBuffer:
    data: Array
    arena_bytes: int
    schedule: Schedule
    layout: MemoryLayout


class CommandBufferBuilder:
    """Tabulates `program` once, so that binding it to each new shape is a few array operations."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._dims = DimTable()
        sizes = [buffer.size for buffer in program.buffers]
        sizes += [call.output_bytes for call in program.calls]
        self._size_count = len(set(self._dims.add_dims(sizes).tolist()))
        """The table starts with this many distinct tensor sizes."""
        self._scheduler = Scheduler(program, self._dims)
        self._layout_builder = MemoryLayoutBuilder(program, self._dims)
        self._constant_groups = _group_constants(program)

        function_indices = {name: index for index, name in enumerate(list_functions(program))}
        words: list[tuple[Dim, int]] = []
        record_offsets = []
        for call in program.calls:
            record_offsets.append((len(Header) + len(words)) * WORD_BYTES)
            words.append((function_indices[call.function], 0))
            words += map(self._split_argument, call.arguments)
        self._record_offsets = make_int_array(record_offsets)
        self._word_dims = self._dims.add_dims(dim for dim, _ in words)
        self._word_relocations = make_int_array(relocation for _, relocation in words)

    def bind_dims(
        self, evaluator: DimEvaluator, max_thread_count: int, *, is_for_host: bool = True
    ) -> CommandBuffer:
        """Partition the work and lay out the memory at the evaluator's dimensions."""
        exact_values = self._dims.evaluate_dims(evaluator)
        max_size = max(exact_values[: self._size_count], default=0)
        limits.enforce("memory", max_size, "a tensor's size in bytes")
        dim_values = make_int_array(exact_values)
        has_slow_cores = is_for_host and max_thread_count > 1 and topology.has_slow_cores()
        machine = Machine(max_thread_count, has_slow_cores)
        schedule = self._scheduler.build_schedule(dim_values, evaluator, machine)
        layout = self._layout_builder.build_layout(dim_values, schedule)
        thread_count = schedule.thread_count
        arena_bytes = layout.scratch_start + thread_count * layout.scratch_stride
        limits.enforce("memory", arena_bytes, "the working memory in bytes")

        pipelines_start = (len(Header) + len(self._word_dims)) * WORD_BYTES
        work_items_start = pipelines_start + schedule.pipelines.nbytes
        tables_end = work_items_start + schedule.work_items.nbytes
        data = self._allocate_with_constants(layout, tables_end, evaluator)
        header = {
            Header.PIPELINES_START: pipelines_start,
            Header.WORK_ITEMS_START: work_items_start,
            Header.THREAD_COUNT: thread_count,
            Header.SCRATCH_START: layout.scratch_start,
            Header.SCRATCH_STRIDE: layout.scratch_stride,
            Header.RELEASES_GIL: int(schedule.cycles > _MIN_GIL_RELEASE_CYCLES),
            Header.TRACE_START: 0,
        }
        addends = np.concatenate([[0], layout.offsets, layout.ring_capacities, layout.ring_offsets])
        records: Array = dim_values[self._word_dims] + addends[self._word_relocations]
        tables = list(header.values()), records, schedule.pipelines.ravel()
        np.concatenate(tables, out=data[:work_items_start].view(INT64))
        work_items = data[work_items_start:tables_end].view(INT32).reshape(-1, len(WorkItemField))
        work_items[:] = schedule.work_items
        call_indices: Array = schedule.work_items[:, WorkItemField.CALL]
        work_items[:, WorkItemField.CALL] = self._record_offsets[call_indices]
        return CommandBuffer(data, arena_bytes, schedule, layout)

    def _split_argument(self, argument: KernelArgument) -> tuple[Dim, int]:
        """Return a dimension, and the index of the value in `bind_dims`'s `addends` to add."""
        buffer_count = len(self._program.buffers)
        match argument:
            case BufferAddress(buffer, offset):
                return offset, 1 + buffer
            case RingCapacity(buffer):
                return 0, 1 + buffer_count + buffer
            case RingOffset(buffer):
                return 0, 1 + 2 * buffer_count + buffer
            case _:
                return argument, 0

    def _allocate_with_constants(
        self, layout: MemoryLayout, reserved_bytes: int, evaluator: DimEvaluator
    ) -> Array:
        """Allocate the command buffer, and fill in the constants that follow its `reserved_bytes`.

        The constants' offsets are written to `layout`.
        """
        end = pad_size(reserved_bytes)
        placements = []
        for group in self._constant_groups:
            largest_buffer = max(group, key=layout.sizes.item)
            layout.offsets[group] = end
            placements.append((self._program.buffers[largest_buffer].content, end))
            end += pad_size(int(layout.sizes[largest_buffer]))
        data = memory.allocate_aligned(end, huge_pages=False)
        for content, offset in placements:
            assert content is not None
            values = content.resolve_dims(evaluator).evaluate()
            value_bytes = np.ascontiguousarray(values).reshape(-1).view(UINT8)
            if value_bytes.any():  # Pages that are never written take no memory.
                data[offset : offset + len(value_bytes)] = value_bytes
        return data


def list_functions(program: Program) -> list[str]:
    """Return the symbols of the kernels, in the order of the dispatcher's function table."""
    return list(dict.fromkeys(call.function for call in program.calls))


def _group_constants(program: Program) -> list[list[int]]:
    """Group the buffers that share storage: those that are filled with the same value."""
    groups: dict[object, list[int]] = defaultdict(list)
    for buffer, descriptor in enumerate(program.buffers):
        if isinstance(descriptor.content, Fill):
            groups[descriptor.content.value, descriptor.content.dtype].append(buffer)
        elif descriptor.content is not None:
            groups[buffer].append(buffer)
    return list(groups.values())
