"""Measures and formats a model's latency, startup time and peak memory."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import numpy as np

from ulna._text import format_bytes, format_count, format_duration, format_key_values, format_table
from ulna.ir.types import TensorType
from ulna.runtime.model import Model
from ulna.tools.benchmark.comparison import ULNA, BenchmarkConfig, ProgressCallback, run_benchmark
from ulna.tools.benchmark.peers import get_peer
from ulna.tools.benchmark.startup import StartupResult, measure_startup
from ulna.tools.io.random_inputs import Feed

_PERCENTILES: Final = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class PeerLatency:
    seconds: float
    ratio: float
    """The peer's latency divided by Ulna's."""


@dataclass(frozen=True)
class BenchmarkReport:
    """The result of `ulna bench`."""

    model: str
    inputs: dict[str, str]
    threads: int
    call_count: int = field(metadata={"json_key": "calls"})
    latency_seconds: dict[str, float]
    calls_per_second: float
    peak_utilization: float | None = field(metadata={"json_key": "share_of_peak"})
    cold: StartupResult
    warm: StartupResult
    peer_latencies: dict[str, PeerLatency] = field(metadata={"json_key": "against"})
    skipped_peers: dict[str, str] = field(metadata={"json_key": "left_out"})

    def __str__(self) -> str:
        sections = [self._format_latency(), self._format_startup()]
        if self.peer_latencies:
            rows = [
                (get_peer(name).title, format_duration(latency.seconds), f"{latency.ratio:.2f}x")
                for name, latency in self.peer_latencies.items()
            ]
            sections.append(format_table(("baseline", ">median", ">Ulna's speedup"), rows))
        if reasons := self.skipped_peers.values():
            sections.append("\n".join(f"skipped: {reason}" for reason in reasons))
        return "\n\n".join(sections)

    def _format_latency(self) -> str:
        inputs = [f"{name} {tensor_type}" for name, tensor_type in self.inputs.items()]
        latencies = [
            f"{name} {format_duration(seconds)}" for name, seconds in self.latency_seconds.items()
        ]
        calls = format_count(self.call_count, "inference")
        rows = [
            ("inputs", ", ".join(inputs)),
            ("timed", f"{calls} on {format_count(self.threads, 'thread')}"),
            ("latency", ", ".join(latencies)),
            ("throughput", f"{self.calls_per_second:,.1f} inferences/s"),
        ]
        if self.peak_utilization:
            rows.append(("utilization", f"{self.peak_utilization:.0%} of the peak MAC rate"))
        return format_key_values(rows)

    def _format_startup(self) -> str:
        rows = [
            (
                cache_state,
                format_duration(result.load_seconds),
                format_duration(result.first_inference_seconds),
                format_bytes(result.peak_memory_bytes),
            )
            for cache_state, result in (("cold cache", self.cold), ("warm cache", self.warm))
        ]
        return format_table(("new process", ">load", ">first inference", ">peak memory"), rows)


def measure_model(
    model: Model,
    *,
    path: Path,
    load_options: Mapping[str, object],
    feeds: Sequence[Feed],
    peer_names: Sequence[str],
    config: BenchmarkConfig,
    on_progress: ProgressCallback,
) -> BenchmarkReport:
    """Benchmark `model`, which must be the result of `ulna.load(path, **load_options)`."""
    result = run_benchmark(model, path, feeds, peer_names, config, on_progress)
    with tempfile.TemporaryDirectory() as cache_directory:
        on_progress("Starting a process with an empty cache")
        cold = measure_startup(path, feeds[0], load_options, Path(cache_directory))
        on_progress("Starting a process with a warm cache")
        warm = measure_startup(path, feeds[0], load_options, Path(cache_directory))
    percentiles = np.percentile(result.latencies, list(_PERCENTILES.values())).tolist()
    return BenchmarkReport(
        model=path.name,
        inputs={
            name: str(TensorType(array.shape, array.dtype)) for name, array in feeds[0].items()
        },
        threads=model.engine.options.threads,
        call_count=len(result.latencies),
        latency_seconds=dict(zip(_PERCENTILES, percentiles, strict=True)),
        calls_per_second=len(result.latencies) / sum(result.latencies),
        peak_utilization=result.peak_utilization,
        cold=cold,
        warm=warm,
        peer_latencies={
            name: PeerLatency(seconds, ratio=seconds / result.seconds[ULNA])
            for name, seconds in result.seconds.items()
            if name != ULNA
        },
        skipped_peers=result.skipped_peers,
    )
