"""Pooling over a sliding window. Padding is excluded from both the maximum and the mean."""

from dataclasses import dataclass

import numpy as np

from ulna.ir.dims import Dim, require_static
from ulna.ir.nodes import Op
from ulna.ir.types import INT64, Array, TensorType
from ulna.ops.generators import Generator
from ulna.ops.reduction import get_lowest_value, get_mean_dtype, get_sum_dtype
from ulna.ops.window import Window


@dataclass(frozen=True)
class Pool(Op):
    window: Window

    def infer(self, image: TensorType) -> TensorType:
        size = self.window.compute_output_size(image.shape[1:-1])
        return image.with_shape(image.shape[0], *size, image.shape[-1])


@dataclass(frozen=True)
class MaxPool(Pool):
    def evaluate(self, image: Array) -> Array:
        return _reduce_windows(self.window, image, np.maximum, get_lowest_value(image.dtype))


@dataclass(frozen=True)
class AveragePool(Pool):
    """Integers are summed exactly, and then divided as float32. A window of only padding is 0."""

    def infer(self, image: TensorType) -> TensorType:
        return super().infer(image).with_dtype(get_mean_dtype(image.dtype))

    def evaluate(self, image: Array) -> Array:
        dtype = get_mean_dtype(image.dtype)
        compute_dtype = np.promote_types(dtype, np.float32)
        window_sums = _reduce_windows(
            self.window, image.astype(get_sum_dtype(image.dtype)), np.add, 0
        )
        counts = _reduce_windows(self.window, np.ones((1, *image.shape[1:-1], 1), INT64), np.add, 0)
        return np.asarray(
            window_sums.astype(compute_dtype) / np.maximum(counts, 1).astype(compute_dtype), dtype
        )


@dataclass(frozen=True)
class MaxPoolIndices(Op):
    """The flat index of each window's first maximum, in the channels-first layout of the image."""

    window: Window
    is_column_major: bool = False
    """Whether the spatial axes are flattened in column-major order."""

    def infer(self, image: TensorType) -> TensorType:
        return MaxPool(self.window).infer(image).with_dtype(INT64)

    def evaluate(self, image: Array) -> Array:
        batch, *sizes, channels = image.shape
        spatial_axes = list(range(2, image.ndim))
        if self.is_column_major:
            sizes.reverse()
            spatial_axes.reverse()
        flat_indices = np.arange(image.size).reshape(batch, channels, *sizes)
        flat_indices = flat_indices.transpose(0, *spatial_axes, 1)
        # Pool each element's rank in sorted order. NaN ranks highest, and so does the first of
        # equal values, because a stable sort of the reversed elements puts it last.
        order = image.size - 1 - np.argsort(image.ravel()[::-1], kind="stable")
        ranks = np.empty(image.size, INT64)
        ranks[order] = np.arange(image.size)
        max_ranks = _reduce_windows(self.window, ranks.reshape(image.shape), np.maximum, -1)
        return np.where(max_ranks < 0, -1, flat_indices.ravel()[order][max_ranks])


@dataclass(frozen=True)
class ValidTapCounts(Generator):
    """For each output of a 1-D `window` over `size` inputs, the count of taps outside the pads."""

    window: Window
    size: Dim

    def infer(self) -> TensorType:
        return TensorType(self.window.compute_output_size((self.size,)), INT64)

    def evaluate(self) -> Array:
        return self.window.find_valid_taps(0, *require_static([self.size]))[1]


def _reduce_windows(window: Window, image: Array, combine: np.ufunc, identity: float) -> Array:
    """Reduce one axis at a time, by descending reduction ratio. Padding is never read."""
    sizes = image.shape[1:-1]
    output_sizes = require_static(window.compute_output_size(sizes))
    for axis in sorted(range(len(sizes)), key=lambda axis: output_sizes[axis] / sizes[axis]):
        starts, counts = window.find_valid_taps(axis, sizes[axis])
        values = np.moveaxis(image, axis + 1, 0)
        dilation = window.dilations[axis]
        result = np.full((len(starts), *values.shape[1:]), identity, image.dtype)
        if len(starts) < counts.max():
            for output in np.flatnonzero(counts):
                result[output] = combine.reduce(
                    values[starts[output] :: dilation][: counts[output]]
                )
        else:
            for tap in range(counts.max()):
                outputs = np.flatnonzero(counts > tap)
                result[outputs] = combine(result[outputs], values[starts[outputs] + tap * dilation])
        image = np.moveaxis(result, 0, axis + 1)
    return image
