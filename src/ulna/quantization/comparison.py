"""Comparing two versions of a model: the error of each layer and output, size and speed."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import Array, TensorSpec
from ulna.quantization.feed_files import Feed
from ulna.quantization.files import measure_model_bytes
from ulna.quantization.matching import LayerMatch, TensorPair, match_layers
from ulna.quantization.progress import track_progress
from ulna.quantization.report import (
    ComparisonReport,
    LayerReport,
    ModelSummary,
    OutputReport,
    to_decibels,
)
from ulna.runtime.model import Model
from ulna.tools.benchmark.comparison import BenchmarkConfig, time_interleaved
from ulna.tools.io.arrays import adapt_array, decode_output

type FeedPair = tuple[Feed, Feed]

_TIMING_CONFIG: Final = BenchmarkConfig(rounds=3, seconds_per_round=0.05, min_calls_per_round=1)


@dataclass(frozen=True)
class LoadedModel:
    path: Path
    model: Model


def compare_models(
    reference: LoadedModel, candidate: LoadedModel, feeds: Iterable[Feed]
) -> ComparisonReport:
    """Run both models on `feeds`, which are for the reference and are iterated more than once.

    Inputs and outputs correspond by name, or else by position.
    """
    input_pairs = _pair_specs(reference.model.inputs, candidate.model.inputs, "inputs")
    output_pairs = _pair_specs(reference.model.outputs, candidate.model.outputs, "outputs")

    def pair_feeds() -> Iterator[FeedPair]:
        for feed in feeds:
            yield feed, {y.name: _convert_input(feed[x.name], x, y) for x, y in input_pairs}

    matches = match_layers(reference.path, candidate.path)
    outputs, feed_count = _compare_outputs(
        reference.model, candidate.model, output_pairs, pair_feeds()
    )
    layers = _compare_layers(reference.model, candidate.model, matches, pair_feeds())
    seconds = {}
    if feed_count:
        seconds = _measure_seconds(reference.model, candidate.model, next(pair_feeds()))
    summaries = [
        ModelSummary(str(loaded.path), measure_model_bytes(loaded.path), seconds.get(key))
        for key, loaded in {"reference": reference, "candidate": candidate}.items()
    ]
    float_layers = [layer.name for layer in layers if layer.is_float]
    return ComparisonReport(summaries[0], summaries[1], feed_count, outputs, layers, float_layers)


class _ErrorAccumulator:
    """The squared error and the energy of a tensor, over several feeds."""

    def __init__(self) -> None:
        self._error = 0.0
        self._energy = 0.0

    def update(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self._error = math.nan
            return
        expected = expected.astype(np.float64)
        is_equal = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        self._error += np.square(actual[~is_equal] - expected[~is_equal]).sum()
        self._energy += np.square(expected).sum(where=np.isfinite(expected))

    def compute_squared_relative_error(self) -> float:
        if self._error == 0:
            return 0.0
        return float(self._error) / float(self._energy) if self._energy else math.inf


def _pair_specs(
    reference: Sequence[TensorSpec], candidate: Sequence[TensorSpec], role: str
) -> list[tuple[TensorSpec, TensorSpec]]:
    by_name = {spec.name: spec for spec in candidate}
    if len(reference) != len(candidate):
        raise InputError(
            f"the models have different {role}: {[x.name for x in reference]} and {list(by_name)}"
        )
    if all(spec.name in by_name for spec in reference):
        return [(spec, by_name[spec.name]) for spec in reference]
    return list(zip(reference, candidate, strict=True))


def _convert_input(value: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """Convert between the inputs of two models, of which one may be quantized."""
    if (source.dtype, source.quantization) == (target.dtype, target.quantization):
        return value
    return adapt_array(decode_output(value, source), target)


def _compare_outputs(
    reference: Model,
    candidate: Model,
    output_pairs: Sequence[tuple[TensorSpec, TensorSpec]],
    feed_pairs: Iterable[FeedPair],
) -> tuple[list[OutputReport], int]:
    """Return a report for each numeric output, and the number of feeds."""
    numeric_pairs = [(x, y) for x, y in output_pairs if not x.opaque and x.dtype.kind in "biuf"]
    errors: dict[str, _ErrorAccumulator] = defaultdict(_ErrorAccumulator)
    feed_count = 0
    for reference_feed, candidate_feed in track_progress(feed_pairs, "Comparing outputs"):
        feed_count += 1
        expected = reference.run(reference_feed)
        actual = candidate.run(candidate_feed)
        for x, y in numeric_pairs:
            errors[x.name].update(
                decode_output(expected[x.name], x), decode_output(actual[y.name], y)
            )
    squared = {name: error.compute_squared_relative_error() for name, error in errors.items()}
    reports = [OutputReport(name, math.sqrt(x), to_decibels(x)) for name, x in squared.items()]
    return reports, feed_count


def _compare_layers(
    reference: Model,
    candidate: Model,
    matches: Sequence[LayerMatch],
    feed_pairs: Iterable[FeedPair],
) -> list[LayerReport]:
    pairs = [match.tensors for match in matches if match.tensors]
    errors: dict[TensorPair | None, _ErrorAccumulator] = defaultdict(_ErrorAccumulator)
    for reference_feed, candidate_feed in track_progress(
        feed_pairs if pairs else (), "Comparing layers"
    ):
        expected = reference.run(reference_feed, [pair.reference_name for pair in pairs])
        actual = candidate.run(candidate_feed, [pair.candidate_name for pair in pairs])
        for pair in pairs:
            errors[pair].update(
                expected[pair.reference_name], actual[pair.candidate_name] * pair.scales
            )
    ratios = {x: to_decibels(error.compute_squared_relative_error()) for x, error in errors.items()}
    return [LayerReport(x.name, x.op_type, x.is_float, ratios.get(x.tensors)) for x in matches]


def _measure_seconds(reference: Model, candidate: Model, feed_pair: FeedPair) -> dict[str, float]:
    reference_feed, candidate_feed = feed_pair
    calls = {
        "reference": [functools.partial(reference.run, reference_feed)],
        "candidate": [functools.partial(candidate.run, candidate_feed)],
    }
    # Both models share one thread pool, so no pause between them is needed.
    return time_interleaved(calls, 1, _TIMING_CONFIG).seconds
