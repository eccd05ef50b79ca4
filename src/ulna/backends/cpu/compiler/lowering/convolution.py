"""Rewrites convolutions to the forms that the GEMM and depthwise kernels compute best."""

import dataclasses
from typing import Final

import numpy as np

from ulna.backends.common.lowering import fold_constant
from ulna.backends.cpu.kernels.gemm.kernel import MAX_WINDOW_ROWS
from ulna.ir.dims import require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ops import build
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, is_depthwise
from ulna.ops.movement import Concat, Reshape, Transpose
from ulna.ops.window import Window

_MIN_FILTERS_PER_SPLIT: Final = 16


def transpose_tall_conv(node: Node, uses: UseCounts) -> Node | None:
    """Swap the spatial axes of a tall window: the kernel unrolls rows, but loops over columns."""
    match node:
        case Node(Conv(Window((height, width)) as window) as op, [x, weights, bias]):
            if height > MAX_WINDOW_ROWS >= width:
                swap_axes = Transpose((0, 2, 1, 3))
                swapped_window = Window(
                    (width, height), window.strides[::-1], window.dilations[::-1], window.pads[::-1]
                )
                swapped_op = dataclasses.replace(op, window=swapped_window)
                return swap_axes(swapped_op(swap_axes(x), fold_constant(swap_axes(weights)), bias))
    return None


def split_conv_before_depth_to_space(node: Node, uses: UseCounts) -> Node | None:
    """transpose(reshape(conv(x)))  ->  reshape(concat(conv_0(x), conv_1(x), ...))

    The transpose moves blocks of a pixel's channels to consecutive rows. One convolution per block
    writes its rows in place, so that no copy is needed.
    """
    match node:
        case Node(Transpose(order), [Node(Reshape(), [Node(Conv(groups=1)) as conv]) as blocks]):
            x, weights, bias = conv.inputs
        case _:
            return None
    if not (isinstance(weights, Constant) and isinstance(bias, Constant)):
        return None
    if uses.is_shared(conv, blocks) or conv.rank != 4 or blocks.shape[:3] != conv.shape[:3]:
        return None
    channel_axes = [axis for axis in range(3, blocks.rank) if blocks.shape[axis] != 1]
    if not channel_axes:
        return None
    block_axis, *inner_axes = channel_axes
    expected_order = [
        axis for axis in (0, 1, block_axis, 2, *inner_axes) if blocks.shape[axis] != 1
    ]
    if [axis for axis in order if axis in expected_order] != expected_order:
        return None
    (block_count,) = require_static([blocks.shape[block_axis]])
    if len(weights.value) < _MIN_FILTERS_PER_SPLIT * block_count:
        return None
    weight_blocks = np.split(weights.value, block_count)
    bias_blocks = np.split(bias.value, block_count)
    rows = (
        build.unsqueeze(conv.op(x, Constant(weight_block), Constant(bias_block)), [2])
        for weight_block, bias_block in zip(weight_blocks, bias_blocks, strict=True)
    )
    return build.reshape(Concat(2)(*rows), *node.shape)


def expand_depth_multiplier(node: Node, uses: UseCounts) -> Node | None:
    """Repeat each input channel of a depthwise convolution once for each of its filters."""
    match node:
        case Node(Conv(groups=groups) as op, [x, weights, bias]):
            if is_depthwise(node) and groups != node.shape[-1]:
                (filter_count,) = require_static(node.shape[-1:])
                source_channels = np.arange(filter_count) // (filter_count // groups)
                repeated = Gather(x.rank - 1)(x, Constant(source_channels))
                return dataclasses.replace(op, groups=filter_count)(repeated, weights, bias)
    return None
