"""Readers of reductions, and of the normalizations and scans that are built on them."""

import math
from collections.abc import Mapping
from typing import Final, Literal

import numpy as np
import tflite

from ulna.formats.tflite.context import NodeContext, Reader
from ulna.formats.tflite.flatbuffer import convert_to_vector
from ulna.ir.dims import multiply_dims
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT32, INT64
from ulna.ops import build, decompositions
from ulna.ops.activation import Clip
from ulna.ops.elementwise import Compare, Div, Function, Mul, Not
from ulna.ops.quantization import Dequantize
from ulna.ops.reduction import ArgExtreme, Reduce, Softmax
from ulna.ops.scatter import CumSum

_MIN_L2_NORM: Final = 1e-6


def make_reduce_reader(reduction: Literal["sum", "mean", "max", "min", "prod"]) -> Reader:
    """Return a reader of `ReducerOptions`. An empty list of axes reduces nothing."""

    def read_reduce(context: NodeContext) -> Node:
        x = context.get_operand(0) if reduction in ("max", "min") else context.get_numeric(0)
        signed_axes = context.get_integers(1) if x.rank else []
        axes = tuple(sorted({build.normalize_axis(x.rank, axis) for axis in signed_axes}))
        if not axes:
            return x
        if reduction == "mean" and x.dtype.kind in "iu":
            result = _build_integer_mean(x, axes)
        else:
            result = Reduce(reduction, axes)(x)
        keep_dims = context.get_options(tflite.ReducerOptions).KeepDims()
        return result if keep_dims else build.squeeze(result, axes)

    return read_reduce


def make_arg_extreme_reader(*, is_maximum: bool) -> Reader:
    def read_arg_extreme(context: NodeContext) -> Node:
        x = context.get_operand(0)
        axis = context.get_axis(1, rank=x.rank)
        indices = build.squeeze(ArgExtreme(axis, is_maximum)(x), [axis])
        return build.cast(indices, context.output.dtype)

    return read_arg_extreme


def read_softmax(context: NodeContext) -> Node:
    x = context.get_float(0)
    beta = context.get_options(tflite.SoftmaxOptions).Beta()
    match x:
        case Node(Dequantize(), [quantized, Constant(scale), zero_point]) if 0 < beta < math.inf:
            # Folding `beta` into the scale preserves the pattern of a quantized softmax.
            x = x.op(quantized, Constant(scale * beta), zero_point)
        case _ if beta != 1:
            x = Mul()(x, build.make_constant_like(x, beta))
    return Softmax(build.normalize_axis(x.rank, -1))(x)


def read_log_softmax(context: NodeContext) -> Node:
    return decompositions.log_softmax(context.get_float(0), -1)


def read_l2_normalization(context: NodeContext) -> Node:
    x = context.get_float(0)
    norm = Function("sqrt")(Reduce("sum", (x.rank - 1,))(Mul()(x, x)))
    return Div()(x, Clip(_MIN_L2_NORM)(norm))


def read_local_response_normalization(context: NodeContext) -> Node:
    options = context.get_options(tflite.LocalResponseNormalizationOptions)
    x = context.get_float(0, rank=4)
    radius = options.Radius()
    return decompositions.local_response_norm(
        x, radius, radius, options.Bias(), options.Alpha(), options.Beta()
    )


def read_cumsum(context: NodeContext) -> Node:
    options = context.get_options(tflite.CumsumOptions)
    x = context.get_numeric(0)
    return CumSum(context.get_axis(1, rank=x.rank), options.Exclusive(), options.Reverse())(x)


def read_bucketize(context: NodeContext) -> Node:
    """For each element, count the boundaries that the element is not less than."""
    x = context.get_operand(0)
    x = build.cast(x, np.promote_types(x.dtype, FLOAT32))
    options = context.get_options(tflite.BucketizeOptions)
    boundaries = build.make_constant_like(x, convert_to_vector(options.BoundariesAsNumpy()))
    is_below = Compare("<")(build.unsqueeze(x, [-1]), boundaries)
    counts = Reduce("sum", (x.rank,))(build.cast(Not()(is_below), INT32))
    return build.squeeze(counts, [-1])


def _build_integer_mean(x: Node, axes: tuple[int, ...]) -> Node:
    """Accumulate in int64, and truncate the quotient."""
    element_count = build.make_dim_value(multiply_dims(x.shape[axis] for axis in axes))
    accumulator = Reduce("sum", axes)(build.cast(x, INT64))
    return build.cast(Div()(accumulator, element_count), x.dtype)


READERS: Final[Mapping[str, Reader]] = {
    "ARG_MAX": make_arg_extreme_reader(is_maximum=True),
    "ARG_MIN": make_arg_extreme_reader(is_maximum=False),
    "BUCKETIZE": read_bucketize,
    "CUMSUM": read_cumsum,
    "L2_NORMALIZATION": read_l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": read_local_response_normalization,
    "LOG_SOFTMAX": read_log_softmax,
    "MEAN": make_reduce_reader("mean"),
    "REDUCE_ALL": make_reduce_reader("min"),
    "REDUCE_ANY": make_reduce_reader("max"),
    "REDUCE_MAX": make_reduce_reader("max"),
    "REDUCE_MIN": make_reduce_reader("min"),
    "REDUCE_PROD": make_reduce_reader("prod"),
    "SOFTMAX": read_softmax,
    "SUM": make_reduce_reader("sum"),
}
