"""The compile-time half of the paired strategy: scales, tests and reorders the weights."""

from typing import Final, NamedTuple

import numpy as np

from ulna.backends.common.winograd import find_dense_channels
from ulna.ir.types import FLOAT32, FLOAT64, Array

_MAX_MEAN_SQUARE: Final = 16
"""The limit on the mean square of a normalized filter, whose mean magnitude is about 1."""


class NormalizedWeights(NamedTuple):
    """`[filter, channel]` weights, factored as `values * channel_scales * filter_scales`.

    The first two thirds of the channels form pairs of adjacent channels. Each pair and one
    channel of the last third form a triple. Up to two channels remain.
    """

    values: Array
    """Their mean magnitude is about 1."""
    channel_scales: Array
    """Signed powers of two. No magnitude exceeds 1, so scaling an input cannot overflow."""
    filter_scales: Array
    """Powers of two, or 0 for a filter of zeros."""

    @staticmethod
    def from_weights(weights: Array) -> NormalizedWeights:
        filter_means = _round_to_power_of_two(np.abs(weights).mean(1))
        channel_scales = _round_to_power_of_two(np.abs(weights / filter_means[:, None]).mean(0))
        channel_scales /= channel_scales.max()
        channel_scales[3::4] *= -1  # Alternates the signs of the pairs' products.
        filter_scales = _round_to_power_of_two(np.abs(weights / channel_scales).mean(1))
        values = weights / channel_scales / filter_scales[:, None]
        return NormalizedWeights(values, channel_scales, filter_scales * weights.any(1))

    @property
    def triple_count(self) -> int:
        return len(self.channel_scales) // 3

    def find_dense_channels(self) -> Array:
        """Return a mask of the channels that every nonzero filter uses."""
        return find_dense_channels(np.abs(self.values[self.values.any(1)]), 1 / 2)

    def can_pair(self) -> bool:
        """Return whether most channels contribute to every output.

        With pairing, every channel adds rounding error to every output. In a filter bank, each
        output has few terms, and a small output would receive the error of a large one.
        """
        if not self.values.any() or np.square(self.values).mean(1).max() > _MAX_MEAN_SQUARE:
            return False
        return bool(self.find_dense_channels().mean() >= 1 / 2)

    def compute_pair_sums(self) -> Array:
        """Compute each filter's sum of `w0 w1` over the pairs, in float64."""
        pairs = self.values[:, : 2 * self.triple_count]
        return np.asarray((pairs[:, ::2] * pairs[:, 1::2].astype(FLOAT64)).sum(1))

    def interleave_triples(self) -> Array:
        """Reorder the channels of `values` so that the three of each triple are adjacent."""
        boundaries = [2 * self.triple_count, 3 * self.triple_count]
        pairs, singles, remainder = np.split(self.values, boundaries, 1)
        triples = np.stack([pairs[:, ::2], pairs[:, 1::2], singles], 2)
        return np.hstack([triples.reshape(len(self.values), -1), remainder])


def _round_to_power_of_two(magnitudes: Array) -> Array:
    clamped: Array = np.maximum(magnitudes, 1e-30)
    exponents: Array = np.log2(clamped)
    powers: Array = np.exp2(exponents.round())
    return powers.astype(FLOAT32, copy=False)
