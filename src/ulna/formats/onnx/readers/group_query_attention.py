"""`GroupQueryAttention`: causal attention with rotary embeddings and a key-value cache."""

from typing import Final, NamedTuple

from ulna.errors import ModelError, ShapeError, UnsupportedError
from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.formats.onnx.readers.attention import (
    get_default_scale,
    merge_heads,
    reshape_to_heads,
    swap_heads_and_length,
)
from ulna.formats.onnx.readers.rotary import Rotation, build_positions, build_rotation
from ulna.ir.dims import Dim, maximum, minimum
from ulna.ir.guards import require_at_least, require_equal, specialize_condition
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT64
from ulna.ops import build
from ulna.ops.attention import Attention, KeyWindow
from ulna.ops.cache_update import CacheUpdate
from ulna.ops.elementwise import Add, Compare, Div, Max, Min, Mul, Sub, Where
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.movement import Slice

_UNSUPPORTED_INPUTS: Final = {
    11: "head_sink",
    12: "k_scale",
    13: "v_scale",
    14: "q_norm_weight",
    15: "k_norm_weight",
    16: "query_seqlens",
}
_IGNORED_ATTRIBUTES: Final = (
    "k_norm_epsilon",
    "k_quant_type",
    "kv_cache_bit_width",
    "q_norm_epsilon",
    "qk_norm_epsilon",
    "qk_output",
    "rotary_interleaved",
    "v_quant_type",
)
"""Each has an effect only together with an input, an output or a flag."""


class _Lengths(NamedTuple):
    """The numbers of keys of each batch item, before and after the new ones are added."""

    past: Node
    total: Node


class _CachedKeys(NamedTuple):
    """The keys and the values to attend to, and the present caches."""

    attended: list[Node]
    lengths: _Lengths
    present: list[Node]


def read_group_query_attention(context: NodeContext) -> ReaderResult:
    _reject_unsupported_features(context)
    build_once = context.import_context.build_once
    query_count = context.get_input(0).shape[-2]
    (total_length,) = context.folder.fold_to_dims(context.get_scalar_input(6))
    lengths = build_once(_build_lengths, context.get_input(5), query_count)
    rotation = _read_rotation(context, lengths.past, query_count, total_length)
    query, *new_rows = map(swap_heads_and_length, _read_projections(context, rotation))
    keys = _update_caches(context, new_rows, lengths, total_length)

    window = _read_window(context)
    key_range = build_once(window.build_range, query_count, keys.lengths.total, keys.lengths.past)
    operands = [query, *keys.attended, *key_range]
    if bias := context.get_optional_input(10):
        attended = map(Slice(2, 0, total_length), keys.attended)
        operands = [query, *attended, *key_range, Slice(3, 0, total_length)(bias)]
    attention = Attention(
        scale=context.get_float("scale", 0) or get_default_scale(query),
        softcap=max(context.get_float("softcap", 0), 0),
        zero_rows="masked",
    )
    return [merge_heads(attention(*operands)), *keys.present]


def _update_caches(
    context: NodeContext, new_rows: list[Node], lengths: _Lengths, total_length: Dim
) -> _CachedKeys:
    """A present cache has `total_length` rows, or those of the past if that is longer or slides."""
    query_count = new_rows[0].shape[2]
    is_sliding = context.get_bool("sliding_window_cache")
    if not context.has_input(3) and not context.has_input(4):
        message = f"without a past, total_sequence_length must be {query_count}, not {total_length}"
        require_equal(query_count, total_length, message)
        return _CachedKeys(new_rows, lengths, new_rows)
    pasts = [_get_past(context, 3), _get_past(context, 4)]
    if is_sliding and not specialize_condition(pasts[0].shape[2], ">=", total_length):
        return _update_sliding_caches(context, pasts, new_rows, lengths)
    capacity = maximum(total_length, pasts[0].shape[2])
    positions = context.import_context.build_once(
        _validate_positions, lengths.past, capacity - query_count
    )
    present = [
        CacheUpdate(capacity)(*pair, positions) for pair in zip(pasts, new_rows, strict=True)
    ]
    return _CachedKeys(present, lengths, present)


def _update_sliding_caches(
    context: NodeContext, pasts: list[Node], new_rows: list[Node], lengths: _Lengths
) -> _CachedKeys:
    """Append `new_rows` to the resident rows of `pasts`, and then evict the oldest rows."""
    if context.has_input(10):
        raise UnsupportedError(f"{context.op_type} with sliding_window_cache and attention_bias")
    batch, head_count, capacity, _ = pasts[0].shape
    window_size = context.get_int("local_window_size")
    message = f"local_window_size must be from 1 to the cache's {capacity}, but is {window_size}"
    require_at_least(minimum(capacity - window_size, window_size - 1), 0, message)
    old_count, new_count = (_count_evicted_rows(x, capacity, window_size) for x in lengths)
    resident = _Lengths(*(Sub()(length, old_count) for length in lengths))
    row_count = capacity + new_rows[0].shape[2]
    staged = [
        CacheUpdate(row_count)(*pair, resident.past) for pair in zip(pasts, new_rows, strict=True)
    ]
    kept_rows = Min()(
        build_positions(Sub()(new_count, old_count), capacity), build.make_dim_value(row_count - 1)
    )
    head_indices = build.reshape(Iota(batch * head_count)(), batch, head_count, 1)
    first_rows = Mul()(head_indices, build.make_dim_value(row_count))
    indices = Add()(first_rows, build.unsqueeze(kept_rows, [1]))
    present = [Gather(0)(build.reshape(x, -1, x.shape[3]), indices) for x in staged]
    return _CachedKeys(staged, resident, present)


def _count_evicted_rows(length: Node, capacity: Dim, window_size: int) -> Node:
    """A full cache evicts all the rows before the window at once."""
    eviction_size = build.make_dim_value(capacity - window_size + 1)
    excess = Max()(Sub()(length, Constant(window_size, INT64)), Constant(0, INT64))
    return Mul()(Div()(excess, eviction_size), eviction_size)


def _reject_unsupported_features(context: NodeContext) -> None:
    features = [name for index, name in _UNSUPPORTED_INPUTS.items() if context.has_input(index)]
    if context.get_int("smooth_softmax", 0) == 1:
        features.append("smooth_softmax")
    if features:
        raise UnsupportedError(f"{context.op_type} with {features[0]}")
    context.ignore_attributes(*_IGNORED_ATTRIBUTES)


def _get_past(context: NodeContext, index: int) -> Node:
    past = context.get_input(index)
    if past.rank != 4:
        raise ShapeError(f"the past in input {index} must have rank 4, but is {past.type}")
    return past


def _build_lengths(last_indices: Node, query_count: Dim) -> _Lengths:
    """A prompt may be padded on the right, and then has fewer keys than queries."""
    total = Add()(build.reshape(build.cast(last_indices, INT64), -1), Constant(1, INT64))
    past = Max()(Sub()(total, build.make_dim_value(query_count)), Constant(0, INT64))
    return _Lengths(past, total)


def _validate_positions(positions: Node, max_position: Dim) -> Node:
    """Return `positions` through a `Gather`, which fails at run time past `max_position`."""
    return Gather(0, allow_negative=False)(Iota(max_position + 1)(), positions)


def _read_rotation(
    context: NodeContext, past_lengths: Node, query_count: Dim, total_length: Dim
) -> Rotation | None:
    if not context.get_bool("do_rotary"):
        return None
    build_once = context.import_context.build_once
    if position_ids := context.get_optional_input(9):
        positions = build_once(_select_positions, position_ids, query_count, total_length)
    else:
        positions = build_once(build_positions, past_lengths, query_count)
    tables = context.get_input(7), context.get_input(8)
    return build_once(build_rotation, *tables, positions, context.get_bool("rotary_interleaved"))


def _select_positions(position_ids: Node, query_count: Dim, total_length: Dim) -> Node:
    """The positions of a first prompt are consecutive, from the first of `position_ids`."""
    first_position = Slice(0, 0, 1)(build.reshape(position_ids, -1))
    is_first_prompt = Compare("==")(*map(build.make_dim_value, (query_count, total_length)))
    return Where()(is_first_prompt, build_positions(first_position, query_count), position_ids)


def _read_projections(context: NodeContext, rotation: Rotation | None) -> list[Node]:
    """Return the rotated query and key, and the value, as `[batch, length, head, head_size]`."""
    head_count = context.get_int("num_heads")
    key_head_count = context.get_int("kv_num_heads")

    def rotate_heads(x: Node) -> Node:
        return rotation.rotate_heads(x) if rotation else x

    if context.has_input(1) or context.has_input(2):
        query = reshape_to_heads(context.get_input(0), head_count)
        key = reshape_to_heads(context.get_input(1), key_head_count)
        value = reshape_to_heads(context.get_input(2), key_head_count)
        for x in key, value:
            require_equal(x.shape[1], query.shape[1], f"{x.type} does not match {query.type}")
        return [rotate_heads(query), rotate_heads(key), value]
    packed = reshape_to_heads(context.get_input(0), head_count + 2 * key_head_count)
    query_and_key, value = build.split(packed, 2, [head_count + key_head_count, key_head_count])
    return [*build.split(rotate_heads(query_and_key), 2, [head_count, key_head_count]), value]


def _read_window(context: NodeContext) -> KeyWindow:
    """`local_window_size` counts the query's own key."""
    size = context.get_int("local_window_size", -1)
    if context.get_bool("causal", default=True):
        return KeyWindow(before=size - 1 if size >= 0 else None, after=0)
    if size != -1:
        raise ModelError(f"local_window_size must be -1 when causal is 0, but is {size}")
    return KeyWindow()


READERS: Final[ReaderTable] = {"com.microsoft::GroupQueryAttention": read_group_query_attention}
