"""Lowers 1-D convolutions to images of width 1, whose rows threads and pipelines can divide."""

import dataclasses
from typing import Final

from ulna.backends.common.lowering import extract_window_axis, fold_constant
from ulna.backends.cpu.kernels.gemm.kernel import MAX_WINDOW_ROWS
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Node
from ulna.ir.rewrite import UseCounts
from ulna.ops import build
from ulna.ops.elementwise import Elementwise
from ulna.ops.linear import Conv, is_depthwise
from ulna.ops.movement import Reshape

_MIN_CHANNEL_COUNT: Final = 16
"""A row with fewer channels takes longer to address than to copy."""
_MIN_LENGTH: Final = 32
_WIDTH_AXIS: Final = 2


def lower_conv_to_column(node: Node, uses: UseCounts) -> Node | None:
    """conv1d(x)  ->  squeeze(conv2d(unsqueeze(x))), with one position of the signal per row."""
    if not isinstance(node.op, Conv) or node.rank != 3 or is_depthwise(node):
        return None
    x, weights, bias = node.inputs
    if node.op.window.kernel[0] > MAX_WINDOW_ROWS or get_size_hint(node.shape[1]) < _MIN_LENGTH:
        return None
    if get_size_hint(x.shape[-1]) < _MIN_CHANNEL_COUNT:
        return None
    window = extract_window_axis(node.op.window, 0, target_axis=0)
    op = dataclasses.replace(node.op, window=window)
    return build.reshape(op(_add_width_axis(x), _add_width_axis(weights), bias), *node.shape)


def hoist_above_squeeze(node: Node, uses: UseCounts) -> Node | None:
    """add(squeeze(conv(x)), y)  ->  squeeze(add(conv(x), unsqueeze(y))), to fuse the two ops."""
    if not isinstance(node.op, Elementwise) or node.rank != 3:
        return None
    column_shape = *node.shape[:_WIDTH_AXIS], 1, node.shape[-1]
    for operand in node.inputs:
        match operand:
            case Node(Reshape(), [Node(Conv() | Elementwise()) as source]):
                is_squeeze = source.shape == column_shape and operand.shape == node.shape
                if is_squeeze and not uses.is_shared(operand, source):
                    return build.reshape(node.op(*map(_add_width_axis, node.inputs)), *node.shape)
    return None


def _add_width_axis(x: Node) -> Node:
    """Insert an axis of size 1 before the channels of `x`, which may be a broadcast operand."""
    if x.rank <= 1:
        return x
    shape = *x.shape[:-1], 1, x.shape[-1]
    if isinstance(x.op, Reshape) and x.inputs[0].shape == shape:
        return x.inputs[0]
    return fold_constant(build.reshape(x, *shape))
