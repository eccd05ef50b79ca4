"""The multi-head attention ops that ONNX Runtime's optimizer and quantizer write."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.formats.onnx.readers.attention import get_default_scale, merge_heads, split_heads
from ulna.formats.onnx.readers.elementwise import add_optional
from ulna.formats.onnx.readers.integer_linear import build_quantized_matmul, get_quantized_input
from ulna.formats.onnx.readers.matmul import build_matmul
from ulna.ir.dims import Dim
from ulna.ir.guards import require_equal, specialize_condition, specialize_dim
from ulna.ir.nodes import Node
from ulna.ir.types import INT64
from ulna.ops import build
from ulna.ops.attention import Attention, KeyWindow
from ulna.ops.elementwise import Add, And, Compare, Where
from ulna.ops.generators import Iota
from ulna.ops.movement import Concat, Slice


class _Projections(NamedTuple):
    """Each is `[batch, length, head_count * head_size]`, or already split into heads."""

    query: Node
    key: Node
    value: Node


def _reject_unsupported_features(
    context: NodeContext, unsupported_inputs: Mapping[int, str]
) -> None:
    """Reject rotary embedding, a shared past buffer, and `unsupported_inputs` (names by index)."""
    features = [name for index, name in unsupported_inputs.items() if context.has_input(index)]
    features += [
        name for name in ("do_rotary", "past_present_share_buffer") if context.get_bool(name)
    ]
    if features:
        raise UnsupportedError(f"{context.op_type} with {features[0]}")


def _build_padding_bias(context: NodeContext, mask: Node, query: Node, key_count: Dim) -> Node:
    """Return `mask_filter_value` for the keys that `mask` excludes, and zero for the others."""
    if mask.rank == 1:
        is_attended = _build_index_mask(mask, query.shape[0], key_count)
    elif mask.rank in (2, 3):
        is_attended = Compare(">")(mask, build.make_constant_like(mask, 0))
        is_attended = build.unsqueeze(is_attended, [1, 2] if mask.rank == 2 else [1])
    else:
        raise UnsupportedError(f"{context.op_type} with a mask of rank {mask.rank}")
    mask_value = build.make_constant_like(query, context.get_float("mask_filter_value", -10000))
    return Where()(is_attended, build.make_constant_like(query, 0), mask_value)


def _build_index_mask(mask: Node, batch: Dim, key_count: Dim) -> Node:
    """`mask` holds the end of each item's keys. With `2 * batch` values, the starts follow."""

    def get_bounds(offset: Dim) -> Node:
        return build.reshape(build.cast(Slice(0, offset, batch)(mask), INT64), batch, 1, 1, 1)

    (length,) = mask.shape
    is_before_end = Compare("<")(Iota(key_count)(), get_bounds(0))
    if any(specialize_condition(length, "==", size) for size in (batch, 3 * batch + 2)):
        return is_before_end
    require_equal(length, 2 * batch, f"the mask {mask.type} does not match a batch of {batch}")
    return And()(is_before_end, Compare(">=")(Iota(key_count)(), get_bounds(batch)))


def _build_key_range(
    is_causal: bool, query_count: Dim, key_count: Dim, past_length: Dim
) -> tuple[Node, Node]:
    """A causal query `i` attends to the keys up to `past_length + i`, and the last to all keys.

    That is ONNX Runtime's CPU definition. A single query is therefore never masked.
    """
    window = KeyWindow(after=0 if is_causal else None)
    key_start, key_end = window.build_range(query_count, key_count, past_length)
    if is_causal and key_count != past_length + query_count:
        query_indices = build.make_axis_indices(key_end.shape, 2)
        is_last_query = Compare("==")(query_indices, build.make_dim_value(query_count - 1))
        key_end = Where()(is_last_query, build.make_dim_value(key_count), key_end)
    return key_start, key_end


def _build_attention(
    context: NodeContext,
    projections: _Projections,
    *,
    mask: Node | None,
    score_bias: Node | None,
    past: Sequence[Node],
) -> list[Node]:
    """Return the output, the present keys and the present values.

    `past` is empty, or holds the past keys and the past values.
    """
    head_count = context.get_int("num_heads")
    query, key, value = (split_heads(x, head_count) for x in projections)
    past_length: Dim = 0
    if past:
        past_key, past_value = past
        past_length = past_key.shape[2]
        key = Concat(2)(past_key, key)
        value = Concat(2)(past_value, value)

    key_count = key.shape[2]
    key_range = context.import_context.build_once(
        _build_key_range, context.get_bool("unidirectional"), query.shape[2], key_count, past_length
    )
    context.ignore_attributes("mask_filter_value")
    modifiers = [build.expand_to_rank(score_bias, 4)] if score_bias else []
    if mask:
        modifiers.append(_build_padding_bias(context, mask, query, key_count))
    attention = Attention(context.get_float("scale", 0) or get_default_scale(query))
    return [merge_heads(attention(query, key, value, *key_range, *modifiers)), key, value]


def _build_packed_attention(
    context: NodeContext,
    packed_qkv: Node,
    *,
    mask: Node | None,
    score_bias: Node | None,
    past: Node | None,
) -> list[Node]:
    """`past` and the second result stack the keys and the values along a leading axis."""
    equal_sizes: list[Dim] = [packed_qkv.shape[-1] // 3] * 3
    hidden_sizes = context.get_ints("qkv_hidden_sizes") or equal_sizes
    projections = _Projections(*build.split(packed_qkv, -1, hidden_sizes))
    unpacked_past = [build.squeeze(x, [0]) for x in build.split(past, 0, [1, 1])] if past else []
    output, *present = _build_attention(
        context, projections, mask=mask, score_bias=score_bias, past=unpacked_past
    )
    if not context.has_output(1):
        return [output]
    return [output, Concat(0)(*(build.unsqueeze(x, [0]) for x in present))]


def read_attention(context: NodeContext) -> ReaderResult:
    _reject_unsupported_features(context, {6: "past_sequence_length"})
    packed_qkv = build_matmul(context.get_input(0), context.get_input(1))
    packed_qkv = add_optional(packed_qkv, context.get_optional_input(2))
    return _build_packed_attention(
        context,
        packed_qkv,
        mask=context.get_optional_input(3),
        score_bias=context.get_optional_input(5),
        past=context.get_optional_input(4),
    )


def read_quantized_attention(context: NodeContext) -> ReaderResult:
    _reject_unsupported_features(context, {})
    x = get_quantized_input(context, 0, scale_index=3, zero_point_index=6)
    weights = get_quantized_input(context, 1, scale_index=4, zero_point_index=7)
    packed_qkv = build_quantized_matmul(context, x, weights, bias=context.get_input(2))
    return _build_packed_attention(
        context,
        packed_qkv,
        mask=context.get_optional_input(5),
        score_bias=None,
        past=context.get_optional_input(8),
    )


def read_multi_head_attention(context: NodeContext) -> ReaderResult:
    _reject_unsupported_features(context, {8: "past_sequence_length", 9: "cache_indirection"})
    projections = _read_projections(context)
    if bias := context.get_optional_input(3):
        projections = _add_projection_bias(projections, bias)
    has_past = context.has_input(6) or context.has_input(7)
    past = [context.get_input(6), context.get_input(7)] if has_past else []
    return _build_attention(
        context,
        projections,
        mask=context.get_optional_input(4),
        score_bias=context.get_optional_input(5),
        past=past,
    )


def _read_projections(context: NodeContext) -> _Projections:
    """A packed input is `[batch, length, heads, count, head_size]`, with `count` projections."""
    projections = []
    for x in filter(None, context.inputs[:3]):
        if x.rank == 5:
            parts = build.split(x, 3, [1] * specialize_dim(x.shape[3]))
            projections += [merge_heads(build.squeeze(part, [3])) for part in parts]
        else:
            projections.append(x)
    if len(projections) != len(_Projections._fields):
        raise ModelError(
            f"expected a query, a key and a value, but the inputs hold {len(projections)} tensors"
        )
    return _Projections(*projections)


def _add_projection_bias(projections: _Projections, packed_bias: Node) -> _Projections:
    """Keys and values that are already split into heads include their bias."""
    hidden_size = projections.query.shape[-1]
    value_size = packed_bias.shape[0] - 2 * hidden_size
    biases = build.split(packed_bias, 0, [hidden_size, hidden_size, value_size])
    pairs = zip(projections, biases, strict=True)
    return _Projections(*(Add()(x, bias) if x.rank == 3 else x for x, bias in pairs))


READERS: Final[ReaderTable] = {
    "com.microsoft::Attention": read_attention,
    "com.microsoft::MultiHeadAttention": read_multi_head_attention,
    "com.microsoft::QAttention": read_quantized_attention,
}
