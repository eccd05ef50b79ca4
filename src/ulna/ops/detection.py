"""The post-processing of object detectors: selecting boxes by score and by overlap."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.dims import Dim, require_static
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT32, INT32, Array, TensorType, TupleType
from ulna.ops.selection import argsort_descending, compute_iou, suppress_boxes


@dataclass(frozen=True)
class DetectionPostProcess(Op):
    """TFLite's detection post-processing, after the boxes have been decoded.

    Operands: corners `[anchors, 4]`, scores `[anchors, classes]` that may be quantized, and the
    dequantized maximum of the scores along `max_score_axis`. A kernel computes that maximum, so
    that this op reads few of the scores.

    Results: boxes `[1, slots, 4]`, their classes, their scores, and a count. Unused slots are zero.
    """

    max_detections: int
    classes_per_detection: int
    """The number of slots for each detection."""
    score_threshold: float
    iou_threshold: float
    background_class_count: int
    """The number of leading classes to ignore."""
    score_scale: float
    score_zero_point: int
    max_score_axis: ClassVar[int]

    @abstractmethod
    def select_detections(
        self, corners: Array, scores: Array, max_scores: Array
    ) -> tuple[Array, Array]:
        """Return the anchor index of each detection, and a row with its classes."""

    def infer(self, corners: TensorType, scores: TensorType, max_scores: TensorType) -> TensorType:
        message = f"the boxes {corners} do not fit the scores {scores}"
        if (corners.rank, scores.rank, max_scores.rank) != (2, 2, 1) or corners.shape[1] != 4:
            raise ShapeError(message)
        if self.max_detections < 0 or self.classes_per_detection < 1:
            raise ShapeError(
                f"max_detections is {self.max_detections} and max_classes_per_detection is"
                f" {self.classes_per_detection}, but they must be at least 0 and 1"
            )
        anchor_count = require_equal(corners.shape[0], scores.shape[0], message)
        class_count = scores.shape[1] - self.background_class_count
        require_equal(
            max_scores.shape[0], anchor_count if self.max_score_axis else class_count, message
        )
        slot_count = self.max_detections * self.classes_per_detection
        shapes = (1, slot_count, 4), (1, slot_count), (1, slot_count), (1,)
        return TupleType.from_members(*(TensorType(shape, FLOAT32) for shape in shapes))

    def evaluate(self, corners: Array, scores: Array, max_scores: Array) -> tuple[Array, ...]:
        scores = scores[:, self.background_class_count :]
        anchors, classes = self.select_detections(corners, scores, max_scores)
        anchors = anchors[:, None]
        slots = np.zeros((self.max_detections, self.classes_per_detection, 6), FLOAT32)
        detection_count, class_count = classes.shape
        used_slots = slots[:detection_count, :class_count]
        used_slots[..., :4] = corners[anchors]
        used_slots[..., 4] = classes
        used_slots[..., 5] = self._dequantize_scores(scores[anchors, classes])
        rows = slots.reshape(1, -1, 6)
        return rows[..., :4], rows[..., 4], rows[..., 5], np.array([detection_count], FLOAT32)

    def _dequantize_scores(self, scores: Array) -> Array:
        return np.asarray((scores.astype(FLOAT32) - self.score_zero_point) * self.score_scale)

    def _select_anchors(self, corners: Array, scores: Array, max_count: int) -> Array:
        """Apply the score threshold and non-maximum suppression, and return the anchor indices."""
        (candidates,) = np.nonzero(scores >= self.score_threshold)
        boxes = corners.take(candidates, 0)
        selected = suppress_boxes(boxes, scores[candidates], max_count, self.iou_threshold)
        return candidates.take(selected)


@dataclass(frozen=True)
class FastDetectionPostProcess(DetectionPostProcess):
    """Suppress anchors by their maximum score, and report the top classes of each selected one."""

    max_score_axis = 1
    label = "DetectionsAcrossClasses"

    def select_detections(
        self, corners: Array, scores: Array, max_scores: Array
    ) -> tuple[Array, Array]:
        anchors = self._select_anchors(corners, max_scores, self.max_detections)
        if self.classes_per_detection == 1:
            return anchors, scores[anchors].argmax(1, keepdims=True)
        return anchors, argsort_descending(scores[anchors], 1)[:, : self.classes_per_detection]


@dataclass(frozen=True)
class RegularDetectionPostProcess(DetectionPostProcess):
    """Suppress boxes within each class separately. Each detection has one class."""

    max_detections_per_class: int
    max_score_axis = 0
    label = "DetectionsByClass"

    def select_detections(
        self, corners: Array, scores: Array, max_scores: Array
    ) -> tuple[Array, Array]:
        # A class's top box is never suppressed, so only the top classes can reach the result.
        top_classes = np.sort(argsort_descending(max_scores)[: self.max_detections])
        max_count = min(self.max_detections, self.max_detections_per_class)
        detections = []
        for class_index in top_classes:
            class_scores = self._dequantize_scores(scores[:, class_index])
            selected = self._select_anchors(corners, class_scores, max_count)
            detections += [(anchor, class_index) for anchor in selected]
        anchors, classes = np.array(detections, np.intp).reshape(-1, 2).T
        order = argsort_descending(scores[anchors, classes])[: self.max_detections]
        return anchors[order], classes[order, None]


@dataclass(frozen=True)
class SoftNonMaxSuppression(Op):
    """Soft non-maximum suppression.

    Operands: boxes `[boxes, 4]`, their scores, and the scalars `iou_threshold`, `score_threshold`
    and `sigma`. If `sigma` is positive, each selection multiplies the score of every box that it
    does not suppress by `exp(-iou ** 2 / (2 * sigma))`.

    Results: up to `max_count` box indices, their scores, and a count. Unused slots are zero.
    """

    max_count: Dim
    label = "SoftSuppression"

    def infer(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> TensorType:
        message = f"{self.max_count} of the boxes {boxes} cannot be selected by the scores {scores}"
        if (boxes.shape[1:], scores.rank) != ((4,), 1) or [x.rank for x in scalars] != [0, 0, 0]:
            raise ShapeError(message)
        require_equal(boxes.shape[0], scores.shape[0], message)
        require_at_least(self.max_count, 0, message)
        score_type = scores.with_shape(self.max_count)
        index_type = score_type.with_dtype(INT32)
        return TupleType.from_members(index_type, score_type, TensorType((), INT32))

    def evaluate(
        self,
        boxes: Array,
        scores: Array,
        iou_threshold: Array,
        score_threshold: Array,
        sigma: Array,
    ) -> tuple[Array, ...]:
        (max_count,) = require_static([self.max_count])
        selected_indices = np.zeros(max_count, INT32)
        selected_scores = np.zeros(max_count, scores.dtype)
        count = 0
        (candidates,) = np.nonzero(scores > score_threshold)
        scores = scores[candidates]
        while candidates.size and count < max_count:
            top_index = scores.argmax()
            selected_indices[count] = candidates[top_index]
            selected_scores[count] = scores[top_index]
            count += 1
            iou = compute_iou(boxes[candidates[top_index], None], boxes[candidates])[0]
            if sigma > 0:
                scores = scores * np.exp(iou * iou * (-0.5 / sigma))
            is_remaining = ~(iou >= iou_threshold) & (scores > score_threshold)
            is_remaining[top_index] = False
            candidates = candidates[is_remaining]
            scores = scores[is_remaining]
        return selected_indices, selected_scores, np.array(count, INT32)
