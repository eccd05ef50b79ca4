"""The matrices of Winograd's F(m, r) along one axis, and the test of where it is accurate.

The `m` outputs of a filter with `r` taps are `outputs @ ((weights @ filter) * (inputs @ pixels))`.
This is a product of two polynomials, evaluated at a few points and at infinity (Toom-Cook).
"""

from functools import cache
from typing import Final, NamedTuple

import numpy as np

from ulna.ir.types import FLOAT32, FLOAT64, Array

OUTPUT_TILE_SIZES: Final = (2, 4)
"""The supported values of `m`."""
_INTERPOLATION_POINTS: Final = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
}
"""Keyed by the point count, which includes infinity.

`-p` follows `p`, because the two share subexpressions. Points of magnitude near 1 lose the least
precision, and more than six points lose too much.
"""
MAX_WINDOW_RATIO: Final = 16
"""The limit on the ratio between the largest and the smallest window sum of one tile."""
_MIN_PEAK_MULTIPLE: Final = 6
"""A window sum must be this multiple of the tile's peak, so it has at least this many terms."""
_MAX_TAP_RATIO: Final = 64
"""The limit on the ratio between the largest and the smallest mean weight of a tap."""
_MAX_WEIGHT: Final = 2.0**60
_MAX_PRODUCT: Final = 2.0**100
"""Below this, no transform and no sum over channels overflows float32."""


class WinogradTransforms(NamedTuple):
    """The matrices that the literature calls B^T, G and A^T."""

    inputs: Array
    weights: Array
    outputs: Array


@cache
def compute_transforms(
    output_count: int, tap_count: int = 3, stride: int = 1
) -> WinogradTransforms:
    """Compute the transforms of F(`output_count`, `tap_count`) with `stride`.

    A strided filter is a sum of one filter per phase, and a long filter a sum of short ones.
    """
    pixel_identity = np.eye((output_count - 1) * stride + tap_count)
    tap_identity = np.eye(tap_count)
    max_tap_count = max(_INTERPOLATION_POINTS) + 1 - output_count
    inputs = []
    weights = []
    outputs = []
    for phase in range(min(stride, tap_count)):
        for start in range(phase, tap_count, max_tap_count * stride):
            tap_selection = tap_identity[start::stride][:max_tap_count]
            transforms = _compute_short_transforms(output_count, len(tap_selection))
            pixel_selection = pixel_identity[start::stride][: len(transforms.inputs)]
            inputs.append(transforms.inputs @ pixel_selection)
            weights.append(transforms.weights @ tap_selection)
            outputs.append(transforms.outputs)
    return WinogradTransforms(np.vstack(inputs), np.vstack(weights), np.hstack(outputs))


def _compute_short_transforms(output_count: int, tap_count: int) -> WinogradTransforms:
    """Compute the transforms of a filter with stride 1 that needs at most six points."""
    point_count = output_count + tap_count - 1
    if 1 in (output_count, tap_count):  # The direct sum is already minimal.
        weights = np.eye(tap_count).repeat(output_count, 0)
        outputs = np.eye(output_count).repeat(tap_count, 1)
        return WinogradTransforms(np.eye(point_count), weights, outputs)
    points = np.array(_INTERPOLATION_POINTS[point_count], FLOAT64)

    def make_vandermonde(term_count: int) -> Array:
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    inputs = np.linalg.inv(make_vandermonde(point_count)).T.round(14)
    # Moving each row's last coefficient into the weights saves a run-time multiplication.
    scales = np.array([row[np.flatnonzero(row)[-1]] for row in inputs])[:, None]
    return WinogradTransforms(
        inputs=(inputs / scales).round(12),
        weights=make_vandermonde(tap_count) * scales,
        outputs=make_vandermonde(output_count).T,
    )


class WinogradGuard(NamedTuple):
    """The constants of the run-time test that selects Winograd or the direct sum for a tile.

    Winograd's rounding error in every output of a tile scales with the tile's largest inputs,
    but an output may have an error only in proportion to its terms. With

        peak       = max(peak_scales[c] * |x|) over the tile
        window sum = sum(sum_scales[c] * |x|) over the window of one output pixel

    a tile passes if every `|x|` is below `input_limit`, and every window sum is at least `peak`
    and at least the largest window sum over `MAX_WINDOW_RATIO`. Output pixels outside the image
    do not count. A tile of zeros passes, and gives zeros.
    """

    peak_scales: Array
    """Per channel, the maximum over filters of its mean weight relative to the filter's mean."""
    sum_scales: Array
    """A fixed fraction of `peak_scales`, or 0 for a channel that has a negligible weight."""
    input_limit: float


def compute_guard(weights: Array) -> WinogradGuard | None:
    """Compute the guard for OHWI `weights`, or return `None` if the layer needs the direct sum."""
    magnitudes = np.abs(weights).reshape(len(weights), -1, weights.shape[-1])
    max_weight = float(magnitudes.max(initial=0))
    if not max_weight < _MAX_WEIGHT or _has_integer_values(weights):
        return None
    filter_means = magnitudes.mean((1, 2))
    is_nonzero = filter_means >= np.finfo(FLOAT32).tiny
    if not is_nonzero.any():
        return None
    relative = magnitudes[is_nonzero] / filter_means[is_nonzero, None, None]
    tap_means = relative.mean((0, 2))
    if tap_means.min() * _MAX_TAP_RATIO < tap_means.max():
        return None

    peak_scales = relative.mean(1).max(0)
    is_dense = find_dense_channels(relative.reshape(-1, len(peak_scales)), peak_scales)
    if 2 * np.count_nonzero(is_dense) < np.count_nonzero(peak_scales):
        return None
    term_count = len(tap_means) * np.count_nonzero(is_dense)
    peak_multiple = np.clip(term_count / 24, 2, _MIN_PEAK_MULTIPLE)
    return WinogradGuard(
        peak_scales=peak_scales.astype(FLOAT32),
        sum_scales=(is_dense * peak_scales / peak_multiple).astype(FLOAT32),
        input_limit=_MAX_PRODUCT / max(max_weight, 1),
    )


def find_dense_channels(magnitudes: Array, channel_scales: Array | float) -> Array:
    """Return a mask of the columns of `magnitudes` that have no zero or negligible weight.

    Only such a channel is certain to contribute to every output. The threshold follows the row
    count, so that the smallest of that many unstructured weights usually exceeds it.
    """
    return np.asarray(magnitudes.min(0) * (64 * len(magnitudes)) > channel_scales)


def _has_integer_values(weights: Array) -> bool:
    """Return whether all weights are integers. Only the direct sum keeps such counts exact."""
    # Testing the first filter rejects most weights without a full pass.
    return all(np.array_equal(values, np.rint(values)) for values in (weights[0], weights))
