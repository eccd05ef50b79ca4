"""Recognizes integer tensors that are affine functions of their own indices."""

from typing import Final, NamedTuple

from ulna.ir.dims import Dim, is_nonnegative
from ulna.ir.nodes import Constant, Node
from ulna.ir.patterns import match_scalar_constant
from ulna.ir.types import INT64
from ulna.ops.elementwise import Add, Compare, Mul, Sub
from ulna.ops.generators import DimValues, Iota
from ulna.ops.movement import Broadcast, Reshape, Slice

_MAX_SEARCH_DEPTH: Final = 12


class AffineIndex(NamedTuple):
    """The integers `offset + sum(coefficient * index)`, over the axes of `coefficients`."""

    coefficients: dict[int, int]
    """By negative axis, which broadcasting preserves."""
    offset: Dim

    @property
    def is_nonnegative(self) -> bool:
        return min(self.coefficients.values(), default=0) >= 0 and is_nonnegative(self.offset)

    def add_multiple(self, other: AffineIndex, factor: int) -> AffineIndex:
        coefficients = {
            axis: self.coefficients.get(axis, 0) + factor * other.coefficients.get(axis, 0)
            for axis in self.coefficients | other.coefficients
        }
        return AffineIndex(coefficients, self.offset + factor * other.offset)


def match_margin(condition: Node) -> AffineIndex | None:
    """Return the affine index that is nonnegative exactly where `condition` holds."""
    match condition:
        case Node(Compare(">" | ">=" as relation), [larger, smaller]):
            pass
        case Node(Compare("<" | "<=" as relation), [smaller, larger]):
            pass
        case _:
            return None
    minuend, subtrahend = (_match_affine_index(x, _MAX_SEARCH_DEPTH) for x in (larger, smaller))
    if minuend is None or subtrahend is None:
        return None
    difference = minuend.add_multiple(subtrahend, -1)
    is_strict = "=" not in relation
    return difference._replace(offset=difference.offset - int(is_strict))


def _match_affine_index(node: Node, max_depth: int) -> AffineIndex | None:
    if node.dtype != INT64 or max_depth == 0:
        return None
    match node:
        case Constant(value) if value.size == 1:
            return AffineIndex({}, int(value.item()))
        case Node(DimValues([dim])):
            return AffineIndex({}, dim)
        case Node(Iota(count)) if count != 1:
            return AffineIndex({-1: 1}, 0)
    if not isinstance(node.op, Add | Broadcast | Mul | Reshape | Slice | Sub):
        return None
    operands = [_match_affine_index(x, max_depth - 1) for x in node.inputs]
    match node.op, operands:
        case Add() | Sub(), [AffineIndex() as left, AffineIndex() as right]:
            return left.add_multiple(right, 1 if isinstance(node.op, Add) else -1)
        case Mul(), [index, _] if match_scalar_constant(node.inputs[1]) == 1:
            return index
        case Broadcast(), [index]:
            return index
        case Slice(axis, start, count, 1), [AffineIndex(coefficients, offset)] if count != 1:
            shift = start * coefficients.get(axis - node.rank, 0)
            return AffineIndex(coefficients, offset + shift)
        case Reshape(), [AffineIndex(coefficients, offset)]:
            old_sizes, new_sizes = (_get_nonunit_sizes(x) for x in (node.inputs[0], node))
            if list(old_sizes.values()) == list(new_sizes.values()):
                new_axes = dict(zip(old_sizes, new_sizes, strict=True))
                moved = {new_axes[axis]: value for axis, value in coefficients.items()}
                return AffineIndex(moved, offset)
    return None


def _get_nonunit_sizes(x: Node) -> dict[int, Dim]:
    return {axis: size for axis, size in enumerate(x.shape, -x.rank) if size != 1}
