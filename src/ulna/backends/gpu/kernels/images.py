"""Addresses the input pixels of a sliding window, and the output pixels of a tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from ulna.backends.gpu.kernels.context import OutputVector
from ulna.backends.gpu.kernels.rows import Row
from ulna.backends.gpu.kernels.shader import ShaderBuilder
from ulna.backends.gpu.kernels.views import View
from ulna.codegen.wgsl.math import convert_value
from ulna.codegen.wgsl.values import Index, Value
from ulna.ir.dims import Shape, ceil_div, minimum, multiply_dims
from ulna.ir.types import INT32
from ulna.ops.window import Window

_MAX_PADDED_EXTENT: Final = 1 << 30
"""Coordinates are int32, and a tile may extend beyond the padding."""

type Coordinates = tuple[Index, Index]
"""A vertical and a horizontal index."""


@dataclass(frozen=True, eq=False)
class Pixel:
    """A row of channels. If the pixel is padding, `row` points to the nearest real pixel."""

    row: Row
    is_inside: Value | None = None
    """`None` if the pixel is never padding."""
    zero_point: int = 0

    def mask_padding(self, value: Value, fill: int = 0) -> Value:
        """Return `value`, or `fill` if the pixel is padding."""
        return value if self.is_inside is None else self.is_inside.select(value, fill)

    def center_vec4(self, value: Value) -> Value:
        """Subtract the zero point from a loaded `value`. Padding gives 0."""
        if value.dtype.kind != "f":
            value = convert_value(value, INT32) - self.zero_point
        return self.mask_padding(value)

    def load_centered(self, vec4_index: Index) -> Value:
        return self.center_vec4(self.row.load_vec4(vec4_index))


class Image:
    """A view of `[batch, height, width, channels]` or `[batch, height, width, groups, channels]`.

    `view` must have uniform rows.
    """

    def __init__(
        self, builder: ShaderBuilder, view: View, window: Window, zero_point: int = 0
    ) -> None:
        self._builder = builder
        self._view = view
        self._window = window
        self._zero_point = zero_point
        for size, pads, stride in zip(view.shape[1:3], window.pads, window.strides, strict=True):
            extent = size + sum(pads) + stride
            builder.require_at_most("a padded image's extent", extent, _MAX_PADDED_EXTENT)

    @property
    def clipped_kernel(self) -> Shape:
        """Per axis, the maximum number of one window's taps that lie inside the image."""
        axes = zip(self._window.kernel, self._window.dilations, self._view.shape[1:3], strict=True)
        return tuple(minimum(taps, ceil_div(size, dilation)) for taps, dilation, size in axes)

    def locate_pixel(
        self, batch: Index, output: Coordinates, offset: Coordinates, group: Index = 0
    ) -> Pixel:
        """Return the input pixel at `offset` from the origin of the window of pixel `output`."""
        builder = self._builder
        window = self._window
        is_inside = None
        row_index = batch
        for axis, size in enumerate(self._view.shape[1:3]):
            origin = output[axis] * window.strides[axis] - builder.load_dim(window.pads[axis][0])
            coordinate = builder.make_index(origin + offset[axis])
            clamped = coordinate.call("clamp", 0, builder.load_dim(size - 1))
            row_index = row_index * builder.load_dim(size) + clamped
            if window.pads[axis] != (0, 0):
                is_in_range = clamped == coordinate
                is_inside = is_in_range if is_inside is None else is_inside & is_in_range
        group_count = multiply_dims(self._view.shape[3:-1])
        row_index = row_index * builder.load_dim(group_count) + group
        return Pixel(Row.from_index(builder, self._view, row_index), is_inside, self._zero_point)

    def emit_tap_loop(self) -> Iterator[tuple[Index, Coordinates]]:
        """Loop over the window, and yield each tap's index and offset."""
        height, width = self._window.kernel
        dilation_y, dilation_x = self._window.dilations
        for tap in self._builder.emit_for(height * width):
            y, x = self._builder.unravel_index(tap, height, width)
            yield tap, (y * dilation_y, x * dilation_x)

    def emit_clipped_tap_loop(self, output: Coordinates) -> Iterator[Coordinates]:
        """Loop over the offsets of `clipped_kernel` taps, which include all inside the image."""
        first_y, first_x = (self._find_first_tap(axis, output[axis]) for axis in range(2))
        dilation_y, dilation_x = self._window.dilations
        for tap in self._builder.emit_for(multiply_dims(self.clipped_kernel)):
            y, x = self._builder.unravel_index(tap, *self.clipped_kernel)
            yield (first_y + y) * dilation_y, (first_x + x) * dilation_x

    def _find_first_tap(self, axis: int, output_index: Index) -> Index:
        builder = self._builder
        window = self._window
        last_start = window.kernel[axis] - self.clipped_kernel[axis]
        if last_start == 0:
            return 0
        dilation = window.dilations[axis]
        padding = builder.load_dim(window.pads[axis][0]) - output_index * window.strides[axis]
        padding = builder.make_index(padding).call("max", 0)
        padded_tap_count, _ = builder.emit_divmod(padding + (dilation - 1), dilation)
        return builder.make_index(padded_tap_count).call("min", builder.load_dim(last_start))


@dataclass(frozen=True)
class OutputTiling:
    """Partitions the image `output` into tiles of `height` by `width` pixels."""

    output: View
    height: int
    width: int

    @property
    def tile_counts(self) -> Shape:
        batch, height, width, _ = self.output.shape
        return batch, ceil_div(height, self.height), ceil_div(width, self.width)

    def make_results(
        self,
        builder: ShaderBuilder,
        tile: Sequence[Index],
        vec4_index: Index,
        values: Sequence[Value],
    ) -> list[OutputVector]:
        """Assign `values`, in row-major order, to the pixels of the tile at coordinates `tile`."""
        results = []
        for index, value in enumerate(values):
            row_index, is_inside = self.locate_pixel(builder, tile, *divmod(index, self.width))
            results.append(OutputVector(row_index, vec4_index, value, is_inside))
        return results

    def locate_pixel(
        self, builder: ShaderBuilder, tile: Sequence[Index], y: Index, x: Index
    ) -> tuple[Index, Value]:
        """Return the output row of pixel `(y, x)` of `tile`, and whether it is inside the image."""
        row_index, *tile_indices = tile
        is_inside = builder.is_active
        tile_shape = self.height, self.width
        axes = zip(tile_indices, (y, x), tile_shape, self.output.shape[1:3], strict=True)
        for tile_index, offset, tile_size, size in axes:
            coordinate = tile_index * tile_size + offset
            if (isinstance(offset, Value) or offset > 0) and size % tile_size != 0:
                coordinate = builder.make_index(coordinate)
                is_inside &= coordinate < builder.load_dim(size)
                coordinate = coordinate.call("min", builder.load_dim(size - 1))
            row_index = row_index * builder.load_dim(size) + coordinate
        return row_index, is_inside
