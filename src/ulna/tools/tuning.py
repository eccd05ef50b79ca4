"""`ulna.tune`: finds a model's fastest kernels on this GPU, and stores them in the cache."""

import dataclasses
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Final

import numpy as np
from rich.console import Console
from rich.progress import Progress

from ulna._text import format_count, format_duration, format_key_values
from ulna.backends.gpu import GpuBackend
from ulna.backends.gpu.compiler.plan import GpuPlan, Tuning
from ulna.backends.gpu.compiler.tuner import PlanTuner, is_close
from ulna.backends.protocol import Executable
from ulna.compiler.specialization import Step
from ulna.errors import InputError
from ulna.ir.types import Array
from ulna.ops.quantization import Quantize
from ulna.runtime import tuning_store
from ulna.runtime.engine import Engine
from ulna.runtime.executor import resolve_all_dims
from ulna.runtime.model import Model, load
from ulna.tools.benchmark.comparison import BenchmarkConfig, time_interleaved
from ulna.tools.io.random_inputs import Feed, make_random_feed, prepare_arguments

DEFAULT_TIMEOUT_SECONDS: Final = 60.0
_MIN_SPEEDUP: Final = 1.02
"""Over the untuned model. A smaller difference is within the noise of the comparison."""
_TOLERANCES: Final = {"float16": 1e-2, "mixed16": 1e-2}
_DEFAULT_TOLERANCE: Final = 1e-4
_COMPARISON: Final = BenchmarkConfig(
    rounds=9, seconds_per_round=0.05, min_calls_per_round=1, time_budget_seconds=3
)
_UNTUNED: Final = "untuned"


@dataclass(frozen=True)
class TuningReport:
    """The result of `tune`. The times are those of a whole call."""

    adapter: str
    layer_count: int
    """The distinct layers that were searched."""
    trial_count: int
    is_complete: bool
    """Whether every candidate was timed within the timeout."""
    untuned_seconds: float
    tuned_seconds: float
    """Equal to `untuned_seconds` if no tuning is faster, in which case none is stored."""

    def __str__(self) -> str:
        trials = format_count(self.trial_count, "candidate")
        layers = format_count(self.layer_count, "distinct layer")
        suffix = "" if self.is_complete else "; the timeout ended the search"
        speedup = self.untuned_seconds / self.tuned_seconds
        result = f"{format_duration(self.tuned_seconds)}, {speedup:.2f} times as fast"
        return format_key_values(
            [
                ("adapter", self.adapter),
                ("timed", f"{trials} for {layers}{suffix}"),
                ("untuned", format_duration(self.untuned_seconds)),
                ("tuned", result if speedup > 1 else "no faster, so the defaults stay"),
            ]
        )


def tune(
    model: Model | str | os.PathLike[str] | bytes,
    feed: Feed | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> TuningReport:
    """Time candidate GPU kernels for each layer of `model`, and store the fastest in the cache.

    Later loads with the same `precision` and `shapes` use them, in any process. A path or bytes are
    loaded with `backend="gpu"`. `feed` sets the sizes to tune for, and defaults to random inputs.
    `timeout` limits the search, in seconds; the final comparison of whole calls follows it.
    """
    if not isinstance(timeout, Real) or not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if not isinstance(model, Model):
        model = load(model, backend="gpu")
    tuning_key = _find_gpu_backend(model.engine).tuning_key
    values = prepare_arguments(model, make_random_feed(model) if feed is None else feed)
    untuned_engine, backend = _make_tuned_engine(model.engine, {})
    untuned_engine.run(*values)  # Report invalid inputs before the search.
    tuner = _create_tuner(untuned_engine, backend, values)
    is_complete = _search_until_timeout(tuner, timeout)
    new_tuning = tuner.collect_tuning()
    report = partial(
        TuningReport,
        adapter=backend.device.name,
        layer_count=len(tuner.searches),
        trial_count=sum(search.trial_count for search in tuner.searches.values()),
        is_complete=is_complete,
    )
    del tuner  # Release the candidates' buffers.
    stored_tuning = tuning_store.load_tuning(tuning_key)
    tunings: dict[str, Tuning] = {
        _UNTUNED: {},
        "stored": {key: stored_tuning[key] for key in new_tuning if key in stored_tuning},
        "new": new_tuning,
    }
    seconds = _time_whole_calls(untuned_engine, tunings, values)
    fastest = min(seconds, key=seconds.__getitem__)
    if seconds[fastest] * _MIN_SPEEDUP > seconds[_UNTUNED]:
        fastest = _UNTUNED
    tuning_store.update_tuning(tuning_key, tunings[fastest], removed_keys=new_tuning.keys())
    return report(untuned_seconds=seconds[_UNTUNED], tuned_seconds=seconds[fastest])


class _RecordingBackend(GpuBackend):
    """Keeps the plan of each executable."""

    plans: dict[Executable, GpuPlan]

    def prepare(self, plan: GpuPlan) -> Executable:
        executable = super().prepare(plan)
        self.plans[executable] = plan
        return executable


def _find_gpu_backend(engine: Engine) -> GpuBackend:
    for backend in engine.backend_list.backends:
        if isinstance(backend, GpuBackend):
            return backend
    reasons = "".join(f" ({reason})" for reason in engine.backend_list.unavailable_reasons)
    raise InputError(
        f"only the gpu backend can be tuned, and the model does not use it{reasons}\n"
        "  help: pass --backend gpu, or load the model with backend='gpu'"
    )


def _make_tuned_engine(engine: Engine, tuning: Tuning) -> tuple[Engine, _RecordingBackend]:
    """Return an engine for the same model whose GPU backend uses `tuning`, and that backend."""
    original = _find_gpu_backend(engine)
    backend = _RecordingBackend(engine.options, original.target)
    backend.plans = {}
    backend.set_tuning(tuning)
    backend.fingerprint = None  # A cached executable has no plan.
    backends = [backend if other is original else other for other in engine.backend_list.backends]
    backend_list = dataclasses.replace(engine.backend_list, backends=backends)
    tuned_engine = engine.with_backends(backend_list)
    tuned_engine.get_generic_specialization()  # As `load` does, so that the plans are the same.
    return tuned_engine, backend


def _create_tuner(engine: Engine, backend: _RecordingBackend, values: Sequence[Array]) -> PlanTuner:
    """Add every GPU layer, except float layers whose rounding can change a quantized value."""
    specialization, dim_bindings = engine.get_specialization(values)
    tuner = PlanTuner(resolve_all_dims(specialization, dim_bindings, values))
    quantizing_ids = [step.id for step in specialization.steps if _is_quantizing(step)]
    first_float_id = max(quantizing_ids, default=-1) + 1
    for partition in specialization.partitions:
        if plan := backend.plans.get(partition.executable):
            steps = specialization.steps[partition.first_step :][: len(plan.layers)]
            are_tunable = [step.is_integer or step.id >= first_float_id for step in steps]
            tuner.add_layers(plan.layers, are_tunable)
    return tuner


def _is_quantizing(step: Step) -> bool:
    """Whether `step` converts float tensors to 8-bit or 16-bit integers, even internally."""
    has_narrow_output = any(
        output.dtype.kind in "iu" and output.dtype.itemsize <= 2 for output in step.outputs
    )
    has_quantize_op = any(text.startswith(Quantize.__name__) for text in step.parameters)
    has_float_input = any(operand.dtype.kind == "f" for operand in step.inputs)
    return has_float_input and (has_narrow_output or has_quantize_op)


def _search_until_timeout(tuner: PlanTuner, timeout: float) -> bool:
    """Run trials, with a progress bar on a terminal. Return whether the search is complete."""
    start = time.perf_counter()
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Timing candidates", total=timeout)
        while (elapsed := time.perf_counter() - start) < timeout:
            progress.update(task, completed=elapsed)
            if not tuner.run_trial():
                return True
    return False


def _time_whole_calls(
    untuned_engine: Engine, tunings: Mapping[str, Tuning], values: Sequence[Array]
) -> dict[str, float]:
    """Time the untuned model, and each of `tunings` that reproduces its outputs."""
    tolerance = _TOLERANCES.get(untuned_engine.options.precision, _DEFAULT_TOLERANCE)
    expected_outputs = untuned_engine.run(*values)
    calls: dict[str, list[Callable[[], object]]] = {
        _UNTUNED: [partial(untuned_engine.run, *values)]
    }
    for name, tuning in tunings.items():
        if not any(any(layer_tunings) for layer_tunings in tuning.values()):
            continue
        engine, _ = _make_tuned_engine(untuned_engine, tuning)
        pairs = zip(engine.run(*values), expected_outputs, strict=True)
        tensor_pairs = (pair for pair in pairs if isinstance(pair[0], np.ndarray))
        if all(is_close(actual, expected, tolerance) for actual, expected in tensor_pairs):
            calls[name] = [partial(engine.run, *values)]
    return time_interleaved(calls, 1, _COMPARISON).seconds
