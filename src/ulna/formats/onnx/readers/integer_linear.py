"""Convolutions and matrix products that accumulate integers."""

import dataclasses
from typing import Final

import numpy as np

from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.convolution import materialize_padding, prepare_conv
from ulna.formats.onnx.readers.elementwise import add_optional
from ulna.formats.onnx.readers.matmul import build_matmul
from ulna.formats.onnx.readers.quantization import (
    QuantizedTensor,
    align_parameter,
    quantize_dynamically,
)
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT16, INT32, Array
from ulna.ops import build
from ulna.ops.elementwise import Mul, Sub
from ulna.ops.linear import Conv, Dense, select_accumulator_dtype


def _subtract_zero_point(x: Node, zero_point: Node | None, axis: int) -> Node:
    """Return `x - zero_point` as int32."""
    widened = build.cast(x, INT32)
    if zero_point is None:
        return widened
    return Sub()(widened, build.cast(align_parameter(x, zero_point, axis), INT32))


def _apply_constant_weights(
    context: NodeContext, op: Conv | Dense, x: Node, zero_point: Node | None, weights: Array
) -> Node:
    """Return `op(x - zero_point, weights)` as int32. `x` stays 8-bit, for the faster kernels."""
    zero_point_value = context.get_constant(zero_point) if zero_point else np.zeros((), x.dtype)
    if zero_point_value is not None and zero_point_value.size == 1:
        bias = np.zeros(len(weights), INT32)
        dtype = select_accumulator_dtype(x.dtype, zero_point_value.item(), weights, bias)
        op = dataclasses.replace(op, zero_point=zero_point_value.item())
        y = op(x, Constant(weights.astype(INT16, copy=False)), Constant(bias.astype(dtype)))
        return build.cast(y, INT32)

    # The zero point is dynamic or per row: op(x - z, w) = op(x, w) - z * sum(w).
    assert zero_point is not None
    if isinstance(op, Conv) and op.window.is_padded:
        op, x = materialize_padding(op, x, build.reshape(zero_point))
    weight_sums = Constant(weights.reshape(len(weights), -1).sum(1, INT32))
    correction = Mul()(build.cast(align_parameter(x, zero_point, -2), INT32), weight_sums)
    return Sub()(_apply_constant_weights(context, op, x, None, weights), correction)


def _build_integer_matmul(
    context: NodeContext,
    lhs: Node,
    rhs: Node,
    lhs_zero_point: Node | None,
    rhs_zero_point: Node | None,
) -> Node:
    """Return `(lhs - lhs_zero_point) @ (rhs - rhs_zero_point)` as int32."""
    if rhs.rank == 2 and (weights := _center_constant(context, rhs, rhs_zero_point)) is not None:
        return _apply_constant_weights(context, Dense(), lhs, lhs_zero_point, weights.T)
    centered_rhs = _subtract_zero_point(rhs, rhs_zero_point, -1)
    return build_matmul(_subtract_zero_point(lhs, lhs_zero_point, -2), centered_rhs)


def _center_constant(context: NodeContext, matrix: Node, zero_point: Node | None) -> Array | None:
    """Return `matrix - zero_point` if it is constant. Folding would keep two int32 copies."""
    centered = _subtract_zero_point(matrix, zero_point, -1)
    if zero_point is None or max(matrix.dtype.itemsize, zero_point.dtype.itemsize) > 1:
        return context.get_constant(centered)
    values = context.get_constant(matrix)
    offsets = context.get_constant(align_parameter(matrix, zero_point, -1))
    if values is None or offsets is None:
        return None
    differences: Array = np.subtract(values, offsets, dtype=INT16)
    return differences


def build_quantized_matmul(
    context: NodeContext, lhs: QuantizedTensor, rhs: QuantizedTensor, bias: Node | None
) -> Node:
    """Return `lhs @ rhs + bias` as float32, with the products accumulated in integers."""
    accumulators = _build_integer_matmul(
        context, lhs.values, rhs.values, lhs.zero_point, rhs.zero_point
    )
    lhs_scale = align_parameter(lhs.values, lhs.scale, -2)
    rhs_scale = align_parameter(rhs.values, rhs.scale, -1)
    y = Mul()(build.cast(accumulators, FLOAT32), Mul()(lhs_scale, rhs_scale))
    return add_optional(y, bias)


def get_quantized_input(
    context: NodeContext, index: int, *, scale_index: int, zero_point_index: int
) -> QuantizedTensor:
    return QuantizedTensor(
        values=context.get_input(index),
        scale=context.get_input(scale_index),
        zero_point=context.get_optional_input(zero_point_index),
    )


def read_conv_integer(context: NodeContext) -> Node:
    weights = _subtract_zero_point(context.get_input(1), context.get_optional_input(3), 0)
    conv, image, weights = prepare_conv(context, context.get_input(0), weights)
    zero_point = context.get_scalar_input(2) if context.has_input(2) else None
    if (weight_values := context.get_constant(weights)) is not None:
        y = _apply_constant_weights(context, conv, image, zero_point, weight_values)
    else:
        bias = build.make_zeros(weights, weights.shape[0])
        y = conv(_subtract_zero_point(image, zero_point, -1), weights, bias)
    return build.to_channels_first(y)


def read_matmul_integer(context: NodeContext) -> Node:
    return _build_integer_matmul(
        context,
        lhs=context.get_input(0),
        rhs=context.get_input(1),
        lhs_zero_point=context.get_optional_input(2),
        rhs_zero_point=context.get_optional_input(3),
    )


def read_matmul_integer_to_float(context: NodeContext) -> Node:
    lhs = get_quantized_input(context, 0, scale_index=2, zero_point_index=4)
    rhs = get_quantized_input(context, 1, scale_index=3, zero_point_index=5)
    return build_quantized_matmul(context, lhs, rhs, bias=context.get_optional_input(6))


def read_dynamic_quantize_matmul(context: NodeContext) -> Node:
    lhs = quantize_dynamically(context.get_input(0))
    rhs = get_quantized_input(context, 1, scale_index=2, zero_point_index=3)
    return build_quantized_matmul(context, lhs, rhs, bias=context.get_optional_input(4))


READERS: Final[ReaderTable] = {
    "ConvInteger": read_conv_integer,
    "MatMulInteger": read_matmul_integer,
    "com.microsoft::DynamicQuantizeMatMul": read_dynamic_quantize_matmul,
    "com.microsoft::MatMulIntegerToFloat": read_matmul_integer_to_float,
}
