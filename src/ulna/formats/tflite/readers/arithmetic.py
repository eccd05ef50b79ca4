"""Readers of elementwise operators."""

import functools
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Final

import numpy as np
import tflite

from ulna.errors import ModelError
from ulna.formats.tflite.context import NodeContext, Reader, apply_fused_activation
from ulna.ir.dims import depends_on_data
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT64, validate_scales
from ulna.ops import build, spectral
from ulna.ops.activation import RELU, RELU6, Clip, Elu, Gelu, HardSwish, PRelu, Sigmoid
from ulna.ops.elementwise import (
    Add,
    And,
    Compare,
    Div,
    FloorDiv,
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

type NodeFunction = Callable[..., Node]

_MIN_FAKE_QUANT_BITS: Final = 2
_MAX_FAKE_QUANT_BITS: Final = 16


def make_float_reader(function: NodeFunction, *, arity: int = 1) -> Reader:
    """Return a reader that applies `function` to dequantized operands."""
    return lambda context: function(*map(context.get_float, range(arity)))


def make_numeric_reader(
    function: NodeFunction, *, arity: int, options: type | None = None
) -> Reader:
    """Return a reader that also accepts unquantized integers. `options` has a fused activation."""

    def read_numeric_op(context: NodeContext) -> Node:
        result = _apply_with_broadcast(function, *map(context.get_numeric, range(arity)))
        return apply_fused_activation(result, context.get_options(options)) if options else result

    return read_numeric_op


def make_raw_reader(function: NodeFunction, *, arity: int, dtype_kinds: str = "iuf") -> Reader:
    """Return a reader that ignores quantization. Operand 0 must have one of `dtype_kinds`."""

    def read_raw_op(context: NodeContext) -> Node:
        operands = [context.get_operand(index) for index in range(arity)]
        if operands[0].dtype.kind not in dtype_kinds:
            raise ModelError(f"input 0 is {operands[0].dtype}, which the operator does not accept")
        return _apply_with_broadcast(function, *operands)

    return read_raw_op


def read_densify(context: NodeContext) -> Node:
    """Sparse constants are expanded when their value is read."""
    return context.get_operand(0)


def read_quantize_or_dequantize(context: NodeContext) -> Node:
    """The importer converts the float result to the output's storage type."""
    return context.get_float(0)


def read_leaky_relu(context: NodeContext) -> Node:
    x = context.get_float(0)
    alpha = context.get_options(tflite.LeakyReluOptions).Alpha()
    return PRelu()(x, build.make_constant_like(x, alpha))


def read_gelu(context: NodeContext) -> Node:
    is_approximate = context.get_options(tflite.GeluOptions).Approximate()
    return Gelu(is_approximate)(context.get_float(0))


def read_add_n(context: NodeContext) -> Node:
    addends = map(context.get_numeric, context.operand_indices[1:])
    return functools.reduce(Add(), addends, context.get_numeric(0))


def read_select(context: NodeContext) -> Node:
    """Unlike in `SELECT_V2`, a 1-D condition selects along the first axis."""
    condition, x, y = map(context.get_operand, range(3))
    if condition.rank == 1 and x.rank > 1:
        condition = build.unsqueeze(condition, range(1, x.rank))
    return Where()(condition, x, y)


def read_cast(context: NodeContext) -> Node:
    x = context.get_operand(0)
    dtype = context.output.dtype
    if x.dtype.kind == "c" and dtype.kind != "c":
        x, _ = spectral.split_complex(x)
    return build.cast(x, dtype)


def read_bitcast(context: NodeContext) -> Node:
    """A cast to a narrower type adds a last axis, and a cast to a wider type removes it."""
    array = context.get_constant(0)
    dtype = context.output.dtype
    if array.itemsize < dtype.itemsize:
        return Constant(np.ascontiguousarray(array).view(dtype).squeeze(-1))
    result = np.ascontiguousarray(array[..., None]).view(dtype)
    return Constant(result if array.itemsize > dtype.itemsize else result[..., 0])


def read_fake_quant(context: NodeContext) -> Node:
    """Round to a quantization level of the range, which is nudged so that 0 is a level."""
    options = context.get_options(tflite.FakeQuantOptions)
    x = context.get_float(0)
    bit_count = options.NumBits()
    if not _MIN_FAKE_QUANT_BITS <= bit_count <= _MAX_FAKE_QUANT_BITS:
        raise ModelError(
            f"num_bits is {bit_count}, but must be between {_MIN_FAKE_QUANT_BITS}"
            f" and {_MAX_FAKE_QUANT_BITS}"
        )
    level_count = (1 << bit_count) - 1 if options.NarrowRange() else 1 << bit_count
    max_level = level_count - 1
    minimum = np.float32(options.Min())
    scale = (np.float32(options.Max()) - minimum) / max_level
    validate_scales(np.asarray(scale))
    zero_point = np.clip(np.floor(-minimum / scale + 0.5), 0, max_level)
    nudged_minimum = -zero_point * scale
    nudged_maximum = (max_level - zero_point) * scale

    clamped = Clip(float(nudged_minimum), float(nudged_maximum))(x)
    shifted = Sub()(clamped, build.make_constant_like(x, nudged_minimum))
    level = _round_half_up(Mul()(shifted, build.make_constant_like(x, 1 / scale)))
    centered_level = Sub()(level, build.make_constant_like(x, zero_point))
    return Mul()(centered_level, build.make_constant_like(x, scale))


def _square(x: Node) -> Node:
    return Mul()(x, x)


def _square_difference(x: Node, y: Node) -> Node:
    return _square(Sub()(x, y))


def _rsqrt(x: Node) -> Node:
    return Function("reciprocal")(Function("sqrt")(x))


def _floor_divide(x: Node, y: Node) -> Node:
    """LiteRT divides floats in float64, so a quotient just under an integer is not rounded up."""
    if x.dtype.kind != "f":
        return FloorDiv()(x, y)
    return build.cast(FloorDiv()(build.cast(x, FLOAT64), build.cast(y, FLOAT64)), x.dtype)


def _round_half_up(x: Node) -> Node:
    """Round exactly, unlike `floor(x + 0.5)`, whose addition has a rounding error."""
    floor = Function("floor")(x)
    rounds_up = Compare(">=")(Sub()(x, floor), build.make_constant_like(x, 0.5))
    return Where()(rounds_up, Add()(floor, build.make_constant_like(x, 1)), floor)


def _apply_with_broadcast(function: NodeFunction, *operands: Node) -> Node:
    """Apply `function`, unless a data-dependent dimension may be 1 and broadcast at run time."""
    for dims in zip_longest(*(operand.shape[::-1] for operand in operands), fillvalue=1):
        if len(set(dims) - {1}) > 1 and depends_on_data(dims):
            raise NotStaticError(f"whether the dimensions {dims} broadcast depends on the data")
    return function(*operands)


READERS: Final[Mapping[str, Reader]] = {
    "ABS": make_numeric_reader(Function("abs"), arity=1),
    "ADD": make_numeric_reader(Add(), arity=2, options=tflite.AddOptions),
    "ADD_N": read_add_n,
    "ATAN2": make_float_reader(Function("arctan2"), arity=2),
    "BITCAST": read_bitcast,
    "BITWISE_XOR": make_raw_reader(Xor(), arity=2, dtype_kinds="iu"),
    "CAST": read_cast,
    "CEIL": make_float_reader(Function("ceil")),
    "COS": make_float_reader(Function("cos")),
    "DENSIFY": read_densify,
    "DEQUANTIZE": read_quantize_or_dequantize,
    "DIV": make_numeric_reader(Div(), arity=2, options=tflite.DivOptions),
    "ELU": make_float_reader(Elu()),
    "EQUAL": make_numeric_reader(Compare("=="), arity=2),
    "EXP": make_float_reader(Function("exp")),
    "FAKE_QUANT": read_fake_quant,
    "FLOOR": make_float_reader(Function("floor")),
    "FLOOR_DIV": make_raw_reader(_floor_divide, arity=2),
    "FLOOR_MOD": make_raw_reader(Function("remainder"), arity=2),
    "GELU": read_gelu,
    "GREATER": make_numeric_reader(Compare(">"), arity=2),
    "GREATER_EQUAL": make_numeric_reader(Compare(">="), arity=2),
    "HARD_SWISH": make_float_reader(HardSwish()),
    "LEAKY_RELU": read_leaky_relu,
    "LESS": make_numeric_reader(Compare("<"), arity=2),
    "LESS_EQUAL": make_numeric_reader(Compare("<="), arity=2),
    "LOG": make_float_reader(Function("log")),
    "LOGICAL_AND": make_raw_reader(And(), arity=2, dtype_kinds="b"),
    "LOGICAL_NOT": make_raw_reader(Not(), arity=1, dtype_kinds="b"),
    "LOGICAL_OR": make_raw_reader(Or(), arity=2, dtype_kinds="b"),
    "LOGISTIC": make_float_reader(Sigmoid()),
    "MAXIMUM": make_raw_reader(Max(), arity=2),
    "MINIMUM": make_raw_reader(Min(), arity=2),
    "MUL": make_numeric_reader(Mul(), arity=2, options=tflite.MulOptions),
    "NEG": make_numeric_reader(Neg(), arity=1),
    "NOT_EQUAL": make_numeric_reader(Compare("!="), arity=2),
    "POW": make_numeric_reader(Function("power"), arity=2),
    "PRELU": make_float_reader(PRelu(), arity=2),
    "QUANTIZE": read_quantize_or_dequantize,
    "RELU": make_numeric_reader(RELU, arity=1),
    "RELU6": make_numeric_reader(RELU6, arity=1),
    "RELU_0_TO_1": make_numeric_reader(Clip(0, 1), arity=1),
    "RELU_N1_TO_1": make_numeric_reader(Clip(-1, 1), arity=1),
    "RIGHT_SHIFT": make_raw_reader(Function("right_shift"), arity=2, dtype_kinds="iu"),
    "ROUND": make_float_reader(Function("rint")),
    "RSQRT": make_float_reader(_rsqrt),
    "SELECT": read_select,
    "SELECT_V2": make_raw_reader(Where(), arity=3, dtype_kinds="b"),
    "SIGN": make_numeric_reader(Function("sign"), arity=1),
    "SIN": make_float_reader(Function("sin")),
    "SQRT": make_float_reader(Function("sqrt")),
    "SQUARE": make_numeric_reader(_square, arity=1),
    "SQUARED_DIFFERENCE": make_numeric_reader(_square_difference, arity=2),
    "SUB": make_numeric_reader(Sub(), arity=2, options=tflite.SubOptions),
    "TANH": make_float_reader(Function("tanh")),
}
