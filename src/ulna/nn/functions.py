"""Layers without weights.

A layer that only selects or averages values keeps the quantization of its input. Any other layer
returns float32, unless its `quantization` argument is set.
"""

from collections.abc import Sequence
from typing import Literal

from numpy.typing import DTypeLike

from ulna.errors import InputError
from ulna.ir.types import Quantization
from ulna.nn.options import Padding, Pair
from ulna.nn.tensor import Operand, Tensor, apply_binary_layer, apply_layer, convert_to_tensor


def add(x: Operand, y: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_binary_layer("add", x, y, quantization)


def subtract(x: Operand, y: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_binary_layer("subtract", x, y, quantization)


def multiply(x: Operand, y: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_binary_layer("multiply", x, y, quantization)


def divide(x: Operand, y: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_binary_layer("divide", x, y, quantization)


def maximum(x: Operand, y: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_binary_layer("maximum", x, y, quantization)


def minimum(x: Operand, y: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_binary_layer("minimum", x, y, quantization)


def prelu(x: Tensor, slope: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_binary_layer("prelu", x, slope, quantization)


def matmul(x: Tensor, y: Operand, *, quantization: Quantization | None = None) -> Tensor:
    return apply_layer("matmul", [x, convert_to_tensor(y, x)], quantization)


class _ActivationFunction:
    """The function `activation(x, *, quantization=None)` for one of the `activation=` names."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, x: Tensor, *, quantization: Quantization | None = None) -> Tensor:
        return apply_layer(self.name, [x], quantization, activation=self.name)


relu = _ActivationFunction("relu")
relu6 = _ActivationFunction("relu6")
sigmoid = _ActivationFunction("sigmoid")
tanh = _ActivationFunction("tanh")
hard_sigmoid = _ActivationFunction("hard_sigmoid")
hard_swish = _ActivationFunction("hard_swish")
silu = _ActivationFunction("silu")
gelu = _ActivationFunction("gelu")


def clip(x: Tensor, low: float, high: float) -> Tensor:
    return apply_layer(
        "clip", [x], _get_per_tensor_quantization(x), low=float(low), high=float(high)
    )


def softmax(x: Tensor, axis: int = -1, *, quantization: Quantization | None = None) -> Tensor:
    return apply_layer("softmax", [x], quantization, axis=axis)


def max_pool2d(
    x: Tensor,
    kernel: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = "valid",
    layout: str = "NHWC",
) -> Tensor:
    """Take the maximum of each window. `stride` defaults to `kernel`."""
    return apply_layer(
        "max_pool2d",
        [x],
        _get_per_tensor_quantization(x),
        kernel=kernel,
        stride=stride,
        padding=padding,
        layout=layout,
    )


def average_pool2d(
    x: Tensor,
    kernel: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = "valid",
    layout: str = "NHWC",
    quantization: Quantization | None = None,
) -> Tensor:
    """Take the mean of each window, excluding the padding. `stride` defaults to `kernel`."""
    return apply_layer(
        "average_pool2d",
        [x],
        quantization or _get_per_tensor_quantization(x),
        kernel=kernel,
        stride=stride,
        padding=padding,
        layout=layout,
    )


def mean(
    x: Tensor,
    axes: int | Sequence[int],
    *,
    keepdims: bool = False,
    quantization: Quantization | None = None,
) -> Tensor:
    axes = tuple(axes) if isinstance(axes, Sequence) else (axes,)
    return apply_layer(
        "mean", [x], quantization or _get_per_tensor_quantization(x), axes=axes, keepdims=keepdims
    )


def resize(
    x: Tensor,
    size: Pair | None = None,
    *,
    scale: Pair | None = None,
    mode: Literal["nearest", "linear", "cubic"] = "linear",
    align_corners: bool = False,
    layout: str = "NHWC",
) -> Tensor:
    """Resize to `size`, or by an integer `scale`. Pixel centers are aligned by default."""
    if (size is None) == (scale is None):
        raise InputError(f"resize takes either a size or a scale, but got {size=} and {scale=}")
    if mode not in ("nearest", "linear", "cubic"):
        raise InputError(f"mode must be 'nearest', 'linear' or 'cubic', not {mode!r}")
    coordinates = "align_corners" if align_corners else "half_pixel"
    return apply_layer(
        "resize",
        [x],
        _get_per_tensor_quantization(x),
        size=size,
        scale=scale,
        mode=mode,
        coordinates=coordinates,
        layout=layout,
    )


def reshape(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Reshape `x`. One size may be -1, and is inferred. `None` keeps the size of that axis."""
    return apply_layer("reshape", [x], _get_per_tensor_quantization(x), shape=tuple(shape))


def flatten(x: Tensor) -> Tensor:
    return reshape(x, (None, -1))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return apply_layer("transpose", [x], _get_per_tensor_quantization(x), order=tuple(order))


def pad(x: Tensor, pads: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """Pad `x` with `value`. `pads` has a `(before, after)` pair for each axis."""
    pairs = tuple((int(before), int(after)) for before, after in pads)
    return apply_layer(
        "pad", [x, convert_to_tensor(value, x)], _get_per_tensor_quantization(x), pads=pairs
    )


def concatenate(
    tensors: Sequence[Tensor], axis: int = -1, *, quantization: Quantization | None = None
) -> Tensor:
    input_quantizations = {_get_per_tensor_quantization(x) for x in tensors}
    if quantization is None and len(input_quantizations) == 1:
        quantization = input_quantizations.pop()
    return apply_layer("concatenate", tensors, quantization, axis=axis)


def quantize(x: Tensor, quantization: Quantization, dtype: DTypeLike = "int8") -> Tensor:
    return apply_layer("quantize", [x], quantization, dtype)


def dequantize(x: Tensor) -> Tensor:
    return apply_layer("dequantize", [x])


def _get_per_tensor_quantization(x: Tensor) -> Quantization | None:
    """Return the quantization of `x`, unless it is per axis: a layer may move that axis."""
    quantization = x.quantization if isinstance(x, Tensor) else None
    return quantization if quantization and quantization.axis is None else None
