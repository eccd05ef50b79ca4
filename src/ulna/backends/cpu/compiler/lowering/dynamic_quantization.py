"""Lowers dynamic quantization to one pass for the range, and its inverse to a GEMM's epilogue."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.dynamic_quantization import QuantizationParameters, RowRange
from ulna.ir.nodes import Constant, Node, TupleGetItem
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import DType
from ulna.ops import build
from ulna.ops.elementwise import Cast, Elementwise, Mul, Sub
from ulna.ops.math import Math, Number
from ulna.ops.movement import Reshape, Transpose
from ulna.ops.quantization import DynamicScale, DynamicZeroPoint
from ulna.ops.reduction import Reduce

_MAX_SINGLE_STEP_ELEMENTS: Final = 4096
"""The range of a tensor up to this size takes less time than the dispatch of a second step."""
_MIN_ROW_LENGTH: Final = 32
"""Shorter rows are merged, so that the reduction across lanes is amortized."""


@dataclass(frozen=True)
class ProductOperand(Elementwise):
    """`op(x, scalar * factor)`, with `scalar` converted to the dtype of `factor`."""

    op: Mul | Sub

    def result_dtype(self, *dtypes: DType) -> DType:
        return dtypes[0]

    def formula(self, math: Math, x: Number, scalar: Number, factor: Number) -> Number:
        return self.op.formula(math, x, math.cast(scalar, factor.dtype) * factor)


def fuse_quantization_parameters(node: Node, uses: UseCounts) -> Node | None:
    """scale(min(x), max(x))  ->  QuantizationParameters(x)[0], and likewise for the zero point."""
    match node:
        case Node(
            DynamicScale() | DynamicZeroPoint(),
            [
                Node(Reshape(()), [Node(Reduce("min"), [x])]),
                Node(Reshape(()), [Node(Reduce("max"), [other])]),
            ],
        ) if x is other:
            values = _reduce_rows(x)
            parameters = QuantizationParameters()(build.reshape(values, values.type.size))
            return TupleGetItem(0 if isinstance(node.op, DynamicScale) else 1)(parameters)
    return None


def _reduce_rows(x: Node) -> Node:
    """Return a small tensor with the same quantization parameters as `x`."""
    while isinstance(x.op, Transpose):
        x = x.inputs[0]
    if x.rank < 2 or (isinstance(x.type.size, int) and x.type.size <= _MAX_SINGLE_STEP_ELEMENTS):
        return x
    *outer_shape, pixel_count, channel_count = x.shape
    if isinstance(channel_count, int) and channel_count < _MIN_ROW_LENGTH:
        x = build.reshape(x, *outer_shape, 1, pixel_count * channel_count)
    return RowRange()(x)


def inline_scalar_product(node: Node, uses: UseCounts) -> Node | None:
    """op(x, scalar * constant)  ->  ProductOperand(x, scalar, constant).

    The zero point correction and the scale of an integer GEMM have this form. Their products are
    smaller than `x`, so each would otherwise be a step of its own.
    """
    match node:
        case Node(Mul() | Sub() as op, [x, Node(Mul(), [left, right]) as product]):
            scalar, factor = (right, left) if isinstance(left, Constant) else (left, right)
        case _:
            return None
    if not isinstance(factor, Constant) or scalar.type.size != 1 or product.shape == node.shape:
        return None
    if isinstance(scalar.op, Cast) and scalar.inputs[0].dtype.kind in "iu":
        scalar = scalar.inputs[0]
    is_weight_scale = factor.value.size == 1 and isinstance(x.op, Cast) and x.shape == node.shape
    if is_weight_scale and isinstance(channel_count := x.shape[-1], int):
        # A scalar would be an immediate, so each layer would need its own function.
        factor = Constant(np.full(channel_count, factor.value.item(), factor.dtype))
    return ProductOperand(op)(x, scalar, factor)
