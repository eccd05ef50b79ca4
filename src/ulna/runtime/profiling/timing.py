"""Traces a model's actual schedule, and attributes the wall time to its steps."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, NamedTuple

import numpy as np

from ulna.backends.peak_throughput import MeasuresPeak, PeakThroughput
from ulna.backends.protocol import TraceEvent, Value
from ulna.ir.types import Array, TensorType
from ulna.runtime.description import StepDescription
from ulna.runtime.engine import Engine
from ulna.runtime.executor import bind_specialization
from ulna.runtime.profiling.report import Profile, TimedStep

_DEFAULT_DURATION_SECONDS: Final = 1.0
_IDLE_SECONDS: Final = 0.001
_MIN_RUN_COUNT: Final = 5
_MAX_RUN_COUNT: Final = 200


class _Sample(NamedTuple):
    """The timings of one untraced call and of the traced call that follows it."""

    latency: float
    """The duration of the untraced call."""
    events: Array
    """One row per `TraceEvent`, with times relative to the start of the traced call."""

    @property
    def traced_latency(self) -> float:
        return float(self.events[:, -1].max(initial=0))


def profile_engine(engine: Engine, values: Sequence[Value], run_count: int | None) -> Profile:
    """Profile `run_count` inferences on `values`, or by default those of about one second."""
    samples = _collect_samples(engine, values, run_count)
    steps = engine.describe_steps(values)
    # The fastest third has the least interference. Unlike medians, its means are additive.
    fastest_count = (len(samples) + 2) // 3
    fastest = sorted(samples, key=lambda sample: sample.traced_latency)[:fastest_count]
    step_seconds = np.mean(
        [attribute_wall_time(sample.events, len(steps)) for sample in fastest], axis=0
    )
    total_seconds = float(step_seconds.sum())
    # Measuring the peak generates code, which a compiled model never does.
    needs_peak = engine.compiled_file is None and any(step.backend == "cpu" for step in steps)
    peak = measure_engine_peak(engine) if needs_peak else None
    file = engine.file or engine.compiled_file
    median_events = fastest[fastest_count // 2].events.tolist()
    return Profile(
        model=file.name if file else "network",
        inputs={
            spec.name: str(TensorType(value.shape, value.dtype))
            for spec, value in zip(engine.signature.inputs, values, strict=False)
            if isinstance(value, np.ndarray)
        },
        threads=engine.options.threads,
        runs=len(samples),
        latency=float(np.mean(sorted(sample.latency for sample in samples)[:fastest_count])),
        timed_latency=float(np.mean([sample.traced_latency for sample in fastest])),
        load_seconds=dict(engine.load_seconds),
        peak=peak,
        steps=[
            _make_timed_step(step, float(step_seconds[step.id]), total_seconds, peak)
            for step in steps
        ],
        spans=[
            TraceEvent(int(task), int(thread), start, end)
            for task, thread, start, end in median_events
        ],
    )


def measure_engine_peak(engine: Engine) -> PeakThroughput | None:
    """Return the peak throughput of the engine's first backend that can measure one."""
    for backend in engine.backend_list.backends:
        if isinstance(backend, MeasuresPeak):
            return backend.measure_peak()
    return None


def attribute_wall_time(events: Array, step_count: int) -> Array:
    """Return the seconds of each step. Concurrent events share their interval equally."""
    tasks, _, starts, ends = events.T
    boundaries = np.sort(np.concatenate([starts, ends]))
    started_counts = np.searchsorted(np.sort(starts), boundaries[:-1], "right")
    ended_counts = np.searchsorted(np.sort(ends), boundaries[:-1], "right")
    interval_shares = np.diff(boundaries) / np.maximum(started_counts - ended_counts, 1)
    cumulative_shares = np.concatenate([[0], np.cumsum(interval_shares)])
    event_seconds = (
        cumulative_shares[np.searchsorted(boundaries, ends)]
        - cumulative_shares[np.searchsorted(boundaries, starts)]
    )
    return np.bincount(tasks.astype(int), event_seconds, step_count)


def _collect_samples(
    engine: Engine, values: Sequence[Value], run_count: int | None
) -> list[_Sample]:
    specialization, dim_bindings = engine.get_specialization(values)
    events: list[TraceEvent] = []
    run_untraced = partial(engine.run, *values)
    run_traced = partial(bind_specialization(specialization, dim_bindings, events), *values)
    run_traced()
    deadline = time.perf_counter() + _DEFAULT_DURATION_SECONDS
    samples: list[_Sample] = []
    while len(samples) < (run_count or _MAX_RUN_COUNT):
        events.clear()
        _, latency = _time_call(run_untraced, warm_up=run_untraced)
        start, _ = _time_call(run_traced, warm_up=run_untraced)
        samples.append(_Sample(latency, np.array(events).reshape(-1, 4) - [0, 0, start, start]))
        if run_count is None and len(samples) >= _MIN_RUN_COUNT and time.perf_counter() > deadline:
            break
    return samples


def _time_call(call: Callable[[], object], warm_up: Callable[[], object]) -> tuple[float, float]:
    """Return the start time and the duration of `call`.

    An idle period and `warm_up`, which wakes the workers, give every call the same initial state.
    """
    time.sleep(_IDLE_SECONDS)
    warm_up()
    start = time.perf_counter()
    call()
    return start, time.perf_counter() - start


def _make_timed_step(
    step: StepDescription, seconds: float, total_seconds: float, peak: PeakThroughput | None
) -> TimedStep:
    share_of_peak = None
    if peak and step.backend == "cpu" and step.multiply_adds and seconds:
        share_of_peak = peak.estimate_seconds(step.multiply_adds, step.integer) / seconds
    share = seconds / total_seconds if total_seconds else 0.0
    return TimedStep(**vars(step), seconds=seconds, share=share, share_of_peak=share_of_peak)
