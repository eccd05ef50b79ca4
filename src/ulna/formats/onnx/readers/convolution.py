"""Convolutions, and the window attributes that they share with pooling."""

from collections.abc import Mapping, Sequence
from typing import Final, Literal

from ulna.errors import ShapeError
from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.ir.dims import Dim, Shape, maximum
from ulna.ir.guards import specialize_dim
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.linear import Conv, ConvTranspose
from ulna.ops.movement import Pad
from ulna.ops.window import Window

type AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

_AUTO_PAD_CHOICES: Final[Mapping[str, AutoPad]] = get_literal_choices(AutoPad)


def read_auto_pad(context: NodeContext) -> AutoPad:
    return context.get_choice("auto_pad", "NOTSET", _AUTO_PAD_CHOICES)


def _read_explicit_window(context: NodeContext, kernel_shape: Sequence[int]) -> Window:
    """Return the window that the attributes describe, without the padding of `auto_pad`."""
    declared_shape = context.get_ints("kernel_shape")
    if declared_shape and declared_shape != list(kernel_shape):
        raise ShapeError(
            f"kernel_shape is {declared_shape}, but the weights have {list(kernel_shape)}"
        )
    rank = len(kernel_shape)
    pads = context.get_ints("pads")
    if len(pads) not in (0, 2 * rank):
        raise ShapeError(f"pads has {len(pads)} values, but must have {2 * rank} for {rank} axes")
    pad_pairs = list(zip(pads[:rank], pads[rank:], strict=True))
    if read_auto_pad(context) != "NOTSET":
        pad_pairs = []
    strides = context.get_ints("strides")
    dilations = context.get_ints("dilations")
    return Window.create(kernel_shape, strides, dilations, pad_pairs)


def read_window(context: NodeContext, kernel_shape: Sequence[int], image_size: Shape) -> Window:
    """Return the node's window, with `auto_pad` resolved for the spatial size `image_size`."""
    window = _read_explicit_window(context, kernel_shape)
    auto_pad = read_auto_pad(context)
    if "SAME" in auto_pad:
        return window.with_same_padding(image_size, odd_first=auto_pad == "SAME_LOWER")
    return window


def specialize_shape(x: Node) -> Node:
    """Return `x` with a static shape, by specializing the graph on its dynamic dimensions."""
    return build.reshape(x, *map(specialize_dim, x.shape))


def _prepare_image(image: Node, channel_count: Dim) -> Node:
    """Return `image` channels last, with the static `channel_count` that kernels require."""
    if image.rank > 1 and not isinstance(image.shape[1], int):
        image = build.reshape(image, *image.type.with_axis(1, channel_count).shape)
    return build.to_channels_last(image)


def prepare_conv(context: NodeContext, image: Node, weights: Node) -> tuple[Conv, Node, Node]:
    """Return the node's `Conv` op, and `image` and `weights` in channels-last layout."""
    group_count = context.get_int("group", 1)
    weights = build.to_channels_last(specialize_shape(weights))
    image = _prepare_image(image, weights.shape[-1] * group_count)
    kernel_shape = [specialize_dim(size) for size in weights.shape[1:-1]]
    window = read_window(context, kernel_shape, image.shape[1:-1])
    return Conv(window, group_count), image, weights


def materialize_padding(conv: Conv, image: Node, fill_value: Node) -> tuple[Conv, Node]:
    """Return `conv` without padding, and the channels-last `image` padded with `fill_value`."""
    padded_image = Pad(((0, 0), *conv.window.pads, (0, 0)))(image, fill_value)
    window = conv.window.with_pads([(0, 0)] * (image.rank - 2))
    return Conv(window, conv.groups), padded_image


def build_conv(context: NodeContext, image: Node, weights: Node, bias: Node | None) -> Node:
    """Convolve channels-first operands with the node's attributes."""
    conv, image, weights = prepare_conv(context, image, weights)
    bias = specialize_shape(bias) if bias else build.make_zeros(image, weights.shape[0])
    if 0 in image.shape[1:-1]:  # `Conv` needs a nonempty image, and this one is only padding.
        conv, image = materialize_padding(conv, image, build.make_constant_like(image, 0))
    return build.to_channels_first(conv(image, weights, bias))


def read_conv(context: NodeContext) -> Node:
    return build_conv(
        context, context.get_input(0), context.get_input(1), context.get_optional_input(2)
    )


def read_conv_transpose(context: NodeContext) -> Node:
    group_count = context.get_int("group", 1)
    weights = specialize_shape(context.get_input(1))
    channel_count, filters_per_group, *kernel_shape = map(specialize_dim, weights.shape)
    channels_per_group = channel_count // group_count
    filter_count = group_count * filters_per_group
    weights = build.reshape(
        weights, group_count, channels_per_group, filters_per_group, *kernel_shape
    )
    weights = build.reshape(build.move_axis(weights, 1, -1), filter_count, *kernel_shape, -1)

    image = _prepare_image(context.get_input(0), channel_count)
    window = _read_explicit_window(context, kernel_shape)
    window, output_padding = _resolve_output_size(context, window, image.shape[1:-1])
    bias = context.get_optional_input(2)
    bias = specialize_shape(bias) if bias else build.make_zeros(image, filter_count)
    op = ConvTranspose(window, output_padding, group_count)
    return build.to_channels_first(op(image, weights, bias))


def _resolve_output_size(
    context: NodeContext, window: Window, image_size: Shape
) -> tuple[Window, Shape]:
    """Return the window and the output padding that satisfy `output_shape` or `auto_pad`."""
    auto_pad = read_auto_pad(context)
    output_padding: Shape = tuple(context.get_ints("output_padding")) or (0,) * len(image_size)
    output_size: Sequence[Dim] = context.get_ints("output_shape")[-len(image_size) :]
    if not output_size and "SAME" in auto_pad:
        output_size = [
            size * stride for size, stride in zip(image_size, window.strides, strict=True)
        ]
    if not output_size:
        return window, output_padding

    pads = []
    resolved_padding = []
    axes = zip(image_size, window.strides, window.spans, output_padding, output_size, strict=True)
    for size, stride, span, padding, target_size in axes:
        excess = (size - 1) * stride + span + padding - target_size
        crop = maximum(excess, 0)
        lower_half = crop // 2
        upper_half = crop - lower_half
        if auto_pad == "SAME_UPPER":
            pads.append((lower_half, upper_half))
        else:
            pads.append((upper_half, lower_half))
        resolved_padding.append(padding + crop - excess)
    return window.with_pads(pads), tuple(resolved_padding)


READERS: Final[ReaderTable] = {"Conv": read_conv, "ConvTranspose": read_conv_transpose}
