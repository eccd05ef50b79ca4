"""Validating calibration feeds, and running the float model on them in one pass."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Final

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import Array
from ulna.quantization.feed_files import Feed, FeedFiles
from ulna.quantization.files import compile_proto
from ulna.quantization.graph import OnnxGraph
from ulna.quantization.layers import Layer
from ulna.quantization.progress import track_progress
from ulna.quantization.statistics import InputStatistics
from ulna.runtime.model import Model

MAX_RETAINED_FEED_COUNT: Final = 8
_MAX_MAGNITUDE: Final = 1e15
"""Sums of the squares of activations must fit float32."""


class CalibrationData:
    """Iterates once over feeds that `model` accepts, and retains a uniform sample of them."""

    def __init__(self, feeds: Iterable[Feed], model: Model) -> None:
        if isinstance(feeds, Mapping | np.ndarray | bytes) or not isinstance(feeds, Iterable):
            raise InputError(
                f"calibration must be a directory or an iterable of dicts by input name, "
                f"not {type(feeds).__name__}"
            )
        self._feeds = feeds
        self._model = model
        self.feed_count = 0
        self.retained_feeds: list[Feed] = []

    def __iter__(self) -> Iterator[Feed]:
        generator = random.Random(0)
        for feed in track_progress(self._feeds, "Calibrating"):
            with self.locate_errors():
                self._validate_feed(feed)
            # Reservoir sampling. The copy is for iterators that reuse their arrays.
            index = generator.randint(0, self.feed_count)
            if self.feed_count < MAX_RETAINED_FEED_COUNT:
                self.retained_feeds.append(copy.deepcopy(dict(feed)))
            elif index < MAX_RETAINED_FEED_COUNT:
                self.retained_feeds[index] = copy.deepcopy(dict(feed))
            yield feed
            self.feed_count += 1
        if not self.feed_count:
            raise InputError("the calibration data is empty; at least one feed is required")

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add the current feed's index or file to an `InputError`."""
        try:
            yield
        except InputError as error:
            location = f"feed {self.feed_count}"
            if isinstance(self._feeds, FeedFiles):
                location = f"file {self._feeds.get_path(self.feed_count)}"
            raise InputError(f"calibration {location}: {error}") from error.__cause__

    def _validate_feed(self, feed: Feed) -> None:
        if not isinstance(feed, Mapping):
            input_names = [spec.name for spec in self._model.inputs]
            raise InputError(
                f"expected a dict with the keys {input_names}, not {type(feed).__name__}"
            )
        self._model.run(feed)
        for spec in self._model.inputs:
            if spec.dtype.kind == "f" and not spec.opaque and np.isnan(feed[spec.name]).any():
                raise InputError(f"input {spec.name!r} contains NaN")


def collect_statistics(
    graph: OnnxGraph, layers: Sequence[Layer], data: CalibrationData, threads: int | None
) -> dict[Layer, InputStatistics]:
    input_names = list(dict.fromkeys(layer.input_name for layer in layers))
    statistics = {layer: InputStatistics(layer) for layer in layers}
    with compile_proto(graph.to_proto(input_names), threads) as model:
        for feed in data:
            with data.locate_errors():
                activations = model.run(feed)
                for layer in layers:
                    _validate_activation(activations[layer.input_name], layer)
                    statistics[layer].update(activations[layer.input_name])
    return statistics


def _validate_activation(activation: Array, layer: Layer) -> None:
    magnitude = np.maximum(activation.max(initial=0), -activation.min(initial=0))
    if not magnitude <= _MAX_MAGNITUDE:
        raise InputError(
            f"tensor {layer.input_name!r}, the input of layer {layer.name!r}, contains "
            f"{magnitude:.3g}; values must be finite, and at most {_MAX_MAGNITUDE:g}"
        )
