"""Warns once if a step that fell back to NumPy dominates a model's inference time."""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from threading import Lock
from typing import Final

from ulna._diagnostics import log_warning
from ulna.backends.protocol import Executable, RunFunction, TraceEvent, Value
from ulna.compiler.specialization import Specialization, Step
from ulna.ir.dims import DimBindings
from ulna.runtime.executor import bind_specialization

OBSERVATION_SECONDS: Final = 0.25
"""The total inference time after which the monitor decides, and stops measuring."""
_MAX_FALLBACK_SHARE: Final = 0.5
_CONTROL_FLOW_KERNELS: Final = frozenset({"If", "While", "Loop", "Scan"})
"""These steps spend their time in compiled subgraphs rather than in NumPy."""


class FallbackMonitor:
    """Times the first inferences of one engine. It does not wrap code that has no fallback."""

    def __init__(self) -> None:
        self.is_active = True
        self._total_seconds = 0.0
        self._fallback_seconds: dict[tuple[str, str | None], float] = defaultdict(float)
        """The accumulated time of fallback steps, by op type and fallback reason."""
        self._decision_lock = Lock()
        """Is acquired without blocking and never released, so that only one thread decides."""

    def bind_specialization(
        self, specialization: Specialization, dim_bindings: DimBindings
    ) -> RunFunction:
        """Return the function that runs `specialization`, with timing if that is still needed."""
        steps = specialization.steps
        if not self.is_active or not any(map(_is_fallback, steps)):
            return bind_specialization(specialization, dim_bindings)
        first_steps = [partition.first_step for partition in specialization.partitions]
        step_ranges = pairwise([*first_steps, len(steps)])
        partitions = []
        for partition, (start, stop) in zip(specialization.partitions, step_ranges, strict=True):
            partition_steps = steps[start:stop]
            if partition_steps and partition_steps[0].backend == "reference":
                executable = _TimedExecutable(partition.executable, partition_steps, self)
                partition = partition._replace(executable=executable)
            partitions.append(partition)
        timed_specialization = replace(specialization, partitions=tuple(partitions))
        return partial(self._run_timed, bind_specialization(timed_specialization, dim_bindings))

    def record_step(self, step: Step, seconds: float) -> None:
        if _is_fallback(step):
            op_type = "+".join(dict.fromkeys(step.ops)) or step.kernel
            self._fallback_seconds[op_type, step.reason] += seconds

    def _run_timed(self, run: RunFunction, *inputs: Value) -> Value:
        if not self.is_active:
            return run(*inputs)
        start = time.perf_counter()
        results = run(*inputs)
        self._total_seconds += time.perf_counter() - start
        if self._total_seconds >= OBSERVATION_SECONDS and self._decision_lock.acquire(False):
            self.is_active = False
            self._warn_if_dominant()
        return results

    def _warn_if_dominant(self) -> None:
        fallback_seconds = self._fallback_seconds.copy()
        share = min(sum(fallback_seconds.values()) / self._total_seconds, 1)
        if share > _MAX_FALLBACK_SHARE:
            op_type, reason = max(fallback_seconds, key=fallback_seconds.__getitem__)
            log_warning(
                "operators that fall back to NumPy take %.0f%% of the model's time; the slowest is"
                " %s (%s)\n  help: 'ulna profile MODEL' shows the time of each step",
                100 * share,
                op_type,
                reason,
            )


@dataclass(frozen=True)
class _TimedExecutable:
    """A reference partition that reports the duration of each of its `steps` to `monitor`."""

    executable: Executable
    steps: tuple[Step, ...]
    monitor: FallbackMonitor

    def bind(
        self, dim_bindings: DimBindings, trace_events: list[TraceEvent] | None = None
    ) -> RunFunction:
        events: list[TraceEvent] = []
        run_traced = self.executable.bind(dim_bindings, events)
        run_untraced = self.executable.bind(dim_bindings, trace_events)

        def run(*inputs: Value) -> Value:
            if not self.monitor.is_active:
                return run_untraced(*inputs)
            try:
                return run_traced(*inputs)
            finally:
                completed_events = events.copy()  # Concurrent calls append to the same list.
                events.clear()
                for event in completed_events:
                    self.monitor.record_step(self.steps[event.task], event.end - event.start)

        return run


def _is_fallback(step: Step) -> bool:
    """Return whether `step` runs in NumPy although the user prefers another backend."""
    is_declined = step.backend == "reference" and step.reason is not None
    return is_declined and step.kernel not in _CONTROL_FLOW_KERNELS
