"""Ops that select elements by their values."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.dims import Dim, make_data_dependent_dim, require_static
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import INT64, Array, TensorType, TupleType
from ulna.ops.reduction import validate_axes

_BOX_BATCH_SIZE: Final = 48
_PARTIAL_SORT_SIZE: Final = 3 * _BOX_BATCH_SIZE


@dataclass(frozen=True)
class TopK(Op):
    """The `count` largest or smallest elements along `axis`, in sorted order, and their indices.

    Equal elements are ordered by index.
    """

    axis: int
    count: Dim
    largest: bool = True

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        message = f"{self.count} elements cannot be taken from axis {self.axis} of {x}"
        require_at_least(self.count, 0, message)
        require_at_least(x.shape[self.axis], self.count, message)
        values = x.with_axis(self.axis, self.count)
        return TupleType.from_members(values, values.with_dtype(INT64))

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        if self.largest:
            order = argsort_descending(x, self.axis)
        else:
            order = x.argsort(self.axis, kind="stable")
        indices = order.take(np.arange(*require_static([self.count])), self.axis).astype(INT64)
        return np.take_along_axis(x, indices, self.axis), indices


def make_dynamic_index_type() -> TensorType:
    """Return an int64 vector type with a data-dependent size.

    An op holds such a size inside a type, because its `Dim` attributes are bound before it runs.
    """
    return TensorType((make_data_dependent_dim(),), INT64)


@dataclass(frozen=True)
class NonZero(Op):
    """The indices of the nonzero elements, as `[axes, elements]`."""

    index_type: TensorType = field(default_factory=make_dynamic_index_type, repr=False)

    def infer(self, x: TensorType) -> TensorType:
        return self.index_type.with_shape(x.rank, *self.index_type.shape)

    def evaluate(self, x: Array) -> Array:
        return np.argwhere(x).T.astype(INT64)


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Apply `suppress_boxes` per image and class. Each result row is `(image, class, box)`.

    Operands: boxes `[images, boxes, 4]`, scores `[images, classes, boxes]`, and the scalars
    `max_count` (per class), `iou_threshold` and `score_threshold`.
    """

    index_type: TensorType = field(default_factory=make_dynamic_index_type, repr=False)

    def infer(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> TensorType:
        message = f"the boxes {boxes} do not fit the scores {scores}"
        if (boxes.rank, scores.rank) != (3, 3):
            raise ShapeError(message)
        expected_shape = scores.shape[0], scores.shape[2], 4
        for size, expected_size in zip(boxes.shape, expected_shape, strict=True):
            require_equal(size, expected_size, message)
        if [scalar.rank for scalar in scalars] != [0, 0, 0]:
            actual = ", ".join(map(str, scalars))
            raise ShapeError(f"the count and the two thresholds must be scalars, but are {actual}")
        return self.index_type.with_shape(*self.index_type.shape, 3)

    def evaluate(
        self,
        boxes: Array,
        scores: Array,
        max_count: Array,
        iou_threshold: Array,
        score_threshold: Array,
    ) -> Array:
        rows = []
        for image_index, class_index in np.argwhere((scores > score_threshold).any(-1)):
            class_scores = scores[image_index, class_index]
            (candidates,) = np.nonzero(class_scores > score_threshold)
            selected = suppress_boxes(
                boxes[image_index, candidates],
                class_scores[candidates],
                int(max_count),
                iou_threshold,
            )
            rows += [(image_index, class_index, box_index) for box_index in candidates[selected]]
        return np.array(rows, INT64).reshape(-1, 3)


def suppress_boxes(
    boxes: Array, scores: Array, max_count: int, iou_threshold: Array | float
) -> list[int]:
    """Return up to `max_count` box indices by descending score, by greedy suppression.

    A box is skipped if its IoU with a selected box exceeds `iou_threshold`.
    """
    selected: list[int] = []
    if max_count <= 0:
        return selected
    # The first batch usually fills the result, and one IoU matrix per batch saves NumPy calls.
    for batch in _iterate_sorted_batches(scores):
        previous_count = len(selected)
        iou = compute_iou(boxes.take(selected + batch, 0), boxes.take(batch, 0))
        is_overlapping = iou > iou_threshold
        is_suppressed = np.asarray(is_overlapping[:previous_count].any(0))
        for offset, box_index in enumerate(batch):
            if not is_suppressed[offset]:
                selected.append(box_index)
                if len(selected) == max_count:
                    return selected
                is_suppressed |= is_overlapping[previous_count + offset]
    return selected


def _iterate_sorted_batches(scores: Array) -> Iterator[list[int]]:
    """Yield `argsort_descending(scores)` in batches. The low scores are sorted only on demand."""
    masks = [np.ones(scores.shape, bool)]
    if scores.size > _PARTIAL_SORT_SIZE:
        is_top = scores >= np.partition(scores, -_PARTIAL_SORT_SIZE)[-_PARTIAL_SORT_SIZE]
        masks = [is_top, ~is_top]
    for mask in masks:
        (indices,) = mask.nonzero()
        order = indices[argsort_descending(scores[indices])]
        for start in range(0, order.size, _BOX_BATCH_SIZE):
            yield order[start : start + _BOX_BATCH_SIZE].tolist()


def compute_iou(row_boxes: Array, column_boxes: Array) -> Array:
    """Return the intersection over union of each of `row_boxes` with each of `column_boxes`.

    A box is any two opposite corners. Two boxes with zero area give NaN.
    """
    row_count = len(row_boxes)
    corners: Array = np.concatenate([row_boxes, column_boxes]).T.copy()
    low: Array = np.minimum(corners[:2], corners[2:])
    high: Array = np.maximum(corners[:2], corners[2:])
    extents: Array = high - low
    areas: Array = extents[0] * extents[1]
    sides: Array = np.minimum(high[:, :row_count, None], high[:, None, row_count:])
    starts: Array = np.maximum(low[:, :row_count, None], low[:, None, row_count:])
    sides -= starts
    np.maximum(sides, 0, out=sides)
    intersections: Array = sides[0] * sides[1]
    area_sums: Array = areas[:row_count, None] + areas[row_count:]
    unions: Array = area_sums - intersections
    iou: Array = intersections / unions
    return iou


def argsort_descending(x: Array, axis: int = 0) -> Array:
    """Return the indices of a stable sort from the largest element to the smallest."""
    reversed_order = np.flip(x, axis).argsort(axis, kind="stable")
    return np.asarray(x.shape[axis] - 1 - np.flip(reversed_order, axis))
