"""Folds constant scales and shifts, such as a batch normalization, into adjacent weights."""

from typing import Final, NamedTuple

import numpy as np

from ulna.ir.nodes import Constant, Node, Op
from ulna.ir.rewrite import MatchFailure, Rule, UseCounts
from ulna.ir.types import FLOAT32, FLOAT64, Array
from ulna.ops.elementwise import Add, Div, Mul, Sub
from ulna.ops.linear import Conv, ConvTranspose, Dense

_MIN_LARGEST_WEIGHT: Final = 2.0**-80
"""If the largest weight is below this, the significant weights are close to being denormal."""
_OUT_OF_RANGE: Final = MatchFailure("the scaled weights would overflow or underflow")


class _Affine(NamedTuple):
    """`operand * scale + shift`, with one float64 scale and shift for each channel."""

    operand: Node
    scale: Array
    shift: Array

    @property
    def is_inexact_scalar_multiply(self) -> bool:
        return not self.shift.any() and _is_inexact_scalar(self.scale)


def fold_affine_into_producer(node: Node, uses: UseCounts) -> Node | MatchFailure | None:
    """conv(x, w, b) * s + t  ->  conv(x, w * s, b * s + t), for constants per channel."""
    affine = _match_affine(node)
    if affine is None:
        return None
    producer = affine.operand
    weight_scale = affine.scale
    inner_affine = _match_affine(affine.operand)
    if inner_affine and inner_affine.is_inexact_scalar_multiply:
        producer = inner_affine.operand
        weight_scale = affine.scale * inner_affine.scale
    elif affine.is_inexact_scalar_multiply:
        return None
    match producer:
        case Node(
            Conv() | ConvTranspose() | Dense() as op, [x, Constant() as weights, Constant(bias)]
        ):
            if uses.is_shared(producer, affine.operand):
                return MatchFailure("the unscaled result is used elsewhere")
            if _has_mean_subtraction(weights.value, bias) and np.any(weight_scale != 1):
                return MatchFailure("scaling before the mean is subtracted would lose precision")
            scaled_bias = bias * weight_scale + affine.shift
            return _build_scaled_layer(op, x, weights, weight_scale, scaled_bias)
    return None


def fold_scale_into_consumer(node: Node, uses: UseCounts) -> Node | MatchFailure | None:
    """conv(x * s, w, b)  ->  conv(x, w * s, b).

    A shift is never folded. `x + t` may be far smaller than `t`, which the constants do not show,
    and `w @ x + w @ t` would be rounded at the magnitude of `t`.
    """
    match node:
        case Node(Conv() | Dense() as op, [scaled_input, Constant() as weights, Constant(bias)]):
            affine = _match_affine(scaled_input)
        case _:
            return None
    if affine is None or uses.is_shared(scaled_input):
        return None
    x, scale, shift = affine
    if shift.any():
        return MatchFailure("adding the shift after the sum would lose precision")
    if np.all(scale == scale[0]):
        return _build_scaled_layer(op, x, weights, scale[:1], bias.astype(FLOAT64))
    filter_count = len(weights.value)
    group_count = op.groups if isinstance(op, Conv) else 1
    scale_per_filter = np.repeat(scale.reshape(group_count, -1), filter_count // group_count, 0)
    scale_shape = (filter_count, *(1,) * (weights.rank - 2), -1)
    scaled_weights = _scale_weights(weights.value, scale_per_filter.reshape(scale_shape))
    if scaled_weights is None:
        return _OUT_OF_RANGE
    return op(x, scaled_weights, Constant(bias))


def _build_scaled_layer(
    op: Op, x: Node, weights: Constant, scale: Array, bias: Array
) -> Node | MatchFailure:
    """Return a node that computes `op(x, weights) * scale + bias`."""
    if _is_inexact_scalar(scale):
        factor = scale[0].astype(FLOAT32)
        return Mul()(op(x, weights, Constant(bias / factor, FLOAT32)), Constant(factor))
    if np.all(scale == 1):
        return op(x, weights, Constant(bias, FLOAT32))
    scaled_weights = _scale_weights(weights.value, scale.reshape(-1, *(1,) * (weights.rank - 1)))
    if scaled_weights is None:
        return _OUT_OF_RANGE
    return op(x, scaled_weights, Constant(bias, FLOAT32))


def _scale_weights(weights: Array, scale: Array) -> Constant | None:
    """Return `weights * scale`, or `None` if the result is outside the range of float32.

    Filters that are almost zero may underflow, provided that some other filter does not.
    """
    scaled_weights = weights * scale.astype(FLOAT32)
    max_magnitude = max(scaled_weights.max(initial=0), -scaled_weights.min(initial=0))
    return Constant(scaled_weights) if _MIN_LARGEST_WEIGHT <= max_magnitude < np.inf else None


def _has_mean_subtraction(weights: Array, bias: Array) -> bool:
    """Return whether a filter is `x * 2**n + bias` with a large bias, which cancels exactly."""
    filters = weights.reshape(len(weights), -1)
    has_one_term = np.count_nonzero(filters, axis=1) == 1
    magnitudes = np.abs(filters[has_one_term]).sum(1)
    is_power_of_two = np.frexp(magnitudes)[0] == 0.5
    return bool(np.any(is_power_of_two & (np.abs(bias[has_one_term]) > magnitudes)))


def _is_inexact_scalar(scale: Array) -> bool:
    """Return whether `scale` is one factor for all channels, which would round the weights.

    Such a factor is not folded. The weights' rounding errors are the same at every pixel, so they
    do not average out. If each layer has such a factor, folding doubles the network's error, and
    saves only one multiplication per output.
    """
    magnitude = abs(scale[0])
    is_power_of_two = np.frexp(magnitude)[0] == 0.5
    return bool(np.all(scale == scale[0]) and 1e-6 < magnitude < 1e6 and not is_power_of_two)


def _match_affine(node: Node) -> _Affine | None:
    """Match an add, subtract, multiply or divide by a finite constant along the last axis."""
    channel_count = node.shape[-1] if node.rank else None
    if node.dtype != FLOAT32 or not isinstance(channel_count, int) or channel_count == 0:
        return None
    scale = np.ones((), FLOAT32)
    shift = np.zeros((), FLOAT32)
    match node:
        case Node(Mul(), [x, Constant(constant)]) | Node(Mul(), [Constant(constant), x]):
            scale = constant
        case Node(Add(), [x, Constant(constant)]) | Node(Add(), [Constant(constant), x]):
            shift = constant
        case Node(Sub(), [x, Constant(constant)]):
            shift = -constant
        case Node(Div(), [x, Constant(constant)]) if np.all(np.abs(constant) > 1e-30):
            scale = 1 / constant
        case _:
            return None
    is_per_channel = constant.size == 1 or constant.size == constant.shape[-1] > 0
    if x.shape != node.shape or not is_per_channel or not np.isfinite(constant).all():
        return None
    zeros = np.zeros(channel_count, FLOAT64)
    return _Affine(x, zeros + scale.ravel(), zeros + shift.ravel())


RULES: Final[tuple[Rule, ...]] = (fold_affine_into_producer, fold_scale_into_consumer)
