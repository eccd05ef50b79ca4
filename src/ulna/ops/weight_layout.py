"""Converts the dense weights of a flattened feature map between NCHW and NHWC."""

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import InputError
from ulna.ir.types import Array
from ulna.ops.movement import Transpose


def convert_fc_weights(
    weights: ArrayLike,
    *,
    channels: int,
    height: int,
    width: int,
    trained_layout: str,
    axis: int = -1,
) -> Array:
    """Reorder `axis` of dense weights from `trained_layout` to the other of NCHW and NHWC."""
    array = np.asarray(weights)
    if trained_layout not in ("NCHW", "NHWC"):
        raise InputError(f"trained_layout must be 'NCHW' or 'NHWC', not {trained_layout!r}")
    if not -array.ndim <= axis < array.ndim:
        raise InputError(f"weights of shape {array.shape} have no axis {axis}")
    if min(channels, height, width) < 1 or array.shape[axis] != channels * height * width:
        raise InputError(
            f"axis {axis} of the weights has length {array.shape[axis]}, but {channels} channels"
            f" of {height} by {width} need {channels * height * width}"
        )
    if trained_layout == "NCHW":
        return reorder_features(array, (channels, height, width), Transpose((1, 2, 0)), axis)
    return reorder_features(array, (height, width, channels), Transpose((2, 0, 1)), axis)


def reorder_features(
    weights: Array, shape: tuple[int, ...], transpose: Transpose, axis: int = -1
) -> Array:
    """Treat `axis` as a flattened tensor of `shape`, and transpose that."""
    indices = np.arange(weights.shape[axis]).reshape(shape)
    return np.take(weights, transpose.evaluate(indices).ravel(), axis)
