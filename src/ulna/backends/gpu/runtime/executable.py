"""Runs a program: uploads the inputs, submits the dispatches, and downloads the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from ulna.backends.gpu.runtime.binding import Binding, DeviceProgram, Dispatch
from ulna.backends.gpu.runtime.commands import encode_commands, time_tasks
from ulna.backends.gpu.runtime.device import open_device
from ulna.backends.gpu.runtime.discovery import adapters
from ulna.backends.gpu.runtime.program import Program
from ulna.backends.protocol import RunFunction, TraceEvent
from ulna.ir.dims import DimBindings, DimEvaluator
from ulna.ir.types import Array

_MAP_MODE: Final = "READ_NOSYNC"
"""With "READ", wgpu makes an additional, empty submission."""


@dataclass(eq=False)
class GpuExecutable:
    """Implements `Executable` on the preferred adapter. It is serializable until it is bound."""

    program: Program | DeviceProgram
    """The first `bind` replaces the `Program`, to release the host's copy of the weights."""

    def __post_init__(self) -> None:
        assert isinstance(self.program, Program)
        self._device = open_device(adapters()[0])
        with self._device.acquire():
            self._device_program = self._device.retain_resources(
                DeviceProgram(self.program, self._device), owner=self
            )

    def bind(
        self, dim_bindings: DimBindings, trace_events: list[TraceEvent] | None = None
    ) -> RunFunction:
        self.program = self._device_program
        return partial(self._run, tuple(dim_bindings.items()), trace_events)

    def measure_seconds(self, dim_bindings: DimBindings, repeat_count: int) -> float:
        """Return the mean time of `repeat_count` runs of all shaders, on the latest run's data."""
        with self._device.acquire():
            (event,) = time_tasks(
                self._device, [self._list_dispatches(dim_bindings) * repeat_count]
            )
        return (event.end - event.start) / repeat_count

    def _list_dispatches(self, dim_bindings: DimBindings) -> list[Dispatch]:
        binding = self._device_program.get_binding(tuple(dim_bindings.items()))
        return [dispatch for task in binding.tasks for dispatch in task]

    def _run(
        self,
        dim_items: tuple[tuple[str, int], ...],
        trace_events: list[TraceEvent] | None,
        *inputs: Array,
    ) -> list[Array]:
        with self._device.acquire():
            try:
                arrays = self._execute(
                    self._device_program.get_binding(dim_items), inputs, trace_events
                )
            except BaseException:
                self._device_program.release_buffers()  # An interrupt may leave one half mapped.
                raise
        program = self._device_program.program
        output_count = len(program.outputs)
        if program.index_checks:
            _validate_runtime_indices(program, arrays[output_count:], dict(dim_items))
        return arrays[:output_count]

    def _execute(
        self, binding: Binding, inputs: Sequence[Array], trace_events: list[TraceEvent] | None
    ) -> list[Array]:
        device = self._device
        for index, buffer in binding.input_buffers.items():
            device.write_array(buffer, inputs[index])
        if trace_events is None:
            self._submit_commands(binding)
        else:
            trace_events += time_tasks(device, binding.tasks)
            device.handle.queue.submit(encode_commands(device, (), binding.downloads, None))
        buffers = dict.fromkeys(download.destination for download in binding.downloads)
        for promise in [buffer.map_async(_MAP_MODE) for buffer in buffers]:
            promise.sync_wait()
        arrays = [download.read_array() for download in binding.downloads]
        for buffer in buffers:
            buffer.unmap()
        return arrays

    def _submit_commands(self, binding: Binding) -> None:
        """Submit one run. If `binding` recurs, encode its next run while the device is busy."""
        encode_run = partial(
            encode_commands,
            self._device,
            [dispatch for task in binding.tasks for dispatch in task],
            binding.downloads,
            self._device_program.program.max_submission_operations,
        )
        command_buffers = binding.next_commands or encode_run()
        binding.next_commands = []  # Submitting a command buffer twice would abort the process.
        for command_buffer in command_buffers:
            self._device.handle.queue.submit([command_buffer])
        if binding.has_run:
            binding.next_commands = encode_run()
        binding.has_run = True


def _validate_runtime_indices(
    program: Program, index_arrays: Sequence[Array], dim_bindings: DimBindings
) -> None:
    from ulna.ops.indexing import validate_indices  # Most cached models need no op.

    evaluate = DimEvaluator(dim_bindings)
    for check, indices in zip(program.index_checks, index_arrays, strict=True):
        validate_indices(indices, evaluate(check.axis_size), check.allow_negative)
