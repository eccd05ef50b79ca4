"""Ops on quantized tensors, each read as its float op between `Dequantize` and `Quantize`."""

from collections.abc import Callable
from typing import Final

from ulna.formats.onnx.node_context import NodeContext, Reader, ReaderTable
from ulna.formats.onnx.readers.convolution import build_conv
from ulna.formats.onnx.readers.elementwise import leaky_relu
from ulna.formats.onnx.readers.matmul import build_gemm, build_matmul
from ulna.formats.onnx.readers.pooling import build_average_pool
from ulna.formats.onnx.readers.quantization import align_parameter, dequantize, quantize
from ulna.formats.onnx.readers.reduction import apply_along_axis, softmax
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.activation import Sigmoid
from ulna.ops.dynamic_broadcast import apply_with_dynamic_broadcast
from ulna.ops.elementwise import Add, Elementwise, Mul, Where
from ulna.ops.movement import Concat
from ulna.ops.quantization import Dequantize
from ulna.ops.reduction import Reduce


def _dequantize_input(context: NodeContext, index: int, axis: int = 1) -> Node:
    """Dequantize input `index`, whose scale and zero point are the next two inputs."""
    scale = context.get_input(index + 1)
    zero_point = context.get_optional_input(index + 2)
    return dequantize(context, context.get_input(index), scale, zero_point, axis)


def _quantize_output(context: NodeContext, y: Node, scale_index: int, dtype_index: int = 0) -> Node:
    """Quantize `y` by the scale in input `scale_index` and the zero point that follows it.

    Without a zero point, the result has the element type of input `dtype_index`.
    """
    if zero_point := context.get_optional_input(scale_index + 1):
        dtype = context.get_stored_dtype(scale_index + 1)
    else:
        zero_point = build.make_constant_like(context.get_input(dtype_index), 0)
        dtype = context.get_stored_dtype(dtype_index)
    return quantize(context, y, context.get_input(scale_index), zero_point, dtype)


def _dequantize_bias(context: NodeContext, index: int, factor: float = 1) -> Node | None:
    """The scale of the bias in input `index` is `factor * input_scale * weight_scale`."""
    scale = Mul()(context.get_scalar_input(1), build.reshape(context.get_input(4), -1))
    scale = Mul()(scale, build.make_constant_like(scale, factor))
    bias = context.get_optional_input(index)
    if bias is None:
        return None
    zero_point = build.make_constant_like(bias, 0)
    return Dequantize()(bias, align_parameter(bias, scale, -1), zero_point)


def read_qlinear_conv(context: NodeContext) -> Node:
    is_channels_last = context.get_bool("channels_last")
    image = _dequantize_input(context, 0)
    weights = _dequantize_input(context, 3, axis=0)
    if is_channels_last:
        image = build.to_channels_first(image)
    y = build_conv(context, image, weights, _dequantize_bias(context, 8))
    if is_channels_last:
        y = build.to_channels_last(y)
    return _quantize_output(context, y, scale_index=6)


def read_qlinear_matmul(context: NodeContext) -> Node:
    lhs = _dequantize_input(context, 0, axis=-2)
    rhs = _dequantize_input(context, 3, axis=-1)
    return _quantize_output(context, build_matmul(lhs, rhs), scale_index=6)


def read_qgemm(context: NodeContext) -> Node:
    lhs = _dequantize_input(context, 0)
    rhs = _dequantize_input(context, 3, axis=0 if context.get_bool("transB") else 1)
    bias = _dequantize_bias(context, 6, factor=context.get_float("alpha", 1))
    y = build_gemm(context, lhs, rhs, bias)
    return _quantize_output(context, y, scale_index=7) if context.has_input(7) else y


def _make_binary_reader(op: Elementwise) -> Reader:
    def read_binary_op(context: NodeContext) -> Node:
        lhs = _dequantize_input(context, 0)
        rhs = _dequantize_input(context, 3)
        return _quantize_output(context, apply_with_dynamic_broadcast(op, lhs, rhs), scale_index=6)

    return read_binary_op


def _make_pool_reader(build_pool: Callable[[NodeContext, Node], Node]) -> Reader:
    """Return a reader for either layout, given a function that pools a channels-last image."""

    def read_pool(context: NodeContext) -> Node:
        image = _dequantize_input(context, 0)
        if context.get_bool("channels_last"):
            y = build_pool(context, image)
        else:
            y = build.to_channels_first(build_pool(context, build.to_channels_last(image)))
        return _quantize_output(context, y, scale_index=3)

    return read_pool


def _build_global_average_pool(context: NodeContext, image: Node) -> Node:
    return Reduce("mean", tuple(range(1, image.rank - 1)))(image)


def read_qlinear_leaky_relu(context: NodeContext) -> Node:
    y = leaky_relu(_dequantize_input(context, 0), context.get_float("alpha", 0.01))
    return _quantize_output(context, y, scale_index=3)


def read_qlinear_sigmoid(context: NodeContext) -> Node:
    y = Sigmoid()(_dequantize_input(context, 0))
    return _quantize_output(context, y, scale_index=3)


def read_qlinear_softmax(context: NodeContext) -> Node:
    y = apply_along_axis(context, softmax, _dequantize_input(context, 0), context.get_int("opset"))
    return _quantize_output(context, y, scale_index=3)


def read_qlinear_concat(context: NodeContext) -> Node:
    operands = [_dequantize_input(context, index) for index in range(2, len(context.inputs), 3)]
    y = Concat(context.get_axis(operands[0].rank))(*operands)
    return _quantize_output(context, y, scale_index=0, dtype_index=2)


def read_qlinear_where(context: NodeContext) -> Node:
    true_values = _dequantize_input(context, 1)
    false_values = _dequantize_input(context, 4)
    y = apply_with_dynamic_broadcast(Where(), context.get_input(0), true_values, false_values)
    return _quantize_output(context, y, scale_index=7, dtype_index=1)


READERS: Final[ReaderTable] = {
    "QLinearConv": read_qlinear_conv,
    "QLinearMatMul": read_qlinear_matmul,
    "com.microsoft::QGemm": read_qgemm,
    "com.microsoft::QLinearAdd": _make_binary_reader(Add()),
    "com.microsoft::QLinearAveragePool": _make_pool_reader(build_average_pool),
    "com.microsoft::QLinearConcat": read_qlinear_concat,
    "com.microsoft::QLinearConv": read_qlinear_conv,
    "com.microsoft::QLinearGlobalAveragePool": _make_pool_reader(_build_global_average_pool),
    "com.microsoft::QLinearLeakyRelu": read_qlinear_leaky_relu,
    "com.microsoft::QLinearMul": _make_binary_reader(Mul()),
    "com.microsoft::QLinearSigmoid": read_qlinear_sigmoid,
    "com.microsoft::QLinearSoftmax": read_qlinear_softmax,
    "com.microsoft::QLinearWhere": read_qlinear_where,
}
