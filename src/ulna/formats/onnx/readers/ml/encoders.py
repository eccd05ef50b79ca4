"""Encoders of categories: a key lookup, then a gather or a comparison."""

from typing import Final

import numpy as np

from ulna.errors import ModelError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.ml.common import (
    check_length,
    read_array,
    read_labels,
    select_attribute,
)
from ulna.formats.onnx.types import OBJECT
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, FLOAT64, INT64, Array
from ulna.ops import build
from ulna.ops.elementwise import Compare, Function
from ulna.ops.indexing import Gather
from ulna.ops.ml.lookup import FindKeys, Key, Vocabulary


def find_keys(x: Node, keys: Array, is_strict: bool = False) -> Node:
    """Return each element's first index in `keys`, or `len(keys)` if it has none."""
    if x.dtype.hasobject != keys.dtype.hasobject:
        key_type = "strings" if keys.dtype.hasobject else "numbers"
        raise ModelError(f"the keys are {key_type}, but the input is {x.type}")
    return FindKeys(Vocabulary(tuple(keys.tolist())), is_strict)(x)


def _map_values(context: NodeContext, keys: Array, values: Array) -> Node:
    """Replace each element by the value of its first key, or by the default of the values' type."""
    defaults: dict[str, Key] = {
        "O": context.get_string("default_string", "_Unused"),
        "i": context.get_int("default_int64", -1),
        "f": context.get_float("default_float", -0.0),
    }
    if values.dtype.kind not in defaults:
        raise ModelError(f"the values must be strings, integers or floats, but are {values.dtype}")
    typed_default = np.array([defaults[values.dtype.kind]], values.dtype)
    default = context.get_tensor("default_tensor", typed_default)
    if default.size != 1 or default.dtype != values.dtype:
        actual = f"{default.dtype}{list(default.shape)}"
        raise ModelError(f"default_tensor must be {values.dtype}[1], but is {actual}")
    return Gather(0)(Constant(np.append(values, default)), find_keys(context.get_input(0), keys))


def _map_categories(context: NodeContext, strings: Array, integers: Array) -> Node:
    """Map strings to integers or the reverse. The last of several equal keys applies."""
    keys, values = (
        (strings, integers) if context.get_input(0).dtype.hasobject else (integers, strings)
    )
    return _map_values(context, keys[::-1], values[::-1])


def _read_typed_list(context: NodeContext, prefix: str) -> Array:
    alternatives = {
        f"{prefix}_{suffix}": read_array(context, f"{prefix}_{suffix}", dtype)
        for suffix, dtype in (("strings", OBJECT), ("int64s", INT64), ("floats", FLOAT32))
    }
    alternatives[f"{prefix}_tensor"] = context.get_tensor(f"{prefix}_tensor", np.zeros(0)).ravel()
    return select_attribute(**alternatives)


def read_label_encoder(context: NodeContext) -> Node:
    if context.opset < 2:
        classes = read_array(context, "classes_strings", OBJECT)
        return _map_categories(context, classes, np.arange(len(classes), dtype=INT64))
    keys = _read_typed_list(context, "keys")
    values = _read_typed_list(context, "values")
    check_length("the list of values", values, len(keys))
    return _map_values(context, keys, values)


def read_category_mapper(context: NodeContext) -> Node:
    strings = read_array(context, "cats_strings", OBJECT)
    integers = read_array(context, "cats_int64s", INT64)
    check_length("cats_int64s", integers, len(strings))
    return _map_categories(context, strings, integers)


def read_one_hot_encoder(context: NodeContext) -> Node:
    x = context.get_input(0)
    categories = read_labels(context, "cats_int64s", "cats_strings")
    if x.dtype.kind == "f":
        # A cast to int64 would turn NaN and infinity into valid categories.
        x = Function("trunc")(build.cast(x, FLOAT64))
    # The keys are reversed because the last of several equal categories applies.
    indices = find_keys(x, categories[::-1], is_strict=not context.get_bool("zeros", default=True))
    reversed_indices = Constant(np.arange(len(categories))[::-1].copy(), INT64)
    return build.cast(Compare("==")(build.unsqueeze(indices, [-1]), reversed_indices), FLOAT32)


READERS: Final[ReaderTable] = {
    "ai.onnx.ml::CategoryMapper": read_category_mapper,
    "ai.onnx.ml::LabelEncoder": read_label_encoder,
    "ai.onnx.ml::OneHotEncoder": read_one_hot_encoder,
}
