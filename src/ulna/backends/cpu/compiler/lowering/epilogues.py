"""Moves elementwise ops above data movement, into the epilogue of the GEMM that feeds them."""

from collections.abc import Sequence
from typing import Final

from ulna.backends.common.lowering import fold_constant
from ulna.ir.dims import Dim
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ops import build
from ulna.ops.elementwise import Elementwise
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, Dense
from ulna.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose

_MOVEMENT_OPS: Final = (Reshape, Transpose, Slice, Concat)
_MAX_SEARCH_DEPTH: Final = 10


def hoist_into_epilogue(node: Node, uses: UseCounts) -> Node | None:
    """relu(reshape(conv(x)))  ->  reshape(relu(conv(x))), so that `relu` fuses with `conv`.

    Further operands must be scalar constants, or any constants above a concatenation of channels.
    """
    if not isinstance(node.op, Elementwise):
        return None
    movement, *parameters = node.inputs
    if not isinstance(movement.op, _MOVEMENT_OPS) or movement.shape != node.shape:
        return None
    is_channel_concat = movement.op == Concat(node.rank - 1)
    for parameter in parameters:
        if not isinstance(parameter, Constant) or (parameter.rank > 0 and not is_channel_concat):
            return None
    if not _is_exclusive_gemm_result(movement, uses, _MAX_SEARCH_DEPTH):
        return None
    split_parameters = [_split_parameter(parameter, movement.inputs) for parameter in parameters]
    return movement.op(*map(node.op, movement.inputs, *split_parameters, strict=True))


def hoist_above_reshape(node: Node, uses: UseCounts) -> Node | None:
    """add(reshape(conv(x)), y)  ->  reshape(add(conv(x), reshape(y))), so that `add` is fused.

    Such a reshape follows a 1-D convolution, and a dense layer or an embedding with flattened rows.
    """
    if not isinstance(node.op, Elementwise):
        return None
    for reshape in node.inputs:
        if not isinstance(reshape.op, Reshape) or reshape.shape != node.shape:
            continue
        (source,) = reshape.inputs
        if uses.is_shared(reshape) or not _has_open_epilogue(source, uses, _MAX_SEARCH_DEPTH):
            continue
        operands = [_undo_reshape(operand, reshape) for operand in node.inputs]
        if all(operands):
            return reshape.op(node.op(*filter(None, operands)))
    return None


def _has_open_epilogue(node: Node, uses: UseCounts, max_depth: int) -> bool:
    """Whether `node` has one use, and is a GEMM or a gather, or the end of its epilogue."""
    if uses.is_shared(node) or max_depth == 0:
        return False
    if isinstance(node.op, Elementwise):
        operands = (operand for operand in node.inputs if operand.shape == node.shape)
        return any(_has_open_epilogue(operand, uses, max_depth - 1) for operand in operands)
    return isinstance(node.op, Gather) or node.op.count_macs(node) != 0


def _undo_reshape(operand: Node, reshape: Node) -> Node | None:
    """Reshape `operand`, which broadcasts against `reshape`, to do so against its source."""
    (source,) = reshape.inputs
    if operand.shape == reshape.shape:
        if isinstance(operand.op, Reshape) and operand.inputs[0].shape == source.shape:
            return operand.inputs[0]
        # Merging the axes of a strided view could take a copy.
        if not isinstance(operand.op, Broadcast | Slice | Transpose):
            return _reshape_operand(operand, *source.shape)
    if operand.type.size == 1:
        return _reshape_operand(operand)
    operand_shape = (1,) * (reshape.rank - operand.rank) + operand.shape
    axes = [axis for axis, size in enumerate(reshape.shape) if size != 1]
    if [reshape.shape[axis] for axis in axes] == [size for size in source.shape if size != 1]:
        sizes = (operand_shape[axis] for axis in axes)
        shape = [1 if size == 1 else next(sizes) for size in source.shape]
        return _reshape_operand(operand, *shape)
    if operand.type.size == operand.shape[-1] == source.shape[-1]:
        return _reshape_operand(operand, operand.type.size)
    return None


def _reshape_operand(operand: Node, *shape: Dim) -> Node:
    reshaped = build.reshape(operand, *shape)
    return fold_constant(reshaped) if isinstance(operand, Constant) else reshaped


def _is_exclusive_gemm_result(node: Node, uses: UseCounts, max_depth: int) -> bool:
    """Whether every path up from `node` reaches a `Conv` or `Dense` through nodes with one use."""
    if uses.is_shared(node) or max_depth == 0:
        return False
    if isinstance(node.op, Elementwise):
        return _is_exclusive_gemm_result(node.inputs[0], uses, max_depth - 1)
    if isinstance(node.op, _MOVEMENT_OPS):
        return all(_is_exclusive_gemm_result(x, uses, max_depth - 1) for x in node.inputs)
    return isinstance(node.op, Conv | Dense)


def _split_parameter(parameter: Node, operands: Sequence[Node]) -> list[Node]:
    """Return the channels of the constant `parameter` that apply to each of `operands`."""
    if parameter.rank == 0 or parameter.shape[-1] == 1:
        return [parameter] * len(operands)
    channel_counts = [operand.shape[-1] for operand in operands]
    return list(map(fold_constant, build.split(parameter, -1, channel_counts)))
