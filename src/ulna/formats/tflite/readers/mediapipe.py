"""Readers of MediaPipe's custom operators, whose options are C structs of 32-bit integers."""

import math
import struct
from collections.abc import Mapping
from typing import Final

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.tflite.context import NodeContext, Reader, get_activation
from ulna.formats.tflite.readers.linear import conv_transpose_to_shape, get_kernel_shape
from ulna.ir.dims import Shape
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT32
from ulna.ops import build
from ulna.ops.elementwise import Compare, Elementwise, Where
from ulna.ops.movement import Pad, Slice
from ulna.ops.pooling import MaxPool
from ulna.ops.window import Window

_MAX_WINDOW_ELEMENTS: Final = 64
_SAME_PADDING: Final = 1
"""`kTfLitePaddingSame` of the C API, which differs from the schema's `Padding.SAME`."""
_ARGMAX_BIAS: Final = 0.1
"""MediaPipe stores an index as a float, and adds this so that truncation recovers the index."""


def read_conv_2d_transpose_bias(context: NodeContext) -> Node:
    padding, stride_x, stride_y = struct.unpack_from("<3i", context.operator.custom_options.data)
    image = context.get_float(0, rank=4)
    weights = context.get_weights(1, rank=4)
    window = Window.create(get_kernel_shape(weights), (stride_y, stride_x))
    if padding == _SAME_PADDING:
        window = window.with_same_padding(image.shape[1:3])
    axes = zip(image.shape[1:3], window.strides, window.kernel, window.pads, strict=True)
    output_shape = [
        (input_size - 1) * stride + kernel_size - sum(pads)
        for input_size, stride, kernel_size, pads in axes
    ]
    bias = context.get_bias(2, weights.shape[0])
    return conv_transpose_to_shape(output_shape, image, weights, bias, window)


def read_max_pooling_with_argmax_2d(context: NodeContext) -> list[Node]:
    """The second result is the index of the first maximum within each window."""
    image = context.get_float(0, rank=4)
    window, activation = _parse_pool_options(context, image.shape[1:3])
    maximums = MaxPool(window)(image)
    padded = Pad(((0, 0), *window.pads, (0, 0)))(image, build.make_constant_like(image, np.nan))
    argmax: Node = build.make_constant_like(image, _ARGMAX_BIAS)
    for tap_index, tap in reversed(list(enumerate(np.ndindex(*window.kernel)))):
        pixels = padded
        for axis, start, stride in zip((1, 2), tap, window.strides, strict=True):
            pixels = Slice(axis, start, maximums.shape[axis], stride)(pixels)
        is_maximum = Compare("==")(pixels, maximums)
        encoded_index = build.make_constant_like(image, tap_index + _ARGMAX_BIAS)
        argmax = Where()(is_maximum, encoded_index, argmax)
    return [activation(maximums), argmax]


def read_max_unpooling_2d(context: NodeContext) -> Node:
    """Write each value at its index within its window, and zeros elsewhere."""
    values = context.get_float(0, rank=4)
    argmax = context.get_operand(1, rank=4)
    if argmax.dtype.kind != "f":  # TensorFlow Addons has a different op with the same name.
        raise UnsupportedError(
            f"input 1 is {argmax.dtype}, but only float indices within each window are supported"
        )
    argmax = build.cast(argmax, INT32)
    window, _ = _parse_pool_options(context, values.shape[1:3])
    if window.kernel != window.strides:
        raise UnsupportedError(
            f"the strides are {window.strides}, but must equal the window size {window.kernel}"
        )
    batch, height, width, channel_count = values.shape
    window_height, window_width = window.kernel
    tap_indices = np.arange(window_height * window_width).reshape(window_height, 1, window_width, 1)
    values = build.unsqueeze(values, [2, 4])
    is_selected = Compare("==")(build.unsqueeze(argmax, [2, 4]), Constant(tap_indices, INT32))
    windows = Where()(is_selected, values, build.make_constant_like(values, 0))
    return build.reshape(
        windows, batch, height * window_height, width * window_width, channel_count
    )


def _parse_pool_options(context: NodeContext, spatial_shape: Shape) -> tuple[Window, Elementwise]:
    """Return the window and the fused activation of a `TfLitePoolParams`."""
    fields = struct.unpack_from("<6i", context.operator.custom_options.data)
    padding, stride_x, stride_y, width, height, activation_code = fields
    window = Window.create((height, width), (stride_y, stride_x))
    if math.prod(window.kernel) > _MAX_WINDOW_ELEMENTS:
        raise UnsupportedError(
            f"the window size is {window.kernel},"
            f" but at most {_MAX_WINDOW_ELEMENTS} elements are supported"
        )
    if padding == _SAME_PADDING:
        window = window.with_same_padding(spatial_shape)
    return window, get_activation(activation_code)


READERS: Final[Mapping[str, Reader]] = {
    "Convolution2DTransposeBias": read_conv_2d_transpose_bias,
    "MaxPoolingWithArgmax2D": read_max_pooling_with_argmax_2d,
    "MaxUnpooling2D": read_max_unpooling_2d,
}
