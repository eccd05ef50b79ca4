"""Pooling regions of an image to a constant output size, as two-stage detectors do."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ulna._limits import limits
from ulna.errors import InputError, ShapeError
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import Array, TensorType
from ulna.ops.indexing import validate_indices


@dataclass(frozen=True)
class RoiAlign(Op):
    """Divide each box into bins, and pool a regular grid of bilinear samples in each bin.

    Operands: channels-last images, boxes as `(left, top, right, bottom)`, and image indices.
    """

    bins: tuple[int, int]
    scale: float
    sampling_ratio: int
    """The sample count along each side of a bin, or 0 for about one sample per pixel."""
    half_pixel: bool
    use_maximum: bool
    """Whether a bin is the maximum of its samples' weighted corners, and not the samples' mean."""

    def infer(self, images: TensorType, boxes: TensorType, image_indices: TensorType) -> TensorType:
        message = (
            f"the boxes {boxes} with image indices {image_indices} cannot be pooled"
            f" from {images} into {self.bins} bins"
        )
        if (images.rank, boxes.rank, image_indices.rank) != (4, 2, 1) or min(self.bins) < 1:
            raise ShapeError(message)
        require_equal(boxes.shape[1], 4, message)
        require_at_least(images.shape[1] * images.shape[2], 1, message)
        count = require_equal(boxes.shape[0], image_indices.shape[0], message)
        return images.with_shape(count, *self.bins, images.shape[3])

    def evaluate(self, images: Array, boxes: Array, image_indices: Array) -> Array:
        validate_indices(image_indices, len(images))
        corners = boxes * self.scale - (0.5 if self.half_pixel else 0)
        if not np.isfinite(corners).all():
            raise InputError("a region's corners must be finite")
        result = np.empty((len(boxes), *self.bins, images.shape[3]), images.dtype)
        for pooled, (left, top, right, bottom), image_index in zip(
            result, corners, image_indices, strict=True
        ):
            counts = self._count_samples(bottom - top, 0), self._count_samples(right - left, 1)
            size = 4 * math.prod(counts) * max(pooled.nbytes, 8)
            limits.enforce("memory", size, "the size of a region's samples in bytes")
            rows = self._compute_taps(top, bottom, 0, images.shape[1])
            columns = self._compute_taps(left, right, 1, images.shape[2])
            terms = [
                images[image_index][y[:, None], x] * np.outer(y_weights, x_weights)[..., None]
                for (y, y_weights), (x, x_weights) in itertools.product(rows, columns)
            ]
            samples = np.max(terms, 0) if self.use_maximum else np.sum(terms, 0)
            binned = samples.reshape(self.bins[0], counts[0], self.bins[1], counts[1], -1)
            pooled[...] = binned.max((1, 3)) if self.use_maximum else binned.mean((1, 3))
        return result

    def _clamp_extent(self, length: float) -> float:
        return length if self.half_pixel else max(length, 1)

    def _count_samples(self, length: float, axis: int) -> int:
        return max(
            self.sampling_ratio or math.ceil(self._clamp_extent(length) / self.bins[axis]), 1
        )

    def _compute_taps(
        self, start: float, end: float, axis: int, size: int
    ) -> list[tuple[Array, Array]]:
        """Return the indices and the weights of the pixels before and after each sample."""
        count = self.bins[axis] * self._count_samples(end - start, axis)
        extent = self._clamp_extent(end - start)
        coordinates = start + (np.arange(count) + 0.5) * extent / count
        # A box with no extent has no samples, unless `sampling_ratio` is set.
        is_valid = (
            (coordinates >= -1) & (coordinates <= size) & (extent > 0 or self.sampling_ratio > 0)
        )
        floors, fractions = np.divmod(coordinates.clip(0, size - 1), 1)
        first_indices = floors.astype(np.intp)
        return [
            (first_indices, (1 - fractions) * is_valid),
            (np.minimum(first_indices + 1, size - 1), fractions * is_valid),
        ]


@dataclass(frozen=True)
class MaxRoiPool(Op):
    """Round each region to integer pixels, divide it into bins, and take each bin's maximum, or 0.

    Operands: channels-last images, and regions as `(image index, left, top, right, bottom)`.
    """

    bins: tuple[int, ...]
    scale: float

    def infer(self, images: TensorType, regions: TensorType) -> TensorType:
        message = f"the regions {regions} of {images} cannot be pooled to {list(self.bins)}"
        if (images.rank, regions.rank, len(self.bins)) != (4, 2, 2) or min(self.bins) < 1:
            raise ShapeError(message)
        require_equal(regions.shape[1], 5, message)
        return images.with_shape(regions.shape[0], *self.bins, images.shape[3])

    def evaluate(self, images: Array, regions: Array) -> Array:
        scaled = (regions[:, 1:] * self.scale).astype(np.float64)
        corners = np.trunc(scaled + np.copysign(0.5, scaled))
        if not np.isfinite(corners).all():
            raise InputError("a region's corners must be finite")
        result = np.zeros((len(regions), *self.bins, images.shape[3]), images.dtype)
        for pooled, index, corner in zip(result, regions[:, 0], corners, strict=True):
            if not -1 < index < len(images):
                raise InputError(f"a region's image index must be in [0, {len(images)}): {index}")
            left, top, right, bottom = corner
            rows = _split_into_bins(top, bottom, self.bins[0], images.shape[1])
            columns = _split_into_bins(left, right, self.bins[1], images.shape[2])
            for (y, row_slice), (x, column_slice) in itertools.product(rows, columns):
                pooled[y, x] = images[int(index), row_slice, column_slice].max(axis=(0, 1))
        return result


def _split_into_bins(
    first_indices: float, last: float, count: int, size: int
) -> list[tuple[int, slice]]:
    """Return the index and the pixels of each non-empty bin. Edges are computed in float32."""
    bin_size = np.float32(max(last - first_indices + 1, 1)) / np.float32(count)
    edges = (np.arange(count + 1, dtype=np.float32) * bin_size).astype(np.float64)
    starts = (np.floor(edges[:-1]) + first_indices).clip(0, size).astype(np.intp)
    ends = (np.ceil(edges[1:]) + first_indices).clip(0, size).astype(np.intp)
    return [
        (int(index), slice(starts[index], ends[index])) for index in np.flatnonzero(starts < ends)
    ]
