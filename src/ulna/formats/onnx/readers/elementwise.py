"""Arithmetic, logic and activations."""

from collections.abc import Mapping
from functools import partial, reduce
from math import inf
from typing import Final

import ml_dtypes
import numpy as np

from ulna.formats.onnx.node_context import NodeContext, Reader, ReaderTable
from ulna.ir.dims import Shape
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT64, INT64
from ulna.ops import build
from ulna.ops.activation import (
    RELU,
    Clip,
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    PRelu,
    Sigmoid,
    Softplus,
)
from ulna.ops.dynamic_broadcast import apply_with_dynamic_broadcast, needs_dynamic_broadcast
from ulna.ops.elementwise import (
    Add,
    And,
    Compare,
    Div,
    Elementwise,
    Function,
    Max,
    Min,
    Mul,
    Neg,
    Not,
    Or,
    Sub,
    Where,
    Xor,
)
from ulna.ops.movement import Broadcast


def require_static_broadcast(*shapes: Shape) -> None:
    """Defer the node if the data decides which of `shapes` is broadcast."""
    if needs_dynamic_broadcast(*shapes):
        raise NotStaticError(f"the broadcast of {shapes} depends on the data")


def add_optional(x: Node, addend: Node | None) -> Node:
    return Add()(x, addend) if addend else x


def apply_scale(x: Node, factor: float) -> Node:
    """Return `x * factor`, in float64 if `x` holds integers and `factor` is fractional."""
    if factor == 1:
        return x
    if x.dtype.kind != "f" and not factor.is_integer():
        x = build.cast(x, FLOAT64)
    return Mul()(x, build.make_constant_like(x, factor))


def make_elementwise_reader(op: Elementwise) -> Reader:
    """Return a reader that applies `op` to all inputs."""
    return lambda context: apply_with_dynamic_broadcast(op, *context.operands)


def _make_variadic_reader(op: Elementwise) -> Reader:
    """Return a reader that folds any number of inputs with the binary `op`."""
    return lambda context: reduce(partial(apply_with_dynamic_broadcast, op), context.operands)


def read_bit_shift(context: NodeContext) -> Node:
    name = context.get_choice("direction", None, {"LEFT": "left_shift", "RIGHT": "right_shift"})
    return apply_with_dynamic_broadcast(Function(name), *context.operands)


def read_mod(context: NodeContext) -> Node:
    name = "fmod" if context.get_bool("fmod") else "remainder"
    return apply_with_dynamic_broadcast(Function(name), *context.operands)


def read_elu(context: NodeContext) -> Node:
    return Elu(context.get_float("alpha", 1))(context.get_input(0))


def read_gelu(context: NodeContext) -> Node:
    is_approximate = context.get_choice("approximate", "none", {"none": False, "tanh": True})
    return Gelu(approximate=is_approximate)(context.get_input(0))


def read_hard_sigmoid(context: NodeContext) -> Node:
    alpha = context.get_float("alpha", 0.2)
    beta = context.get_float("beta", 0.5)
    return HardSigmoid(alpha, beta)(context.get_input(0))


def read_mean(context: NodeContext) -> Node:
    operand_sum = reduce(partial(apply_with_dynamic_broadcast, Add()), context.operands)
    return Div()(operand_sum, build.make_constant_like(operand_sum, len(context.operands)))


def read_pow(context: NodeContext) -> Node:
    x = context.get_input(0)
    exponent = context.get_input(1)
    if x.dtype.kind == "f":
        dtype = x.dtype
    elif exponent.dtype.kind != "f":
        # float64 would round a power above 2**53.
        dtype = x.dtype if x.dtype == exponent.dtype else INT64
    else:
        dtype = FLOAT64
    power = apply_with_dynamic_broadcast(
        Function("power"), build.cast(x, dtype), build.cast(exponent, dtype)
    )
    return build.cast(power, x.dtype)


def read_clip(context: NodeContext) -> Node:
    """An omitted bound is the type's largest finite value, so an infinity is clipped too."""
    x = context.get_input(0)
    low = context.get_scalar_input(1) if context.has_input(1) else None
    high = context.get_scalar_input(2) if context.has_input(2) else None
    if x.dtype.kind == "f":
        max_value = float(ml_dtypes.finfo(context.get_stored_dtype(0)).max)
        default_low = context.get_float("min", -max_value)
        default_high = context.get_float("max", max_value)
        constant_low = _get_constant_bound(context, low) if low else default_low
        constant_high = _get_constant_bound(context, high) if high else default_high
        if constant_low is not None and constant_high is not None:
            return Clip(constant_low, constant_high)(x)
        low = low or build.make_constant_like(x, default_low)
        high = high or build.make_constant_like(x, default_high)
    if low:
        x = Max()(x, low)
    if high:
        x = Min()(x, high)
    return x


def _get_constant_bound(context: NodeContext, bound: Node) -> float | None:
    """Return the value of `bound`, or `None` if it is NaN or not a constant."""
    value = context.get_constant(bound)
    return None if value is None or np.isnan(value) else float(value)


def read_leaky_relu(context: NodeContext) -> Node:
    return leaky_relu(context.get_input(0), context.get_float("alpha", 0.01))


def leaky_relu(x: Node, slope: float) -> Node:
    return PRelu()(x, build.make_constant_like(x, slope))


def read_celu(context: NodeContext) -> Node:
    """The standard's function body turns a scalar into a vector, so it is not used."""
    x = context.get_input(0)
    alpha = build.make_constant_like(x, context.get_float("alpha", 1))
    negative_branch = Mul()(Function("expm1")(Div()(x, alpha)), alpha)
    return Where()(Compare("<")(x, build.make_constant_like(x, 0)), negative_branch, x)


def read_selu(context: NodeContext) -> Node:
    """The standard's function body computes `exp(x) - 1`, which cancels near zero."""
    elu = Elu(context.get_float("alpha", 1.6732632423543772))(context.get_input(0))
    return Mul()(elu, build.make_constant_like(elu, context.get_float("gamma", 1.0507009873554805)))


def read_is_inf(context: NodeContext) -> Node:
    x = context.get_input(0)
    comparisons = [
        Compare("==")(x, build.make_constant_like(x, infinity))
        for name, infinity in (("detect_negative", -inf), ("detect_positive", inf))
        if context.get_bool(name, default=True)
    ]
    return reduce(Or(), comparisons) if comparisons else Broadcast(x.shape)(Constant(False))


_FUNCTION_NAMES: Final = {
    "Abs": "abs",
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}


_OPS_WITHOUT_ATTRIBUTES: Final[Mapping[str, Elementwise]] = {
    **{op_type: Function(name) for op_type, name in _FUNCTION_NAMES.items()},
    "Add": Add(),
    "And": And(),
    "BitwiseAnd": And(),
    "BitwiseNot": Not(),
    "BitwiseOr": Or(),
    "BitwiseXor": Xor(),
    "Div": Div(),
    "Equal": Compare("=="),
    "Greater": Compare(">"),
    "GreaterOrEqual": Compare(">="),
    "HardSwish": HardSwish(),
    "Less": Compare("<"),
    "LessOrEqual": Compare("<="),
    "Mul": Mul(),
    "Neg": Neg(),
    "Not": Not(),
    "Or": Or(),
    "PRelu": PRelu(),
    "Relu": RELU,
    "Sigmoid": Sigmoid(),
    "Softplus": Softplus(),
    "Sub": Sub(),
    "Where": Where(),
    "Xor": Xor(),
}

READERS: Final[ReaderTable] = {
    **{op_type: make_elementwise_reader(op) for op_type, op in _OPS_WITHOUT_ATTRIBUTES.items()},
    "BitShift": read_bit_shift,
    "Celu": read_celu,
    "Clip": read_clip,
    "Elu": read_elu,
    "Gelu": read_gelu,
    "HardSigmoid": read_hard_sigmoid,
    "IsInf": read_is_inf,
    "LeakyRelu": read_leaky_relu,
    "Max": _make_variadic_reader(Max()),
    "Mean": read_mean,
    "Min": _make_variadic_reader(Min()),
    "Mod": read_mod,
    "Pow": read_pow,
    "Selu": read_selu,
    "Sum": _make_variadic_reader(Add()),
}
