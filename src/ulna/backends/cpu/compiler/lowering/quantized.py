"""Rewrites quantized products so that they fit 8-bit weights and 32-bit accumulators."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.gemm.arithmetic import fits_dtype
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, DType
from ulna.ops.elementwise import Add, Elementwise, Mul
from ulna.ops.linear import Conv, Dense, select_accumulator_dtype
from ulna.ops.math import Math, Number
from ulna.ops.quantization import Requantize

_INT8_RANGE: Final = np.iinfo(INT8)
_MAX_BOUNDED_MULTIPLIER: Final = 0.5
"""Below this, the product of a multiplier and a 33-bit integer fits in an int32."""


@dataclass(frozen=True)
class FloatSum(Elementwise):
    """The float32 nearest to the sum of two int32 values, which may need 33 bits."""

    def result_dtype(self, *dtypes: DType) -> DType:
        return FLOAT32

    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return math.cast(math.cast(x, FLOAT64) + math.cast(y, FLOAT64), FLOAT32)


def move_large_bias_to_epilogue(node: Node, uses: UseCounts) -> Node | None:
    """Accumulate in int32 instead of int64 where only the bias would overflow.

    Quantizers produce such a bias for a channel whose weights are all nearly zero.
    """
    match node:
        case Node(Requantize(low, high), [product, Constant() as multiplier, zero_point]):
            if product.dtype != INT64:
                return None
        case _:
            return None
    match product:
        case Node(Conv() | Dense() as op, [x, Constant() as weights, Constant() as bias]):
            zero_bias = np.zeros(len(weights.value), INT32)
        case _:
            return None
    unbiased_dtype = select_accumulator_dtype(x.dtype, op.zero_point, weights.value, zero_bias)
    if unbiased_dtype != INT32 or not fits_dtype(bias, INT32):
        return None
    biased = FloatSum()(op(x, weights, Constant(zero_bias)), Constant(bias.value, INT32))
    is_bounded = bool(multiplier.value.max() < _MAX_BOUNDED_MULTIPLIER)
    return Requantize(low, high, bounded=is_bounded)(biased, multiplier, zero_point)


def center_weights(node: Node) -> Node | None:
    """conv(x, w)  ->  conv(x, w - offset) + offset * conv(x, 1), if `w - offset` fits in int8."""
    match node:
        case Node(Conv(groups=1) | Dense() as op, [x, Constant() as weights, bias]):
            if node.dtype != INT32 or x.dtype.itemsize > 1 or fits_dtype(weights, INT8):
                return None
        case _:
            return None
    filter_count, *filter_shape = weights.value.shape
    filters = weights.value.reshape(filter_count, -1)
    for axis in (None, 1):  # One offset for the tensor if that suffices, or else one per filter.
        minimum = filters.min(axis).astype(INT32)
        maximum = filters.max(axis).astype(INT32)
        if np.all(maximum - minimum <= _INT8_RANGE.max - _INT8_RANGE.min):
            offset = minimum - _INT8_RANGE.min
            centered = (filters - offset[..., None]).astype(INT16).reshape(weights.value.shape)
            ones = Constant(np.ones((1, *filter_shape), INT16))
            input_sums = op(x, ones, Constant([0], INT32))
            return Add()(op(x, Constant(centered), bias), Mul()(input_sums, Constant(offset)))
    return None
