"""Readers of convolutions and matrix multiplications."""

from collections.abc import Mapping, Sequence
from typing import Final

import tflite

from ulna.errors import ShapeError, UnsupportedError
from ulna.formats.tflite.context import NodeContext, Reader, apply_fused_activation
from ulna.formats.tflite.flatbuffer import Table
from ulna.formats.tflite.readers.image import apply_padding_option
from ulna.ir.dims import Dim, maximum
from ulna.ir.guards import specialize_dim
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.linear import Conv, ConvTranspose, Dense
from ulna.ops.window import Window


def read_conv_2d(context: NodeContext) -> Node:
    weights = context.get_weights(1, rank=4)
    return _build_conv(context, weights, context.get_options(tflite.Conv2DOptions))


def read_depthwise_conv_2d(context: NodeContext) -> Node:
    """The group count comes from the shapes where possible: some files have depth_multiplier=0."""
    weights = context.get_weights(1, rank=4)
    if weights.shape[0] != 1:
        raise ShapeError(f"depthwise weights must be [1, H, W, C * M], but are {weights.type}")
    options = context.get_options(tflite.DepthwiseConv2DOptions)
    group_count = specialize_dim(weights.shape[3]) // max(options.DepthMultiplier(), 1)
    weights = build.transpose(weights, 3, 1, 2, 0)
    return _build_conv(context, weights, options, default_group_count=group_count)


def read_conv_3d(context: NodeContext) -> Node:
    weights = build.move_axis(context.get_weights(1, rank=5), -1, 0)
    return _build_conv(context, weights, context.get_options(tflite.Conv3DOptions))


def read_transpose_conv(context: NodeContext) -> Node:
    options = context.get_options(tflite.TransposeConvOptions)
    weights = context.get_weights(1, rank=4)
    window = Window.create(get_kernel_shape(weights), (options.StrideH(), options.StrideW()))
    return _build_conv_transpose(context, weights, window, options)


def read_conv_3d_transpose(context: NodeContext) -> Node:
    options = context.get_options(tflite.Conv3DOptions)
    weights = build.move_axis(context.get_weights(1, rank=5), -2, 0)
    return _build_conv_transpose(context, weights, _make_window(weights, options), options)


def read_fully_connected(context: NodeContext) -> Node:
    options = context.get_options(tflite.FullyConnectedOptions)
    if options.WeightsFormat() != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise UnsupportedError(
            f"weights_format={options.WeightsFormat()} (shuffled weights) is not supported,"
            " only DEFAULT"
        )
    x = context.get_float(0)
    weights = context.get_weights(1, rank=2)
    output_channels, input_channels = weights.shape
    if not options.KeepNumDims():
        x = build.reshape(x, -1, input_channels)
    bias = context.get_bias(2, output_channels)
    return apply_fused_activation(Dense()(x, weights, bias), options)


def read_batch_matmul(context: NodeContext) -> Node:
    options = context.get_options(tflite.BatchMatMulOptions)
    lhs = build.move_axis(context.get_float(0), -2, -1 if options.AdjX() else -2)
    rhs = build.move_axis(context.get_float(1), -2, -1 if options.AdjY() else -2)
    if set(rhs.shape[:-2]) == {1}:  # With one matrix for all batches, this is a dense layer.
        lhs = build.expand_to_rank(lhs, rhs.rank)
        rhs = build.reshape(rhs, *rhs.shape[-2:])
    return build.matmul(lhs, rhs)


def get_kernel_shape(weights: Node) -> list[int]:
    """Return the spatial sizes of weights in the layout `[O, ..., I]`."""
    return [specialize_dim(dim) for dim in weights.shape[1:-1]]


def conv_transpose_to_shape(
    output_shape: Sequence[Dim], image: Node, weights: Node, bias: Node, window: Window
) -> Node:
    """Return a transposed convolution whose spatial sizes are `output_shape`.

    The leading pads of `window` are cropped from the result, whose end is cropped or extended.
    """
    pads = []
    output_padding = []
    axes = zip(
        output_shape, image.shape[1:-1], window.strides, window.spans, window.pads, strict=True
    )
    for output_size, input_size, stride, span, (leading_pad, _) in axes:
        excess = (input_size - 1) * stride + span - leading_pad - output_size
        pads.append((leading_pad, maximum(excess, 0)))
        output_padding.append(maximum(-excess, 0))
    return ConvTranspose(window.with_pads(pads), tuple(output_padding))(image, weights, bias)


def _build_conv(
    context: NodeContext, weights: Node, options: Table, default_group_count: int = 1
) -> Node:
    """Convolve operand 0. `default_group_count` applies if the channel count is unknown."""
    image = context.get_float(0, rank=weights.rank)
    group_channels = specialize_dim(weights.shape[-1])
    channel_count = _get_static_channel_count(context, image)
    if channel_count is None:
        group_count = default_group_count
    else:
        group_count = max(channel_count // group_channels, 1)
    window = apply_padding_option(_make_window(weights, options), image.shape[1:-1], options)
    bias = context.get_bias(2, weights.shape[0])
    return apply_fused_activation(Conv(window, group_count)(image, weights, bias), options)


def _get_static_channel_count(context: NodeContext, image: Node) -> int | None:
    """Return the inferred channel count if it is static, and otherwise the one in the file."""
    if isinstance(channel_count := image.shape[-1], int):
        return channel_count
    declared_shape = context.get_tensor(0).shape_signature
    return declared_shape[-1] if declared_shape and declared_shape[-1] >= 0 else None


def _build_conv_transpose(
    context: NodeContext, weights: Node, window: Window, options: Table
) -> Node:
    """The operands are the output shape, the weights, the image and an optional bias."""
    output_shape = tuple(context.get_dims(0, count=weights.rank)[1:-1])
    image = context.get_float(2, rank=weights.rank)
    bias = context.get_bias(3, weights.shape[0], input_index=2)
    window = apply_padding_option(window, output_shape, options)
    result = conv_transpose_to_shape(output_shape, image, weights, bias, window)
    return apply_fused_activation(result, options)


def _make_window(weights: Node, options: Table) -> Window:
    """Return an unpadded window with the strides and dilations of a 2-D or 3-D convolution."""
    strides = [options.StrideH(), options.StrideW()]
    dilations = [options.DilationHFactor(), options.DilationWFactor()]
    if weights.rank == 5:
        strides.insert(0, options.StrideD())
        dilations.insert(0, options.DilationDFactor())
    return Window.create(get_kernel_shape(weights), strides, dilations)


READERS: Final[Mapping[str, Reader]] = {
    "BATCH_MATMUL": read_batch_matmul,
    "CONV_2D": read_conv_2d,
    "CONV_3D": read_conv_3d,
    "CONV_3D_TRANSPOSE": read_conv_3d_transpose,
    "DEPTHWISE_CONV_2D": read_depthwise_conv_2d,
    "FULLY_CONNECTED": read_fully_connected,
    "TRANSPOSE_CONV": read_transpose_conv,
}
