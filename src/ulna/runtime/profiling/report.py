"""The result of profiling, and its output formats: a table, JSON, a Chrome trace and HTML."""

import dataclasses
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Final

from ulna._text import (
    escape_control_characters,
    format_count,
    format_duration,
    format_key_values,
    format_si,
    format_table,
    truncate_name,
)
from ulna.backends.peak_throughput import PeakThroughput
from ulna.backends.protocol import TraceEvent
from ulna.runtime.description import StepDescription

_MAX_BAR_WIDTH: Final = 10
_MAX_SUMMARY_KERNELS: Final = 5
_MAX_TRACE_NAME_LENGTH: Final = 80


@dataclass(frozen=True)
class TimedStep(StepDescription):
    """A step with its measured time."""

    seconds: float
    """The step's contribution to the latency. Concurrent steps share their time equally."""
    share: float
    """`seconds` as a fraction of the sum over all steps."""
    share_of_peak: float | None
    """The multiply-adds' time at peak throughput, over `seconds`. Skipping some can exceed 1."""


@dataclass(frozen=True, repr=False)
class Profile:
    """The result of `Model.profile`. Times are in seconds. The field names are `--json` keys."""

    model: str
    inputs: dict[str, str]
    threads: int
    runs: int
    latency: float
    """The duration of an untraced call."""
    timed_latency: float
    """The time from the start of a traced call to the end of its last step."""
    load_seconds: dict[str, float]
    peak: PeakThroughput | None
    steps: list[TimedStep]
    spans: list[TraceEvent]
    """The events of one representative run, timed from its start. `task` is a step id."""

    @property
    def share_of_peak(self) -> float | None:
        """The time of the CPU's multiply-adds at peak throughput, as a fraction of `latency`."""
        peak_seconds = sum(step.seconds * (step.share_of_peak or 0) for step in self.steps)
        return peak_seconds / self.latency if peak_seconds else None

    def __repr__(self) -> str:
        return self.table()

    def table(self, top: int | None = None) -> str:
        """Format all steps in execution order, or only the `top` slowest."""
        steps = self.steps
        if top is not None:
            steps = sorted(steps, key=lambda step: -step.seconds)[:top]
        max_seconds = max((step.seconds for step in steps), default=0) or 1
        rows = [
            (
                step.id,
                format_duration(step.seconds),
                f"{step.share:.1%}",
                "#" * round(_MAX_BAR_WIDTH * step.seconds / max_seconds),
                "" if step.share_of_peak is None else f"{step.share_of_peak:.0%}",
                step.title,
                ", ".join(step.outputs),
                truncate_name(step.name),
            )
            for step in steps
        ]
        header = ">id", ">time", ">share", "", ">peak", "kernel", "output", "layer"
        return f"{format_table(header, rows)}\n\n{format_key_values(self._summarize())}"

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `ulna profile --json`: all fields except `spans`."""
        fields = dataclasses.asdict(dataclasses.replace(self, spans=[]))
        del fields["spans"]
        return fields | {"share_of_peak": self.share_of_peak}

    def trace(self) -> str:
        """Format `spans` as a Chrome trace, which Perfetto opens, with one track per thread."""
        track_ids = {name: track_id for track_id, name in enumerate(self._list_track_names(), 1)}
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.model}}
        ]
        events += (
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track_id, "args": {"name": name}}
            for name, track_id in track_ids.items()
        )
        for span in self.spans:
            step = self.steps[span.task]
            # With integer nanoseconds and a gap of one, consecutive spans cannot appear to overlap.
            start_ns = round(span.start * 1e9)
            duration_ns = max(round(span.end * 1e9) - start_ns - 1, 0)
            details = {"step": step.id, "ops": step.ops, "tile": step.tile, "outputs": step.outputs}
            events.append(
                {
                    "ph": "X",
                    "name": truncate_name(step.name, _MAX_TRACE_NAME_LENGTH),
                    "cat": step.kernel,
                    "args": details,
                    "pid": 1,
                    "tid": track_ids[self._get_track_name(span)],
                    "ts": start_ns / 1e3,
                    "dur": duration_ns / 1e3,
                }
            )
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})

    def html(self) -> str:
        """Render a self-contained page with a timeline, a roofline plot, a table and the graph."""
        import jinja2

        track_names = self._list_track_names()
        spans = [
            (span.task, track_names.index(self._get_track_name(span)), span.start, span.end)
            for span in self.spans
        ]
        data: dict[str, Any] = {**self.to_dict(), "lanes": track_names, "spans": spans}
        for step in data["steps"]:
            step["label"] = truncate_name(step["name"])
            step["layers"] = [escape_control_characters(name) for name in step["layers"]]
        loader = jinja2.PackageLoader(__package__, "page")
        template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
        return template.render(title=escape_control_characters(self.model), profile=data)

    def _get_track_name(self, span: TraceEvent) -> str:
        backend = self.steps[span.task].backend
        return f"thread {span.thread}" if backend in ("cpu", "reference") else backend

    def _list_track_names(self) -> list[str]:
        names = {self._get_track_name(span) for span in self.spans}
        return sorted(names, key=lambda name: (len(name), name))  # "thread 9" before "thread 10"

    def _summarize(self) -> list[tuple[str, str]]:
        kernel_shares: dict[str, float] = defaultdict(float)
        for step in self.steps:
            kernel_shares[step.kernel] += step.share
        top_kernels = sorted(kernel_shares.items(), key=lambda item: -item[1])
        del top_kernels[_MAX_SUMMARY_KERNELS:]
        total_seconds = sum(step.seconds for step in self.steps)
        work = f"{format_si(sum(step.multiply_adds for step in self.steps))} multiply-adds"
        if self.peak and self.share_of_peak:
            work += f", {self.share_of_peak:.0%} of the peak of {self.peak.target}"
        threads = format_count(self.threads, "thread")
        phases = (f"{name} {format_duration(time)}" for name, time in self.load_seconds.items())
        return [
            ("latency", f"{format_duration(self.latency)} on {threads}"),
            ("steps", f"{len(self.steps)}, which add up to {format_duration(total_seconds)}"),
            ("kernels", ", ".join(f"{kernel} {share:.0%}" for kernel, share in top_kernels)),
            ("work", work),
            ("load", ", ".join(phases)),
        ]
