"""Ops that generate constants, shapes, ranges and masks."""

from typing import Final

import numpy as np

from ulna.errors import ModelError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.tensors import to_numpy_dtype
from ulna.formats.onnx.types import OBJECT
from ulna.ir.dims import (
    Shape,
    ceil_div,
    is_static,
    make_data_dependent_dim,
    maximum,
    require_static,
)
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, FLOAT64, INT64, DType, TensorType
from ulna.ops import build, decompositions
from ulna.ops.dynamic_range import DynamicRange
from ulna.ops.elementwise import Add, Compare, Div, Function, Sub, Where
from ulna.ops.generators import DimValues
from ulna.ops.movement import Broadcast

_LITERAL_DTYPES: Final = {"value_float": FLOAT32, "value_int": INT64, "value_string": OBJECT}


def read_constant(context: NodeContext) -> Node:
    attributes = context.get_all_attributes()
    match list(attributes.items()):
        case [("value" | "sparse_value", np.ndarray() as value)]:
            return Constant(value)
        case [(name, value)] if name.removesuffix("s") in _LITERAL_DTYPES:
            return Constant(value, _LITERAL_DTYPES[name.removesuffix("s")])
    raise ModelError(f"the node must have exactly one value attribute, but has {list(attributes)}")


def _make_dims_tensor(context: NodeContext, dims: Shape) -> Node:
    """Return a vector of `dims`, which derive from the shape of input 0."""
    context.import_context.shape_dependencies.record_shape_use(context.get_input(0))
    return Constant(require_static(dims), INT64) if is_static(dims) else DimValues(dims)()


def read_shape(context: NodeContext) -> Node:
    x = context.get_input(0)
    start = context.get_int("start", 0)
    end = context.get_int("end", x.rank)
    return _make_dims_tensor(context, x.shape[start:end])


def read_size(context: NodeContext) -> Node:
    return build.reshape(_make_dims_tensor(context, (context.get_input(0).type.size,)))


def read_constant_of_shape(context: NodeContext) -> Node:
    value = Constant(context.get_tensor("value", np.zeros(1, FLOAT32)).reshape(()))
    context.expected_shape = context.get_partial_dims(context.get_input(0))
    shape = tuple(context.get_dims(0))
    filled = Broadcast(shape)(context.import_context.to_compute_dtype(value))
    return context.import_context.to_stored_dtype(filled, value.dtype)


def read_range(context: NodeContext) -> Node:
    context.ignore_attributes("stash_type")
    context.expected_shape = [None]
    start, limit, delta = map(context.get_scalar_input, range(3))
    try:
        return _build_range(context, start, limit, delta)
    except NotStaticError:
        if start.dtype.kind != "i":
            raise
    return DynamicRange(TensorType((make_data_dependent_dim(),), start.dtype))(start, limit, delta)


def _build_range(context: NodeContext, start: Node, limit: Node, delta: Node) -> Node:
    """Return a range whose length is a function of the dimensions, or raise `NotStaticError`."""
    step = context.require_constant(delta).item()
    if not step:
        raise ModelError("delta must not be zero")
    low, high = (start, limit) if step > 0 else (limit, start)
    if start.dtype.kind == "f":
        distance = build.cast(Sub()(high, low), FLOAT64)
        (count,) = context.folder.fold_to_dims(
            Function("ceil")(Div()(distance, Constant(abs(step))))
        )
    else:
        (high_dim,) = context.folder.fold_to_dims(high)
        (low_dim,) = context.folder.fold_to_dims(low)
        count = ceil_div(high_dim - low_dim, abs(step))
    return decompositions.make_range(start, delta, maximum(count, 0))


def read_one_hot(context: NodeContext) -> Node:
    (depth,) = context.get_dims(1)
    indices = build.cast(context.get_input(0), INT64)
    if context.opset >= 11:
        is_negative = Compare("<")(indices, Constant(0))
        indices = Where()(is_negative, Add()(indices, build.make_dim_value(depth)), indices)
    off_value, on_value = build.split(context.get_input(2), 0, [1, 1])
    return decompositions.one_hot(indices, depth, on_value, off_value, context.get_int("axis", -1))


def _build_diagonal_offsets(x: Node) -> Node:
    """Return `column - row` for each element of the last two axes of `x`."""
    row_count, column_count = x.shape[-2:]
    rows = build.make_axis_indices((row_count, column_count), 0)
    columns = build.make_axis_indices((row_count, column_count), 1)
    return Sub()(columns, rows)


def read_trilu(context: NodeContext) -> Node:
    x = context.get_input(0)
    offset = context.get_scalar_input(1) if context.has_input(1) else Constant(0)
    compare = Compare(">=" if context.get_bool("upper", default=True) else "<=")
    mask = compare(_build_diagonal_offsets(x), offset)
    return Where()(mask, x, build.make_constant_like(x, "" if x.dtype.hasobject else 0))


def read_eye_like(context: NodeContext) -> Node:
    x = context.get_input(0)
    dtype = read_dtype(context, default=context.get_stored_dtype(0))
    context.import_context.shape_dependencies.record_shape_use(x)
    mask = Compare("==")(_build_diagonal_offsets(x), Constant(context.get_int("k", 0)))
    return build.cast(mask, dtype)


def read_dtype(context: NodeContext, default: DType) -> DType:
    """Return the element type that the attribute `dtype` specifies, or `default`."""
    return to_numpy_dtype(context.get_int("dtype")) if context.has_attribute("dtype") else default


READERS: Final[ReaderTable] = {
    "Constant": read_constant,
    "ConstantOfShape": read_constant_of_shape,
    "EyeLike": read_eye_like,
    "OneHot": read_one_hot,
    "Range": read_range,
    "Shape": read_shape,
    "Size": read_size,
    "Trilu": read_trilu,
}
