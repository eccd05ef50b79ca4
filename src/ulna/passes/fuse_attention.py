"""Recognizes attention in the matrix products and the softmax that exporters write."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

from ulna.ir.dims import Dim, Shape, is_static, multiply_dims
from ulna.ir.nodes import Node
from ulna.ir.patterns import match_scalar_constant
from ulna.ir.rewrite import MatchFailure, Rule, UseCounts
from ulna.ir.types import FLOAT32
from ulna.ops import build
from ulna.ops.attention import Attention, KeyWindow
from ulna.ops.elementwise import Add, Div, Function, Mul, Where
from ulna.ops.linear import MatMul
from ulna.ops.movement import Broadcast, Reshape, Transpose
from ulna.ops.reduction import Softmax
from ulna.passes.attention_masks import Masking, extract_key_range, is_expanded, negate_condition

_MAX_CHAIN_LENGTH: Final = 12
"""The maximum number of nodes between two parts of the pattern. It bounds the search."""


class _Broadcastable(NamedTuple):
    """A tensor whose leading axes broadcast to `batch_shape`, as its consumer's do."""

    node: Node
    batch_shape: Shape


@dataclass
class _Scores:
    """The computation of the softmax's operand, with the meaning of the fields of `Attention`."""

    query: _Broadcastable
    transposed_key: _Broadcastable
    nodes: list[Node]
    """The tensors of scores that the fusion eliminates."""
    scale: float = 1
    softcap: float = 0
    mask_value: float | None = None
    modifiers: list[_Broadcastable] = field(default_factory=list)


def make_rule(has_kernel: Callable[[Node], bool]) -> Rule:
    """Return the rule that creates the `Attention` nodes for which `has_kernel` holds."""

    def fuse_attention(node: Node, uses: UseCounts) -> Node | MatchFailure | None:
        """matmul(softmax(modify(matmul(q, transpose(k)))), v)  ->  attention(q, k, v)."""
        if not isinstance(node.op, MatMul) or node.dtype != FLOAT32:
            return None
        weights, value = node.inputs
        is_transposed = (
            _is_matrix_transpose(value)
            and not uses.is_shared(value)
            and _match_softmax(value.inputs[0], uses) is not None
        )
        if is_transposed:
            weights, value = value.inputs[0], _transpose_matrix(weights)
        attention = _match_attention(weights, _Broadcastable(value, node.shape[:-2]), uses)
        if not isinstance(attention, Node):
            return attention
        if not has_kernel(attention):
            return None
        output = build.transpose(attention, 0, 2, 1, 3)
        output = build.reshape(output, *node.shape[:-2], *output.shape[-2:])
        return _transpose_matrix(output) if is_transposed else output

    return fuse_attention


def _match_attention(
    weights: Node, value: _Broadcastable, uses: UseCounts
) -> Node | MatchFailure | None:
    matched = _match_softmax(weights, uses)
    if matched is None or is_expanded(weights.shape[:-2], value.batch_shape):
        return None
    softmax_operand, zero_rows = matched
    scores = _match_scores(softmax_operand, _MAX_CHAIN_LENGTH)
    if scores is None:
        return None
    if uses.is_shared(*scores.nodes):
        return MatchFailure("the attention scores are used elsewhere")
    return _build_attention(scores, value, zero_rows, uses)


def _match_softmax(
    weights: Node, uses: UseCounts
) -> tuple[Node, Literal["none", "undefined"]] | None:
    """Return the operand and `zero_rows` of a softmax that only `weights` uses."""
    if uses.is_shared(weights):
        return None
    match weights:
        case Node(Reshape(), [x]) if x.shape[-2:] == weights.shape[-2:]:
            return _match_softmax(x, uses)
        case Node(Softmax(axis), [x]) if axis == x.rank - 1:
            return x, "none"
        case Node(
            Where(), [Node(Function("isnan"), [tested]) as is_nan, zero, Node(Softmax(axis), [x])]
        ):
            is_guarded = tested is weights.inputs[2] and _match_factor(zero, x) == 0
            is_exclusive = uses.get_count(tested) == 2 and not uses.is_shared(is_nan)
            if is_guarded and is_exclusive and axis == x.rank - 1:
                return x, "undefined"
    return None


def _match_scores(node: Node, max_length: int) -> _Scores | None:
    """Match a product that is followed by up to `max_length` nodes, the last of which is `node`."""
    batch_shape = node.shape[:-2]
    if isinstance(node.op, MatMul):
        query, transposed_key = (_Broadcastable(x, batch_shape) for x in node.inputs)
        return _Scores(query, transposed_key, [node])
    if max_length and _is_matrix_transpose(node):
        scores = _match_scores(node.inputs[0], max_length - 1)
        if scores is None or scores.modifiers:
            return None
        left, right = scores.query, scores.transposed_key
        scores.query = right._replace(node=_transpose_matrix(right.node))
        scores.transposed_key = left._replace(node=_transpose_matrix(left.node))
        scores.nodes.append(node)
        return scores
    if max_length == 0 or not isinstance(node.op, Add | Div | Function | Mul | Reshape | Where):
        return None
    for index, operand in enumerate(node.inputs):
        if isinstance(node.op, Reshape):
            is_rearranged = operand.shape[-2:] != node.shape[-2:]
        else:
            is_rearranged = is_expanded(operand.shape, node.shape)
        if is_rearranged or operand.dtype != node.dtype:
            continue
        scores = _match_scores(operand, max_length - 1)
        if scores and _absorb_node(scores, node, index):
            scores.nodes.append(node)
            return scores
    return None


def _absorb_node(scores: _Scores, node: Node, index: int) -> bool:
    """Extend `scores` by `node`, whose operand `index` they are. Return false if impossible."""
    other_operands = node.inputs[:index] + node.inputs[index + 1 :]
    match node.op, other_operands:
        case Reshape(), _:
            return True
        case Add(), [bias]:
            scores.modifiers.append(_Broadcastable(bias, node.shape[:-2]))
            return True
        case Where(), [condition, fill]:
            mask_value = _match_factor(fill, node)
            if mask_value is None or scores.mask_value not in (None, mask_value):
                return False
            scores.mask_value = mask_value
            mask = condition if index == 1 else negate_condition(condition)
            scores.modifiers.append(_Broadcastable(mask, node.shape[:-2]))
            return True
        case Function("tanh"), _ if not scores.softcap and not scores.modifiers:
            scores.softcap = 1
            return True
    scaled = _match_scaling(node)
    if scaled is None or scaled[0] is not node.inputs[index] or scores.modifiers:
        return False
    scores.scale *= scaled[1]
    scores.softcap *= scaled[1]
    return True


def _match_scaling(node: Node) -> tuple[Node, float] | None:
    """Return `x` and the factor if `node` multiplies or divides `x` by a moderate constant."""
    match node:
        case Node(Mul(), [left, right]):
            x, constant = (right, left) if _match_factor(left, right) is not None else (left, right)
        case Node(Div(), [x, constant]):
            pass
        case _:
            return None
    factor = _match_factor(constant, x)
    if factor is None or not 1e-6 < abs(factor) < 1e6:
        return None
    return x, 1 / factor if isinstance(node.op, Div) else factor


def _match_factor(node: Node, x: Node) -> float | None:
    """Return the value of `node` if it is a scalar constant that does not add axes to `x`."""
    return match_scalar_constant(node) if node.rank <= x.rank else None


def _build_attention(
    scores: _Scores, value: _Broadcastable, zero_rows: Literal["none", "undefined"], uses: UseCounts
) -> Node:
    unscaled_query, query_scale = _remove_scale(scores.query.node)
    unscaled_key, key_scale = _remove_scale(scores.transposed_key.node)
    batch, head_count = _select_batch_and_heads(unscaled_query, scores)

    def convert_operand(x: Node, batch_shape: Shape, min_head_count: Dim) -> Node:
        x = _convert_to_rank_4(_Broadcastable(x, batch_shape), batch, head_count)
        heads = min_head_count if x.shape[1] == 1 else x.shape[1]
        return _broadcast_to(x, (batch, heads, *x.shape[2:]))

    query = convert_operand(unscaled_query, scores.query.batch_shape, head_count)
    key = convert_operand(_transpose_matrix(unscaled_key), scores.query.batch_shape, 1)
    key, values = _remove_repeated_heads(key, convert_operand(*value, 1))
    modifiers = [_convert_to_rank_4(x, batch, head_count) for x in scores.modifiers]
    mask_value = -math.inf if scores.mask_value is None else scores.mask_value
    all_keys = KeyWindow().build_range(query.shape[2], key.shape[2])
    masking = extract_key_range(Masking(*all_keys, modifiers, mask_value), uses)
    scale = scores.scale * query_scale * key_scale
    attention = Attention(scale, scores.softcap, masking.mask_value, zero_rows)
    return attention(query, key, values, masking.key_start, masking.key_end, *masking.modifiers)


def _remove_scale(x: Node, max_length: int = _MAX_CHAIN_LENGTH) -> tuple[Node, float]:
    """Return `x` without the constant factors among its last ops, and their product."""
    if max_length and isinstance(x.op, Broadcast | Reshape | Transpose):
        unscaled, scale = _remove_scale(x.inputs[0], max_length - 1)
        return x.with_inputs([unscaled]), scale
    return _match_scaling(x) or (x, 1)


def _select_batch_and_heads(query: Node, scores: _Scores) -> tuple[Dim, Dim]:
    """Factor the number of score matrices so that the operands and the result need no copies."""
    for node in *scores.nodes, _remove_batch_reshapes(query):
        is_batch_shape = multiply_dims(node.shape[:-2]) == multiply_dims(scores.query.batch_shape)
        if node.rank == 4 and is_batch_shape:
            return node.shape[0], node.shape[1]
    batch_shape = scores.query.batch_shape
    if len(batch_shape) < 2 and not isinstance(query.op, Transpose):
        return multiply_dims(batch_shape), 1
    return multiply_dims(batch_shape[:-1]), batch_shape[-1] if batch_shape else 1


def _convert_to_rank_4(operand: _Broadcastable, batch: Dim, head_count: Dim) -> Node:
    """Merge the leading axes of `operand` to `[batch or 1, head_count or 1]`."""
    batch_shape = operand.batch_shape
    x = build.expand_to_rank(operand.node, len(batch_shape) + 2)
    if batch_shape[1:] == (head_count,):
        return x
    matrix_shape = x.shape[-2:]
    if multiply_dims(x.shape[:-2]) == 1:
        return build.reshape(x, 1, 1, *matrix_shape)
    for axis in range(len(batch_shape) + 1):
        if multiply_dims(batch_shape[:axis]) == batch:
            outer = _expand_unless_unit(x.shape[:axis], batch_shape[:axis])
            inner = _expand_unless_unit(x.shape[axis:-2], batch_shape[axis:])
            x = _broadcast_to(x, (*outer, *inner, *matrix_shape))
            return build.reshape(x, multiply_dims(outer), multiply_dims(inner), *matrix_shape)
    x = _broadcast_to(x, (*batch_shape, *matrix_shape))
    return build.reshape(x, batch, head_count, *matrix_shape)


def _expand_unless_unit(sizes: Shape, broadcast_sizes: Shape) -> Shape:
    return sizes if multiply_dims(sizes) == 1 else broadcast_sizes


def _remove_repeated_heads(key: Node, value: Node) -> tuple[Node, Node]:
    """Return `key` and `value` with equal head counts, and no repetition if both repeat alike."""
    key_heads, value_heads = map(_match_repeated_heads, (key, value))
    if key_heads and value_heads and key_heads.shape[1] == value_heads.shape[1]:
        return key_heads, value_heads
    head_count = value.shape[1] if key.shape[1] == 1 else key.shape[1]
    key, value = (_broadcast_to(x, x.type.with_axis(1, head_count).shape) for x in (key, value))
    return key, value


def _match_repeated_heads(x: Node) -> Node | None:
    """Return the distinct heads of `x`, if it is `repeat_kv` of them."""
    batch, _, length, size = x.shape
    match _remove_batch_reshapes(x):
        case Node(Broadcast([_, head_count, _, _, _] as shape), [source]):
            is_repeated = source.shape == (batch, head_count, 1, length, size)
            if is_repeated and is_static(shape[1:3]) and shape[0] == batch:
                return build.squeeze(source, [2])
    return None


def _broadcast_to(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Broadcast(shape)(x)


def _is_matrix_transpose(x: Node) -> bool:
    return x.op == Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _transpose_matrix(x: Node) -> Node:
    """Swap the last two axes of `x`. Cancel a transpose, also across reshapes of the others."""
    source = _remove_batch_reshapes(x)
    if not _is_matrix_transpose(source):
        return build.move_axis(x, -1, -2)
    return build.reshape(source.inputs[0], *x.shape[:-2], x.shape[-1], x.shape[-2])


def _remove_batch_reshapes(x: Node) -> Node:
    while isinstance(x.op, Reshape) and x.inputs[0].shape[-2:] == x.shape[-2:]:
        x = x.inputs[0]
    return x
