"""Simulate a model on many cores, by replaying measured work item times through the scheduler.

The work items of each thread count's real schedule are timed one after another on one core. The
simulation follows the dispatcher's policy. It models neither shared caches nor memory bandwidth.
"""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import ulna
from benchmarks import cases, harness
from ulna._text import format_duration, format_table
from ulna.backends.cpu.runtime.command_buffer import WORD_BYTES, CommandBufferBuilder, Header
from ulna.backends.cpu.runtime.scheduler import Schedule, WorkItemField
from ulna.backends.protocol import TraceEvent
from ulna.cli import console
from ulna.platform import topology
from ulna.runtime.executor import bind_specialization

_CORE_SPEEDS = {
    "2 cores": [1.0] * 2,
    "4 fast and 4 half-speed cores": [1.0] * 4 + [0.5] * 4,
    "16 cores": [1.0] * 16,
    "64 cores": [1.0] * 64,
}
_CACHE_MISS_SECONDS = 100e-9
"""The assumed time to read or write a word that another core wrote."""
_BARRIER_CACHE_MISSES = 6


class PipelineTimes(NamedTuple):
    """The seconds that each task takes on a fast core."""

    warm_seconds: Sequence[float]
    cold_seconds: Sequence[float]
    thread_count: int
    cold_start_cost: int


class Measurement(NamedTuple):
    pipelines: Sequence[PipelineTimes]
    other_seconds: float
    """The time of the steps on other backends, which are serial."""


def measure_tasks(case: cases.Case, core_speeds: Sequence[float], run_count: int) -> Measurement:
    """Run the schedule for `core_speeds` serially, and keep each work item's shortest time."""
    model = ulna.load(case.path, threads=len(core_speeds))
    feed = case.make_feeds(model)[0]
    inputs = [feed[spec.name] for spec in model.inputs]
    specialization, dim_bindings = model.engine.get_specialization(inputs)
    schedules = []
    bind_dims = CommandBufferBuilder.bind_dims

    def bind_serially(*arguments: Any) -> object:
        command_buffer = bind_dims(*arguments)
        command_buffer.data[Header.THREAD_COUNT * WORD_BYTES :][:WORD_BYTES].view(np.int64)[0] = 1
        schedules.append(command_buffer.schedule)
        return command_buffer

    events: list[TraceEvent] = []
    with (
        mock.patch.object(CommandBufferBuilder, "bind_dims", bind_serially),
        mock.patch.object(topology, "has_slow_cores", return_value=min(core_speeds) < 1),
    ):
        run = bind_specialization(specialization, dim_bindings, events)
        for _ in range(run_count):
            run(*inputs)
    seconds = np.reshape([event.end - event.start for event in events], (run_count, -1)).min(axis=0)
    steps = [specialization.steps[event.task] for event in events[: len(seconds)]]
    is_native = np.array([step.backend == "cpu" for step in steps])
    item_seconds = iter(seconds[is_native])
    pipelines = [times for schedule in schedules for times in _sum_tasks(schedule, item_seconds)]
    return Measurement(pipelines, seconds[~is_native].sum())


def _sum_tasks(schedule: Schedule, item_seconds: Iterator[float]) -> Iterator[PipelineTimes]:
    """Consume the times of the work items that have rows, in the order of a serial run."""
    for first_item, call_count, task_count, thread_count, cost in schedule.pipelines.tolist():
        items = schedule.work_items[first_item:][: call_count * task_count]
        items = items.reshape(call_count, task_count, -1).transpose(2, 1, 0)
        row_counts = items[WorkItemField.ROW_END] - items[WorkItemField.ROW_START]
        extra_rows = items[WorkItemField.ROW_START] - items[WorkItemField.COLD_ROW_START]
        seconds = np.zeros(row_counts.shape)
        seconds[row_counts > 0] = [next(item_seconds) for _ in range(np.count_nonzero(row_counts))]
        seconds_per_row = seconds.sum(axis=0) / np.maximum(row_counts.sum(axis=0), 1)
        warm_seconds = seconds.sum(axis=1)
        cold_seconds = warm_seconds + extra_rows @ seconds_per_row
        yield PipelineTimes(warm_seconds.tolist(), cold_seconds.tolist(), thread_count, cost)


def simulate_pipeline(times: PipelineTimes, core_speeds: Sequence[float]) -> float:
    """Return the seconds from the publication of a pipeline to the end of its last task."""
    thread_count = times.thread_count
    if thread_count == 1:
        return sum(times.warm_seconds) / core_speeds[0]
    bounds = [len(times.warm_seconds) * index // thread_count for index in range(thread_count + 1)]
    queues = [range(bounds[thread], bounds[thread + 1]) for thread in range(thread_count)]
    distances = [1 << bit for bit in range((thread_count - 1).bit_length())]
    idle_threads = [(0.0, thread, True) for thread in range(thread_count)]
    end_time = 0.0
    while idle_threads:
        now, thread, is_cold = heapq.heappop(idle_threads)
        for distance in () if queues[thread] else distances:
            now += _CACHE_MISS_SECONDS
            victim = (thread + distance) % thread_count
            if (count := (len(queues[victim]) + 1 - times.cold_start_cost) // 2) > 0:
                queues[thread] = queues[victim][-count:]
                queues[victim] = queues[victim][:-count]
                is_cold = True
                break
        if queues[thread]:
            task = queues[thread][0]
            queues[thread] = queues[thread][1:]
            task_seconds = times.cold_seconds if is_cold else times.warm_seconds
            now += task_seconds[task] / core_speeds[thread]
            end_time = max(end_time, now)
            heapq.heappush(idle_threads, (now, thread, False))
    # At worst, the threads all update the completion counter at once.
    return end_time + (_BARRIER_CACHE_MISSES + thread_count / 2) * _CACHE_MISS_SECONDS


def simulate_model(measurement: Measurement, core_speeds: Sequence[float]) -> float:
    pipeline_seconds = (simulate_pipeline(times, core_speeds) for times in measurement.pipelines)
    return measurement.other_seconds + sum(pipeline_seconds)


def main() -> None:
    parser = harness.make_single_model_parser(__doc__ or "", "resnet18.onnx")
    parser.add_argument("--feeds", type=Path, help="a .npz file of stacked inputs")
    parser.add_argument("--runs", type=harness.parse_count, default=10)
    arguments = parser.parse_args()
    case = cases.Case(arguments.model, feeds_path=arguments.feeds)
    serial_seconds = simulate_model(measure_tasks(case, [1], arguments.runs), [1])
    rows = [("1 core", format_duration(serial_seconds), "1.00", "100%")]
    for label, core_speeds in _CORE_SPEEDS.items():
        measurement = measure_tasks(case, core_speeds, arguments.runs)
        seconds = simulate_model(measurement, core_speeds)
        speedup = serial_seconds / seconds
        efficiency = speedup / sum(core_speeds)
        rows.append((label, format_duration(seconds), f"{speedup:.2f}", f"{efficiency:.0%}"))
    header = "simulated machine", ">latency", ">speedup", ">of combined throughput"
    console.print_result(format_table(header, rows))


if __name__ == "__main__":
    main()
