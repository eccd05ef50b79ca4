"""Parses the keyword arguments that several layers share."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Final

from ulna.errors import InputError, ShapeError
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.activation import RELU, RELU6, Clip, Gelu, HardSigmoid, HardSwish, Sigmoid, Silu
from ulna.ops.elementwise import Function
from ulna.ops.window import Window

type Pair = int | Sequence[int]
"""One integer for both axes, or (height, width)."""
type Padding = str | Sequence[int]
"""`"same"`, `"valid"` or (top, bottom, left, right)."""

_ACTIVATIONS: Final[Mapping[str, Callable[[Node], Node]]] = {
    "relu": RELU,
    "relu6": RELU6,
    "relu_n1_to_1": Clip(-1, 1),
    "sigmoid": Sigmoid(),
    "tanh": Function("tanh"),
    "hard_sigmoid": HardSigmoid(),
    "hard_swish": HardSwish(),
    "silu": Silu(),
    "gelu": Gelu(),
}


def apply_activation(x: Node, activation: str | None) -> Node:
    if activation is None:
        return x
    if activation not in _ACTIVATIONS:
        raise InputError(
            f"there is no activation {activation!r}; choose from {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[activation](x)


def parse_integers(name: str, value: Pair, count: int = 2) -> tuple[int, ...]:
    """Return the argument `name` as `count` integers. A single integer is repeated."""
    values: tuple[Any, ...] = tuple(value) if isinstance(value, list | tuple) else (value,) * count
    if len(values) != count or not all(isinstance(item, Integral) for item in values):
        raise InputError(f"{name} must be an integer or {count} integers, not {value!r}")
    return tuple(map(int, values))


def make_window(
    image: Node, kernel: Sequence[int], stride: Pair, padding: Padding, dilation: Pair = 1
) -> Window:
    window = Window.create(
        kernel, parse_integers("stride", stride), parse_integers("dilation", dilation)
    )
    if not isinstance(padding, str):
        top, bottom, left, right = parse_integers("padding", padding, 4)
        return window.with_pads([(top, bottom), (left, right)])
    if padding.lower() not in ("same", "valid"):
        raise InputError(
            f"padding must be 'same', 'valid' or (top, bottom, left, right), not {padding!r}"
        )
    return window.with_same_padding(image.shape[1:-1]) if padding.lower() == "same" else window


def to_nhwc(x: Node, layout: str, description: str = "the image") -> Node:
    if layout not in ("NHWC", "NCHW"):
        raise InputError(f"layout must be 'NHWC' or 'NCHW', not {layout!r}")
    if x.rank != 4:
        raise ShapeError(f"{description} must have rank 4, but is {x.type}")
    return build.to_channels_last(x) if layout == "NCHW" else x


def from_nhwc(x: Node, layout: str) -> Node:
    return build.to_channels_first(x) if layout == "NCHW" else x
