"""Merges and removes data movement ops."""

from typing import Final

from ulna.ir.dims import Dim
from ulna.ir.nodes import Node
from ulna.ir.rewrite import Rule, UseCounts
from ulna.ops import build
from ulna.ops.elementwise import Cast, Copy
from ulna.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose

_MAX_MERGED_OPERAND_COUNT: Final = 64
"""Without a limit, merging a chain of concatenations one at a time takes quadratic time."""


def remove_identity(node: Node, uses: UseCounts) -> Node | None:
    """op(x)  ->  x, if the op is an identity. Empty operands of a concat are removed too."""
    match node:
        case Node(Copy() | Cast() | Reshape() | Broadcast() | Pad() | Slice(_, 0, _, 1), [x, *_]):
            return x if x.type == node.type else None
        case Node(Transpose(order), [x]) if order == tuple(range(x.rank)):
            return x
        case Node(Concat(axis), operands):
            nonempty_operands = [
                operand for operand in operands if operand.shape[axis] != 0
            ] or operands[:1]
            if len(nonempty_operands) == 1:
                return nonempty_operands[0]
            if len(nonempty_operands) < len(operands):
                return node.op(*nonempty_operands)
    return None


def merge_consecutive_ops(node: Node, uses: UseCounts) -> Node | None:
    """op(op(x))  ->  op(x), for two reshapes, transposes, slices or concatenations."""
    match node:
        case Node(Reshape(), [Node(Reshape(), [x])]):
            return node.op(x)
        case Node(Transpose(outer), [Node(Transpose(inner), [x])]):
            return build.transpose(x, *(inner[axis] for axis in outer))
        case Node(Slice() as outer, [Node(Slice() as inner, [x])]) if outer.axis == inner.axis:
            start = inner.start + outer.start * inner.step
            return Slice(outer.axis, start, outer.count, outer.step * inner.step)(x)
        case Node(Concat(), operands):
            merged_operands: list[Node] = []
            for operand in operands:
                is_mergeable = operand.op == node.op and not uses.is_shared(operand)
                merged_operands += operand.inputs if is_mergeable else [operand]
            if len(operands) < len(merged_operands) <= _MAX_MERGED_OPERAND_COUNT:
                return node.op(*merged_operands)
    return None


def fold_slice_of_concat(node: Node, uses: UseCounts) -> Node | None:
    """slice(concat(a, b))  ->  a, if the slice covers exactly that operand."""
    match node:
        case Node(Slice(axis, start, count, 1), [Node(Concat(concat_axis)) as concat]) if (
            axis == concat_axis
        ):
            return uses.get_analysis(_index_operands_by_range, concat).get((start, count))
    return None


def _index_operands_by_range(concat: Node) -> dict[tuple[Dim, Dim], Node]:
    """Map the start and the size along the axis of `concat` to the corresponding operand."""
    assert isinstance(concat.op, Concat)
    operands = {}
    start: Dim = 0
    for operand in concat.inputs:
        size = operand.shape[concat.op.axis]
        operands[start, size] = operand
        start += size
    return operands


def convert_transpose_to_reshape(node: Node, uses: UseCounts) -> Node | None:
    """transpose(x)  ->  reshape(x), where only axes of size 1 move."""
    match node:
        case Node(Transpose() as transpose, [x]) if transpose.preserves_element_order(x.shape):
            return Reshape(node.shape)(x)
    return None


RULES: Final[tuple[Rule, ...]] = (remove_identity, merge_consecutive_ops, fold_slice_of_concat)
