"""Conversions between element types."""

from typing import Final

import ml_dtypes
import numpy as np

from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.context import get_compute_dtype
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.tensors import to_numpy_dtype
from ulna.formats.onnx.type_inference import infer_result_types
from ulna.ir.nodes import Node
from ulna.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType
from ulna.ops import build
from ulna.ops.activation import Clip
from ulna.ops.bits import FLOAT8_E8M0, BitCast, CastToE8M0, RoundMode
from ulna.ops.elementwise import Compare
from ulna.ops.strings import FormatNumber, ParseNumber


def convert_dtype(x: Node, dtype: DType, *, saturate: bool) -> Node:
    """Cast `x` to `dtype`. With `saturate`, a float8 overflow becomes the largest finite value."""
    if dtype == BOOL and x.dtype != BOOL:
        return Compare("!=")(x, build.make_constant_like(x, 0))
    if saturate and dtype.name.startswith("float8"):
        max_value = float(ml_dtypes.finfo(dtype).max)
        x = Clip(-max_value, max_value)(x if x.dtype.kind == "f" else build.cast(x, FLOAT32))
    return build.cast(x, dtype)


def _parse_numbers(strings: Node, dtype: DType) -> Node:
    """Parse `strings` to the widest type with the same `kind` as `dtype`."""
    widest_dtype = {"f": FLOAT64, "c": FLOAT64, "i": INT64}.get(get_compute_dtype(dtype).kind)
    return ParseNumber(np.dtype(np.uint64) if widest_dtype is None else widest_dtype)(strings)


def _build_cast(context: NodeContext, dtype: DType) -> Node:
    context.ignore_attributes("round_mode")
    saturate = context.get_bool("saturate", default=True)
    stored = context.get_stored_input(0)
    if dtype == stored.dtype:
        return stored
    if dtype.hasobject:
        return FormatNumber()(stored)
    x = _parse_numbers(stored, dtype) if stored.dtype.hasobject else context.get_input(0)
    if dtype == FLOAT8_E8M0:
        round_mode = context.get_choice("round_mode", "up", get_literal_choices(RoundMode))
        return CastToE8M0(round_mode, saturate)(x)
    return convert_dtype(x, dtype, saturate=saturate)


def read_cast(context: NodeContext) -> Node:
    return _build_cast(context, to_numpy_dtype(context.get_int("to")))


def read_cast_like(context: NodeContext) -> Node:
    return _build_cast(context, context.get_stored_dtype(1))


def read_bit_cast(context: NodeContext) -> Node:
    # Shape inference compares the bit widths, which `itemsize` does not give for sub-byte types.
    infer_result_types(context)
    return BitCast(to_numpy_dtype(context.get_int("to")))(context.get_stored_input(0))


READERS: Final[ReaderTable] = {
    "BitCast": read_bit_cast,
    "Cast": read_cast,
    "CastLike": read_cast_like,
}
