"""Rewrites quantized layers that sum their inputs to accumulate integers exactly and scale once."""

import dataclasses
from typing import Final

import numpy as np

from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import MatchFailure, Rule, UseCounts
from ulna.ir.types import FLOAT32, INT16, INT32, INT64, Array, DType
from ulna.ops.elementwise import Add, Cast, Mul, Sub
from ulna.ops.linear import (
    Conv,
    ConvTranspose,
    Dense,
    MatMul,
    get_max_magnitude,
    select_accumulator_dtype,
)
from ulna.ops.pooling import AveragePool
from ulna.ops.quantization import Dequantize, Quantize, Requantize
from ulna.ops.reduction import Reduce
from ulna.ops.resize import Resize
from ulna.passes.quantized.patterns import QuantizedTensor, match_per_tensor_dequantize


def convert_conv_to_integer(node: Node, uses: UseCounts) -> Node | MatchFailure | None:
    """conv(dequantize(x), dequantize(w), b)  ->  dequantize(conv(x, w - zero_point, b)).

    It also applies to transposed convolutions and dense layers.
    """
    match node:
        case Node(
            Conv() | ConvTranspose() | Dense() as op,
            [
                x,
                Node(Dequantize(), [Constant(weights), Constant(scale), Constant(zero_point)]),
                bias,
            ],
        ):
            image = match_per_tensor_dequantize(x)
        case _:
            return None
    if image is None or node.dtype != FLOAT32:
        return None
    if max(weights.itemsize, image.zero_point.itemsize) > INT16.itemsize:
        return None
    if scale.size not in (1, len(weights)) or (scale.size > 1 and scale.shape[0] != scale.size):
        return MatchFailure(f"weight scales of shape {scale.shape} are not per output channel")
    if scale.size > 1 and scale.ndim != weights.ndim:
        return MatchFailure(f"weight scales of shape {scale.shape} are per input channel")
    centered = np.subtract(weights, zero_point, dtype=INT16 if weights.itemsize == 1 else INT32)
    accumulator_scale = image.scale * scale.ravel()
    integer_bias = _match_integer_bias(bias, accumulator_scale)
    initial_value = np.zeros(len(weights), INT64) if integer_bias is None else integer_bias
    op = dataclasses.replace(op, zero_point=int(image.zero_point))
    dtype = select_accumulator_dtype(image.values.dtype, op.zero_point, centered, initial_value)
    accumulator = op(image.values, Constant(centered), Constant(initial_value, dtype))
    result = _dequantize_accumulator(accumulator, accumulator_scale)
    return Add()(result, bias) if integer_bias is None else result


def convert_matmul_to_integer(node: Node, uses: UseCounts) -> Node | None:
    """matmul(dequantize(a), dequantize(b))  ->  dequantize(matmul(a - a_zero, b - b_zero))."""
    if not isinstance(node.op, MatMul):
        return None
    left, right = map(match_per_tensor_dequantize, node.inputs)
    if left is None or right is None:
        return None
    k_size = node.inputs[0].shape[-1]
    max_left = get_max_magnitude(left.values.dtype, int(left.zero_point))
    max_right = get_max_magnitude(right.values.dtype, int(right.zero_point))
    fits_int32 = isinstance(k_size, int) and k_size * max_left * max_right < 1 << 31
    dtype = INT32 if fits_int32 else INT64
    accumulator = MatMul()(_subtract_zero_point(left, dtype), _subtract_zero_point(right, dtype))
    return _dequantize_accumulator(accumulator, left.scale * right.scale)


def convert_reduction_to_integer(node: Node, uses: UseCounts) -> Node | None:
    """mean(dequantize(x))  ->  (mean(x) - zero_point) * scale, and likewise for other sums."""
    match node:
        case Node(Reduce("mean", _) | AveragePool() | Resize(mode="linear"), [operand]):
            if tensor := match_per_tensor_dequantize(operand):
                centered = Sub()(node.op(tensor.values), Constant(tensor.zero_point, FLOAT32))
                return Mul()(centered, Constant(tensor.scale))
        case Node(Reduce("sum", _), [operand]):
            if tensor := match_per_tensor_dequantize(operand):
                accumulator = node.op(_subtract_zero_point(tensor, INT64))
                return _dequantize_accumulator(accumulator, tensor.scale)
    return None


def sink_scaling_through_resize(node: Node, uses: UseCounts) -> Node | None:
    """resize((resize(x) - zero_point) * scale)  ->  (resize(resize(x)) - zero_point) * scale."""
    match node:
        case Node(
            Resize(mode="linear"), [Node(Mul(), [Node(Sub(), [resized, zero_point]), scale])]
        ):
            if isinstance(resized.op, Resize) and resized.inputs[0].dtype.kind in "iu":
                if zero_point.rank == scale.rank == 0:
                    return Mul()(Sub()(node.op(resized), zero_point), scale)
    return None


def fuse_requantize(node: Node, uses: UseCounts) -> Node | None:
    """quantize(dequantize(accumulator))  ->  one multiplication by the ratio of the scales."""
    match node:
        case Node(
            Quantize(low, high),
            [
                Node(
                    Dequantize(), [accumulator, Constant(input_scale), Constant(input_zero_point)]
                ),
                Constant(output_scale),
                output_zero_point,
            ],
        ):
            is_accumulator = accumulator.dtype.itemsize >= INT32.itemsize
        case _:
            return None
    if not is_accumulator or input_zero_point.any() or not output_scale.all():
        return None
    max_float = np.finfo(FLOAT32).max
    with np.errstate(over="ignore"):
        multiplier = np.clip(input_scale / output_scale, -max_float, max_float)
    is_bounded = accumulator.dtype == INT32 and bool(np.all(np.abs(multiplier) < 1))
    return Requantize(low, high, is_bounded)(accumulator, Constant(multiplier), output_zero_point)


def _subtract_zero_point(tensor: QuantizedTensor, dtype: DType) -> Node:
    return Sub()(Cast(dtype)(tensor.values), Constant(tensor.zero_point, dtype))


def _dequantize_accumulator(accumulator: Node, scale: Array) -> Node:
    scale_node = Constant(scale.reshape(()) if scale.size == 1 else scale)
    return Dequantize()(accumulator, scale_node, Constant(0, accumulator.dtype))


def _match_integer_bias(bias: Node, accumulator_scale: Array) -> Array | None:
    """Return the bias as integers, if it is zero or is quantized with `accumulator_scale`."""
    match bias:
        case Constant(value) if not value.any():
            return np.zeros(value.shape, INT64)
        case Node(Dequantize(), [Constant(value), Constant(scale), Constant(zero_point)]):
            if np.allclose(scale, accumulator_scale, rtol=1e-5, atol=0):
                return np.subtract(value, zero_point, dtype=INT64)
    return None


RULES: Final[tuple[Rule, ...]] = (
    convert_conv_to_integer,
    convert_matmul_to_integer,
    convert_reduction_to_integer,
    sink_scaling_through_resize,
    fuse_requantize,
)
