"""Conversions between channels-first images and the column matrices of a sliding window."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ulna._limits import limits
from ulna.errors import ShapeError
from ulna.ir.dims import Shape, multiply_dims, require_static
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import Array, TensorType
from ulna.ops.window import Window


def _compute_tap_coordinates(window: Window, image_size: Shape) -> Array:
    """Return the image coordinates that the window reads, as `[axes, taps, output positions]`."""
    output_size = require_static(window.compute_output_size(image_size))
    rank = len(window.kernel)
    byte_count = 8 * rank * math.prod(window.kernel) * math.prod(output_size)
    limits.enforce("memory", byte_count, "the size of a window's coordinates in bytes")
    taps = np.indices(window.kernel).reshape(rank, -1).T * window.dilations
    origins = np.indices(output_size).reshape(rank, -1).T * window.strides
    origins -= require_static(before for before, _ in window.pads)
    return np.moveaxis(taps[:, None] + origins, -1, 0)


def _flatten_coordinates(coordinates: Array, image_size: tuple[int, ...]) -> tuple[Array, Array]:
    """Return row-major offsets, and a mask of the coordinates that are inside the image."""
    bounds = np.reshape(image_size, (-1, *(1,) * (coordinates.ndim - 1)))
    is_inside = np.asarray(((coordinates >= 0) & (coordinates < bounds)).all(axis=0))
    valid = np.where(is_inside, coordinates, 0).astype(np.intp)
    return np.asarray(np.ravel_multi_index(tuple(valid), image_size)), is_inside


@dataclass(frozen=True)
class Col2Im(Op):
    """Sum `[batch, channels, taps, output positions]` into the image pixels of their windows."""

    window: Window
    image_size: Shape

    def infer(self, columns: TensorType) -> TensorType:
        position_count = multiply_dims(self.window.compute_output_size(self.image_size))
        message = f"the columns {columns} must have {position_count} window positions"
        require_equal(columns.shape[-1], position_count, message)
        return columns.with_shape(*columns.shape[:2], *self.image_size)

    def evaluate(self, columns: Array) -> Array:
        size = require_static(self.image_size)
        offsets, is_inside = _flatten_coordinates(_compute_tap_coordinates(self.window, size), size)
        image = np.zeros((*columns.shape[:2], math.prod(size)), columns.dtype)
        for tap, mask in enumerate(is_inside):  # The offsets of one tap are distinct.
            image[:, :, offsets[tap, mask]] += columns[:, :, tap, mask]
        return image.reshape(*columns.shape[:2], *size)


@dataclass(frozen=True)
class DeformableIm2Col(Op):
    """Sample each tap at its displaced position, with linear interpolation and zero padding.

    Operands: images `[batch, groups, channels, *size]` and displacements `[batch, groups, taps,
    axes, output positions]`. The result is `[batch, groups, channels, taps, output positions]`.
    """

    window: Window

    def infer(self, images: TensorType, displacements: TensorType) -> TensorType:
        position_count = multiply_dims(self.window.compute_output_size(images.shape[3:]))
        tap_count = math.prod(self.window.kernel)
        rank = len(self.window.kernel)
        expected = *images.shape[:2], tap_count, rank, position_count
        message = f"the offsets {displacements} must have shape {list(expected)}"
        if displacements.rank != len(expected):
            raise ShapeError(message)
        for size, expected_size in zip(displacements.shape, expected, strict=True):
            require_equal(size, expected_size, message)
        return images.with_shape(*images.shape[:3], tap_count, position_count)

    def evaluate(self, images: Array, displacements: Array) -> Array:
        size = images.shape[3:]
        taps = _compute_tap_coordinates(self.window, size)
        columns = np.zeros((*images.shape[:3], *taps.shape[1:]), images.dtype)
        for index in np.ndindex(images.shape[:2]):
            pixels = images[index].reshape(images.shape[2], math.prod(size))
            coordinates = taps + displacements[index].swapaxes(0, 1)
            floors = np.floor(coordinates)
            for corner in itertools.product((0, 1), repeat=len(size)):
                neighbors = floors + np.reshape(corner, (-1, 1, 1))
                offsets, is_inside = _flatten_coordinates(neighbors, size)
                weights = (1 - np.abs(coordinates - neighbors)).prod(axis=0).astype(images.dtype)
                columns[index] += np.where(is_inside, pixels[:, offsets] * weights, 0)
        return columns
