"""Evaluates, at compile time, the nodes that depend only on constants and dimensions."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np

from ulna.ir.dims import (
    Dim,
    Expr,
    OpCall,
    Scalar,
    is_static,
    maximum,
    minimum,
    multiply_dims,
    require_static,
)
from ulna.ir.graph import sort_topologically
from ulna.ir.guards import NotStaticError, specialize_condition, specialize_dim
from ulna.ir.nodes import Constant, Input, Node
from ulna.ir.types import INT32, INT64, Array, DType
from ulna.ops.dim_arithmetic import apply_op, divide_toward_zero
from ulna.ops.elementwise import (
    Add,
    Cast,
    Compare,
    Div,
    Elementwise,
    FloorDiv,
    Function,
    Max,
    Min,
    Mul,
    Neg,
    Sub,
    Where,
)
from ulna.ops.generators import DimValues
from ulna.ops.indexing import Gather
from ulna.ops.math import NUMPY
from ulna.ops.movement import Movement, Pad
from ulna.ops.reduction import Reduce, get_sum_dtype

_MAX_EXPRESSION_LENGTH: Final = 20_000
"""In characters. An expression that reuses its operands can double in length at each op."""
_MAX_SYMBOLIC_ELEMENTS: Final = 64
"""A larger tensor is data and not a shape, so it gets no `OpCall` for each element."""


class ConstantFolder:
    """Evaluates nodes that depend only on constants and dimensions, and caches the results.

    An element that depends on a dynamic dimension is an `Expr` or an `OpCall` in an object array.
    An op with no symbolic form specializes its operands, so each value is compiled separately.
    """

    def __init__(self) -> None:
        self._values: dict[Node, Any] = {}
        self._is_foldable_cache: dict[Node, bool] = {}

    def bind_symbol(self, node: Input, value: Expr) -> None:
        """Treat a one-element input as the symbol `value`."""
        self._values[node] = np.full((1,) * node.rank, value, object)
        self._is_foldable_cache[node] = True

    def is_foldable(self, node: Node) -> bool:
        """Return whether `node` is independent of the input data."""
        for dependency in sort_topologically([node], skip=self._is_foldable_cache.__contains__):
            are_operands_foldable = all(
                self._is_foldable_cache[operand] for operand in dependency.inputs
            )
            self._is_foldable_cache[dependency] = (
                are_operands_foldable
                and dependency.op.foldable
                and not isinstance(dependency, Input)
            )
        return self._is_foldable_cache[node]

    def fold_to_array(self, node: Node) -> Array:
        """Return the value of `node`, and specialize each dynamic dimension that it contains."""
        value: Array = _specialize_array(self._compute_value(node), node)
        return value

    def fold_to_dims(self, node: Node) -> list[Dim]:
        """Return the elements of an integer tensor in order. Dynamic dimensions stay symbolic."""
        dims: list[Dim] = []
        for item in self.get_scalars(node):
            dim = apply_op(Cast(INT64), [item], [node.dtype]) if isinstance(item, OpCall) else item
            assert not isinstance(dim, OpCall)
            dims.append(dim if isinstance(dim, Expr) else int(dim))
        return dims

    def get_scalars(self, node: Node) -> list[Scalar]:
        """Return the elements of a tensor in order, without specializing a dynamic dimension."""
        return list(np.asarray(self._compute_value(node)).ravel().tolist())

    def _compute_value(self, node: Node) -> Any:
        if not self.is_foldable(node):
            raise NotStaticError(
                f"an operand must be a constant, but is computed at run time: {node.type}"
            )
        for dependency in sort_topologically([node], skip=self._values.__contains__):
            self._values[dependency] = _evaluate_node(
                dependency, [self._values[x] for x in dependency.inputs]
            )
        return self._values[node]


def _evaluate_node(node: Node, operands: list[Any]) -> Any:
    if isinstance(node, Constant):
        return node.value
    if isinstance(node.op, DimValues) or any(map(_is_symbolic, operands)):
        result = _evaluate_symbolically(node, operands) if is_static(node.shape) else None
        if result is not None:
            objects = np.asarray(result, object)
            return objects if _is_symbolic(objects) else objects.astype(node.dtype)
    with np.errstate(all="ignore"):  # NaN and infinity are valid results.
        return node.op.resolve_dims(specialize_dim).evaluate(
            *map(_specialize_array, operands, node.inputs, strict=True)
        )


def _evaluate_symbolically(node: Node, operands: list[Array]) -> Any:
    """Evaluate `node` on arrays of symbolic scalars. Return `None` if it has no symbolic form."""
    objects = [np.asarray(operand).astype(object) for operand in operands]
    match node.op:
        case DimValues(values):
            return values
        case Gather() if not _is_symbolic(operands[1]):
            return node.op.evaluate(*operands)
        case Movement() if not isinstance(node.op, Gather | Pad):
            return node.op.evaluate(*objects)
        case Where() if not _is_symbolic(operands[0]):
            return np.where(operands[0], objects[1], objects[2])
    if any(len(str(item)) > _MAX_EXPRESSION_LENGTH for x in objects for item in x.flat):
        return None
    if all(operand.dtype in (INT32, INT64) for operand in node.inputs):
        if (result := _evaluate_as_polynomials(node, objects)) is not None:
            return result
    return _build_op_calls(node, objects)


def _evaluate_as_polynomials(node: Node, operands: list[Array]) -> Any:
    """Return the result as polynomials, or `None` if the op has no polynomial form."""

    def map_elements(function: Callable[..., object]) -> Any:
        return np.frompyfunc(function, len(operands), 1)(*operands)

    match node.op:
        case Cast(dtype) if dtype in (INT32, INT64):
            return operands[0]
        case Add() | Sub() | Mul() | Neg() as op:
            return op.formula(NUMPY, *operands)
        case Div() if 0 not in operands[1]:
            return map_elements(divide_toward_zero)
        case FloorDiv() if 0 not in operands[1]:
            return operands[0] // operands[1]
        case Function("remainder") if 0 not in operands[1]:
            return operands[0] % operands[1]
        case Max() | Min():
            return map_elements(maximum if isinstance(node.op, Max) else minimum)
        case Compare(relation):
            return map_elements(lambda left, right: _specialize_comparison(left, relation, right))
        case Reduce("prod", _) if node.type.size == 1:
            return np.full((1,) * node.rank, multiply_dims(operands[0].flat), object)
    return None


def _build_op_calls(node: Node, operands: list[Array]) -> Any:
    """Return the result as an `OpCall` for each element, or `None` if it has no such form."""
    dtypes = [operand.dtype for operand in node.inputs]
    element_counts = require_static([node.type.size, *(operand.size for operand in operands)])
    if node.dtype.hasobject or max(element_counts) > _MAX_SYMBOLIC_ELEMENTS:
        return None
    match node.op:
        case Elementwise() as op:
            apply = np.frompyfunc(lambda *items: apply_op(op, items, dtypes), len(operands), 1)
            return apply(*operands)
        case Reduce(reduction, axes) if reduction != "mean":
            return _reduce_symbolically(reduction, axes, operands[0], node.dtype)
    return None


def _reduce_symbolically(reduction: str, axes: tuple[int, ...], values: Array, dtype: DType) -> Any:
    """Mirror `Reduce.evaluate`, which accumulates sums in `get_sum_dtype(dtype)`."""
    op = {"sum": Add(), "prod": Mul(), "max": Max(), "min": Min()}[reduction]
    accumulator_dtype = get_sum_dtype(dtype) if reduction == "sum" else dtype

    def cast(items: Array, source: DType, target: DType) -> Any:
        convert = np.frompyfunc(lambda item: apply_op(Cast(target), [item], [source]), 1, 1)
        return items if source == target else convert(items)

    combine = np.frompyfunc(lambda *pair: apply_op(op, pair, [accumulator_dtype] * 2), 2, 1)
    result = cast(values, dtype, accumulator_dtype)
    for axis in reversed(axes):
        result = combine.reduce(result, axis, keepdims=True)
    return cast(result, accumulator_dtype, dtype)


def _specialize_comparison(left: Dim, relation: str, right: Dim) -> bool:
    """Evaluate a comparison on the example bindings, and guard on its result."""
    if relation in ("==", "!="):
        return specialize_condition(left, "==", right) == (relation == "==")
    if relation in (">=", "<"):
        return specialize_condition(left, ">=", right) == (relation == ">=")
    return specialize_condition(right, ">=", left) == (relation == "<=")


def _is_symbolic(value: Any) -> bool:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object
    return is_object_array and any(isinstance(item, Expr | OpCall) for item in value.flat)


def _specialize_array(value: Any, node: Node) -> Any:
    if not _is_symbolic(value):
        return value
    scalars = [_specialize_scalar(item) for item in value.flat]
    return np.array(scalars, node.dtype).reshape(value.shape)


def _specialize_scalar(item: Scalar) -> int | float:
    if isinstance(item, OpCall):
        return item.evaluate(specialize_dim)
    return specialize_dim(item) if isinstance(item, Expr) else item
