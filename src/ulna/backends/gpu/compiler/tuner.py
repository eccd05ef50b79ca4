"""Searches the tuning parameters of a plan's layers by timing candidates on the device."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from ulna._diagnostics import log_debug
from ulna.backends.gpu.compiler.assembly import assemble_program, collect_requirements
from ulna.backends.gpu.compiler.plan import compute_tuning_key
from ulna.backends.gpu.kernels.context import Layer, LayerCode, LayerTuning
from ulna.backends.gpu.kernels.views import Buffer, ConstantBuffer
from ulna.backends.gpu.runtime.executable import GpuExecutable
from ulna.backends.gpu.runtime.program import find_violation
from ulna.codegen.wgsl.values import LANE_COUNT
from ulna.ir.dims import DimBindings, DimEvaluator
from ulna.ir.types import BOOL, Array

_MIN_SPEEDUP: Final = 1.03
"""A smaller difference between candidates is within the noise of the measurement."""
_MIN_MEASUREMENT_SECONDS: Final = 1e-3
_MAX_REPEAT_COUNT: Final = 32
_MEASUREMENT_COUNT: Final = 3
_FLOAT32_TOLERANCE: Final = 5e-5
_FLOAT16_TOLERANCE: Final = 4e-3
_MAX_RANDOM_INTEGER: Final = 1 << 15


class LayerSearch:
    """A coordinate descent over the parameters of `layer`, starting from their defaults."""

    def __init__(self, layer: Layer, dim_bindings: DimBindings) -> None:
        self.tuning: LayerTuning = {}
        """The fastest parameters so far."""
        self.trial_count = 0
        self.occurrence_count = 0
        """The number of equal layers that share this search."""
        self.is_finished = False
        self._layer = layer
        self._dim_bindings = dim_bindings
        self._evaluate = DimEvaluator(dim_bindings)
        self._trials = self._run_trials()
        self._best: GpuExecutable | None = None
        self._best_seconds = math.inf
        self._repeat_count = 1
        views = [layer.output, *map(layer.get_view, layer.operands)]
        buffers = (view.buffer for view in views if not isinstance(view.buffer, ConstantBuffer))
        self._buffers = list(dict.fromkeys(buffers))

    @property
    def priority(self) -> float:
        """Layers get trials in proportion to their time. An unmeasured one comes first."""
        return self._best_seconds * self.occurrence_count / (self.trial_count + 1)

    def run_trial(self) -> None:
        """Time the next candidate, or set `is_finished` if there is none."""
        try:
            next(self._trials)
            self.trial_count += 1
        except StopIteration:
            self.is_finished = True
            self._best = None

    def _run_trials(self) -> Iterator[None]:
        best_code = self._layer.emit_shaders({})
        if best_code.runtime_indices:
            return  # Random indices would be invalid.
        self._best, expected = self._run_once(best_code)
        single_run_seconds = max(self._measure_seconds(self._best), 1e-9)
        repeat_count = math.ceil(_MIN_MEASUREMENT_SECONDS / single_run_seconds)
        self._repeat_count = min(repeat_count, _MAX_REPEAT_COUNT)
        self._best_seconds = self._measure_seconds(self._best)
        yield
        tried_settings: set[tuple[str, object]] = set()
        tried_sources = {_list_sources(best_code)}
        while setting := _find_untried_setting(best_code, tried_settings, self._evaluate):
            tried_settings.add(setting)
            name, value = setting
            tuning = {**self.tuning, name: value}
            code = self._layer.emit_shaders(tuning)
            violation = find_violation(collect_requirements([code]), self._evaluate)
            if violation or _list_sources(code) in tried_sources:
                continue
            tried_sources.add(_list_sources(code))
            if self._try_candidate(code, expected):
                self.tuning = tuning
                best_code = code
            yield

    def _try_candidate(self, code: LayerCode, expected: Array) -> bool:
        """Make `code` the best candidate if it computes `expected`, and is faster."""
        assert self._best is not None
        candidate, actual = self._run_once(code)
        tolerance = _FLOAT16_TOLERANCE if self._layer.use_float16_storage else _FLOAT32_TOLERANCE
        if not is_close(actual, expected, tolerance):
            log_debug("tuning rejects %s: its output differs from the default's", code.label)
            return False
        if self._measure_seconds(candidate) * _MIN_SPEEDUP > self._best_seconds:
            return False
        # Time both again, since the device's clock and load may have changed.
        self._best_seconds = self._measure_seconds(self._best)
        seconds = self._measure_seconds(candidate)
        if seconds * _MIN_SPEEDUP > self._best_seconds:
            return False
        self._best = candidate
        self._best_seconds = seconds
        return True

    def _run_once(self, code: LayerCode) -> tuple[GpuExecutable, Array]:
        """Run `code` alone, on the same random operands for every candidate."""
        layer = self._layer
        executable = GpuExecutable(
            assemble_program([code], self._buffers, [layer.output], layer.target, keep_inputs=True)
        )
        generator = np.random.default_rng(0)
        arrays = [self._draw_contents(buffer, generator) for buffer in self._buffers]
        (output,) = executable.bind(self._dim_bindings)(*arrays)
        return executable, output

    def _measure_seconds(self, executable: GpuExecutable) -> float:
        return min(
            executable.measure_seconds(self._dim_bindings, self._repeat_count)
            for _ in range(_MEASUREMENT_COUNT)
        )

    def _draw_contents(self, buffer: Buffer, generator: np.random.Generator) -> Array:
        dtype = buffer.storage_dtype
        size = self._evaluate(buffer.vec4_count) * LANE_COUNT
        if dtype.kind == "f":
            return np.asarray(generator.random(size, np.float32) - 0.25, dtype)
        if dtype == BOOL:
            return generator.integers(0, 2, size).astype(BOOL)
        return generator.integers(-_MAX_RANDOM_INTEGER, _MAX_RANDOM_INTEGER, size).astype(dtype)


class PlanTuner:
    """Shares one `LayerSearch` among equal layers, and advances the most promising one."""

    def __init__(self, dim_bindings: DimBindings) -> None:
        self.searches: dict[str, LayerSearch] = {}
        self._dim_bindings = dim_bindings
        self._plan_searches: dict[str, list[LayerSearch | None]] = {}

    def add_layers(self, layers: Sequence[Layer], are_tunable: Sequence[bool]) -> None:
        """Add the `layers` of one plan. Those that are not tunable keep their defaults."""
        self._plan_searches[compute_tuning_key(layers)] = [
            self._add_layer(layer) if is_tunable else None
            for layer, is_tunable in zip(layers, are_tunable, strict=True)
        ]

    def run_trial(self) -> bool:
        """Time one candidate. Return false if every search is finished."""
        searches = [search for search in self.searches.values() if not search.is_finished]
        if searches:
            max(searches, key=lambda search: search.priority).run_trial()
        return bool(searches)

    def collect_tuning(self) -> dict[str, Sequence[LayerTuning]]:
        return {
            key: [search.tuning if search else {} for search in searches]
            for key, searches in self._plan_searches.items()
        }

    def _add_layer(self, layer: Layer) -> LayerSearch:
        key = compute_tuning_key([layer])
        if key not in self.searches:
            self.searches[key] = LayerSearch(layer, self._dim_bindings)
        self.searches[key].occurrence_count += 1
        return self.searches[key]


def is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    """Compare floats within `tolerance` times the largest finite magnitude, and others exactly."""
    if expected.dtype.kind != "f" or actual.shape != expected.shape:
        return np.array_equal(actual, expected)
    magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(actual, expected, rtol=0, atol=tolerance * magnitude, equal_nan=True)


def _list_sources(code: LayerCode) -> tuple[str, ...]:
    return tuple(shader.source for shader in code.shaders)


def _find_untried_setting(
    code: LayerCode, tried_settings: set[tuple[str, object]], evaluate: DimEvaluator
) -> tuple[str, object] | None:
    """Return the next `(name, value)`, taking the parameters' candidates in rotation."""
    settings_by_name = [
        [(name, value) for value in list_candidates(evaluate)]
        for name, list_candidates in code.search_space.items()
    ]
    settings = itertools.chain.from_iterable(itertools.zip_longest(*settings_by_name))
    return next((item for item in settings if item and item not in tried_settings), None)
