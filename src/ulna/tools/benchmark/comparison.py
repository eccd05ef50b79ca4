"""Times a model on Ulna and on other engines. Only times from the same run are comparable."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Final

from ulna.errors import BackendError, InputError, UlnaError
from ulna.ir.types import Array
from ulna.runtime.description import StepDescription
from ulna.runtime.model import Model
from ulna.runtime.origin import FileOrigin
from ulna.runtime.profiling import measure_engine_peak
from ulna.runtime.settings import Settings
from ulna.tools.benchmark import peers
from ulna.tools.compare import compare_steps, is_within_tolerance
from ulna.tools.compare.tolerance import compute_relative_error
from ulna.tools.io import random_inputs
from ulna.tools.io.random_inputs import Feed

ULNA: Final = "ulna"
_WORKER_SPIN_SECONDS: Final = 0.1
"""How long an engine's workers may spin after a call, which would slow down the next engine."""
_MIN_ROUNDS: Final = 2
_PEER_TOLERANCE: Final = 1e-2
"""A peer whose float outputs differ by more than this computes a different function."""

type Call = Callable[[], object]
type ProgressCallback = Callable[[str], None]


class OutputMismatchError(UlnaError):
    """Ulna's output is incorrect, so its latency is not measured."""


@dataclass(frozen=True)
class BenchmarkConfig:
    rounds: int = 7
    seconds_per_round: float = 0.15
    """The minimum measurement time of each engine in each round."""
    min_calls_per_round: int = 3
    time_budget_seconds: float | None = None
    """Once timing has taken this long, rounds after the first `_MIN_ROUNDS` are skipped."""
    reduced_precision: bool = False
    """Whether peers use their default precision, and Ulna's error is measured, not checked."""


@dataclass(frozen=True)
class BenchmarkResult:
    seconds: dict[str, float]
    """For each engine, the median over the rounds of the median latency."""
    latencies: list[float]
    """The latency of each of Ulna's calls."""
    skipped_peers: dict[str, str] = field(default_factory=dict)
    """The reason that each of these peers was not timed."""
    peak_utilization: float | None = None
    relative_errors: dict[str, float] = field(default_factory=dict)
    """With reduced precision, each engine's relative L2 error against a float32 run."""

    @property
    def fastest_peer(self) -> str | None:
        return min(self.seconds.keys() - {ULNA}, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's latency divided by Ulna's."""
        return self.seconds[self.fastest_peer] / self.seconds[ULNA] if self.fastest_peer else None


def run_benchmark(
    model: Model,
    path: Path,
    feeds: Sequence[Feed],
    peer_names: Sequence[str],
    config: BenchmarkConfig,
    on_progress: ProgressCallback = lambda _: None,
) -> BenchmarkResult:
    """Verify and time each engine, cycling through `feeds`. A peer that fails is skipped."""
    origin = model.engine.file_origin
    if origin is None and peer_names:
        raise InputError("other engines need the model's .onnx or .tflite file")
    threads = model.engine.options.threads
    calls: dict[str, Sequence[Call]] = {ULNA: [partial(model, *feed.values()) for feed in feeds]}
    outputs: dict[str, Sequence[Array]] = {ULNA: list(model.run(feeds[0]).values())}
    skipped_peers = {}
    for name in peer_names:
        assert origin is not None
        peer = peers.get_peer(name)
        on_progress(f"Loading the model into {peer.title}")
        try:
            with peers.isolate_peer(peer, origin.file):
                bind_feed = peer.create_runner(path, feeds[0], threads, config.reduced_precision)
                outputs[name] = bind_feed(feeds[0])()
                calls[name] = list(map(bind_feed, feeds))
        except BackendError as error:
            skipped_peers[name] = str(error)
    on_progress("Verifying the outputs")
    relative_errors = {}
    if origin and config.reduced_precision:
        relative_errors = _measure_errors(model, origin, feeds[0], outputs)
    elif origin and len(outputs) > 1:
        for name in _verify_outputs(model, origin, feeds[0], outputs):
            skipped_peers[name] = f"{peers.get_peer(name).title} computes different outputs"
            del calls[name]
    result = time_interleaved(calls, threads, config, on_progress)
    return dataclasses.replace(
        result,
        skipped_peers=skipped_peers,
        peak_utilization=_estimate_peak_seconds(model, feeds[0]) / result.seconds[ULNA] or None,
        relative_errors=relative_errors,
    )


def time_interleaved(
    calls: Mapping[str, Sequence[Call]],
    threads: int,
    config: BenchmarkConfig,
    on_progress: ProgressCallback = lambda _: None,
) -> BenchmarkResult:
    """Time every engine in each round, so that drift in the host's speed affects all equally."""
    rounds: dict[str, list[list[float]]] = {name: [] for name in calls}
    call_cycles = {name: itertools.cycle(engine_calls) for name, engine_calls in calls.items()}
    start_time = time.perf_counter()
    for round_index in range(config.rounds):
        if config.time_budget_seconds is not None and round_index >= _MIN_ROUNDS:
            if time.perf_counter() - start_time > config.time_budget_seconds:
                break
        on_progress(f"Timing, round {round_index + 1} of {config.rounds}")
        for name, call_cycle in call_cycles.items():
            if threads > 1 and len(calls) > 1:
                time.sleep(_WORKER_SPIN_SECONDS)
            rounds[name].append(_time_round(call_cycle, config))
    seconds = {name: statistics.median(map(statistics.median, rounds[name])) for name in rounds}
    return BenchmarkResult(seconds, list(itertools.chain.from_iterable(rounds.get(ULNA, ()))))


def is_quantized(model: Model, feed: Feed) -> bool:
    """Return whether any step of `model` multiplies integer matrices."""
    return any(step.integer and step.multiply_adds for step in _describe_steps(model, feed))


def _describe_steps(model: Model, feed: Feed) -> list[StepDescription]:
    return model.engine.describe_steps(random_inputs.prepare_arguments(model, feed))


def _time_round(calls: Iterator[Call], config: BenchmarkConfig) -> list[float]:
    next(calls)()  # Warm up: the other engines have evicted this one from the CPU caches.
    latencies: list[float] = []
    deadline = time.perf_counter() + config.seconds_per_round
    while len(latencies) < config.min_calls_per_round or time.perf_counter() < deadline:
        call = next(calls)
        start_time = time.perf_counter()
        call()
        latencies.append(time.perf_counter() - start_time)
    return latencies


def _estimate_peak_seconds(model: Model, feed: Feed) -> float:
    """Return the latency at the CPU's peak MAC rate, or 0 if the model does not run on the CPU."""
    steps = _describe_steps(model, feed)
    if any(step.backend == "gpu" for step in steps):
        return 0
    peak = measure_engine_peak(model.engine)
    if not peak:
        return 0
    return sum(peak.estimate_seconds(step.multiply_adds, step.integer) for step in steps)


def _verify_outputs(
    model: Model, origin: FileOrigin, feed: Feed, outputs: Mapping[str, Sequence[Array]]
) -> list[str]:
    """Raise if Ulna's outputs are incorrect, and return the peers whose outputs are.

    The oracle is the format's native engine for floats, and the reference backend for integers.
    """
    is_quantized_model = is_quantized(model, feed)
    native_peer = peers.get_native_peer_name(origin.file)
    if native_peer in outputs and not is_quantized_model:
        oracle = native_peer
        expected = outputs[oracle]
    else:
        oracle = "reference"
        expected = list(Model(origin, Settings((oracle,), 1, "float32")).run(feed).values())
    # If intermediate floats are quantized, only a step-by-step comparison is conclusive.
    if not is_within_tolerance(outputs[ULNA], expected):
        comparison = compare_steps(model, feed, oracle)
        if comparison.first_divergence:
            raise OutputMismatchError(comparison.summary)
    if is_quantized_model:  # Peers round differently, which can change the outputs substantially.
        return []
    return [
        name
        for name in outputs.keys() - {ULNA, native_peer}
        if not is_within_tolerance(outputs[ULNA], outputs[name], _PEER_TOLERANCE)
    ]


def _measure_errors(
    model: Model, origin: FileOrigin, feed: Feed, outputs: Mapping[str, Sequence[Array]]
) -> dict[str, float]:
    """Return each engine's relative error against a float32 run, on the native engine if loaded."""
    native_peer = peers.get_native_peer_name(origin.file)
    if native_peer in outputs:  # ONNX Runtime and LiteRT default to float32.
        expected = outputs[native_peer]
    else:
        threads = model.engine.options.threads
        expected = list(Model(origin, Settings(("cpu",), threads, "float32")).run(feed).values())
    return {name: compute_relative_error(actual, expected) for name, actual in outputs.items()}
