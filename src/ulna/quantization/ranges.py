"""Choosing the scale of each channel of an activation, by the expected error of its layers.

QuantizeLinear gets one scale for the whole tensor, as integer kernels require. Channels are
equalized first: each is divided by its own scale, and the weights that read it are multiplied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.ir.types import Array
from ulna.quantization.statistics import InputStatistics, PeakStatistics

MAX_ACTIVATION: Final = 255
MAX_WEIGHT: Final = 127
ROUNDING_VARIANCE: Final = 1 / 12
"""The variance of rounding to an integer."""

_CLIPPING_PENALTY: Final = 2
"""The cost of clipping relative to rounding. Clipped values come in clusters with one sign, and
deployed inputs are more varied than calibration inputs."""
_PRIOR_TAIL_FRACTION: Final = 0.15
_PRIOR_ITEM_COUNT: Final = 2
"""A tail's scale starts at this fraction of the peak, with the weight of this many items."""
_MIN_NOISE_FRACTION: Final = 0.5
"""No channel's noise is below this fraction of the RMS. Rarely active channels gain headroom."""
_SELECTIVE_VARIATIONS: Final = (0.4, 1.4)
"""The coefficients of variation at which a channel starts to count as selective, and does fully."""
_MIN_RELATIVE_SCALE: Final = 1e-4
_MIN_SCALE: Final = 1e-12
"""Lower limits, relative to the largest scale and absolute, that keep factors finite."""
_COMPENSATED_FRACTION: Final = 0.5
"""The typical fraction of the weights' rounding noise that error compensation leaves."""
_CANDIDATE_COUNT: Final = 8


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    channel_scales: Array
    zero_point: int


def choose_quantizer(readers: Sequence[InputStatistics], upper_bound: float) -> ActivationQuantizer:
    """Choose the quantizer of a tensor that never exceeds `upper_bound`, for all its `readers`."""
    statistics = readers[0]
    highs = _extrapolate_peaks(statistics.positive_peaks, statistics.input_pixel_count)
    highs = np.minimum(highs, upper_bound)
    lows = _extrapolate_peaks(statistics.negative_peaks, statistics.input_pixel_count)
    models = [_NoiseModel(reader) for reader in readers]
    gains = np.sqrt(np.sum([model.channel_gains for model in models], axis=0))
    zero_point, scales = _choose_zero_point(lows, highs, gains)
    if not scales.any():
        scales = np.full_like(scales, min(upper_bound, 1) / MAX_ACTIVATION)
    scales = np.maximum(scales, max(scales.max() * _MIN_RELATIVE_SCALE, _MIN_SCALE))
    widest_scales = _raise_to_noise_floor(scales, gains, (scales * gains).max())
    scales *= (widest_scales / scales) ** _estimate_selectivity(statistics)
    candidates = _enumerate_smoothed_scales(scales, gains)
    best = min(candidates, key=lambda scales: sum(x.estimate_noise(scales) for x in models))
    return ActivationQuantizer(best, zero_point)


def _extrapolate_peaks(peaks: PeakStatistics, value_count: int) -> Array:
    """Return the limit for each channel that minimizes rounding plus clipping error on new data.

    A new value exceeds the maximum of `value_count` with probability `1 / value_count`, and then
    by an exponential amount whose mean `tail` is the Gumbel scale of the items' maxima. With
    `headroom`, clipping costs `2 * tail**2 * exp(-headroom / tail) / value_count` for each value.
    """
    observed = peaks.compute_variances() * 6 / math.pi**2 * peaks.item_count
    prior = (_PRIOR_TAIL_FRACTION * peaks.maxima) ** 2 * _PRIOR_ITEM_COUNT
    tails = np.sqrt((observed + prior) / (peaks.item_count + _PRIOR_ITEM_COUNT))
    relative_tails = np.divide(tails, peaks.maxima, np.zeros_like(tails), where=tails > 0)
    clipping_slopes = _CLIPPING_PENALTY * relative_tails / value_count
    rounding_slope = ROUNDING_VARIANCE / MAX_ACTIVATION**2
    slope_ratios: Array = clipping_slopes / rounding_slope
    tail_counts: Array = np.log(slope_ratios.clip(min=1))
    headroom: Array = tails * tail_counts
    limits: Array = np.minimum(peaks.maxima + headroom, peaks.estimate_bound())
    return limits


def _estimate_selectivity(statistics: InputStatistics) -> Array:
    """Return, from 0 to 1, how much each channel's range depends on the input.

    A channel that detects a rare feature can reach the range of any other on new data, however
    small it was in calibration. The measure is the coefficient of variation of its peaks.
    """
    sides = statistics.positive_peaks, statistics.negative_peaks
    means = sides[0].compute_means() + sides[1].compute_means()
    variances = sides[0].compute_variances() + sides[1].compute_variances()
    relative_variances = np.divide(variances, means**2, np.ones_like(means), where=means > 0)
    variations = np.sqrt(relative_variances + 1 / sides[0].item_count)  # Few items prove little.
    selectivities: Array = np.interp(variations, _SELECTIVE_VARIATIONS, (0, 1))
    return selectivities


def _choose_zero_point(lows: Array, highs: Array, gains: Array) -> tuple[int, Array]:
    """Return the shared zero point with the least noise, and the scales that cover the ranges."""
    if not lows.any():
        return 0, highs / MAX_ACTIVATION
    zero_points = np.arange(1, MAX_ACTIVATION)[:, np.newaxis]
    scales = np.maximum(lows / zero_points, highs / (MAX_ACTIVATION - zero_points))
    deviations: Array = scales * gains
    best = int(np.square(deviations).sum(1).argmin())
    return best + 1, scales[best]


def _enumerate_smoothed_scales(scales: Array, gains: Array) -> list[Array]:
    """Raise the scales of the channels with the least noise, to each of several noise floors.

    A higher floor adds activation noise, but makes the equalized weights more uniform.
    """
    noise = scales * gains
    if not noise.any():
        return [scales]
    lowest_floor = _MIN_NOISE_FRACTION * np.sqrt(np.mean(noise**2))
    floors = np.geomspace(lowest_floor, noise.max(), _CANDIDATE_COUNT)
    return [_raise_to_noise_floor(scales, gains, floor) for floor in floors]


def _raise_to_noise_floor(scales: Array, gains: Array, floor: float) -> Array:
    """Raise each scale until `scale * gain` is `floor`, but not past the largest scale."""
    raised = np.divide(floor, gains, np.full_like(scales, np.inf), where=gains > 0)
    return raised.clip(scales, scales.max())


class _NoiseModel:
    """The variance that rounding adds to a layer's output, relative to the output's variance."""

    def __init__(self, statistics: InputStatistics) -> None:
        self._layer = statistics.layer
        weights = self._layer.weights
        energies = np.square(weights, dtype=np.float64).sum(1, keepdims=True)
        variances = statistics.compute_variances()
        signal = float((energies * variances).sum()) or 1.0
        self.channel_gains: Array = energies.sum(3).ravel() / signal
        self._activation_gains = (energies * statistics.compute_densities()).sum(3).ravel() / signal
        self._channel_variances = variances.sum(3, keepdims=True) / signal
        self._weight_peaks = np.abs(weights).max(3, keepdims=True)

    def estimate_noise(self, channel_scales: Array) -> float:
        scales = self._layer.broadcast_over_channels(channel_scales)
        weight_scales = (self._weight_peaks * scales).max(2, keepdims=True) / MAX_WEIGHT
        input_energies = (self._channel_variances / scales**2).sum(2, keepdims=True)
        weight_noise = _COMPENSATED_FRACTION * (weight_scales**2 * input_energies).sum()
        activation_noise = self._activation_gains @ channel_scales**2
        return float(weight_noise + activation_noise) * ROUNDING_VARIANCE
