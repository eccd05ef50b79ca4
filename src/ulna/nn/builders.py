"""The IR builder of each layer. Pickles store layer names and attribute names: keep both stable."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Final, Literal

from ulna.errors import ShapeError
from ulna.ir.dims import require_static
from ulna.ir.nodes import Node
from ulna.nn import options
from ulna.nn.options import Padding, Pair
from ulna.ops import build, elementwise
from ulna.ops.activation import Clip, PRelu
from ulna.ops.linear import Conv, Dense
from ulna.ops.movement import Concat, Pad
from ulna.ops.pooling import AveragePool, MaxPool, Pool
from ulna.ops.reduction import Reduce, Softmax
from ulna.ops.resize import Coordinates, Resize


def _build_clip(x: Node, *, low: float, high: float) -> Node:
    return Clip(low, high)(x)


def _build_pad(x: Node, fill: Node, *, pads: tuple[tuple[int, int], ...]) -> Node:
    return Pad(pads)(x, fill)


def _build_softmax(x: Node, *, axis: int) -> Node:
    return Softmax(build.normalize_axis(x.rank, axis))(x)


def _build_pool(
    x: Node,
    *,
    op_type: type[Pool],
    kernel: Pair,
    stride: Pair | None,
    padding: Padding,
    layout: str,
) -> Node:
    image = options.to_nhwc(x, layout)
    kernel_size = options.parse_integers("kernel", kernel)
    window = options.make_window(image, kernel_size, kernel if stride is None else stride, padding)
    return options.from_nhwc(op_type(window)(image), layout)


def _build_mean(x: Node, *, axes: Sequence[int], keepdims: bool) -> Node:
    result = Reduce("mean", tuple(sorted(build.normalize_axis(x.rank, axis) for axis in axes)))(x)
    return result if keepdims else build.squeeze(result, axes)


def _build_resize(
    x: Node,
    *,
    size: Pair | None,
    scale: Pair,
    mode: Literal["nearest", "linear", "cubic"],
    coordinates: Coordinates,
    layout: str,
) -> Node:
    image = options.to_nhwc(x, layout)
    for axis in (2, 1):
        if size is None:
            output_size = image.shape[axis] * options.parse_integers("scale", scale)[axis - 1]
        else:
            output_size = options.parse_integers("size", size)[axis - 1]
        image = Resize(axis, output_size, mode, coordinates, rounding="round_prefer_ceil")(image)
    return options.from_nhwc(image, layout)


def _build_reshape(x: Node, *, shape: Sequence[int | None]) -> Node:
    sizes = (
        x.shape[build.normalize_axis(x.rank, axis)] if size is None else int(size)
        for axis, size in enumerate(shape)
    )
    return build.reshape(x, *sizes)


def _build_transpose(x: Node, *, order: Sequence[int]) -> Node:
    return build.transpose(x, *(build.normalize_axis(x.rank, axis) for axis in order))


def _build_concatenate(*operands: Node, axis: int) -> Node:
    return Concat(build.normalize_axis(operands[0].rank if operands else 0, axis))(*operands)


def _build_conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int | None,
    activation: str | None,
    layout: str,
) -> Node:
    """Build a convolution. `groups` is `None` for a depthwise one, with its own weight layout."""
    image = options.to_nhwc(x, layout)
    if groups is not None:
        weights = options.to_nhwc(weights, layout, "the weights")
    elif weights.rank != 4 or weights.shape[0] != 1:
        raise ShapeError(f"depthwise weights must be [1, H, W, C * M], but are {weights.type}")
    else:
        (groups,) = require_static(image.shape[-1:])
        weights = build.transpose(weights, 3, 1, 2, 0)
    window = options.make_window(
        image, require_static(weights.shape[1:3]), stride, padding, dilation
    )
    conv = Conv(window, groups)(image, weights, bias or build.make_zeros(image, weights.shape[0]))
    return options.from_nhwc(options.apply_activation(conv, activation), layout)


def _build_dense(
    x: Node, weights: Node, bias: Node | None = None, *, activation: str | None
) -> Node:
    if weights.rank != 2:
        raise ShapeError(f"dense weights must be [outputs, inputs], but are {weights.type}")
    if x.rank > 2 and x.shape[-1] != weights.shape[1]:
        x = build.reshape(x, x.shape[0], -1)
    dense = Dense()(x, weights, bias or build.make_zeros(x, weights.shape[0]))
    return options.apply_activation(dense, activation)


_ACTIVATION_LAYERS: Final = (
    *("relu", "relu6", "sigmoid", "tanh"),
    *("hard_sigmoid", "hard_swish", "silu", "gelu"),
)
BUILDERS: Final[Mapping[str, Callable[..., Node]]] = {
    **dict.fromkeys(_ACTIVATION_LAYERS, options.apply_activation),
    "add": elementwise.Add(),
    "average_pool2d": partial(_build_pool, op_type=AveragePool),
    "clip": _build_clip,
    "concatenate": _build_concatenate,
    "conv2d": _build_conv,
    "depthwise_conv2d": _build_conv,
    "dequantize": elementwise.Copy(),
    "divide": elementwise.Div(),
    "fully_connected": _build_dense,
    "matmul": build.matmul,
    "max_pool2d": partial(_build_pool, op_type=MaxPool),
    "maximum": elementwise.Max(),
    "mean": _build_mean,
    "minimum": elementwise.Min(),
    "multiply": elementwise.Mul(),
    "pad": _build_pad,
    "prelu": PRelu(),
    "quantize": elementwise.Copy(),
    "reshape": _build_reshape,
    "resize": _build_resize,
    "softmax": _build_softmax,
    "subtract": elementwise.Sub(),
    "transpose": _build_transpose,
}
