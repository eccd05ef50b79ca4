"""Windowed and global pooling."""

import functools
from typing import Final, NamedTuple

from ulna.errors import ShapeError, UnsupportedError
from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.formats.onnx.readers.convolution import read_auto_pad, read_window
from ulna.formats.onnx.readers.reduction import reduce_lp_norm
from ulna.ir.dims import Dim, Shape, ceil_div, maximum, minimum
from ulna.ir.guards import get_example_value, require_at_least, specialize_condition
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT64, DType
from ulna.ops import build
from ulna.ops.elementwise import Div, Function, Max, Mul
from ulna.ops.movement import Broadcast, Pad
from ulna.ops.pooling import AveragePool, MaxPool, MaxPoolIndices, ValidTapCounts
from ulna.ops.reduction import Reduce
from ulna.ops.scatter import ScatterND
from ulna.ops.window import Window

_MAX_MATERIALIZED_PAD: Final = 16
"""Counted pads up to this size are written as zeros. Larger ones only rescale the mean."""


class _PoolGeometry(NamedTuple):
    """The window of a pooling node, resolved for one image size."""

    declared_window: Window
    """The window with the pads that the file declares."""
    window: Window
    """The window with further trailing padding, which covers the overhang of its last position."""
    output_size: Shape
    """The output size of `window`, or 0 where it exceeds the padded image by a stride or more."""

    @staticmethod
    def from_node(context: NodeContext, image_size: Shape) -> _PoolGeometry:
        kernel_shape = context.get_ints("kernel_shape")
        declared_window = read_window(context, kernel_shape, image_size)
        if len(image_size) != len(kernel_shape):
            raise ShapeError(
                f"kernel_shape is {kernel_shape}, but the image has {len(image_size)} spatial axes"
            )
        rounds_up = context.get_bool("ceil_mode") and "SAME" not in read_auto_pad(context)
        axes = [
            _resolve_overhang(declared_window.select_axis(axis), size, rounds_up)
            for axis, size in enumerate(image_size)
        ]
        window = declared_window.with_pads([pads for pads, _ in axes])
        counts = zip(window.compute_output_size(image_size), axes, strict=True)
        output_size = tuple(0 if is_empty else count for count, (_, is_empty) in counts)
        return _PoolGeometry(declared_window, window, output_size)

    def build_empty_output(self, x: Node, dtype: DType) -> Node:
        return Broadcast((x.shape[0], *self.output_size, x.shape[-1]))(Constant(0, dtype))


def _resolve_overhang(window: Window, size: Dim, rounds_up: bool) -> tuple[tuple[Dim, Dim], bool]:
    """Return the pads that contain every position of a 1-D `window`, and whether it has none.

    ONNX Runtime rounds the output size toward zero. A window that exceeds the padded image by
    less than a stride therefore has one position, and by less than two strides has none.
    """
    (span,) = window.spans
    (stride,) = window.strides
    before, after = window.pads[0]
    padded_size = before + size + after
    excess = span - padded_size
    message = f"a window of {span} does not fit a size of {size}, padded to {padded_size}"
    if _is_in_range(excess, stride, 2 * stride):
        return (before, after + excess), True
    require_at_least(stride - 1, excess, message)
    if rounds_up and stride > 1:
        # No window starts in the trailing padding.
        last_index = minimum(ceil_div(-excess, stride), (size + before - 1) // stride)
        return (before, maximum(last_index * stride + span - size - before, after)), False
    if _is_in_range(excess, 1, stride):
        return (before, after + excess), False
    return (before, after), False


def _is_in_range(dim: Dim, start: int, stop: int) -> bool:
    """Record guards only for a true result: otherwise the caller's requirements exclude it."""
    value = get_example_value(dim)
    if value is None or not start <= value < stop:
        return False
    return specialize_condition(dim, ">=", start) and specialize_condition(stop - 1, ">=", dim)


def read_max_pool(context: NodeContext) -> ReaderResult:
    x = build.to_channels_last(context.get_input(0))
    is_column_major = context.get_bool("storage_order")
    geometry = _PoolGeometry.from_node(context, x.shape[1:-1])
    if 0 in geometry.output_size:
        values = geometry.build_empty_output(x, x.dtype)
        indices = geometry.build_empty_output(x, INT64)
    else:
        values = MaxPool(geometry.window)(x)
        indices = MaxPoolIndices(geometry.window, is_column_major)(x)
    if not context.has_output(1):
        return build.to_channels_first(values)
    return [build.to_channels_first(values), build.to_channels_first(indices)]


def read_average_pool(context: NodeContext) -> Node:
    image = build.to_channels_last(context.get_input(0))
    return build.to_channels_first(build_average_pool(context, image))


def build_average_pool(context: NodeContext, x: Node) -> Node:
    """Pool the channels-last image `x` with the node's attributes."""
    geometry = _PoolGeometry.from_node(context, x.shape[1:-1])
    includes_pads = context.get_bool("count_include_pad")
    ceil_mode = context.get_bool("ceil_mode")
    if 0 in geometry.output_size:
        return geometry.build_empty_output(x, x.dtype)
    window = geometry.window
    counted_window = geometry.declared_window
    # In these cases ONNX Runtime divides by the kernel size, so the overhang counts too.
    if context.op_type == "QLinearAveragePool" or (context.opset < 19 and not ceil_mode):
        counted_window = window
    if includes_pads and ceil_mode and window != counted_window and max(window.dilations) > 1:
        # The standard's conformance test and ONNX Runtime disagree on this combination.
        raise UnsupportedError(
            f"{context.op_type} with dilations, ceil_mode and count_include_pad together\n"
            "  help: engines differ on whether the overhang counts; pad the input explicitly"
        )
    if includes_pads and counted_window.is_padded:
        return _average_including_pads(x, window, counted_window)
    return AveragePool(window)(x)


def _average_including_pads(x: Node, window: Window, counted_window: Window) -> Node:
    """Average `x` over `window`, with the pads of `counted_window` included in the divisor."""
    counted_pads = counted_window.pads
    overhang_window = window.with_pads(
        [
            (0, after - counted_after)
            for (_, after), (_, counted_after) in zip(window.pads, counted_pads, strict=True)
        ]
    )
    pad_bounds = (
        pad if isinstance(pad, int) else span - 1
        for span, pads in zip(counted_window.spans, counted_pads, strict=True)
        for pad in pads
    )
    if max(pad_bounds) <= _MAX_MATERIALIZED_PAD:
        padded = Pad(((0, 0), *counted_pads, (0, 0)))(x, build.make_constant_like(x, 0))
        return AveragePool(overhang_window)(padded)
    image_size = x.shape[1:-1]
    padded_size = tuple(
        size + sum(pads) for size, pads in zip(image_size, counted_pads, strict=True)
    )
    valid_counts = _count_valid_taps(window, image_size, x.dtype)
    divisors = _count_valid_taps(overhang_window, padded_size, x.dtype)
    divisors = Max()(divisors, build.make_constant_like(x, 1))
    return Mul()(AveragePool(window)(x), Div()(valid_counts, divisors))


def _count_valid_taps(window: Window, sizes: Shape, dtype: DType) -> Node:
    """Return the count of each output's taps inside the image, shaped `[*output_sizes, 1]`."""
    factors = []
    for axis, size in enumerate(sizes):
        counts = build.cast(ValidTapCounts(window.select_axis(axis), size)(), dtype)
        factors.append(build.reshape(counts, *counts.shape, *(1,) * (len(sizes) - axis)))
    return functools.reduce(Mul(), factors)


def read_lp_pool(context: NodeContext) -> Node:
    x = build.to_channels_last(context.get_input(0))
    order = context.get_int("p", 2)
    geometry = _PoolGeometry.from_node(context, x.shape[1:-1])
    if 0 in geometry.output_size:
        return build.to_channels_first(geometry.build_empty_output(x, x.dtype))
    powers = Function("power")(Function("abs")(x), build.make_constant_like(x, order))
    tap_counts = _count_valid_taps(geometry.window, x.shape[1:-1], x.dtype)
    power_sum = Mul()(AveragePool(geometry.window)(powers), tap_counts)
    norm = Function("power")(power_sum, build.make_constant_like(x, 1 / order))
    return build.to_channels_first(norm)


def read_max_unpool(context: NodeContext) -> Node:
    x = context.get_input(0)
    window = read_window(context, context.get_ints("kernel_shape"), x.shape[2:])
    axes = zip(x.shape[2:], window.strides, window.spans, window.pads, strict=True)
    default_size = [(size - 1) * stride + span - sum(pads) for size, stride, span, pads in axes]
    context.expected_shape = [None] * x.rank
    output_shape = tuple(context.get_dims(2) or (*x.shape[:2], *default_size))
    zeros = Broadcast(output_shape)(build.make_constant_like(x, 0))
    indices = build.reshape(context.get_input(1), x.type.size, 1)
    flat_output = ScatterND()(build.reshape(zeros, -1), indices, build.reshape(x, -1))
    return build.reshape(flat_output, *output_shape)


def _get_spatial_axes(image: Node) -> tuple[int, ...]:
    return tuple(range(2, image.rank))


def read_global_average_pool(context: NodeContext) -> Node:
    image = context.get_input(0)
    return Reduce("mean", _get_spatial_axes(image))(image)


def read_global_max_pool(context: NodeContext) -> Node:
    image = context.get_input(0)
    return Reduce("max", _get_spatial_axes(image))(image)


def read_global_lp_pool(context: NodeContext) -> Node:
    image = context.get_input(0)
    return reduce_lp_norm(image, _get_spatial_axes(image), context.get_int("p", 2))


READERS: Final[ReaderTable] = {
    "AveragePool": read_average_pool,
    "GlobalAveragePool": read_global_average_pool,
    "GlobalLpPool": read_global_lp_pool,
    "GlobalMaxPool": read_global_max_pool,
    "LpPool": read_lp_pool,
    "MaxPool": read_max_pool,
    "MaxUnpool": read_max_unpool,
}
