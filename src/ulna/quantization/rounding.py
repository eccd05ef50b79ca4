"""Rounding a layer's weights so that the errors cancel in its output.

The method is that of GPTQ (Frantar et al., 2022), in the form of Babai's nearest plane algorithm:
each weight is rounded after absorbing the errors of those whose inputs correlate with its own.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.ir.types import Array
from ulna.quantization.ranges import MAX_WEIGHT, ROUNDING_VARIANCE, ActivationQuantizer
from ulna.quantization.statistics import InputStatistics

_MIN_DAMPING: Final = 0.01
_SAMPLING_DAMPING: Final = 0.5
"""The damping that is added when there are as many patches as a block has elements."""
_MAX_BIAS: Final = 2**22
"""Sums stay exact in float32 below 2**24, and depthwise kernels are fastest there."""
_MIN_SCALE: Final = 1e-18
"""The scale of a filter of zeros. It stays a normal float32 after equalization."""
_MAX_SEARCHED_PATCH_SIZE: Final = 32
_SEARCHED_SCALE_FACTORS: Final = np.linspace(1, 1.12, 16)
"""A filter with few weights fits some grids much better than others, so several are tried."""


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    values: Array
    """Int8, with the shape of `Layer.weights`."""
    bias: Array
    """Int32."""
    accumulator_scales: Array
    """For each filter, the real value of one unit of its integer sum."""
    weight_noise: float
    activation_noise: float
    """The variances that rounding the weights and the input add, summed over the filters."""


def quantize_weights(
    statistics: InputStatistics, quantizer: ActivationQuantizer
) -> QuantizedWeights:
    layer = statistics.layer
    channel_scales = layer.broadcast_over_channels(quantizer.channel_scales)
    weights: Array = layer.weights * channel_scales
    bias = layer.broadcast_over_filters(layer.bias)
    peaks: Array = np.abs(weights).max((2, 3), keepdims=True)
    min_scales: Array = np.abs(bias) / _MAX_BIAS
    min_scales = min_scales.clip(min=_MIN_SCALE)
    scales: Array = peaks / MAX_WEIGHT
    scales = np.maximum(scales, min_scales)

    rounder = _Rounder(statistics, channel_scales)
    values, losses = rounder.round_weights(weights, scales)
    if weights[0, 0].size <= _MAX_SEARCHED_PATCH_SIZE:
        smallest_scales = scales
        for factor in _SEARCHED_SCALE_FACTORS[1:]:
            new_scales: Array = smallest_scales * factor
            new_values, new_losses = rounder.round_weights(weights, new_scales)
            is_better = new_losses < losses
            values = np.where(is_better, new_values, values)
            scales = np.where(is_better, new_scales, scales)
            losses = np.minimum(new_losses, losses)

    mean_inputs: Array = statistics.compute_means() / channel_scales
    errors: Array = values * scales
    errors -= weights
    errors *= mean_inputs
    corrected_bias: Array = bias - errors.sum((2, 3), keepdims=True)
    corrected_bias /= scales
    energies: Array = np.square(weights)
    energies *= statistics.compute_densities()
    return QuantizedWeights(
        values.astype(np.int8),
        np.rint(corrected_bias).astype(np.int32).ravel(),
        scales.ravel(),
        float(losses.sum()),
        float(energies.sum()) * ROUNDING_VARIANCE,
    )


class _Rounder:
    """Minimizes `error @ hessian @ error` for each filter, where `hessian = factor @ factor.T`."""

    def __init__(self, statistics: InputStatistics, channel_scales: Array) -> None:
        self._statistics = statistics
        group_count, _, *patch_shape = statistics.layer.weights.shape
        inverse_scales: Array = 1 / channel_scales
        inverse_scales = np.broadcast_to(inverse_scales, (group_count, 1, *patch_shape))
        inverse_scales = self._split_blocks(inverse_scales)
        hessian = statistics.compute_second_moments()
        hessian *= inverse_scales
        hessian *= inverse_scales.mT

        block_size = hessian.shape[-1]
        diagonal = np.einsum("...ii->...i", hessian)  # A writable view.
        damping = _MIN_DAMPING + _SAMPLING_DAMPING * block_size / statistics.patch_count
        undamped = diagonal.copy()
        hessian /= 1 + damping  # Shrink the correlations, which few patches overestimate.
        diagonal[...] = undamped
        diagonal += 1  # An input that calibration never activated may still be nonzero later.

        # Rounding runs backwards, so the strongest inputs go first and the weakest compensate.
        self._order = np.argsort(diagonal)[:, :, np.newaxis]
        hessian = np.take_along_axis(hessian, self._order, 3)
        hessian = np.take_along_axis(hessian, self._order.mT, 2)
        factor: Array = np.linalg.cholesky(hessian)
        self._pivots = np.diagonal(factor, axis1=2, axis2=3)[:, :, np.newaxis]
        unit_factor: Array = factor / self._pivots
        self._feedback: Array = np.ascontiguousarray(unit_factor.mT, np.float32)

    def round_weights(self, weights: Array, scales: Array) -> tuple[Array, Array]:
        """Return the integer weights, and the variance that their errors add to each filter."""
        targets: Array = weights / scales
        targets = self._split_blocks(targets)
        targets = np.take_along_axis(targets, self._order, 3)
        targets = np.ascontiguousarray(targets.mT, np.float32)
        values = np.empty_like(targets)
        errors = np.zeros_like(targets)
        residuals = np.empty_like(targets)
        for index in reversed(range(targets.shape[2])):
            row = np.s_[:, :, index : index + 1]
            feedback: Array = self._feedback[row][..., index:]
            adjusted: Array = targets[row] - feedback @ errors[:, :, index:]
            values[row] = np.rint(adjusted).clip(-MAX_WEIGHT, MAX_WEIGHT)
            errors[row] = values[row] - targets[row]
            residuals[row] = values[row] - adjusted
        deviations: Array = residuals.mT * self._pivots
        losses: Array = np.square(deviations).sum((1, 3)).reshape(scales.shape)
        losses *= np.square(scales)
        inverse_order: Array = np.argsort(self._order)
        blocks: Array = np.take_along_axis(values.mT, inverse_order, 3)
        return self._statistics.merge_blocks(blocks).reshape(weights.shape), losses

    def _split_blocks(self, filters: Array) -> Array:
        return self._statistics.split_blocks(filters.reshape(*filters.shape[:2], -1))
