"""Running statistics of a layer's input. Their size does not depend on the number of feeds."""

import math
from typing import Final

import numpy as np

from ulna.ir.types import Array
from ulna.quantization.layers import Layer
from ulna.quantization.patches import Window

_MAX_BLOCK_SIZE: Final = 640
"""Correlations are kept within blocks of this many inputs, so their cost is linear in the rest."""
_MIN_PATCH_COUNT: Final = 32
_MAX_PATCH_COUNT: Final = 256
"""The number of patches drawn from each item of a batch is between these two."""
_BOUND_TOLERANCE: Final = 1e-3


def _compute_variances(mean_squares: Array, means: Array) -> Array:
    variances: Array = mean_squares - np.square(means)
    return variances.clip(min=0)


class PeakStatistics:
    """The distribution of each channel's maximum, over the items of all batches."""

    def __init__(self, channel_count: int) -> None:
        self.item_count = 0
        self.maxima = np.zeros(channel_count)
        self._sums = np.zeros(channel_count)
        self._square_sums = np.zeros(channel_count)
        self._largest_two = np.zeros(2)

    def update(self, peaks: Array) -> None:
        """Add `peaks`, with shape `[item, channel]`. Negative values count as 0."""
        peaks = np.maximum(peaks, 0, dtype=np.float64)
        self.item_count += len(peaks)
        self.maxima = np.maximum(self.maxima, peaks.max(0))
        self._sums += peaks.sum(0)
        self._square_sums += np.square(peaks).sum(0)
        item_peaks: Array = peaks.max(1)
        candidates: Array = np.concatenate([self._largest_two, item_peaks])
        self._largest_two = np.sort(candidates)[-2:]

    def compute_means(self) -> Array:
        return self._sums / self.item_count

    def compute_variances(self) -> Array:
        return _compute_variances(self._square_sums / self.item_count, self.compute_means())

    def estimate_bound(self) -> float:
        """Return the maximum if two items reached it, as they do after a bounded activation."""
        second, first = self._largest_two
        return float(first) if second >= first * (1 - _BOUND_TOLERANCE) else math.inf


class InputStatistics:
    """The range of each input channel, and the first two moments of the patches that filters see.

    A patch is the `channel * tap` inputs of one output element of one group.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        group_count, _, channel_count, tap_count = layer.weights.shape
        self.positive_peaks = PeakStatistics(group_count * channel_count)
        self.negative_peaks = PeakStatistics(group_count * channel_count)
        self.input_pixel_count = 0
        self.output_pixel_count = 0
        self.patch_count = 0
        self._patch_size = channel_count * tap_count
        self._block_count = math.ceil(self._patch_size / _MAX_BLOCK_SIZE)
        block_size = math.ceil(self._patch_size / self._block_count)
        self._sums = np.zeros((group_count, self._patch_size))
        self._nonzero_counts = np.zeros((group_count, self._patch_size))
        self._products = np.zeros(
            (group_count, self._block_count, block_size, block_size), np.float32
        )
        self._generator = np.random.default_rng(0)

    def update(self, activation: Array) -> None:
        if not activation.size:
            return
        if not self.layer.kernel_shape:
            item_count = len(activation) if activation.ndim > 1 else 1
            activation = activation.reshape(item_count, -1, activation.shape[-1]).swapaxes(1, 2)
        pixels = activation.reshape(*activation.shape[:2], -1)
        self.positive_peaks.update(pixels.max(2))
        self.negative_peaks.update(-pixels.min(2))
        self.input_pixel_count += pixels.shape[0] * pixels.shape[2]

        window = Window.from_layer(self.layer, activation.shape[2:])
        self.output_pixel_count += len(pixels) * math.prod(window.output_shape)
        patch_count = min(max(self._patch_size, _MIN_PATCH_COUNT), _MAX_PATCH_COUNT) * len(pixels)
        self._add_patches(window.sample_patches(pixels, patch_count, self._generator))

    def _add_patches(self, patches: Array) -> None:
        """Add `patches`, with shape `[patch, channel, tap]`."""
        self.patch_count += len(patches)
        by_group = patches.reshape(len(patches), -1, self._patch_size).swapaxes(0, 1)
        self._sums += by_group.sum(1)
        self._nonzero_counts += np.count_nonzero(by_group, axis=1)
        blocks = np.ascontiguousarray(self.split_blocks(by_group))
        self._products += blocks.mT @ blocks

    def split_blocks(self, values: Array) -> Array:
        """Reshape `[group, row, patch element]` to `[group, block, row, element]`, zero-padded."""
        block_size = self._products.shape[-1]
        padding = self._block_count * block_size - self._patch_size
        padded = np.pad(values, ((0, 0), (0, 0), (0, padding))) if padding else values
        return padded.reshape(*values.shape[:2], self._block_count, block_size).swapaxes(1, 2)

    def merge_blocks(self, blocks: Array) -> Array:
        """Invert `split_blocks`."""
        rows = blocks.swapaxes(1, 2)
        return rows.reshape(*rows.shape[:2], -1)[..., : self._patch_size]

    def compute_means(self) -> Array:
        """Return the mean patch, with shape `[group, 1, channel, tap]`."""
        return self._to_filter_shape(self._sums / self.patch_count)

    def compute_densities(self) -> Array:
        """Return the fraction of values that are not 0, with shape `[group, 1, channel, tap]`."""
        return self._to_filter_shape(self._nonzero_counts / self.patch_count)

    def compute_variances(self) -> Array:
        """Return the variance of patches, with shape `[group, 1, channel, tap]`."""
        diagonals = np.diagonal(self._products, axis1=2, axis2=3)[:, :, np.newaxis]
        mean_squares = self._to_filter_shape(self.merge_blocks(diagonals)) / self.patch_count
        return _compute_variances(mean_squares, self.compute_means())

    def compute_second_moments(self) -> Array:
        """Return the mean `outer(patch, patch)`, with shape `[group, block, element, element]`."""
        return self._products.astype(np.float64) / self.patch_count

    def _to_filter_shape(self, values: Array) -> Array:
        return values.reshape(len(values), 1, *self.layer.weights.shape[2:])
