"""Records a session's runs as a Chrome trace, with the event names that ONNX Runtime uses."""

import json
import os
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Final, NamedTuple

from ulna.backends.protocol import RunFunction, TraceEvent, Value
from ulna.compat.onnxruntime.environment import CPU_PROVIDER
from ulna.compat.onnxruntime.runner import Feed, FeedRunner
from ulna.compiler.specialization import Specialization, Step
from ulna.ir.dims import DimBindings
from ulna.runtime.engine import Engine
from ulna.runtime.input_validation import order_inputs, validate_inputs

_MAX_EVENT_COUNT: Final = 1_000_000
"""As in ONNX Runtime, runs are no longer recorded once the trace has this many events."""
_MICROSECONDS_PER_SECOND: Final = 1e6

type _Event = dict[str, object]


class _TracedBinding(NamedTuple):
    """A function that runs `specialization` at `dim_bindings`, and appends to `trace_events`."""

    specialization: Specialization
    dim_bindings: DimBindings
    trace_events: list[TraceEvent]
    run: RunFunction


class SessionProfiler:
    """Writes the trace on `finish`, or else when the profiler is collected or the process exits."""

    def __init__(self, file_prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._start_seconds = time.perf_counter()
        self._file_name = f"{file_prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[_Event] = []
        self._thread_state = threading.local()
        path = Path(self._file_name).absolute()
        self._write_once = weakref.finalize(self, _write_trace, path, self._events, os.getpid())

    def record_initialization(self) -> None:
        """Record the interval since the profiler's creation as the session's initialization."""
        self._record_session_event("session_initialization", self._start_seconds)

    def run_feed(self, runner: FeedRunner, feed: Feed) -> dict[str, Any]:
        """Return `runner.run_feed(feed)`, and record the intervals of each step on each thread."""
        if len(self._events) >= _MAX_EVENT_COUNT:
            return runner.run_feed(feed)
        model, feed = runner.prepare_call(feed)
        values = validate_inputs(model.inputs, order_inputs(model.inputs, feed))
        binding = self._get_binding(model.engine, values)
        binding.trace_events.clear()
        start = time.perf_counter()
        results = binding.run(*values)
        self._record_session_event("model_run", start)
        steps = binding.specialization.steps
        self._events += [
            self._make_node_event(event, steps[event.task]) for event in binding.trace_events
        ]
        return {spec.name: result for spec, result in zip(model.outputs, results, strict=True)}

    def finish(self) -> str:
        """Write the trace, and return its file name."""
        self._write_once()
        return self._file_name

    def _get_binding(self, engine: Engine, values: Sequence[Value]) -> _TracedBinding:
        """Reuse the calling thread's last binding, unless `values` require another."""
        specialization, dim_bindings = engine.get_specialization(values)
        binding: _TracedBinding | None = vars(self._thread_state).get("binding")
        if (
            binding is None
            or binding.specialization is not specialization
            or binding.dim_bindings != dim_bindings
        ):
            trace_events: list[TraceEvent] = []
            run = engine.bind_specialization(specialization, dim_bindings, trace_events)
            binding = _TracedBinding(specialization, dim_bindings, trace_events, run)
            self._thread_state.binding = binding
        return binding

    def _record_session_event(self, name: str, start: float) -> None:
        interval = self._make_interval(start, time.perf_counter())
        thread_id = threading.get_native_id()
        self._events.append({"cat": "Session", "name": name, "tid": thread_id, **interval})

    def _make_node_event(self, event: TraceEvent, step: Step) -> _Event:
        """Thread 0 of a run is the calling thread. Workers are identified by their pool index."""
        arguments = {
            "op_name": step.ops[0] if step.ops else step.kernel,
            "node_index": str(step.id),
            "provider": CPU_PROVIDER,
            "fused_ops": step.ops,
            "backend": step.backend,
            "kernel": step.kernel,
        }
        return {
            "cat": "Node",
            "name": f"{step.name}_kernel_time",
            "tid": event.thread or threading.get_native_id(),
            **self._make_interval(event.start, event.end),
            "args": arguments,
        }

    def _make_interval(self, start: float, end: float) -> _Event:
        """Return the fields of a complete event, for two values of `time.perf_counter`."""
        return {
            "ph": "X",
            "pid": os.getpid(),
            "ts": round((start - self._start_seconds) * _MICROSECONDS_PER_SECOND, 3),
            "dur": round((end - start) * _MICROSECONDS_PER_SECOND, 3),
            "args": {},
        }


def _write_trace(path: Path, events: list[_Event], owner_pid: int) -> None:
    """Write `events`, unless this process is a fork, which must not overwrite its parent's file."""
    if os.getpid() == owner_pid:
        path.write_text(json.dumps(events), encoding="utf-8")
