"""The standard `Attention` op, and the conversions of heads that all attention ops share."""

import math
from typing import Final

from onnx import TensorProto

from ulna.errors import ModelError, ShapeError
from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.ir.dims import Dim
from ulna.ir.guards import specialize_condition, specialize_dim
from ulna.ir.nodes import Node
from ulna.ir.types import BOOL, FLOAT32
from ulna.ops import build
from ulna.ops.attention import Attention, KeyWindow
from ulna.ops.elementwise import Sub
from ulna.ops.movement import Concat, Pad


def reshape_to_heads(x: Node, head_count: int) -> Node:
    """Convert `[batch, length, head_count * head_size]` to `[batch, length, head, head_size]`."""
    if x.rank != 3 or head_count < 1:
        raise ShapeError(f"{x.type} cannot be split into {head_count} heads")
    batch, length, hidden_size = x.shape
    return build.reshape(x, batch, length, head_count, specialize_dim(hidden_size) // head_count)


def swap_heads_and_length(x: Node) -> Node:
    return build.transpose(x, 0, 2, 1, 3)


def split_heads(x: Node, head_count: int) -> Node:
    """Return `x` as `[batch, head, length, head_size]`. An `x` of rank 4 already is."""
    return x if x.rank == 4 else swap_heads_and_length(reshape_to_heads(x, head_count))


def merge_heads(x: Node) -> Node:
    """Undo `reshape_to_heads`."""
    batch, length, head_count, head_size = x.shape
    return build.reshape(x, batch, length, head_count * head_size)


def get_default_scale(query: Node) -> float:
    return 1 / math.sqrt(max(specialize_dim(query.shape[3]), 1))


def is_fusible(context: NodeContext) -> bool:
    """Whether the node computes in float32 and has no output for its scores."""
    mask = context.get_optional_input(3)
    return (
        all(context.get_input(index).dtype == FLOAT32 for index in range(3))
        and (mask is None or mask.dtype in (BOOL, FLOAT32))
        and context.get_int("softmax_precision", TensorProto.FLOAT) == TensorProto.FLOAT
        and not context.has_output(3)
    )


def read_attention(context: NodeContext) -> ReaderResult:
    context.ignore_attributes("qk_matmul_output_mode", "softmax_precision")
    query = split_heads(context.get_input(0), context.get_int("q_num_heads", 0))
    key = split_heads(context.get_input(1), context.get_int("kv_num_heads", 0))
    value = split_heads(context.get_input(2), context.get_int("kv_num_heads", 0))
    past_length: Dim = 0
    if context.has_input(4) or context.has_input(5):
        if context.has_input(6):
            raise ModelError("nonpad_kv_seqlen cannot be combined with past_key and past_value")
        key = Concat(2)(context.get_input(4), key)
        value = Concat(2)(context.get_input(5), value)
        past_length = context.get_input(4).shape[2]

    key_count = key.shape[2]
    key_range = context.import_context.build_once(
        _build_key_range,
        _read_window(context),
        query.shape[2],
        context.get_optional_input(6) or key_count,
        past_length,
    )
    mask = context.get_optional_input(3)
    modifiers = [context.import_context.build_once(_pad_mask, mask, key_count)] if mask else []
    attention = Attention(
        scale=context.get_float("scale", get_default_scale(query)),
        softcap=max(context.get_float("softcap", 0), 0),
        zero_rows="masked",
    )
    output = attention(query, key, value, *key_range, *modifiers)
    is_merged = context.get_input(0).rank == 3
    return [merge_heads(output) if is_merged else swap_heads_and_length(output), key, value]


def _read_window(context: NodeContext) -> KeyWindow:
    sizes = [context.get_int(f"{side}_window_size", -1) for side in ("left", "right")]
    if min(sizes) < -1:
        raise ModelError(f"a window size must be -1 or nonnegative, but the sizes are {sizes}")
    before, after = (None if size < 0 else size for size in sizes)
    return KeyWindow(before, 0 if context.get_bool("is_causal") else after)


def _build_key_range(
    window: KeyWindow, query_count: Dim, key_count: Dim | Node, past_length: Dim
) -> tuple[Node, Node]:
    """With a `key_count` for each batch item, the queries belong to the last of those keys."""
    if isinstance(key_count, Node):
        past_lengths = Sub()(key_count, build.make_dim_value(query_count))
        return window.build_range(query_count, key_count, past_lengths)
    return window.build_range(query_count, key_count, past_length)


def _pad_mask(mask: Node, key_count: Dim) -> Node:
    """Return `mask` with rank 4. It excludes the keys past its last column."""
    mask = build.expand_to_rank(mask, 4)
    if specialize_condition(mask.shape[-1], ">=", key_count):
        return mask
    fill = build.make_constant_like(mask, False if mask.dtype == BOOL else -math.inf)
    return Pad(((0, 0), (0, 0), (0, 0), (0, key_count - mask.shape[-1])))(mask, fill)


READERS: Final[ReaderTable] = {"Attention": read_attention}
