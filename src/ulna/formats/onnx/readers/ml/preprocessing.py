"""Numeric feature transforms, as compositions of elementwise, reduction and movement ops."""

from typing import Final, Literal

import numpy as np

from ulna.errors import ModelError, ShapeError
from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.ml.common import check_length, read_array
from ulna.ir.dims import multiply_dims
from ulna.ir.guards import require_equal, specialize_dim
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32, FLOAT64, INT64, Array
from ulna.ops import build
from ulna.ops.elementwise import Compare, Div, Function, Mul, Sub, Where
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concat, Pad
from ulna.ops.reduction import Reduce

type Norm = Literal["MAX", "L1", "L2"]


def _make_feature_constant(x: Node, name: str, values: Array) -> Node:
    """Return `values`, one for all features of `x` or one for each, in the dtype of `x`."""
    if len(values) == 1:
        return build.make_constant_like(x, values[0])
    message = f"{name} has {len(values)} values, but must have 1, or 1 per feature of {x.type}"
    require_equal(x.shape[-1] if x.rank else 1, len(values), message)
    return build.make_constant_like(x, values)


def read_scaler(context: NodeContext) -> Node:
    x = context.get_input(0)
    if x.dtype != FLOAT64:
        x = build.cast(x, FLOAT32)
    for name, op in ("offset", Sub()), ("scale", Mul()):
        if (values := read_array(context, name)).size:
            x = op(x, _make_feature_constant(x, name, values))
    return build.cast(x, FLOAT32)


def read_imputer(context: NodeContext) -> Node:
    x = context.get_input(0)
    replaced_float = context.get_float("replaced_value_float", 0)
    replaced_integer = context.get_int("replaced_value_int64", 0)
    if x.dtype.kind == "f":
        name = "imputed_value_floats"
        values = read_array(context, name, FLOAT32)
        replaced = replaced_float
    else:
        name = "imputed_value_int64s"
        values = read_array(context, name, INT64)
        replaced = replaced_integer
    imputed = _make_feature_constant(x, name, values)
    if np.isnan(replaced):
        return Where()(Function("isnan")(x), imputed, x)
    return Where()(Compare("==")(x, build.make_constant_like(x, replaced)), imputed, x)


def read_normalizer(context: NodeContext) -> Node:
    """Divide each row by its norm, unless that is 0. `MAX` is the signed maximum."""
    x = build.cast(context.get_input(0), FLOAT32)
    if x.rank not in (1, 2):
        raise ShapeError(f"the input must have rank 1 or 2, but is {x.type}")
    axes = (x.rank - 1,)
    match context.get_choice("norm", "MAX", get_literal_choices(Norm)):
        case "MAX":
            lowest = build.make_constant_like(x, -np.inf)
            norm = Reduce("max", axes)(Where()(Function("isnan")(x), lowest, x))
        case "L1":
            norm = Reduce("sum", axes)(Function("abs")(x))
        case _:
            norm = Function("sqrt")(Reduce("sum", axes)(Mul()(x, x)))
    is_zero = Compare("==")(norm, build.make_constant_like(x, 0))
    return Div()(x, Where()(is_zero, build.make_constant_like(x, 1), norm))


def read_binarizer(context: NodeContext) -> Node:
    features = context.get_input(0)
    x = features if features.dtype.kind == "f" else build.cast(features, FLOAT64)
    threshold = build.make_constant_like(x, context.get_float("threshold", 0))
    return build.cast(Compare(">")(x, threshold), features.dtype)


def read_array_feature_extractor(context: NodeContext) -> Node:
    x, indices = context.operands
    if not x.rank:
        raise ShapeError(f"the input must have rank 1 or more, but is {x.type}")
    rows = build.expand_to_rank(x, max(x.rank, 2))
    return Gather(rows.rank - 1, allow_negative=False)(
        rows, build.reshape(indices, indices.type.size)
    )


def read_feature_vectorizer(context: NodeContext) -> Node:
    """Concatenate the rows of all inputs, each truncated or zero-padded to its declared width."""
    widths = context.get_ints("inputdimensions")
    check_length("inputdimensions", widths, len(context.inputs))
    if min(widths) < 0:
        raise ModelError(f"inputdimensions has the negative width {min(widths)}")
    column_blocks = []
    for x, width in zip(context.operands, widths, strict=True):
        x = build.cast(build.expand_to_rank(x, max(x.rank, 2)), FLOAT32)
        column_count = specialize_dim(multiply_dims(x.shape[1:]))
        x = build.slice_axis(build.reshape(x, x.shape[0], column_count), 1, 0, width)
        if column_count < width:
            x = Pad(((0, 0), (0, width - column_count)))(x, build.make_constant_like(x, 0))
        column_blocks.append(x)
    return Concat(1)(*column_blocks)


READERS: Final[ReaderTable] = {
    "ai.onnx.ml::ArrayFeatureExtractor": read_array_feature_extractor,
    "ai.onnx.ml::Binarizer": read_binarizer,
    "ai.onnx.ml::FeatureVectorizer": read_feature_vectorizer,
    "ai.onnx.ml::Imputer": read_imputer,
    "ai.onnx.ml::Normalizer": read_normalizer,
    "ai.onnx.ml::Scaler": read_scaler,
}
