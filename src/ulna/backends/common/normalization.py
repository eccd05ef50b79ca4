"""Fuses the arithmetic of a layer or an RMS normalization into `Normalize`.

The importers' decompositions and the subgraphs that exporters write are matched alike. Reshapes
between the statistics are ignored: only the shape in which a statistic is broadcast matters.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from ulna.ir.dims import Shape, multiply_dims
from ulna.ir.nodes import Node, Op
from ulna.ir.patterns import match_scalar_constant
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import FLOAT32, FLOAT64, Array, TensorType
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add, Div, Function, Max, Mul, Neg, Sub
from ulna.ops.movement import Broadcast, Reshape
from ulna.ops.reduction import Reduce

_MIN_EPSILON: Final = 2.0**-100
"""With a smaller epsilon, the result may depend on denormals, which the kernel flushes."""


@dataclass(frozen=True)
class Normalize(Op):
    """Divide by the root mean square along the last axis, after centering if `subtracts_mean`."""

    epsilon: float
    subtracts_mean: bool

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        centered = x.astype(FLOAT64)
        if self.subtracts_mean:
            centered -= centered.mean(-1, keepdims=True)
        mean_square = np.square(centered).mean(-1, keepdims=True)
        return np.asarray(centered / np.sqrt(mean_square + self.epsilon), x.dtype)


class _Statistic(NamedTuple):
    """A reduction of `x` to `shape`, which has the rank of `x`."""

    x: Node
    shape: Shape


class _Deviation(NamedTuple):
    """The root mean square or the standard deviation by which `op` divides `statistic.x`."""

    statistic: _Statistic
    op: Normalize


def fuse_normalization(node: Node, uses: UseCounts) -> Node | None:
    """(x - mean(x)) / sqrt(variance(x) + epsilon)  ->  Normalize(x), and likewise for RMS."""
    if node.dtype != FLOAT32:
        return None
    match node:
        case Node(Div(), [dividend, divisor]):
            deviation = _match_deviation(_skip_broadcast(divisor))
            return _build_normalization(dividend, divisor, deviation)
        case Node(Mul(), [left, right]):
            return _fuse_product(left, right) or _fuse_product(right, left)
    return None


def fuse_distributed_normalization(node: Node, uses: UseCounts) -> Node | None:
    """x * k + (shift - mean(x) * k)  ->  Normalize(x) * scale + shift, as TensorFlow writes it."""
    if node.dtype != FLOAT32:
        return None
    for product, offset in _permute_operands(node, Add):
        for x, factor in _permute_operands(product, Mul):
            for mean, shift in _match_offset(offset, factor):
                if mean.shape == x.shape:
                    continue
                if normalized := _fuse_product(Sub()(x, mean), factor):
                    return Add()(normalized, shift) if shift else normalized
    return None


def _match_offset(node: Node, factor: Node) -> Iterator[tuple[Node, Node | None]]:
    """Yield `mean` and `shift` if `node` is `shift - mean * factor` or `-mean * factor`."""
    if isinstance(node.op, Sub):
        shift, product = node.inputs
        for mean, other in _permute_operands(product, Mul):
            if other is factor:
                yield mean, shift
    for negated, other in _permute_operands(node, Mul):
        if other is factor and isinstance(negated.op, Neg):
            yield negated.inputs[0], None


def _fuse_product(dividend: Node, factor: Node) -> Node | None:
    """Fuse `dividend * factor`, where `factor` is an inverse deviation, possibly times a scale."""
    if normalized := _build_normalization(dividend, factor, _match_inverse_deviation(factor)):
        return normalized
    for inverse, scale in _permute_operands(factor, Mul):
        if normalized := _build_normalization(dividend, inverse, _match_inverse_deviation(inverse)):
            return Mul()(normalized, scale)
    return None


def _build_normalization(
    dividend: Node, broadcast_operand: Node, deviation: _Deviation | None
) -> Node | None:
    """Return `dividend / deviation` as a `Normalize`, if the deviation is that of the dividend."""
    if deviation is None:
        return None
    statistic, op = deviation
    x, shape = statistic
    is_normalized = _match_centered(dividend) == statistic if op.subtracts_mean else dividend is x
    if not is_normalized or not _has_statistic_shape(broadcast_operand, statistic):
        return None
    reduced_axes = [axis for axis in range(x.rank) if shape[axis] != x.shape[axis]]
    if not reduced_axes or multiply_dims(shape[reduced_axes[0] :]) != 1:
        return None
    first_axis = reduced_axes[0]
    rows = build.reshape(x, *x.shape[:first_axis], multiply_dims(x.shape[first_axis:]))
    return build.reshape(op(rows), *x.shape)


def _match_inverse_deviation(node: Node) -> _Deviation | None:
    match _skip_reshapes(_skip_broadcast(node)):
        case Node(Function("reciprocal"), [deviation]):
            return _match_deviation(deviation)
        case Node(Div(), [dividend, deviation]) if match_scalar_constant(dividend) == 1:
            return _match_deviation(deviation)
    return None


def _match_deviation(node: Node) -> _Deviation | None:
    root = _skip_reshapes(node)
    return _match_radicand(root.inputs[0]) if root.op == Function("sqrt") else None


def _match_radicand(node: Node) -> _Deviation | None:
    """Match `variance + epsilon` or `mean_square + epsilon`."""
    for moment, addend in _permute_operands(_skip_reshapes(node), Add):
        epsilon = match_scalar_constant(addend) or 0
        if epsilon >= _MIN_EPSILON:
            if variance := _match_variance(moment):
                return _Deviation(variance, Normalize(epsilon, subtracts_mean=True))
            if mean_square := _match_mean_square(moment):
                return _Deviation(mean_square, Normalize(epsilon, subtracts_mean=False))
    return None


def _match_variance(node: Node) -> _Statistic | None:
    """Match `mean((x - mean(x)) ** 2)`, or `mean(x ** 2) - mean(x) ** 2` clamped to zero or not."""
    match _skip_reshapes(node):
        case Node(op, [operand]) if op == RELU:
            return _match_variance(operand)
        case Node(Max(), [operand, zero]) if match_scalar_constant(zero) == 0:
            return _match_variance(operand)
        case Node(Max(), [zero, operand]) if match_scalar_constant(zero) == 0:
            return _match_variance(operand)
        case Node(Sub(), [mean_square, Node(Mul(), [mean, other])]) if mean is other:
            statistic = _match_mean(mean)
            return statistic if statistic == _match_mean_square(mean_square) else None
    if statistic := _match_mean_square(node):
        centered = _match_centered(statistic.x)
        return centered if centered and centered.shape == statistic.shape else None
    return None


def _match_centered(node: Node) -> _Statistic | None:
    """Match `x - mean(x)`."""
    match node:
        case Node(Sub(), [x, mean]):
            statistic = _match_mean(_skip_broadcast(mean))
            if statistic and statistic.x is x and _has_statistic_shape(mean, statistic):
                return statistic
    return None


def _match_mean_square(node: Node) -> _Statistic | None:
    match _match_mean(node):
        case _Statistic(Node(Mul(), [x, other]), shape) if x is other:
            return _Statistic(x, shape)
    return None


def _match_mean(node: Node) -> _Statistic | None:
    """Match a mean, or a sum that is scaled by the inverse of its number of terms."""
    node = _skip_reshapes(node)
    if isinstance(node.op, Reduce) and node.op.kind == "mean":
        return _Statistic(node.inputs[0], node.shape)
    scaled_sums = [(x, match_scalar_constant(factor)) for x, factor in _permute_operands(node, Mul)]
    if isinstance(node.op, Div) and (divisor := match_scalar_constant(node.inputs[1])):
        scaled_sums.append((node.inputs[0], 1 / divisor))
    for operand, factor in scaled_sums:
        match _skip_reshapes(operand):
            case Node(Reduce("sum", axes), [x]) as reduction if factor:
                count = multiply_dims(x.shape[axis] for axis in axes)
                if isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=1e-7):
                    return _Statistic(x, reduction.shape)
    return None


def _has_statistic_shape(node: Node, statistic: _Statistic) -> bool:
    """Whether broadcasting `node` against `statistic.x` gives each row its own statistic."""
    shape = _skip_broadcast(node).shape
    padded_shape = (1,) * (statistic.x.rank - len(shape)) + shape
    return padded_shape == statistic.shape and node.shape in (shape, statistic.x.shape)


def _permute_operands(node: Node, op_type: type[Add | Mul]) -> list[tuple[Node, ...]]:
    """Return the operands of a commutative `op_type` in both orders, or nothing for another op."""
    return [node.inputs, node.inputs[::-1]] if isinstance(node.op, op_type) else []


def _skip_reshapes(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


def _skip_broadcast(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, Broadcast) else node
