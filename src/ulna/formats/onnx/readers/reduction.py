"""Reductions, softmax and cumulative ops."""

from collections.abc import Callable
from functools import partial
from typing import Final

import numpy as np

from ulna.formats.onnx.node_context import NodeContext, Reader, ReaderTable
from ulna.ir.dims import depends_on_data, multiply_dims
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT64, INT64
from ulna.ops import build, decompositions
from ulna.ops.activation import Clip
from ulna.ops.elementwise import Add, Compare, Div, Function, Mul, Sub
from ulna.ops.movement import Pad
from ulna.ops.reduction import ArgExtreme, Reduce, Softmax
from ulna.ops.scatter import CumProd, CumSum

type Axes = tuple[int, ...]
type Reducer = Callable[[Node, Axes], Node]
"""Reduces a tensor over some axes, which it keeps with size 1."""
type AxisFunction = Callable[[Node, int], Node]


def _reduce_sum(x: Node, axes: Axes) -> Node:
    return Reduce("sum", axes)(x)


def _reduce_mean(x: Node, axes: Axes) -> Node:
    if x.dtype.kind == "f":
        return Reduce("mean", axes)(x)
    count = build.make_dim_value(multiply_dims(x.shape[axis] for axis in axes))
    return build.cast(Div()(_reduce_sum(build.cast(x, INT64), axes), count), x.dtype)


def _reduce_sum_square(x: Node, axes: Axes) -> Node:
    return _reduce_sum(Mul()(x, x), axes)


def reduce_lp_norm(x: Node, axes: Axes, order: int) -> Node:
    if order == 1:
        return _reduce_sum(Function("abs")(x), axes)
    if order == 2:
        return Function("sqrt")(_reduce_sum_square(x, axes))
    powers = Function("power")(Function("abs")(x), build.make_constant_like(x, order))
    return Function("power")(_reduce_sum(powers, axes), build.make_constant_like(x, 1 / order))


def _reduce_log_sum(x: Node, axes: Axes) -> Node:
    return Function("log")(_reduce_sum(x, axes))


def _reduce_log_sum_exp(x: Node, axes: Axes) -> Node:
    """Subtract the maximum to avoid overflow. It is clipped, since `inf - inf` would be NaN."""
    max_finite = float(np.finfo(x.dtype).max)
    shift = Clip(-max_finite, max_finite)(Reduce("max", axes)(x))
    return Add()(_reduce_log_sum(Function("exp")(Sub()(x, shift)), axes), shift)


def _make_reduce_reader(reducer: Reducer, *, needs_floats: bool = False) -> Reader:
    """Return a reader for a `Reduce*` op. With `needs_floats`, integers are reduced as float64."""

    def read_reduce(context: NodeContext) -> Node:
        x = context.get_input(0)
        keeps_dims = context.get_bool("keepdims", default=True)
        default_axes = () if context.get_bool("noop_with_empty_axes") else range(x.rank)
        context.expected_shape = [None] * x.rank if keeps_dims else None
        listed_axes = context.get_static_dims(1, "axes") or default_axes
        axes = tuple(sorted({build.normalize_axis(x.rank, axis) for axis in listed_axes}))
        if needs_floats and x.dtype.kind != "f":
            y = build.cast(reducer(build.cast(x, FLOAT64), axes), x.dtype)
        else:
            y = reducer(x, axes)
        return y if keeps_dims else build.squeeze(y, axes)

    return read_reduce


def _make_arg_extreme_reader(*, largest: bool) -> Reader:
    def read_arg_extreme(context: NodeContext) -> Node:
        x = context.get_input(0)
        axis = context.get_axis(x.rank, 0)
        if context.get_bool("select_last_index"):
            reversed_index = ArgExtreme(axis, largest)(build.slice_axis(x, axis, None, None, -1))
            index = Sub()(build.make_dim_value(x.shape[axis] - 1), reversed_index)
        else:
            index = ArgExtreme(axis, largest)(x)
        return index if context.get_bool("keepdims", default=True) else build.squeeze(index, [axis])

    return read_arg_extreme


def softmax(x: Node, axis: int) -> Node:
    return Softmax(axis)(x)


def hardmax(x: Node, axis: int) -> Node:
    if x.shape[axis] == 0:
        return x
    candidates = x
    if depends_on_data([x.shape[axis]]):  # The axis may be empty, which `ArgExtreme` rejects.
        pads = tuple((0, 1) if index == axis else (0, 0) for index in range(x.rank))
        candidates = Pad(pads)(x, build.make_constant_like(x, -np.inf))
    is_maximum = Compare("==")(ArgExtreme(axis)(candidates), build.make_axis_indices(x.shape, axis))
    return build.cast(is_maximum, x.dtype)


def apply_along_axis(context: NodeContext, function: AxisFunction, x: Node, opset: int) -> Node:
    """Apply `function` along the attribute `axis`, merged with all later axes before opset 13."""
    if opset >= 13:
        return function(x, context.get_axis(x.rank, -1))
    axis = context.get_axis(x.rank, 1)
    flattened = build.reshape(x, *x.shape[:axis], multiply_dims(x.shape[axis:]))
    return build.reshape(function(flattened, axis), *x.shape)


def _make_softmax_reader(function: AxisFunction) -> Reader:
    return lambda context: apply_along_axis(context, function, context.get_input(0), context.opset)


def read_cumulative(context: NodeContext) -> Node:
    x = context.get_input(0)
    context.expected_shape = x.shape
    (axis,) = context.get_static_dims(1)
    is_exclusive = context.get_bool("exclusive")
    is_reversed = context.get_bool("reverse")
    op_class = CumSum if context.op_type == "CumSum" else CumProd
    return op_class(build.normalize_axis(x.rank, axis), is_exclusive, is_reversed)(x)


READERS: Final[ReaderTable] = {
    "ArgMax": _make_arg_extreme_reader(largest=True),
    "ArgMin": _make_arg_extreme_reader(largest=False),
    "CumProd": read_cumulative,
    "CumSum": read_cumulative,
    "Hardmax": _make_softmax_reader(hardmax),
    "LogSoftmax": _make_softmax_reader(decompositions.log_softmax),
    "ReduceL1": _make_reduce_reader(partial(reduce_lp_norm, order=1)),
    "ReduceL2": _make_reduce_reader(partial(reduce_lp_norm, order=2), needs_floats=True),
    "ReduceLogSum": _make_reduce_reader(_reduce_log_sum, needs_floats=True),
    "ReduceLogSumExp": _make_reduce_reader(_reduce_log_sum_exp, needs_floats=True),
    "ReduceMax": _make_reduce_reader(lambda x, axes: Reduce("max", axes)(x)),
    "ReduceMean": _make_reduce_reader(_reduce_mean),
    "ReduceMin": _make_reduce_reader(lambda x, axes: Reduce("min", axes)(x)),
    "ReduceProd": _make_reduce_reader(lambda x, axes: Reduce("prod", axes)(x)),
    "ReduceSum": _make_reduce_reader(_reduce_sum),
    "ReduceSumSquare": _make_reduce_reader(_reduce_sum_square),
    "Softmax": _make_softmax_reader(softmax),
}
