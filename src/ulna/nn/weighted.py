"""Layers with weights. Weights and biases are arrays, or tensors such as further inputs."""

from typing import Any

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import Quantization
from ulna.nn import options
from ulna.nn.options import Padding, Pair
from ulna.nn.tensor import Operand, Tensor, apply_layer, constant, convert_to_tensor


def conv2d(
    x: Tensor,
    weights: Operand,
    bias: Operand | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = "valid",
    dilation: Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    layout: str = "NHWC",
    quantization: Quantization | None = None,
) -> Tensor:
    """Convolve `x` with `weights`.

    The weights are `[O, H, W, C / groups]` for NHWC, and `[O, C / groups, H, W]` for NCHW.
    """
    (groups,) = options.parse_integers("groups", groups, 1)
    return _apply_weighted_layer(
        "conv2d",
        x,
        weights,
        bias,
        quantization,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation=activation,
        layout=layout,
    )


def depthwise_conv2d(
    x: Tensor,
    weights: Operand,
    bias: Operand | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = "valid",
    dilation: Pair = 1,
    activation: str | None = None,
    layout: str = "NHWC",
    quantization: Quantization | None = None,
) -> Tensor:
    """Convolve each of the `C` channels of `x` with `M` filters.

    The weights are `[1, H, W, C * M]` in both layouts. Output `c * M + m` reads channel `c`.
    """
    return _apply_weighted_layer(
        "depthwise_conv2d",
        x,
        weights,
        bias,
        quantization,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=None,
        activation=activation,
        layout=layout,
    )


def fully_connected(
    x: Tensor,
    weights: Operand,
    bias: Operand | None = None,
    *,
    activation: str | None = None,
    quantization: Quantization | None = None,
) -> Tensor:
    """Multiply `x` by `[outputs, inputs]` weights.

    Each batch item is flattened first, unless the last axis of `x` has size `inputs`.
    """
    return _apply_weighted_layer(
        "fully_connected", x, weights, bias, quantization, activation=activation
    )


def _apply_weighted_layer(
    name: str,
    x: Tensor,
    weights: Operand,
    bias: Operand | None,
    quantization: Quantization | None,
    **attributes: Any,
) -> Tensor:
    if not isinstance(x, Tensor):
        raise InputError(f"{name} takes a tensor, such as a ulna.Input, not {type(x).__name__}")
    if x.quantization and not isinstance(weights, Tensor) and np.asarray(weights).dtype.kind != "f":
        raise InputError(
            f"the integer weights of {name} need a scale\n"
            "  help: pass nn.constant(weights, ulna.Quantization(scale, zero_point))"
        )
    weights = convert_to_tensor(weights, x)
    if bias is None:
        return apply_layer(name, [x, weights], quantization, **attributes)
    if x.quantization and weights.quantization and not isinstance(bias, Tensor):
        if np.asarray(bias).dtype.kind in "iu":  # An integer bias has the accumulator's scale.
            bias_scale = np.multiply(
                x.quantization.scale, weights.quantization.scale, dtype=np.float32
            )
            bias = constant(bias, Quantization(bias_scale, 0, axis=0))
    return apply_layer(name, [x, weights, convert_to_tensor(bias, x)], quantization, **attributes)
