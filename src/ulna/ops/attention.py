"""Scaled dot-product attention."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ulna.errors import ShapeError
from ulna.ir.composite_op import CompositeOp
from ulna.ir.dims import Dim, Shape
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import BOOL, INT64, TensorType
from ulna.ops import build
from ulna.ops.elementwise import (
    Add,
    And,
    Compare,
    Div,
    Function,
    Min,
    Mul,
    Where,
    require_same_dtype,
)
from ulna.ops.generators import Iota
from ulna.ops.linear import MatMul
from ulna.ops.movement import Broadcast
from ulna.ops.reduction import Reduce, Softmax


@dataclass(frozen=True)
class Attention(CompositeOp):
    """Compute `softmax(scale * query @ transpose(key)) @ value` for each head.

    | Tensor | Shape |
    |---|---|
    | `query` | `[batch, heads, queries, head_size]` |
    | `key` | `[batch, key_heads, keys, head_size]`. Consecutive heads share a key head |
    | `value` | `[batch, key_heads, keys, value_size]` |
    | `key_start`, `key_end` | int64, `[batch or 1, 1, queries or 1, 1]` |
    | `modifiers` | Rank 4, broadcast to the scores: `[batch, heads, queries, keys]` |
    | Result | `[batch, queries, heads, value_size]` |

    The modifiers apply in order, after `softcap`. A float one is added to the scores. Where a
    boolean one is false, `mask_value` replaces the score. Finally, each query attends only to the
    keys in `range(key_start, key_end)`, which expresses causality, windows and cache lengths.
    """

    scale: float
    softcap: float = 0
    """If nonzero, each score becomes `softcap * tanh(score / softcap)`."""
    mask_value: float = -math.inf
    zero_rows: Literal["none", "masked", "undefined"] = "none"
    """Which softmax rows are zero instead of NaN: those with only -inf scores, or all of them."""

    def infer(self, *operands: TensorType) -> TensorType:
        query, key, value, key_start, key_end, *modifiers = operands
        message = f"the query {query}, the key {key} and the value {value} do not match"
        if any(operand.rank != 4 for operand in operands):
            raise ShapeError(f"the operands of attention must have rank 4: {operands}")
        batch, head_count, query_count, head_size = query.shape
        _, key_head_count, key_count, _ = key.shape
        expected_dims = batch, key_head_count, key_count, head_size
        for actual, expected in zip(key.shape + value.shape[:3], expected_dims * 2, strict=False):
            require_equal(actual, expected, message)
        require_at_least(key_head_count, 1, message)
        require_equal(head_count, key_head_count * get_group_size(query, key), message)
        for bound in key_start, key_end:
            require_same_dtype(bound.dtype, INT64)
            _require_broadcast(bound, (batch, 1, query_count, 1))
        for modifier in modifiers:
            _require_broadcast(modifier, (batch, head_count, query_count, key_count))
        bias_dtypes = [modifier.dtype for modifier in modifiers if modifier.dtype != BOOL]
        dtype = require_same_dtype(query.dtype, key.dtype, value.dtype, *bias_dtypes)
        return TensorType((batch, query_count, head_count, value.shape[3]), dtype)

    def decompose(self, *operands: Node) -> Node:
        query, key, value, key_start, key_end, *modifiers = operands
        group_size = get_group_size(query.type, key.type)
        scores = MatMul()(query, build.transpose(_repeat_heads(key, group_size), 0, 1, 3, 2))
        scores = Mul()(scores, build.make_constant_like(scores, self.scale))
        if self.softcap:
            softcap = build.make_constant_like(scores, self.softcap)
            scores = Mul()(Function("tanh")(Div()(scores, softcap)), softcap)
        for modifier in modifiers:
            if modifier.dtype == BOOL:
                scores = Where()(
                    modifier, scores, build.make_constant_like(scores, self.mask_value)
                )
            else:
                scores = Add()(scores, modifier)
        key_indices = Iota(key.shape[2])()
        is_in_range = And()(
            Compare(">=")(key_indices, key_start), Compare("<")(key_indices, key_end)
        )
        scores = Where()(is_in_range, scores, build.make_constant_like(scores, -math.inf))
        output = MatMul()(self._build_softmax(scores), _repeat_heads(value, group_size))
        return build.transpose(output, 0, 2, 1, 3)

    def count_macs(self, node: Node) -> Dim:
        query, key, *_ = node.inputs
        return (query.type.size + node.type.size) * key.shape[2]

    def _build_softmax(self, scores: Node) -> Node:
        weights = Softmax(3)(scores)
        if self.zero_rows == "none":
            return weights
        if self.zero_rows == "masked":
            lowest = build.make_constant_like(scores, -math.inf)
            is_zero = Compare("==")(Reduce("max", (3,))(scores), lowest)
        else:
            is_zero = Function("isnan")(weights)
        return Where()(is_zero, build.make_constant_like(scores, 0), weights)


class KeyWindow(NamedTuple):
    """The numbers of keys `before` and `after` its own that a query attends to, or `None` for all.

    `KeyWindow(after=0)` is causal attention.
    """

    before: int | None = None
    after: int | None = None

    def build_range(
        self, query_count: Dim, key_count: Dim | Node, past_length: Dim | Node = 0
    ) -> tuple[Node, Node]:
        """Return `key_start` and `key_end` for queries whose own keys follow `past_length` keys.

        A `Node` for `key_count` or `past_length` is an int64 vector with a value per batch item.
        """
        query_indices = build.make_axis_indices((1, 1, query_count, 1), 2)
        positions = Add()(query_indices, _make_batch_value(past_length))
        key_start = _make_batch_value(0)
        key_end = _make_batch_value(key_count)
        if self.before is not None:
            key_start = Add()(positions, Constant(-self.before, INT64))
        if self.after is not None:
            key_end = Min()(Add()(positions, Constant(self.after + 1, INT64)), key_end)
        return key_start, key_end


def get_group_size(query: TensorType, key: TensorType) -> Dim:
    """Return the number of query heads that share one key head."""
    head_count = query.shape[1]
    key_head_count = key.shape[1]
    return 1 if head_count == key_head_count else head_count // key_head_count


def _make_batch_value(value: Dim | Node) -> Node:
    vector = value if isinstance(value, Node) else build.make_dim_value(value)
    return build.reshape(vector, vector.type.size, 1, 1, 1)


def _require_broadcast(operand: TensorType, shape: Shape) -> None:
    for size, expected_size in zip(operand.shape, shape, strict=True):
        if size != 1:
            require_equal(size, expected_size, f"{operand} cannot be broadcast to {list(shape)}")


def _repeat_heads(x: Node, group_size: Dim) -> Node:
    if group_size == 1:
        return x
    batch, head_count, length, size = x.shape
    repeated = Broadcast((batch, head_count, group_size, length, size))(build.unsqueeze(x, [2]))
    return build.reshape(repeated, batch, head_count * group_size, length, size)
