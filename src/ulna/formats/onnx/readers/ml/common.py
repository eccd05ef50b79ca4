"""Attributes and operands that several ops of `ai.onnx.ml` share."""

from collections.abc import Sized

import numpy as np

from ulna.errors import ModelError, ShapeError
from ulna.formats.onnx.node_context import NodeContext
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT64, Array, DType
from ulna.ops import build
from ulna.ops.linear import Dense


def read_array(context: NodeContext, name: str, dtype: DType = FLOAT32) -> Array:
    """Return a list attribute, of the type that `dtype` implies. An absent one is empty."""
    getters_by_kind = {"f": context.get_floats, "i": context.get_ints, "O": context.get_strings}
    return np.array(getters_by_kind[dtype.kind](name), dtype)


def select_attribute(**arrays: Array) -> Array:
    """Return the only one of several alternative attributes that is not empty."""
    present = [array for array in arrays.values() if array.size]
    if len(present) != 1:
        raise ModelError(
            f"the node needs exactly one of {', '.join(arrays)}, but has {len(present)}"
        )
    return present[0]


def read_labels(
    context: NodeContext, integer_name: str, string_name: str = "classlabels_strings"
) -> Array:
    """Return the integers or the strings of two alternative attributes."""
    integers = read_array(context, integer_name, INT64)
    strings = read_array(context, string_name, np.dtype(object))
    return select_attribute(**{integer_name: integers, string_name: strings})


def check_length(name: str, values: Sized, *allowed_lengths: int) -> None:
    if len(values) not in allowed_lengths:
        expected = " or ".join(map(str, dict.fromkeys(allowed_lengths)))
        raise ModelError(f"{name} has {len(values)} values, but must have {expected}")


def read_matrix(context: NodeContext, name: str, row_count: int) -> Array:
    values = read_array(context, name)
    if row_count < 1 or not values.size or values.size % row_count:
        raise ModelError(f"{name} has {values.size} values, which do not form {row_count} rows")
    return values.reshape(row_count, -1)


def convert_to_rows(x: Node, dtype: DType = FLOAT32) -> Node:
    """Return `x` as a `[rows, features]` matrix of `dtype`. A vector is one row."""
    if x.rank not in (1, 2):
        raise ShapeError(f"the input must have rank 1 or 2, but is {x.type}")
    return build.cast(build.expand_to_rank(x, 2), dtype)


def apply_dense(x: Node, weights: Array, bias: Array | float = 0) -> Node:
    """Return `x @ weights.T + bias`."""
    return Dense()(x, Constant(weights.copy()), Constant(np.full(len(weights), bias, FLOAT32)))
