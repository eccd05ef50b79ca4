"""Conversions between floating-point and quantized tensors."""

from typing import Final, NamedTuple

import ml_dtypes
import numpy as np

from ulna.errors import ModelError, ShapeError
from ulna.formats.onnx.context import get_compute_dtype
from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.formats.onnx.readers.casts import convert_dtype
from ulna.formats.onnx.tensors import to_numpy_dtype
from ulna.ir.dims import ceil_div
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT8, UINT8, DType
from ulna.ops import build
from ulna.ops.block_quantization import BITS_PER_BYTE, BlockFormat, build_block_weights
from ulna.ops.elementwise import Add, Div, Mul, Sub
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.quantization import Dequantize, DynamicScale, DynamicZeroPoint, Quantize
from ulna.ops.reduction import Reduce


class QuantizedTensor(NamedTuple):
    """Integers that represent `(values - zero_point) * scale`."""

    values: Node
    scale: Node
    zero_point: Node | None


def align_parameter(x: Node, parameter: Node, axis: int) -> Node:
    """Reshape a per-tensor or per-`axis` scale or zero point to broadcast against `x`."""
    if parameter.type.size == 1:
        return build.reshape(parameter)
    if parameter.rank != 1:
        return parameter
    axis = build.normalize_axis(x.rank, axis)
    message = f"{parameter.shape[0]} scales or zero points do not fit axis {axis} of {x.type}"
    size = require_equal(parameter.shape[0], x.shape[axis], message)
    return build.reshape(parameter, size, *(1,) * (x.rank - 1 - axis))


def expand_block_parameter(x: Node, parameter: Node, axis: int, block_size: int) -> Node:
    """Repeat each element of `parameter` for `block_size` elements of `x` along `axis`."""
    if not parameter.rank:
        return parameter
    axis = build.normalize_axis(x.rank, axis)
    message = f"the parameters {parameter.type} do not fit {x.type} in blocks of {block_size}"
    if parameter.rank != x.rank or block_size < 1:
        raise ShapeError(message)
    require_equal(parameter.shape[axis], ceil_div(x.shape[axis], block_size), message)
    block_indices = Div()(Iota(x.shape[axis])(), Constant(block_size))
    return Gather(axis)(parameter, block_indices)


def _validate_scale(context: NodeContext, scale: Node) -> None:
    values = context.get_constant(scale)
    if values is not None and not np.isfinite(values).all():
        invalid_value = values[~np.isfinite(values)][0]
        raise ModelError(f"a quantization scale must be finite, not {invalid_value}")


def dequantize(
    context: NodeContext, x: Node, scale: Node, zero_point: Node | None, axis: int = 1
) -> Node:
    """Return `(x - zero_point) * scale`, with per-tensor or per-`axis` parameters."""
    _validate_scale(context, scale)
    scale = align_parameter(x, scale, axis)
    zero_point = align_parameter(x, zero_point or build.make_constant_like(x, 0), axis)
    if x.dtype.kind == "f":
        return Mul()(Sub()(x, zero_point), scale)
    return Dequantize()(x, scale, zero_point)


def decode_weights(weights: Node, scale: Node, zero_point: Node) -> Node:
    """Dequantize blockwise or sub-byte `weights` with float arithmetic instead of `Dequantize`.

    Their quantizers also write scales that are negative or zero.
    """
    return Mul()(Sub()(build.cast(weights, FLOAT32), build.cast(zero_point, FLOAT32)), scale)


def decode_blocks(x: Node, scale: Node, zero_point: Node, axis: int, block_size: int) -> Node:
    """Dequantize `x`, whose parameters each cover `block_size` elements along `axis`."""
    scale = expand_block_parameter(x, scale, axis, block_size)
    zero_point = expand_block_parameter(x, zero_point, axis, block_size)
    return decode_weights(x, scale, zero_point)


def dequantize_blocks(
    context: NodeContext, scale: Node, zero_point: Node, axis: int, block_size: int
) -> Node:
    """Apply `decode_blocks` to input 0. A constant matrix of up to 8 bits stays packed."""
    x = context.get_input(0)
    decoded = decode_blocks(x, scale, zero_point, axis, block_size)
    if x.rank != 2 or scale.rank != 2 or x.dtype not in (INT8, UINT8) or 0 in x.shape:
        return decoded
    axis = build.normalize_axis(x.rank, axis)
    values, scales, zero_points = map(context.get_constant, (x, scale, zero_point))
    if values is None or scales is None or zero_points is None:
        return decoded
    bounds = ml_dtypes.iinfo(context.get_stored_dtype(0))
    if block_size * bounds.bits % BITS_PER_BYTE or block_size > values.shape[axis]:
        return decoded
    # Subtracting the minimum makes signed codes unsigned.
    codes = values.view(UINT8) + -int(bounds.min)
    zero_points = zero_points.astype(FLOAT32) - int(bounds.min)
    if axis == 0:
        codes, scales, zero_points = codes.T, scales.T, zero_points.T
    scales = np.broadcast_to(scales, (len(codes), scales.shape[1]))
    if zero_points.ndim:
        zero_points = np.broadcast_to(zero_points, scales.shape)
    weights = build_block_weights(codes, scales, zero_points, BlockFormat(bounds.bits, block_size))
    return build.move_axis(weights, 1, axis)


def quantize(
    context: NodeContext, x: Node, scale: Node, zero_point: Node, dtype: DType, axis: int = 1
) -> Node:
    """Quantize `x` to `dtype`, with per-tensor or per-`axis` parameters."""
    _validate_scale(context, scale)
    scale = align_parameter(x, scale, axis)
    zero_point = align_parameter(x, zero_point, axis)
    return _quantize_elementwise(context, x, scale, zero_point, dtype)


def _quantize_elementwise(
    context: NodeContext, x: Node, scale: Node, zero_point: Node, dtype: DType
) -> Node:
    """Quantize `x` to `dtype`, with parameters that already broadcast against `x`."""
    if zero_point.dtype.kind == "f":
        saturate = context.get_bool("saturate", default=True)
        return convert_dtype(Add()(Div()(x, scale), zero_point), dtype, saturate=saturate)
    bounds = ml_dtypes.iinfo(dtype)
    quantized = Quantize(int(bounds.min), int(bounds.max))(x, scale, zero_point)
    return context.import_context.to_stored_dtype(quantized, dtype)


def quantize_dynamically(x: Node) -> QuantizedTensor:
    """Quantize `x` to uint8, over the smallest range that contains zero and all its values."""
    axes = tuple(range(x.rank))
    minimum = build.reshape(Reduce("min", axes)(x))
    maximum = build.reshape(Reduce("max", axes)(x))
    scale = DynamicScale()(minimum, maximum)
    zero_point = DynamicZeroPoint()(minimum, maximum)
    return QuantizedTensor(Quantize.for_dtype(UINT8)(x, scale, zero_point), scale, zero_point)


def _read_output_dtype(context: NodeContext, default: DType) -> DType:
    dtype_code = context.get_int("output_dtype", 0)
    return to_numpy_dtype(dtype_code) if dtype_code else default


def read_dequantize_linear(context: NodeContext) -> Node:
    x = context.get_input(0)
    scale = build.cast(context.get_input(1), FLOAT32)
    zero_point = context.get_optional_input(2) or build.make_constant_like(x, 0)
    axis = context.get_int("axis", 1)
    is_storage_only_dtype = x.dtype != context.get_stored_dtype(0)
    if block_size := context.get_int("block_size", 0):
        y = dequantize_blocks(context, scale, zero_point, axis, block_size)
    elif is_storage_only_dtype and context.get_constant(x) is not None:
        y = decode_weights(x, align_parameter(x, scale, axis), align_parameter(x, zero_point, axis))
    else:
        y = dequantize(context, x, scale, zero_point, axis)
    dtype = _read_output_dtype(context, default=context.get_stored_dtype(1))
    return context.import_context.to_stored_dtype(y, dtype)


def read_quantize_linear(context: NodeContext) -> Node:
    context.ignore_attributes("precision", "saturate")
    x = build.cast(context.get_input(0), FLOAT32)
    axis = context.get_int("axis", 1)
    zero_point_dtype = context.get_stored_dtype(2) if context.has_input(2) else UINT8
    dtype = _read_output_dtype(context, default=zero_point_dtype)
    scale = build.cast(context.get_input(1), FLOAT32)
    zero_point = context.get_optional_input(2) or Constant(0, get_compute_dtype(dtype))
    if block_size := context.get_int("block_size", 0):
        scale = expand_block_parameter(x, scale, axis, block_size)
        zero_point = expand_block_parameter(x, zero_point, axis, block_size)
        return _quantize_elementwise(context, x, scale, zero_point, dtype)
    return quantize(context, x, scale, zero_point, dtype, axis)


def read_dynamic_quantize_linear(context: NodeContext) -> ReaderResult:
    return quantize_dynamically(context.get_input(0))


READERS: Final[ReaderTable] = {
    "DequantizeLinear": read_dequantize_linear,
    "DynamicQuantizeLinear": read_dynamic_quantize_linear,
    "QuantizeLinear": read_quantize_linear,
    "com.microsoft::DequantizeLinear": read_dequantize_linear,
    "com.microsoft::QuantizeLinear": read_quantize_linear,
}
