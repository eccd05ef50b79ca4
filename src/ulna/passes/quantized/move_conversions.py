"""Moves `Quantize` and `Dequantize` across ops that only select values, which then use integers."""

from typing import Final

import numpy as np

from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import Rule, UseCounts
from ulna.ir.types import Array
from ulna.ops.activation import Clip
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ulna.ops.pooling import MaxPool
from ulna.ops.quantization import Dequantize, Quantize
from ulna.ops.reduction import ArgExtreme, Reduce
from ulna.ops.resize import Resize
from ulna.passes.quantized.patterns import match_per_tensor_dequantize


def remove_dequantize_quantize_pair(node: Node, uses: UseCounts) -> Node | None:
    """quantize(dequantize(x))  ->  x, where both have the same parameters."""
    match node:
        case Node(Quantize(low, high), [dequantized, Constant(scale), Constant(zero_point)]):
            match match_per_tensor_dequantize(dequantized):
                case (x, input_scale, input_zero_point) if (
                    x.type == node.type and x.dtype.itemsize < 4
                ):
                    if np.all(scale == input_scale) and np.all(zero_point == input_zero_point):
                        return x if node.op == Quantize.for_dtype(x.dtype) else Clip(low, high)(x)
    return None


def fold_clip_into_quantize(node: Node, uses: UseCounts) -> Node | None:
    """quantize(clip(x))  ->  quantize(x), with a narrower range."""
    match node:
        case Node(
            Quantize() as op, [Node(Clip(low, high), [x]), Constant(scale), Constant(zero_point)]
        ):
            if scale.size == zero_point.size == 1 and low <= high and scale.item() > 0:
                with np.errstate(all="ignore"):
                    bounds = op.evaluate(
                        np.array([low, high], x.dtype), scale.ravel(), zero_point.ravel()
                    )
                return Quantize(*bounds.tolist())(x, *node.inputs[1:])
    return None


def sink_dequantize(node: Node, uses: UseCounts) -> Node | None:
    """op(dequantize(x))  ->  dequantize(op(x)), for an op that only selects elements."""
    parameters = match_per_tensor_dequantize(node.inputs[0]) if node.inputs else None
    if parameters is None:
        return None
    x, scale, zero_point = parameters
    other_operands = node.inputs[1:]
    match node:
        case Node(ArgExtreme()):
            return node.op(x)
        case Node(Pad(), [_, Constant(fill)]) if fill == 0:
            other_operands = (Constant(zero_point),)
        case Node(Concat(), operands):
            matches = [
                tensor for operand in operands if (tensor := match_per_tensor_dequantize(operand))
            ]
            has_equal_parameters = all(
                (tensor.scale, tensor.zero_point) == (scale, zero_point)
                and tensor.zero_point.dtype == zero_point.dtype
                for tensor in matches
            )
            if len(matches) < len(operands) or not has_equal_parameters:
                return None
            other_operands = tuple(tensor.values for tensor in matches[1:])
        case _ if not _is_selection_op(node):
            return None
    return Dequantize()(node.op(x, *other_operands), Constant(scale), Constant(zero_point))


def hoist_quantize_above_concat(node: Node, uses: UseCounts) -> Node | None:
    """quantize(concat(a, b))  ->  concat(quantize(a), quantize(b)), where each may cancel.

    Reshapes and transposes between the two ops are crossed one at a time.
    """
    match node:
        case Node(Quantize(), [producer, Constant(scale), Constant(zero_point)]):
            if scale.size != 1 or zero_point.size != 1 or producer.shape != node.shape:
                return None
        case _:
            return None
    parameters = Constant(scale.reshape(())), Constant(zero_point.reshape(()))
    source = producer
    while isinstance(source.op, Reshape | Transpose) and not uses.is_shared(source):
        source = source.inputs[0]
    if not isinstance(source.op, Concat) or uses.is_shared(source):
        return None
    return producer.op(*(node.op(operand, *parameters) for operand in producer.inputs))


def fold_movement_into_quantized_weights(node: Node, uses: UseCounts) -> Node | None:
    """transpose(dequantize(w))  ->  dequantize(transpose(w)), with scales along any axis."""
    match node:
        case Node(
            Transpose() | Reshape() as op,
            [
                Node(
                    Dequantize(), [Constant(weights), Constant(scale), Constant(zero_point)]
                ) as dequantized
            ],
        ):
            if op.get_dynamic_dims() or weights.shape != dequantized.shape:
                return None
            parameters = (
                _collapse_constant_axes(op.evaluate(np.broadcast_to(parameter, weights.shape)))
                for parameter in (scale, zero_point)
            )
            return Dequantize()(Constant(op.evaluate(weights)), *map(Constant, parameters))
    return None


def _is_selection_op(node: Node) -> bool:
    """Return whether each element of the result is an element of the first operand."""
    match node.op:
        case Reshape() | Transpose() | Slice() | Broadcast() | Gather() | MaxPool():
            return True
        case Reduce("max" | "min", _) | Resize(_, _, "nearest"):
            return True
    return False


def _collapse_constant_axes(values: Array) -> Array:
    """Shrink to size 1 each axis along which `values` does not vary."""
    for axis in range(values.ndim):
        first_slice = values[*(slice(None),) * axis, :1]
        if not values.strides[axis] or np.all(values == first_slice):
            values = first_slice
    return values


RULES: Final[tuple[Rule, ...]] = (
    remove_dequantize_quantize_pair,
    fold_clip_into_quantize,
    sink_dequantize,
    hoist_quantize_above_concat,
    fold_movement_into_quantized_weights,
)
