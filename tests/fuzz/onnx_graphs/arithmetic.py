"""Generators of elementwise ops, casts and reductions. Each takes the builder and an operand."""

import numpy as np
from onnx import helper

from tests.fuzz.onnx_graphs import bounds
from tests.fuzz.onnx_graphs.builder import require

_UNARY_RULES = {
    **dict.fromkeys(["Ceil", "Floor", "Neg", "Relu", "Round", "Sign"], bounds.bound_monotonic),
    **dict.fromkeys(["Atan", "Exp", "LeakyRelu", "Softsign"], bounds.bound_rounded),
    **dict.fromkeys(
        ["Celu", "Elu", "Erf", "HardSigmoid", "Selu", "Sigmoid", "Softplus", "Tanh"],
        bounds.bound_approximated,
    ),
    **dict.fromkeys(["Cos", "Gelu", "HardSwish", "Mish", "Sin"], bounds.bound_lipschitz),
    **dict.fromkeys(["Shrink", "ThresholdedRelu"], bounds.bound_monotonic),
    "Abs": bounds.bound_absolute_value,
}
_REDUCTION_RULES = {
    **dict.fromkeys(["ReduceMax", "ReduceMin"], bounds.bound_monotonic),
    **dict.fromkeys(
        ["ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"],
        bounds.bound_sum_of_products,
    ),
    "ReduceLogSumExp": bounds.bound_approximated,
}
_CAST_DTYPES = [*[np.float32] * 4, np.float64, np.int64, np.int32, np.int8, np.uint8]


def add_cast_to(builder, x, dtype):
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return builder.add_node("Cast", [x], bounds.bound_monotonic, to=element_type)


def ensure_float32(builder, x):
    return x if x.dtype == np.float32 else add_cast_to(builder, x, np.float32)


def add_unary(builder, x):
    if x.dtype == np.bool:
        return builder.add_node("Not", [x], bounds.bound_exact)
    op_type = builder.choose(list(_UNARY_RULES) if x.is_float else ["Abs", "Neg", "Relu", "Sign"])
    return builder.add_node(op_type, [x], _UNARY_RULES[op_type])


def add_clip(builder, x):
    limits = [builder.add_parameter(builder.choose(pair), x.dtype) for pair in ([0, 1], [2, 6])]
    operands = [x, *(limit if builder.draw_flag(0.8) else None for limit in limits)]
    return builder.add_node("Clip", operands, bounds.bound_monotonic)


def add_binary(builder, x):
    operands = [x, builder.add_broadcast_operand(x)][:: builder.choose([1, -1])]
    if x.dtype == np.bool:
        return builder.add_node(builder.choose(["And", "Or", "Xor"]), operands, bounds.bound_exact)
    if builder.draw_flag(0.25):
        return builder.add_node(builder.choose(["Max", "Min"]), operands, bounds.bound_monotonic)
    rule = bounds.bound_rounded if x.is_float else bounds.bound_exact
    return builder.add_node(builder.choose(["Add", "Mul", "Sub"]), operands, rule)


def add_variadic(builder, x):
    operands = [x, builder.add_broadcast_operand(x), builder.add_broadcast_operand(x)]
    return builder.add_node(builder.choose(["Mean", "Sum"]), operands, bounds.bound_sum_of_products)


def add_prelu(builder, x):
    require(x.is_float)
    slope = builder.add_weights([min(dim) if len(set(dim)) == 1 else 1 for dim in x.dims], x.dtype)
    require(np.all(slope.values[0] >= 0) or x.is_exact)
    return builder.add_node("PRelu", [x, slope], bounds.bound_rounded)


def add_function_of_positive(builder, x):
    """Add an op with a restricted domain, applied to `abs(x) + epsilon`."""
    require(x.is_float)
    magnitude = builder.add_node("Abs", [x], bounds.bound_absolute_value)
    epsilon = builder.add_constant(builder.choose([1e-12, 1e-5, 1]), x.dtype)
    positive = builder.add_node("Add", [magnitude, epsilon], bounds.bound_rounded)
    match builder.choose(["Div", "Log", "Pow", "Reciprocal", "Sqrt"]):
        case "Div":
            operands = [builder.add_broadcast_operand(x), positive]
            return builder.add_node("Div", operands, bounds.bound_quotient)
        case "Pow":
            exponent = builder.add_parameter(builder.choose([0.5, 1, 1.5, 2, 3]), x.dtype)
            return builder.add_node("Pow", [positive, exponent], bounds.bound_rounded)
        case op_type:
            return builder.add_node(op_type, [positive], bounds.bound_quotient)


def add_integer_division(builder, x):
    require(x.dtype.kind == "i")
    divisor = builder.add_constant(builder.choose([-7, -2, 1, 3, 16]), x.dtype)
    return builder.add_node(builder.choose(["Div", "Mod"]), [x, divisor], bounds.bound_exact)


def add_comparison(builder, x):
    op_type = builder.choose(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
    rule = bounds.bound_exact if op_type == "Equal" else bounds.bound_corners
    result = builder.add_node(op_type, [x, builder.add_broadcast_operand(x)], rule)
    require(result.is_exact)
    return result


def add_where(builder, x):
    if builder.draw_flag():
        condition = add_comparison(builder, x)
    else:
        condition = builder.add_broadcast_operand(x, np.bool)
    choices = [x, builder.add_broadcast_operand(x)][:: builder.choose([1, -1])]
    return builder.add_node("Where", [condition, *choices], bounds.bound_monotonic)


def add_cast(builder, x):
    if x.is_exact and builder.draw_flag(0.1):
        return add_cast_to(builder, x, np.bool)
    dtype = np.dtype(builder.choose(_CAST_DTYPES))
    if x.is_float and dtype.kind != "f":  # ONNX leaves a cast that is out of range undefined.
        limits = [builder.add_parameter(n, x.dtype) for n in (-100 * (dtype.kind == "i"), 100)]
        x = builder.add_node("Clip", [x, *limits], bounds.bound_monotonic)
    if dtype.kind == "f" and x.dtype == np.float64:
        return builder.add_node("Cast", [x], bounds.bound_rounded, to=helper.TensorProto.FLOAT)
    return add_cast_to(builder, x, dtype)


def add_reduction(builder, x):
    op_type = builder.choose(list(_REDUCTION_RULES) if x.is_float else ["ReduceMax", "ReduceSum"])
    # ONNX Runtime's results for the other reductions of no elements are not the standard's.
    require(op_type == "ReduceSum" or not x.is_ever_empty)
    axes = builder.draw_axes(x.rank) if x.rank and builder.draw_flag(0.9) else []
    # It also ignores a negative axis of an empty tensor.
    axes = [axis % x.rank for axis in axes] if x.is_ever_empty else axes
    operands = [x, builder.add_parameter(axes)] if axes else [x]
    rule = _REDUCTION_RULES[op_type] if x.is_float else bounds.bound_exact
    return builder.add_node(op_type, operands, rule, keepdims=builder.draw_integer(0, 1))


def add_arg_reduction(builder, x):
    require(not x.is_ever_empty)
    return builder.add_node(
        builder.choose(["ArgMax", "ArgMin"]),
        [x],
        bounds.bound_exact,
        axis=builder.draw_axis(x),
        keepdims=builder.draw_integer(0, 1),
        select_last_index=builder.draw_integer(0, 1),
    )


def add_top_k(builder, x):
    axis = builder.draw_axis(x)
    count = builder.add_parameter([builder.draw_integer(1, min(x.dims[axis]))])
    largest = builder.draw_integer(0, 1)
    return builder.add_node("TopK", [x, count], bounds.bound_exact, 2, axis=axis, largest=largest)


def add_hardmax(builder, x):
    return builder.add_node("Hardmax", [x], bounds.bound_exact, axis=builder.draw_axis(x))


def add_cumulative_sum(builder, x):
    return builder.add_node(
        "CumSum",
        [x, builder.add_parameter(builder.draw_axis(x))],
        bounds.bound_sum_of_products if x.is_float else bounds.bound_exact,
        exclusive=builder.draw_integer(0, 1),
        reverse=builder.draw_integer(0, 1),
    )


def add_softmax(builder, x):
    op_type = builder.choose(["LogSoftmax", "Softmax", "Softmax"])
    return builder.add_node(op_type, [x], bounds.bound_softmax, axis=builder.draw_axis(x))


GENERATORS = [
    *[add_binary] * 6,
    *[add_unary, add_reduction] * 4,
    *[add_cast, add_function_of_positive, add_softmax, add_where] * 2,
    add_arg_reduction,
    add_clip,
    add_comparison,
    add_cumulative_sum,
    add_hardmax,
    add_integer_division,
    add_prelu,
    add_top_k,
    add_variadic,
]
