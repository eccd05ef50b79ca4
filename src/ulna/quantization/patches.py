"""Sampling the input patches of a layer, without building its whole im2col matrix."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ulna.ir.types import Array
from ulna.quantization.graph import get_attributes
from ulna.quantization.layers import Layer


@dataclass(frozen=True)
class Window:
    input_shape: tuple[int, ...]
    input_indices: list[Array]
    """For each spatial axis, the input index of each `[output index, tap]`, or -1 for padding."""

    @classmethod
    def from_layer(cls, layer: Layer, input_shape: tuple[int, ...]) -> Self:
        """Describe `layer` on an input with spatial `input_shape`. A matrix product has one tap."""
        rank = len(input_shape)
        attributes = get_attributes(layer.node)
        pads = attributes.get("pads", [0] * 2 * rank)
        input_indices = []
        for axis, size in enumerate(input_shape):
            stride = attributes.get("strides", [1] * rank)[axis]
            dilation = attributes.get("dilations", [1] * rank)[axis]
            offsets = np.arange(layer.kernel_shape[axis] if layer.kernel_shape else 1) * dilation
            before, after = pads[axis::rank]
            if attributes.get("auto_pad", b"").startswith(b"SAME"):
                before = offsets[-1] // 2  # Within a stride of the exact padding.
                after = offsets[-1] - before
            if layer.node.op_type == "ConvTranspose":
                positions = np.arange(size * stride)[:, np.newaxis] + before - offsets
                indices = np.where(positions % stride == 0, positions // stride, -1)
            else:
                starts = np.arange(-before, size + after - offsets[-1], stride)
                indices = starts[:, np.newaxis] + offsets
            input_indices.append(np.where((indices >= 0) & (indices < size), indices, -1))
        return cls(input_shape, input_indices)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(len(indices) for indices in self.input_indices)

    def sample_patches(self, pixels: Array, count: int, generator: np.random.Generator) -> Array:
        """Draw at most `count` distinct `[channel, tap]` patches of `[item, channel, pixel]`."""
        population_shape = (len(pixels), *self.output_shape)
        population = math.prod(population_shape)
        chosen = np.sort(generator.choice(population, min(count, population), replace=False))
        items, *coordinates = np.unravel_index(chosen, population_shape)
        pixel_indices = np.zeros((len(chosen), 1), np.intp)
        is_inside = np.ones((len(chosen), 1), bool)
        for size, table, coordinate in zip(
            self.input_shape, self.input_indices, coordinates, strict=True
        ):
            indices = table[coordinate][:, np.newaxis]
            pixel_indices = pixel_indices[..., np.newaxis] * size + np.maximum(indices, 0)
            pixel_indices = pixel_indices.reshape(len(chosen), -1)
            is_inside = (is_inside[..., np.newaxis] & (indices >= 0)).reshape(len(chosen), -1)
        patches: Array = pixels[items[:, np.newaxis], :, pixel_indices]
        patches[~is_inside] = 0
        return patches.swapaxes(1, 2)
