"""Ops whose input or output is a map."""

from typing import Final

import numpy as np

from ulna.errors import ModelError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.ml.common import convert_to_rows, read_labels
from ulna.formats.onnx.types import OBJECT
from ulna.ir.dims import make_data_dependent_dim
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT64, OpaqueType, TensorType
from ulna.ops.indexing import Gather
from ulna.ops.ml.lookup import Vocabulary
from ulna.ops.ml.maps import CastMap, VectorizeMap, ZipMap

MAP_CONSUMERS: Final = frozenset({"ai.onnx.ml::CastMap", "ai.onnx.ml::DictVectorizer"})
_CAST_DTYPES: Final = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": OBJECT}


def read_zip_map(context: NodeContext) -> Node:
    """The keys of each map are sorted, as in ONNX Runtime."""
    x = convert_to_rows(context.get_input(0))
    labels = read_labels(context, "classlabels_int64s")
    message = f"there are {len(labels)} class labels, but the input is {x.type}"
    require_equal(x.shape[1], len(labels), message)
    order = labels.argsort(kind="stable")
    if (np.diff(order) < 0).any():
        x = Gather(1)(x, Constant(order))
    return ZipMap(Vocabulary(tuple(labels[order].tolist())))(x)


def _get_map(context: NodeContext) -> Node:
    mapping = context.get_input(0)
    if not isinstance(mapping.type, OpaqueType) or mapping.dtype.kind not in "Oif":
        raise ModelError(f"the input must be a map, which is a dict, but is {mapping.type}")
    return mapping


def read_dict_vectorizer(context: NodeContext) -> Node:
    mapping = _get_map(context)
    keys = read_labels(context, "int64_vocabulary", "string_vocabulary")
    return VectorizeMap(Vocabulary(tuple(keys.tolist())), mapping.dtype)(mapping)


def read_cast_map(context: NodeContext) -> Node:
    mapping = _get_map(context)
    dtype = context.get_choice("cast_to", "TO_FLOAT", _CAST_DTYPES)
    is_sparse = context.get_choice("map_form", "DENSE", {"DENSE": False, "SPARSE": True})
    sparse_width = context.get_int("max_map", 1)
    if is_sparse and sparse_width < 1:
        raise ModelError(f"max_map is {sparse_width}, but must be positive for a sparse map")
    result_type = TensorType((1, sparse_width if is_sparse else make_data_dependent_dim()), dtype)
    return CastMap(mapping.dtype, result_type, is_sparse)(mapping)


READERS: Final[ReaderTable] = {
    "ai.onnx.ml::CastMap": read_cast_map,
    "ai.onnx.ml::DictVectorizer": read_dict_vectorizer,
    "ai.onnx.ml::ZipMap": read_zip_map,
}
