"""Encodes dispatches into command buffers, and times them."""

import time
from collections.abc import Sequence
from typing import Final

import numpy as np
import wgpu

from ulna.backends.gpu.runtime.binding import Dispatch, Download, split_by_budget
from ulna.backends.gpu.runtime.device import Device
from ulna.backends.protocol import TraceEvent
from ulna.ir.types import INT64

_MAX_TIMESTAMPS: Final = 4096


def encode_commands(
    device: Device,
    dispatches: Sequence[Dispatch],
    downloads: Sequence[Download],
    max_operations: int | None,
) -> list[wgpu.GPUCommandBuffer]:
    """Encode `dispatches` and then `downloads`, as one command buffer for each submission.

    A driver's watchdog times each submission, so each gets at most `max_operations`.
    """
    encoders = []
    operation_counts = [dispatch.operation_count for dispatch in dispatches]
    for indices in split_by_budget(operation_counts, max_operations):
        encoders.append(device.handle.create_command_encoder())
        _encode_pass(encoders[-1], dispatches[indices.start : indices.stop])
    for download in downloads:
        encoders[-1].copy_buffer_to_buffer(
            download.source, 0, download.destination, download.destination_offset, download.size
        )
    return [encoder.finish() for encoder in encoders]


def time_tasks(device: Device, tasks: Sequence[Sequence[Dispatch]]) -> list[TraceEvent]:
    """Run the dispatches of each of `tasks` as one submission, and return its interval."""
    if device.has_timestamps and 0 < 2 * len(tasks) <= _MAX_TIMESTAMPS:
        return _time_on_device(device, tasks)
    return _time_on_host(device, tasks)


def _encode_pass(
    encoder: wgpu.GPUCommandEncoder,
    dispatches: Sequence[Dispatch],
    timestamp_writes: wgpu.ComputePassTimestampWrites | None = None,
) -> None:
    compute_pass = encoder.begin_compute_pass(timestamp_writes=timestamp_writes)
    for pipeline, bind_group, workgroup_counts, _ in dispatches:
        compute_pass.set_pipeline(pipeline)
        compute_pass.set_bind_group(0, bind_group)
        compute_pass.dispatch_workgroups(*workgroup_counts)
    compute_pass.end()


def _time_on_device(device: Device, tasks: Sequence[Sequence[Dispatch]]) -> list[TraceEvent]:
    """Run the tasks between timestamps. The first timestamp is mapped to the first submission."""
    timestamp_count = 2 * len(tasks)
    query_set = device.handle.create_query_set(type="timestamp", count=timestamp_count)
    resolved = device.create_buffer(timestamp_count * INT64.itemsize, "QUERY_RESOLVE|COPY_SRC")
    encoders = [device.handle.create_command_encoder() for _ in tasks]
    for index, (encoder, dispatches) in enumerate(zip(encoders, tasks, strict=True)):
        timestamp_writes = wgpu.ComputePassTimestampWrites(
            query_set=query_set,
            beginning_of_pass_write_index=2 * index,
            end_of_pass_write_index=2 * index + 1,
        )
        _encode_pass(encoder, dispatches, timestamp_writes)
    encoders[-1].resolve_query_set(query_set, 0, timestamp_count, resolved, 0)
    command_buffers = [encoder.finish() for encoder in encoders]
    start = time.perf_counter()
    for command_buffer in command_buffers:
        device.handle.queue.submit([command_buffer])
    nanoseconds = np.frombuffer(device.handle.queue.read_buffer(resolved), INT64).reshape(-1, 2)
    seconds = start + (nanoseconds - nanoseconds[0, 0]) * 1e-9
    return [TraceEvent(index, 0, *interval) for index, interval in enumerate(seconds.tolist())]


def _time_on_host(device: Device, tasks: Sequence[Sequence[Dispatch]]) -> list[TraceEvent]:
    """Wait for each task's submission. Each interval includes the submission's latency."""
    queue = device.handle.queue
    queue.submit([])
    queue.on_submitted_work_done_sync()
    events = []
    for index, dispatches in enumerate(tasks):
        command_buffers = encode_commands(device, dispatches, (), None)
        start = time.perf_counter()
        queue.submit(command_buffers)
        queue.on_submitted_work_done_sync()
        events.append(TraceEvent(index, 0, start, time.perf_counter()))
    return events
