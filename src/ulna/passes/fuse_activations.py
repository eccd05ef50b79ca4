"""Fuses the arithmetic that exporters emit for an activation function into one op."""

import math
from collections.abc import Iterator
from typing import Final

from numpy.polynomial import Polynomial

from ulna.ir.nodes import Node
from ulna.ir.patterns import match_scalar_constant
from ulna.ir.rewrite import Rule, UseCounts
from ulna.ir.types import FLOAT32
from ulna.ops.activation import RELU6, Clip, Gelu, HardSigmoid, HardSwish, Sigmoid, Silu
from ulna.ops.elementwise import Add, Div, Function, Mul

_GELU_TANH_COEFFICIENTS: Final = (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi))


def fuse_gated_activation(node: Node, uses: UseCounts) -> Node | None:
    """x * gate(x) * constant  ->  silu, hard_swish or gelu, with the factors in any order."""
    if not isinstance(node.op, Mul | Div) or node.dtype != FLOAT32:
        return None
    scale, factors = _split_product(node, max_depth=3)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        if x.shape != node.shape:
            continue
        if scale == 1 and gate.op == Sigmoid() and gate.inputs == (x,):
            return Silu()(x)
        if _is_close(scale, 1) and _is_hard_sigmoid(gate, x):
            return HardSwish()(x)
        if (
            _is_close(scale, 1 / 6)
            and gate.op == RELU6
            and x in _match_add_constant(gate.inputs[0], 3)
        ):
            return HardSwish()(x)
        if _is_close(scale, 0.5):
            for function in _match_add_constant(gate, 1):
                if _is_erf(function, x) or _is_tanh(function, x):
                    return Gelu(approximate=function.op == Function("tanh"))(x)
    return None


def merge_clips(node: Node, uses: UseCounts) -> Node | None:
    """clip(clip(x))  ->  clip(x), where the ranges overlap."""
    match node:
        case Node(Clip() as outer, [Node(Clip() as inner, [x])]):
            low = max(outer.low, inner.low)
            high = min(outer.high, inner.high)
            return Clip(low, high)(x) if low <= high else None
    return None


def _split_product(node: Node, max_depth: int) -> tuple[float, list[Node]]:
    """Return the constant coefficient and the other factors of a product, to `max_depth` levels.

    Within a product of two tensors, only a coefficient of GELU or hard swish is extracted.
    """
    match node:
        case Node(Mul(), [left, right]) if max_depth:
            for x, other in (left, right), (right, left):
                if (constant := match_scalar_constant(other)) is not None:
                    scale, factors = _split_product(x, max_depth - 1)
                    return scale * constant, factors
            for x, other in (left, right), (right, left):
                scale, factors = _split_product(x, min(max_depth - 1, 1))
                if len(factors) == 1 and any(
                    _is_close(scale, expected) for expected in (0.5, 1 / 6)
                ):
                    return scale, [*factors, other]
            return 1, [left, right]
        case Node(Div(), [x, divisor]) if max_depth and (
            constant := match_scalar_constant(divisor)
        ):
            scale, factors = _split_product(x, max_depth - 1)
            return scale / constant, factors
    return 1, [node]


def _match_add_constant(node: Node, constant: float) -> Iterator[Node]:
    """Yield `x` if `node` is `x + constant`."""
    if isinstance(node.op, Add):
        for x, other in (node.inputs, node.inputs[::-1]):
            if match_scalar_constant(other) == constant:
                yield x


def _is_hard_sigmoid(gate: Node, x: Node) -> bool:
    """Return whether `gate` is `clip(x / 6 + 0.5, 0, 1)`."""
    match gate:
        case Node(HardSigmoid(slope, 0.5), [operand]):
            return operand is x and _is_close(slope, 1 / 6)
    return False


def _is_erf(erf: Node, x: Node) -> bool:
    """Return whether `erf` is `erf(x / sqrt(2))`."""
    if erf.op != Function("erf"):
        return False
    scale, factors = _split_product(erf.inputs[0], max_depth=1)
    return factors == [x] and _is_close(scale, math.sqrt(0.5))


def _is_tanh(tanh: Node, x: Node) -> bool:
    """Return whether `tanh` is `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))`, in any form."""
    if tanh.op != Function("tanh"):
        return False
    polynomial = _match_polynomial(tanh.inputs[0], x, max_depth=6)
    if polynomial is None or polynomial.degree() != 3:
        return False
    return all(map(_is_close, polynomial.coef, _GELU_TANH_COEFFICIENTS, strict=True))


def _match_polynomial(node: Node, x: Node, max_depth: int) -> Polynomial | None:
    """Return `node` as a polynomial in `x`, if it consists of sums and products."""
    if node is x:
        return Polynomial([0, 1])
    if (constant := match_scalar_constant(node)) is not None:
        return Polynomial([constant])
    if not isinstance(node.op, Add | Mul) or max_depth == 0:
        return None
    left, right = (_match_polynomial(operand, x, max_depth - 1) for operand in node.inputs)
    if left is None or right is None:
        return None
    return left + right if isinstance(node.op, Add) else left * right


def _is_close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=1e-5)


RULES: Final[tuple[Rule, ...]] = (fuse_gated_activation, merge_clips)
