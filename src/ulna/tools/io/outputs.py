"""Summarizes a model's outputs as statistics, top classes or detections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna._text import escape_control_characters
from ulna.errors import InputError
from ulna.ir.types import Array, TensorType
from ulna.runtime.model import Model
from ulna.tools.io import arrays
from ulna.tools.io.images import SourceRegion
from ulna.tools.io.labels import match_labels, remove_background
from ulna.tools.io.metadata import read_tflite_metadata

_MAX_LISTED_VALUES: Final = 16
_MAX_RANKED_ROWS: Final = 8


@dataclass(frozen=True)
class Prediction:
    """A class that a model predicts. The fields are `--json` keys and batch columns."""

    index: int
    label: str | None
    score: float
    """For a segmentation map, the fraction of positions at which the class scores highest."""
    box: list[float] | None = None
    """For a detection: top, left, bottom and right, as fractions of the source image."""


@dataclass(frozen=True)
class OutputReport:
    """The summary of one output. All values are dequantized."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    summary: dict[str, float]
    values: list[object] | None
    """The elements, unless there are more than `_MAX_LISTED_VALUES`."""
    classes: list[Prediction]

    def __str__(self) -> str:
        tensor_type = TensorType(self.shape, np.dtype(self.dtype))
        lines = [f"{self.name}: {tensor_type}"]
        # Without labels or boxes, the output might not hold scores at all.
        if not any(prediction.label or prediction.box for prediction in self.classes):
            statistics = ", ".join(f"{name} {value:.4g}" for name, value in self.summary.items())
            lines.append(statistics if self.values is None else _format_values(self.values))
        if self.classes:
            lines += _format_predictions(self.classes)
        return "\n  ".join(escape_control_characters(line).rstrip() for line in lines).rstrip()


class OutputDecoder:
    """Finds the `top_k` predictions in a model's outputs. `labels` overrides the metadata's."""

    def __init__(self, model: Model, labels: Sequence[str] | None = None, top_k: int = 5) -> None:
        self._specs = model.outputs
        self._labels = labels
        self._top_k = top_k
        self._metadata_labels: dict[int, Sequence[str]] = {}
        if not labels and (metadata := read_tflite_metadata(model)):
            self._metadata_labels = {index: file.names for index, file in metadata.labels.items()}

    def describe_outputs(
        self, outputs: Mapping[str, Array], source_region: SourceRegion | None = None
    ) -> list[OutputReport]:
        """Summarize each output. `source_region` maps detected boxes to the source image."""
        raw_outputs = [_convert_to_array(outputs[spec.name]) for spec in self._specs]
        dequantized = list(map(arrays.decode_output, raw_outputs, self._specs, strict=True))
        if _is_detector_output(dequantized):
            predictions = self._decode_detections(dequantized, source_region)
        else:
            predictions = self._rank_outputs(dequantized)
        return [
            OutputReport(
                name=self._specs[index].name,
                shape=values.shape,
                dtype=str(raw_outputs[index].dtype),
                summary=_compute_statistics(values),
                values=values.ravel().tolist() if values.size <= _MAX_LISTED_VALUES else None,
                classes=predictions.get(index, []),
            )
            for index, values in enumerate(dequantized)
        ]

    def _get_labels(self, output_index: int) -> Sequence[str]:
        return self._labels or self._metadata_labels.get(output_index, ())

    def _rank_outputs(self, outputs: Sequence[Array]) -> dict[int, list[Prediction]]:
        """Map each output's index to its top classes."""
        predictions = {
            index: self._rank_classes(scores, self._get_labels(index))
            for index, scores in enumerate(outputs)
        }
        if self._labels and not any(predictions.values()):
            shapes = ", ".join(str(array.shape) for array in outputs)
            raise InputError(
                f"there are {len(self._labels)} labels, but no output has as many classes: {shapes}"
            )
        return predictions

    def _rank_classes(self, scores: Array, labels: Sequence[str]) -> list[Prediction]:
        """Rank the axis that fits `labels`, or without labels a model's only output vector."""
        if scores.dtype.kind not in "fiu" or not scores.ndim or not scores.size:
            return []
        for axis in -1, *range(1, scores.ndim - 1):
            class_count = scores.shape[axis]
            class_labels = match_labels(labels, class_count) if labels and class_count > 1 else None
            is_vector = scores.size == class_count > 1 and scores.dtype.kind == "f"
            if not class_labels and (labels or len(self._specs) > 1 or not is_vector):
                continue
            rows = np.moveaxis(scores, axis, -1).reshape(-1, class_count)
            is_segmentation_map = scores.ndim > 2 and len(rows) > len(scores)
            if is_segmentation_map:
                fractions = np.bincount(rows.argmax(axis=1)) / len(rows)
                return [top for top in self._select_top_k(fractions, class_labels) if top.score]
            return [
                prediction
                for row in rows[:_MAX_RANKED_ROWS]
                for prediction in self._select_top_k(row, class_labels)
            ]
        return []

    def _select_top_k(self, scores: Array, labels: Sequence[str] | None) -> list[Prediction]:
        indices = np.argsort(-scores.astype(float), kind="stable")[: self._top_k].tolist()
        return [
            Prediction(index, labels[index] if labels else None, float(scores[index]))
            for index in indices
        ]

    def _decode_detections(
        self, outputs: Sequence[Array], source_region: SourceRegion | None
    ) -> dict[int, list[Prediction]]:
        """Map the index of a detector's class output to its top detections."""
        (count,) = (output for output in outputs if output.ndim == 1)
        (boxes,) = (output for output in outputs if output.ndim == 3)
        # Converters order the outputs differently, but only the class indices are integral.
        class_output, score_output = sorted(
            (index for index, output in enumerate(outputs) if output.ndim == 2),
            key=lambda index: bool(np.any(outputs[index] % 1)),
        )
        # A detector's class 0 is its first object class, even if the list has a background.
        user_labels = remove_background(self._labels or ())
        labels = dict(enumerate(user_labels or self._get_labels(class_output)))
        detections = zip(outputs[class_output][0], outputs[score_output][0], boxes[0], strict=True)
        predictions = [
            Prediction(
                index=int(class_index),
                label=labels.get(int(class_index)),
                score=float(score),
                box=source_region.map_box(box) if source_region else box.tolist(),
            )
            for class_index, score, box in list(detections)[: min(int(count[0]), self._top_k)]
        ]
        return {class_output: predictions}


def _is_detector_output(outputs: Sequence[Array]) -> bool:
    """Return whether `outputs` are the count, classes, scores and boxes of a TFLite detector."""
    match sorted((array.shape for array in outputs), key=len):
        case [(1,), (1, classes), (1, scores), (1, boxes, 4)] if classes == scores == boxes:
            return all(np.isfinite(array).all() for array in outputs)
    return False


def _convert_to_array(output: object) -> Array:
    """Convert a sequence or map output to a vector of strings."""
    if isinstance(output, np.ndarray):
        return output
    items = output if isinstance(output, list) else [output]
    return np.array([str(item) for item in items], object)


def _compute_statistics(values: Array) -> dict[str, float]:
    if values.dtype.kind not in "fiub" or not values.size:
        return {}
    with np.errstate(all="ignore"):
        mean = values.mean(dtype=float)
    return {"min": float(values.min()), "mean": float(mean), "max": float(values.max())}


def _format_predictions(predictions: Sequence[Prediction]) -> list[str]:
    """Format a header and a line per prediction. Importing rich would slow down `ulna run`."""
    label_heading = "label" if any(prediction.label for prediction in predictions) else ""
    box_heading = "top, left, bottom, right" if predictions[0].box else ""
    rows = [("score", "class", label_heading, box_heading)]
    rows += [
        (f"{top.score:.4f}", str(top.index), top.label or "", _format_values(top.box or []))
        for top in predictions
    ]
    score_width, index_width, label_width, _ = (
        max(map(len, column)) for column in zip(*rows, strict=True)
    )
    return [
        f"{score:>{score_width}}  {index:>{index_width}}  {label:<{label_width}}  {box}"
        for score, index, label, box in rows
    ]


def _format_values(values: Sequence[object]) -> str:
    return ", ".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
