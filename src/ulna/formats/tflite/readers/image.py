"""Readers of pooling and resizing operators."""

from collections.abc import Callable, Mapping
from typing import Final, Literal

import tflite

from ulna.errors import ModelError
from ulna.formats.tflite.context import NodeContext, Reader, apply_fused_activation
from ulna.formats.tflite.flatbuffer import Table
from ulna.ir.dims import Shape
from ulna.ir.nodes import Node
from ulna.ops.elementwise import Function, Mul
from ulna.ops.pooling import AveragePool, MaxPool
from ulna.ops.resize import Coordinates, Resize, Rounding
from ulna.ops.window import Window


def apply_padding_option(window: Window, spatial_shape: Shape, options: Table) -> Window:
    """Return `window` with the pads that `options` specify for an input of `spatial_shape`."""
    match options.Padding():
        case tflite.Padding.SAME:
            return window.with_same_padding(spatial_shape)
        case tflite.Padding.VALID:
            return window
        case padding:
            raise ModelError(f"padding is {padding}, but must be 0 (SAME) or 1 (VALID)")


def make_pool_reader(make_pool: Callable[[Window], Callable[[Node], Node]]) -> Reader:
    """Return a reader of `Pool2DOptions` that applies `make_pool(window)` to the image."""

    def read_pool_2d(context: NodeContext) -> Node:
        options = context.get_options(tflite.Pool2DOptions)
        image = context.dequantize_like_output(0, rank=4)
        spatial_shape = image.shape[1:3]
        filter_shape = (options.FilterHeight(), options.FilterWidth())
        # Beyond twice the image size, a larger window covers only additional padding.
        kernel = [
            min(filter_size, 2 * dim + 1) if isinstance(dim, int) else filter_size
            for filter_size, dim in zip(filter_shape, spatial_shape, strict=True)
        ]
        window = Window.create(kernel, (options.StrideH(), options.StrideW()))
        pooled = make_pool(apply_padding_option(window, spatial_shape, options))(image)
        return context.quantize_like_output(apply_fused_activation(pooled, options))

    return read_pool_2d


def read_resize_bilinear(context: NodeContext) -> Node:
    options = context.get_options(tflite.ResizeBilinearOptions)
    image = context.dequantize_like_output(0, rank=4)
    return context.quantize_like_output(_resize_image(context, image, "linear", options))


def read_resize_nearest_neighbor(context: NodeContext) -> Node:
    options = context.get_options(tflite.ResizeNearestNeighborOptions)
    return _resize_image(context, context.get_operand(0, rank=4), "nearest", options)


def _make_l2_pool(window: Window) -> Callable[[Node], Node]:
    """Return a function that computes the root mean square of each window."""
    return lambda image: Function("sqrt")(AveragePool(window)(Mul()(image, image)))


def _resize_image(
    context: NodeContext, image: Node, mode: Literal["nearest", "linear"], options: Table
) -> Node:
    """Resize the width and then the height of `image` to the sizes in operand 1."""
    if options.AlignCorners() and options.HalfPixelCenters():
        raise ModelError("align_corners and half_pixel_centers are both true, but only one may be")
    coordinates: Coordinates = "asymmetric"
    rounding: Rounding = "floor"
    if options.AlignCorners():
        coordinates = "align_corners"
        rounding = "round_prefer_ceil"
    elif options.HalfPixelCenters():
        coordinates = "half_pixel" if mode == "linear" else "tf_half_pixel_for_nn"
    height, width = context.get_dims(1, count=2)
    for axis, size in (2, width), (1, height):
        if size != image.shape[axis]:
            image = Resize(
                axis, size, mode, coordinates, rounding=rounding, uses_float32_ratio=True
            )(image)
    return image


READERS: Final[Mapping[str, Reader]] = {
    "AVERAGE_POOL_2D": make_pool_reader(AveragePool),
    "L2_POOL_2D": make_pool_reader(_make_l2_pool),
    "MAX_POOL_2D": make_pool_reader(MaxPool),
    "RESIZE_BILINEAR": read_resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": read_resize_nearest_neighbor,
}
