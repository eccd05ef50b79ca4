"""Ops on the im2col matrix of a sliding window."""

import math
from typing import Final

from ulna.errors import ShapeError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.convolution import read_window, specialize_shape
from ulna.ir.dims import multiply_dims, require_static
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.columns import Col2Im, DeformableIm2Col
from ulna.ops.elementwise import Add, Mul
from ulna.ops.linear import MatMul


def read_col2im(context: NodeContext) -> Node:
    batch, row_count, position_count = context.get_input(0).shape
    context.expected_shape = [batch, None, *context.get_partial_dims(context.get_input(1))]
    kernel_shape = context.get_static_dims(2)
    tap_count = math.prod(kernel_shape)
    channel_count = row_count // tap_count
    context.expected_shape = [batch, channel_count, *context.expected_shape[2:]]
    image_size = tuple(context.get_dims(1))
    columns = build.reshape(context.get_input(0), batch, channel_count, tap_count, position_count)
    return Col2Im(read_window(context, kernel_shape, image_size), image_size)(columns)


def read_deform_conv(context: NodeContext) -> Node:
    weights = specialize_shape(context.get_input(1))
    group_count = context.get_int("group", 1)
    filter_count, group_channel_count, *kernel_shape = require_static(weights.shape)
    image = context.get_input(0)
    message = f"the image {image.type} does not fit {group_count} groups of {weights.type}"
    require_equal(image.shape[1], group_channel_count * group_count, message)
    if group_count < 1 or filter_count % group_count:
        raise ShapeError(message)
    batch, _, *output_size = context.get_input(2).shape
    row_count = group_channel_count * math.prod(kernel_shape)
    columns = _sample_columns(context, group_channel_count * group_count, kernel_shape)
    columns = build.reshape(columns, batch, group_count, row_count, multiply_dims(output_size))
    weights = build.reshape(weights, group_count, filter_count // group_count, row_count)
    y = build.reshape(MatMul()(weights, columns), batch, filter_count, *output_size)
    bias = context.get_optional_input(3)
    return Add()(y, build.reshape(bias, filter_count, *(1,) * len(kernel_shape))) if bias else y


def _sample_columns(context: NodeContext, channel_count: int, kernel_shape: list[int]) -> Node:
    """Return `[batch, offset groups, channels, taps, output positions]`, with the mask applied."""
    group_count = context.get_int("offset_group", 1)
    tap_count = math.prod(kernel_shape)
    if group_count < 1 or channel_count % group_count:
        raise ShapeError(f"offset_group={group_count} must divide {channel_count} channels")
    batch, _, *image_size = context.get_input(0).shape
    window = read_window(context, kernel_shape, tuple(image_size))
    output_size = window.compute_output_size(tuple(image_size))
    offsets = context.get_input(2)
    for size, expected in zip(offsets.shape[2:], output_size, strict=True):
        require_equal(size, expected, f"the offsets {offsets.type} must have size {output_size}")
    position_count = multiply_dims(output_size)
    images = build.reshape(
        context.get_input(0), batch, group_count, channel_count // group_count, *image_size
    )
    offsets = build.reshape(
        offsets, batch, group_count, tap_count, len(kernel_shape), position_count
    )
    columns = DeformableIm2Col(window)(images, offsets)
    if mask := context.get_optional_input(4):
        return Mul()(columns, build.reshape(mask, batch, group_count, 1, tap_count, position_count))
    return columns


READERS: Final[ReaderTable] = {"Col2Im": read_col2im, "DeformConv": read_deform_conv}
