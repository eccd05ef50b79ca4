"""Converts NCHW graphs to the channels-last layout.

Importers wrap each NCHW layer in a pair of transposes. These rules move transposes toward the
outputs, until each cancels with that of the next layer or folds into a dense layer's weights.
"""

import dataclasses
from typing import Final

from ulna.ir.dims import is_static, multiply_dims, require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import MatchFailure, Rule, UseCounts
from ulna.ops import build
from ulna.ops.dynamic_broadcast import DynamicBroadcast
from ulna.ops.elementwise import Elementwise
from ulna.ops.indexing import Gather
from ulna.ops.linear import Dense
from ulna.ops.movement import Concat, Pad, Reshape, Slice, Transpose, match_reshape_axes
from ulna.ops.quantization import Dequantize
from ulna.ops.reduction import ArgExtreme, Reduce, Softmax
from ulna.ops.resize import Resize
from ulna.ops.weight_layout import reorder_features

_NHWC_TO_NCHW: Final = Transpose((0, 3, 1, 2))


def sink_transpose_through_elementwise(node: Node, uses: UseCounts) -> Node | MatchFailure | None:
    """op(transpose(x), y)  ->  transpose(op(x, inverse_transpose(y))), and likewise for concat."""
    if not isinstance(node.op, Elementwise | Concat):
        return None
    transposes = [x.op for x in node.inputs if isinstance(x.op, Transpose) and x.rank == node.rank]
    if not transposes or all(map(_is_weight, node.inputs)):
        return None
    transpose = transposes[0]
    operands = [build.expand_to_rank(x, node.rank) for x in node.inputs]
    needs_new_transpose = not all(
        x.op == transpose or _is_weight(x) or transpose.inverse.preserves_element_order(x.shape)
        for x in operands
    )
    operand_transposes = {x.op for x in node.inputs if isinstance(x.op, Transpose)}
    if needs_new_transpose and operand_transposes != {_NHWC_TO_NCHW}:
        return MatchFailure("the operands are in different layouts")
    op = Concat(transpose.order[node.op.axis]) if isinstance(node.op, Concat) else node.op
    return transpose(op(*(_apply_inverse_transpose(x, transpose) for x in operands)))


def sink_transpose_through_dynamic_broadcast(node: Node, uses: UseCounts) -> Node | None:
    """op(transpose(x), transpose(y))  ->  transpose(op(x, y)), for a `DynamicBroadcast`."""
    match node:
        case Node(DynamicBroadcast(op), [Node(Transpose() as transpose), *_]):
            if all(operand.op == transpose for operand in node.inputs):
                sunk_op = DynamicBroadcast(op, transpose.inverse.infer(node.type))
                return transpose(sunk_op(*(operand.inputs[0] for operand in node.inputs)))
    return None


def sink_transpose_through_axis_op(node: Node, uses: UseCounts) -> Node | None:
    """op(transpose(x))  ->  transpose(op(x)), with the op's axes permuted."""
    match node:
        case Node(op, [Node(Transpose(order) as transpose, [x]), *other_operands]):
            pass
        case _:
            return None
    match op:
        case Slice() | Resize() | Softmax() | ArgExtreme() | Gather() if node.rank == x.rank:
            op = dataclasses.replace(op, axis=order[op.axis])
        case Reduce(reduction, axes):
            op = Reduce(reduction, tuple(sorted(order[axis] for axis in axes)))
        case Pad(pads, mode):
            op = Pad(tuple(pads[axis] for axis in transpose.inverse.order), mode)
        case _:
            return None
    return transpose(op(x, *other_operands))


def sink_transpose_through_reshape(node: Node, uses: UseCounts) -> Node | None:
    """reshape(transpose(x))  ->  transpose(reshape(x)), if the merged axes are adjacent in x.

    If they are not, as in a pixel shuffle or a channel shuffle, a smaller transpose remains before
    the reshape, provided that the reshape's result is then channels-last.
    """
    match node:
        case Node(Reshape(shape), [Node(Transpose(order), [x]) as transposed]):
            axis_groups = match_reshape_axes(transposed.shape, shape)
        case _:
            return None
    if axis_groups is None:
        return None
    axis_groups.sort(key=lambda group: min(order[axis] for axis in group[0]))
    source_axes = [order[axis] for sources, _ in axis_groups for axis in sources]
    target_axes = [axis for _, targets in axis_groups for axis in targets]
    channels_last_order = [0, 2, 3, 1]
    is_channels_last = node.rank == 4 and target_axes == [
        axis for axis in channels_last_order if axis in target_axes
    ]
    if source_axes != sorted(source_axes):
        if not is_channels_last or target_axes == sorted(target_axes):
            return None
        x = build.transpose(x, *_insert_unit_axes(source_axes, x.rank))
    layout = channels_last_order if is_channels_last else _insert_unit_axes(target_axes, node.rank)
    reshaped = build.reshape(x, *(shape[axis] for axis in layout))
    return build.transpose(reshaped, *Transpose(tuple(layout)).inverse.order)


def fold_transpose_into_dense(node: Node, uses: UseCounts) -> Node | None:
    """dense(flatten(transpose(x)), w)  ->  dense(flatten(x), w with permuted columns)."""
    match node:
        case Node(
            Dense(),
            [
                Node(Reshape(), [Node(Transpose(order), [x]) as transposed]) as flattened,
                Constant(weights),
                bias,
            ],
        ):
            pass
        case _:
            return None
    for batch_rank in range(x.rank):
        feature_shape = transposed.shape[batch_rank:]
        if order[:batch_rank] != tuple(range(batch_rank)):
            return None
        if is_static(feature_shape) and multiply_dims(feature_shape) == flattened.shape[-1]:
            feature_transpose = Transpose(tuple(axis - batch_rank for axis in order[batch_rank:]))
            reordered_weights = reorder_features(
                weights, require_static(feature_shape), feature_transpose.inverse
            )
            return node.op(flattened.op(x), Constant(reordered_weights), bias)
    return None


def _apply_inverse_transpose(x: Node, transpose: Transpose) -> Node:
    """Return `transpose.inverse(x)`, in a form that other rules can fold or cancel."""
    inverse = transpose.inverse
    if isinstance(x.op, Dequantize) and _is_weight(x):
        return x.op(*(inverse(build.expand_to_rank(operand, x.rank)) for operand in x.inputs))
    if x.op != transpose and inverse.preserves_element_order(x.shape):
        return build.reshape(x, *(x.shape[axis] for axis in inverse.order))
    return inverse(x)


def _is_weight(x: Node) -> bool:
    """Return whether `x` is a constant, possibly dequantized, reshaped or transposed."""
    while isinstance(x.op, Dequantize | Reshape | Transpose):
        x = x.inputs[0]
    return isinstance(x, Constant)


def _insert_unit_axes(axes: list[int], rank: int) -> list[int]:
    """Complete a permutation that omits the axes of size 1. Those axes keep their index."""
    remaining_axes = iter(axes)
    return [next(remaining_axes) if axis in axes else axis for axis in range(rank)]


RULES: Final[tuple[Rule, ...]] = (
    sink_transpose_through_elementwise,
    sink_transpose_through_dynamic_broadcast,
    sink_transpose_through_axis_op,
    sink_transpose_through_reshape,
    fold_transpose_into_dense,
)
