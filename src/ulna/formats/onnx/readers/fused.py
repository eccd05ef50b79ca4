"""Ops that ONNX Runtime's optimizer fuses, decomposed so that Ulna can apply its own fusion."""

from collections.abc import Sequence
from typing import Final

from ulna.errors import UnsupportedError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.convolution import read_conv
from ulna.formats.onnx.readers.elementwise import add_optional, apply_scale, leaky_relu
from ulna.formats.onnx.readers.matmul import build_matmul, read_gemm, transpose_matrix
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.activation import RELU, Clip, Elu, Gelu, HardSigmoid, HardSwish, Sigmoid, Softplus
from ulna.ops.elementwise import Add, Compare, Div, Function, Mul, Where


def _apply_activation(context: NodeContext, x: Node, parameters: Sequence[float]) -> Node:
    """Apply the function that the attribute `activation` names, with its `parameters`."""
    match context.get_string("activation", ""):
        case "":
            return x
        case "Relu":
            return RELU(x)
        case "Clip":
            return Clip(*parameters)(x)
        case "LeakyRelu":
            return leaky_relu(x, parameters[0])
        case "Sigmoid":
            return Sigmoid()(x)
        case "HardSigmoid":
            return HardSigmoid(*parameters)(x)
        case "HardSwish":
            return HardSwish()(x)
        case "Tanh":
            return Function("tanh")(x)
        case _:
            return _apply_gemm_activation(context, x, parameters)


def _apply_gemm_activation(context: NodeContext, x: Node, parameters: Sequence[float]) -> Node:
    """Apply one of the activations that ONNX Runtime fuses only into `Gemm`."""
    activation = context.get_string("activation")
    match activation, parameters:
        case "Celu", [alpha]:
            return apply_scale(Elu()(Div()(x, build.make_constant_like(x, alpha))), alpha)
        case "Elu", [alpha]:
            return Elu(alpha)(x)
        case "ParametricSoftplus", [alpha, beta]:
            return apply_scale(Softplus()(apply_scale(x, beta)), alpha)
        case "ScaledTanh", [alpha, beta]:
            return apply_scale(Function("tanh")(apply_scale(x, beta)), alpha)
        case "Selu", [alpha, gamma]:
            return apply_scale(Elu(alpha)(x), gamma)
        case "Softplus", _:
            return Softplus()(x)
        case "Softsign", _:
            return Div()(x, Add()(Function("abs")(x), build.make_constant_like(x, 1)))
        case "ThresholdedRelu", [alpha]:
            is_above_threshold = Compare(">")(x, build.make_constant_like(x, alpha))
            return Where()(is_above_threshold, x, build.make_constant_like(x, 0))
        case _:
            raise UnsupportedError(
                f"{context.op_type} with activation={activation!r}"
                f" and parameters {list(parameters)}"
            )


def read_fused_conv(context: NodeContext) -> Node:
    y = add_optional(read_conv(context), context.get_optional_input(3))
    return _apply_activation(context, y, context.get_floats("activation_params"))


def read_fused_gemm(context: NodeContext) -> Node:
    names = "activation_alpha", "activation_beta", "activation_gamma"
    parameters = [context.get_float(name) for name in names if context.has_attribute(name)]
    return _apply_activation(context, read_gemm(context), parameters)


def read_fused_matmul(context: NodeContext) -> Node:
    def transpose_operand(x: Node, name: str) -> Node:
        if context.get_bool(f"transBatch{name}"):
            x = build.move_axis(x, 0, -2)
        return transpose_matrix(x) if context.get_bool(f"trans{name}") else x

    lhs = transpose_operand(context.get_input(0), "A")
    rhs = transpose_operand(context.get_input(1), "B")
    return apply_scale(build_matmul(lhs, rhs), context.get_float("alpha", 1))


def read_exact_gelu(context: NodeContext) -> Node:
    return Gelu()(context.get_input(0))


def read_bias_gelu(context: NodeContext) -> Node:
    return Gelu()(Add()(context.get_input(0), context.get_input(1)))


def read_fast_gelu(context: NodeContext) -> Node:
    x = add_optional(context.get_input(0), context.get_optional_input(1))
    return Gelu(approximate=True)(x)


def read_quick_gelu(context: NodeContext) -> Node:
    x = context.get_input(0)
    return Mul()(x, Sigmoid()(apply_scale(x, context.get_float("alpha", 1.702))))


READERS: Final[ReaderTable] = {
    "com.microsoft::BiasGelu": read_bias_gelu,
    "com.microsoft::FastGelu": read_fast_gelu,
    "com.microsoft::FusedConv": read_fused_conv,
    "com.microsoft::FusedGemm": read_fused_gemm,
    "com.microsoft::FusedMatMul": read_fused_matmul,
    "com.microsoft::Gelu": read_exact_gelu,
    "com.microsoft::QuickGelu": read_quick_gelu,
}
