"""Converts causal and sliding-window masks to the key ranges of `Attention`.

A range takes memory linear in the sequence length, and lets a kernel skip the keys outside it.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Final, NamedTuple

import numpy as np

from ulna.ir.dims import Dim, Shape
from ulna.ir.nodes import Constant, Node
from ulna.ir.patterns import match_scalar_constant
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import BOOL, INT64, Array
from ulna.ops import build
from ulna.ops.attention import KeyWindow
from ulna.ops.elementwise import Add, And, Compare, Max, Min, Not, Where
from ulna.ops.generators import Iota
from ulna.ops.movement import Broadcast, Reshape
from ulna.ops.reduction import Reduce
from ulna.passes.affine_indices import match_margin

_MAX_EXCLUDING_VALUE: Final = -1e30
"""A mask value up to this one gives a key the weight 0, unless its whole row is masked."""
_MAX_SEARCH_DEPTH: Final = 12
_NEGATIONS: Final = {"<": Compare(">="), "<=": Compare(">"), ">": Compare("<="), ">=": Compare("<")}
_QUERY_AXIS: Final = -2
_KEY_AXIS: Final = -1


class Masking(NamedTuple):
    """The operands of `Attention` that follow the value, and its `mask_value`."""

    key_start: Node
    key_end: Node
    modifiers: Sequence[Node]
    mask_value: float


class _Selection(NamedTuple):
    """A modifier that is `condition`, or adds one of `addends` where it is true or false."""

    condition: Node
    addends: tuple[Constant, ...] = ()

    def build_modifier(self, condition: Node) -> Node:
        """Return this modifier for another `condition`."""
        modifier = Where()(condition, *self.addends) if self.addends else condition
        return build.expand_to_rank(modifier, 4)


class _Mask(NamedTuple):
    """A condition that holds where `remainder` does, in a range of keys. Any part may be absent."""

    remainder: Node | None
    key_start: Node | None
    key_end: Node | None


def extract_key_range(masking: Masking, uses: UseCounts) -> Masking:
    """Return the equivalent of `masking`, whose range has all keys, with the masks simplified."""
    masking = _split_modifier(masking)
    modifiers = masking.modifiers
    key_starts: list[Node] = []
    key_ends: list[Node] = []
    remaining = []
    for index, modifier in enumerate(modifiers):
        selection = uses.get_analysis(_match_selection, modifier)
        if selection and modifier.shape[3] != 1:
            mask = uses.get_analysis(_analyze_condition, selection.condition)
            value = selection.addends[1].value.item() if selection.addends else masking.mask_value
            remainders = [selection.build_modifier(mask.remainder)] if mask.remainder else []
            is_replaced_later = any(later.dtype == BOOL for later in modifiers[index + 1 :])
            has_range = mask.key_start or mask.key_end
            if not has_range or (value == -math.inf and not is_replaced_later):
                key_starts += filter(None, [mask.key_start])
                key_ends += filter(None, [mask.key_end])
                remaining += remainders
                continue
            rows = uses.get_analysis(_build_rows_of_finite_mask, selection.condition)
            if rows and len(modifiers) == 1 and value <= _MAX_EXCLUDING_VALUE:
                key_end, *row_masks = rows
                key_start = mask.key_start or masking.key_start
                return Masking(key_start, key_end, [*remainders, *row_masks], value)
        remaining.append(build.expand_to_rank(_remove_expansion(modifier), 4))
    key_start = reduce(Max(), key_starts or [masking.key_start])
    key_end = reduce(Min(), key_ends or [masking.key_end])
    return Masking(key_start, key_end, remaining, masking.mask_value)


def _build_rows_of_finite_mask(condition: Node) -> list[Node] | None:
    """Return `key_end` and, unless each query has some key, a mask of the queries that do.

    With a finite mask value, a query that has no key attends equally to all keys. Its range then
    has all keys, and the mask of queries makes its scores equal.
    """
    remainder, key_start, key_end = _analyze_condition(condition)
    if key_end is None:
        return None
    if not remainder and isinstance(key_start, Constant) and isinstance(key_end, Constant):
        return [key_end]  # `_find_runs` accepts only nonempty rows.
    if key_start and not (isinstance(key_start, Constant) and not key_start.value.any()):
        return None
    key_count = build.make_dim_value(condition.shape[-1])
    first_key: Node = Constant(0, INT64)
    if remainder:
        padding_mask = build.expand_to_rank(remainder, 4)
        if padding_mask.shape[1:3] != (1, 1):
            return None
        key_indices = Where()(padding_mask, Iota(condition.shape[-1])(), key_count)
        first_key = Reduce("min", (3,))(key_indices)
    has_keys = Compare("<")(first_key, key_end)
    return [Where()(has_keys, key_end, key_count), has_keys]


def negate_condition(condition: Node) -> Node:
    """Return the negation of `condition`, in a form whose key range can be recognized."""
    match condition:
        case Node(Not(), [x]):
            return x
        case Node(Compare("=="), [Node(Where(), [x, nonzero, first_zero]), second_zero]):
            values = [_match_fill_value(y) for y in (nonzero, first_zero, second_zero)]
            if values == [1, 0, 0] and x.shape == condition.shape:
                return x
        case Node(Compare(relation), [x, _]) if x.dtype == INT64 and relation in _NEGATIONS:
            return _NEGATIONS[relation](*condition.inputs)
    return Not()(condition)


def _split_modifier(masking: Masking) -> Masking:
    """Split a sole modifier that combines a bias and a mask, if it has more axes than either."""
    mask_value = masking.mask_value
    match masking.modifiers:
        case [Node(Add(), [bias, mask]) as modifier]:
            pass
        case [Node(Where(), [mask, bias, fill]) as modifier] if _match_fill_value(bias) is None:
            # Adding so large a value to a score is the same as replacing the score.
            fill_value = _match_fill_value(fill)
            if fill_value is None or not fill_value <= _MAX_EXCLUDING_VALUE:
                return masking
            mask_value = fill_value
        case _:
            return masking
    if not all(is_expanded(x.shape, modifier.shape) for x in (bias, mask)):
        return masking
    modifiers = [build.expand_to_rank(x, modifier.rank) for x in (bias, mask)]
    return Masking(masking.key_start, masking.key_end, modifiers, mask_value)


def is_expanded(shape: Shape, broadcast_shape: Shape) -> bool:
    """Whether broadcasting repeats elements. Guards make all the other sizes equal."""
    return sum(size != 1 for size in shape) < sum(size != 1 for size in broadcast_shape)


def _match_selection(modifier: Node) -> _Selection | None:
    if modifier.dtype == BOOL:
        return _Selection(modifier)
    match _remove_expansion(modifier):
        case Node(Where(), [condition, *choices]):
            match [_match_fill_value(choice) for choice in choices]:
                case [0, float(fill)]:
                    pass
                case [float(fill), 0]:
                    condition = negate_condition(condition)
                case _:
                    return None
        case Constant(bias) if bias.size and np.all((bias == 0) | (bias == bias.min())):
            condition = Constant(bias == 0)
            fill = bias.min()
        case _:
            return None
    if condition.shape[-1:] != modifier.shape[-1:]:
        return None
    return _Selection(condition, (Constant(0, modifier.dtype), Constant(fill, modifier.dtype)))


def _match_fill_value(x: Node) -> float | None:
    return match_scalar_constant(_remove_expansion(x))


def _remove_expansion(x: Node) -> Node:
    """Return the tensor that `x` broadcasts, or to which it prepends axes of size 1."""
    while isinstance(x.op, Broadcast | Reshape):
        (operand,) = x.inputs
        expanded_shape = (1,) * (x.rank - operand.rank) + operand.shape
        if isinstance(x.op, Reshape) and x.shape != expanded_shape:
            break
        x = operand
    return x


def _analyze_condition(condition: Node) -> _Mask:
    """Divide the conjuncts of `condition` into bounds on the key index, and the others."""
    query_count, key_count = build.expand_to_rank(condition, 4).shape[2:]
    conditions = []
    key_starts = []
    key_ends = []
    for conjunct in dict.fromkeys(_list_conjuncts(condition, _MAX_SEARCH_DEPTH)):
        margin = match_margin(conjunct)
        coefficients = margin.coefficients if margin else None
        if (margin and margin.is_nonnegative) or _is_all_true(conjunct):
            continue
        if margin and coefficients == {_QUERY_AXIS: 1, _KEY_AXIS: -1}:
            window = KeyWindow(after=0)
            key_ends.append(window.build_range(query_count, key_count, margin.offset)[1])
        elif margin and coefficients == {_QUERY_AXIS: -1, _KEY_AXIS: 1}:
            window = KeyWindow(before=0)
            key_starts.append(window.build_range(query_count, key_count, -margin.offset)[0])
        elif isinstance(conjunct, Constant) and (runs := _find_runs(conjunct.value, key_count)):
            key_starts.append(Constant(runs[0]))
            key_ends.append(Constant(runs[1]))
        else:
            conditions.append(conjunct)
    parts = (And(), conditions), (Max(), key_starts), (Min(), key_ends)
    return _Mask(*(reduce(op, nodes) if nodes else None for op, nodes in parts))


def _is_all_true(condition: Node) -> bool:
    return isinstance(condition, Constant) and bool(condition.value.all())


def _list_conjuncts(condition: Node, max_depth: int) -> Iterator[Node]:
    condition = _remove_expansion(condition)
    if max_depth and isinstance(condition.op, And):
        for operand in condition.inputs:
            yield from _list_conjuncts(operand, max_depth - 1)
    else:
        yield condition


def _find_runs(mask: Array, key_count: Dim) -> tuple[Array, Array] | None:
    """Return the starts and ends of the rows' true values, if each row has one nonempty run."""
    if mask.ndim < 2 or mask.shape[-1] != key_count or math.prod(mask.shape[:-2]) != 1:
        return None
    rows = mask.reshape(1, 1, *mask.shape[-2:])
    starts = rows.argmax(3, keepdims=True)
    ends = rows.shape[3] - rows[..., ::-1].argmax(3, keepdims=True)
    if not np.array_equal(rows.sum(3, keepdims=True), ends - starts):
        return None
    return starts.astype(INT64), ends.astype(INT64)
