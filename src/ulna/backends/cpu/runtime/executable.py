"""Runs a program: loads its code, binds it to dimensions, and provides each call with an arena."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from ulna.backends.cpu.runtime.command_buffer import (
    TRACE_RECORD_BYTES,
    WORD_BYTES,
    CommandBuffer,
    CommandBufferBuilder,
    Header,
    list_functions,
)
from ulna.backends.cpu.runtime.dim_table import make_int_array
from ulna.backends.cpu.runtime.elf_loader import Library
from ulna.backends.cpu.runtime.program import Program
from ulna.backends.cpu.runtime.scheduler import WorkItemField
from ulna.backends.cpu.runtime.thread_pool import DispatchFunction, load_dispatcher
from ulna.backends.protocol import DonatedArray, RunFunction, TraceEvent
from ulna.errors import InputError
from ulna.ir.dims import DimBindings, DimEvaluator
from ulna.ir.types import INT64, Array, DType
from ulna.platform.memory import allocate_aligned

_NOT_RUN: Final = -1
"""The thread index in the trace record of a work item without rows."""


@dataclass(eq=False)
class ArenaPool:
    """Idle arenas. A model's partitions run sequentially, so they share one pool.

    The class has no fields, so the disk cache stores only which executables share an instance.
    """

    def __post_init__(self) -> None:
        self.arenas: list[Array] = []


@dataclass
class CpuExecutable:
    """A program whose code is loaded. The disk cache stores only the two fields."""

    program: Program
    arena_pool: ArenaPool

    def __post_init__(self) -> None:
        self._libraries = [Library(elf) for elf in self.program.code]
        addresses = {
            name: address
            for library in self._libraries
            for name, address in library.addresses.items()
        }
        self._function_table = make_int_array(addresses[x] for x in list_functions(self.program))
        self._dispatch = load_dispatcher(self.program.dispatcher_code)
        self._arenas = self.arena_pool.arenas

    @cached_property
    def _command_buffer_builder(self) -> CommandBufferBuilder:
        return CommandBufferBuilder(self.program)

    def bind(
        self, dim_bindings: DimBindings, trace_events: list[TraceEvent] | None = None
    ) -> RunFunction:
        evaluator = DimEvaluator(dim_bindings)
        command_buffer = self._command_buffer_builder.bind_dims(evaluator, self.program.threads)
        output_types = [
            (evaluator.evaluate_shape(output.shape), output.dtype)
            for output in self.program.outputs
        ]
        donated_inputs = {
            output_index: input_index
            for input_index, output_index, element_count in self.program.donations
            if evaluator(element_count) == math.prod(output_types[output_index][0])
        }
        dispatch = self._dispatch
        if trace_events is not None:
            dispatch = _add_tracing(dispatch, command_buffer, trace_events)
        # `run` is the fixed cost of every inference, so its attribute lookups are hoisted.
        function_table = self._function_table
        commands = command_buffer.data
        arena_bytes = command_buffer.arena_bytes
        weights = self.program.weights
        allocate_output = np.empty

        def run(*inputs: Array) -> list[Array]:
            arenas = self._arenas  # The reference to `self` keeps the code mapped.
            try:
                arena = arenas.pop()
            except IndexError:
                arena = allocate_aligned(arena_bytes)
            if len(arena) < arena_bytes:
                # Grow geometrically: untouched pages are free, and each new one costs a page fault.
                arena = allocate_aligned(max(arena_bytes, 2 * len(arena)))
            if donated_inputs:
                outputs = _reuse_or_allocate_outputs(output_types, donated_inputs, inputs)
            elif len(output_types) == 1:
                outputs = [allocate_output(*output_types[0])]
            else:
                outputs = [allocate_output(shape, dtype) for shape, dtype in output_types]
            if dispatch(function_table, commands, weights, arena, *inputs, *outputs):
                _, index, size = arena[: 3 * WORD_BYTES].view(INT64)
                raise InputError(f"the index {index} is outside an axis of size {size}")
            arenas.append(arena)
            return outputs

        return run


def _reuse_or_allocate_outputs(
    output_types: Sequence[tuple[tuple[int, ...], DType]],
    donated_inputs: Mapping[int, int],
    inputs: Sequence[Array],
) -> list[Array]:
    """`donated_inputs` maps the index of an output to that of the input that it may overwrite."""
    outputs: list[Array] = []
    for index, (shape, dtype) in enumerate(output_types):
        array = inputs[donated_inputs[index]] if index in donated_inputs else None
        if isinstance(array, DonatedArray) and array.shape == shape and array.flags.writeable:
            outputs.append(array)
        else:
            outputs.append(np.empty(shape, dtype))
    return outputs


def _add_tracing(
    dispatch: DispatchFunction, command_buffer: CommandBuffer, trace_events: list[TraceEvent]
) -> DispatchFunction:
    """Wrap `dispatch` to run a copy of `command_buffer` that has a trace record per work item."""
    call_indices = command_buffer.schedule.work_items[:, WorkItemField.CALL]
    trace_start = command_buffer.data.size
    commands = allocate_aligned(trace_start + TRACE_RECORD_BYTES * len(call_indices))
    commands[:trace_start] = command_buffer.data
    header = commands[: WORD_BYTES * len(Header)].view(INT64)
    header[Header.TRACE_START] = trace_start
    records = commands[trace_start:].view(INT64).reshape(-1, 3)

    def dispatch_traced(function_table: Array, _untraced: Array, *arguments: Array) -> bool:
        records[:] = _NOT_RUN
        start_time = time.perf_counter()
        has_error = dispatch(function_table, commands, *arguments)
        elapsed_seconds = time.perf_counter() - start_time
        items: Array = (records[:, 0] != _NOT_RUN).nonzero()[0]
        if len(items):
            items = items[records[items, 1].argsort(kind="stable")]
            # The cycle counter's frequency is unknown, so scale its range to the elapsed time.
            ticks: Array = records[items, 1:] - records[items[0], 1]
            starts, ends = (start_time + ticks.T * (elapsed_seconds / max(ticks.max(), 1))).tolist()
            fields = call_indices[items].tolist(), records[items, 0].tolist(), starts, ends
            trace_events.extend(map(TraceEvent, *fields, strict=True))
        return has_error

    return dispatch_traced
