"""Resizing a region whose bounds are an operand, as TensorFlow's `crop_and_resize` does."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.errors import InputError, ShapeError
from ulna.ir.dims import require_static
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT32, Array, TensorType
from ulna.ops.resize import Resize

_TIE_TOLERANCE: Final = 1e-6
"""A coordinate this close to the midpoint of two inputs is a tie with a rounding error."""


@dataclass(frozen=True)
class CropAndResize(Op):
    """Resample a region along each axis of `resizes`. Samples outside the input get `fill_value`.

    Operands: the input, and the region's start on each axis followed by its ends, from 0 to 1.
    """

    resizes: tuple[Resize, ...]
    fill_value: float

    def infer(self, x: TensorType, region: TensorType) -> TensorType:
        message = f"roi must have a start and an end for {len(self.resizes)} axes, but is {region}"
        if region.rank != 1:
            raise ShapeError(message)
        require_equal(region.size, 2 * len(self.resizes), message)
        for resize in self.resizes:
            x = resize.infer(x)
        return x

    def evaluate(self, x: Array, region: Array) -> Array:
        if not np.isfinite(region).all():
            raise InputError(f"roi must be finite, but is {region.tolist()}")
        dtype = self.infer(TensorType(x.shape, x.dtype), TensorType(region.shape, FLOAT32)).dtype
        is_outside = np.zeros((1,) * x.ndim, bool)
        for resize, start, end in zip(self.resizes, *np.split(region, 2), strict=True):
            input_size = x.shape[resize.axis]
            (output_size,) = require_static([resize.size])
            if (start, end, output_size) == (0, 1, input_size):
                continue
            centers = _compute_centers(np.float32(start), np.float32(end), input_size, output_size)
            x = resize.evaluate(x, centers.clip(0, input_size - 1).astype(np.float64))
            mask = (centers < 0) | (centers > input_size - 1)
            is_outside = is_outside | mask.reshape(-1, *(1,) * (x.ndim - 1 - resize.axis))
        return np.where(is_outside, np.array(self.fill_value).astype(dtype), x.astype(dtype))


def _compute_centers(
    start: np.float32, end: np.float32, input_size: int, output_size: int
) -> Array:
    """Return each output's input coordinate, rounded to float32 as ONNX Runtime rounds it."""
    if output_size == 1:
        return np.array([0.5 * (start + end) * (input_size - 1)])
    steps = (
        np.arange(output_size, dtype=FLOAT32) * (end - start) * (input_size - 1) / (output_size - 1)
    )
    centers = start * (input_size - 1) + steps
    ties = np.floor(centers) + 0.5
    return np.asarray(np.where(np.abs(centers - ties) < _TIE_TOLERANCE, ties, centers))
