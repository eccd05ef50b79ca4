"""Splits an output row of a sliding window into tiles, and finds which input columns are padding.

For a static width, the padding is resolved during code generation. For a dynamic width, the pixels
at the borders are computed one by one, with run-time bounds checks.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import Dim, ceil_div, maximum, minimum
from ulna.ops.window import Window

_MAX_DYNAMIC_TILE_WIDTH: Final = 6


class ColumnTile(NamedTuple):
    """The horizontal extent of one tile."""

    vector_count: int
    pixels_per_vector: int
    """Above 1 only if the channels of several adjacent pixels fit in one vector."""
    is_inside: Mapping[int, bool | Value]
    """For each input column at which a load starts, whether the column is inside the image.

    Columns are counted from the left edge of the tile's first window.
    """


@dataclass(frozen=True, kw_only=True)
class ColumnTiling:
    """The division of an output row into tiles of `vector_count` vectors."""

    window: Window
    input_width: Dim
    output_width: Dim
    vector_count: int
    pixels_per_vector: int

    def emit_tile_loop(
        self, builder: KernelBuilder, max_tile_copies: int
    ) -> Iterator[tuple[Index, ColumnTile]]:
        """Yield the first output column of each tile, and the tile.

        The caller's loop body is emitted at most `max(max_tile_copies, 2)` times.
        """
        static_tiles = self._group_static_tiles() if self.pixels_per_vector == 1 else []
        if not 0 < len(static_tiles) <= max_tile_copies:
            yield from self._emit_interior_and_border_loops(builder)
            return
        for tile, starts in static_tiles:
            for x in builder.emit_for(starts[0], starts[-1] + 1, self.vector_count):
                yield x, tile

    def _emit_interior_and_border_loops(
        self, builder: KernelBuilder
    ) -> Iterator[tuple[Index, ColumnTile]]:
        """Yield full tiles that read no padding, and then the other pixels one by one."""
        stride = self.window.strides[1]
        pad_left = self.window.pads[1][0]
        tile_width = self.vector_count * self.pixels_per_vector
        interior_start = minimum(ceil_div(pad_left, stride), self.output_width)
        last_interior_x = (self.input_width + pad_left - self.window.spans[1]) // stride
        interior_end = minimum(last_interior_x + 1, self.output_width)
        interior_width = builder.make_index(
            builder.load_dim(maximum(interior_end - interior_start, 0))
        )
        interior_width = (interior_width >= tile_width).select(interior_width, 0)
        columns = self._list_input_columns(self.vector_count, self.pixels_per_vector)
        tile = ColumnTile(self.vector_count, self.pixels_per_vector, dict.fromkeys(columns, True))
        for start in builder.emit_for(0, interior_width, tile_width):
            offset = builder.emit_min(start, interior_width - tile_width)
            yield offset + builder.load_dim(interior_start), tile

        for index in builder.emit_for(0, builder.load_dim(self.output_width) - interior_width):
            is_left_border = builder.make_index(index) < builder.load_dim(interior_start)
            x = is_left_border.select(index, index + interior_width)
            left = x * stride - builder.load_dim(pad_left)
            is_inside = {
                column: (left + column >= 0) & (left + column < builder.load_dim(self.input_width))
                for column in self._list_input_columns(1)
            }
            yield x, ColumnTile(1, 1, is_inside)

    def _group_static_tiles(self) -> list[tuple[ColumnTile, list[int]]]:
        """Return each run of equal tiles with their first columns, or none for a dynamic size."""
        match self.input_width, self.output_width, self.window.pads[1][0]:
            case int(input_width), int(output_width), int(pad_left):
                pass
            case _:
                return []

        def make_tile(x: int) -> ColumnTile:
            count = min(self.vector_count, output_width - x)
            left = x * self.window.strides[1] - pad_left
            columns = self._list_input_columns(count)
            is_inside = {column: 0 <= left + column < input_width for column in columns}
            return ColumnTile(count, 1, is_inside)

        groups = itertools.groupby(range(0, output_width, self.vector_count), make_tile)
        return [(tile, list(starts)) for tile, starts in groups]

    def _list_input_columns(self, vector_count: int, pixels_per_vector: int = 1) -> list[int]:
        """List the input columns at which the loads of a tile start."""
        taps = range(0, self.window.spans[1], self.window.dilations[1])
        stride = pixels_per_vector * self.window.strides[1]
        return sorted({index * stride + tap for index in range(vector_count) for tap in taps})


def select_tile_width(row_width: Dim, max_tile_width: int) -> int:
    """Return the smallest tile width that covers a row in as few tiles as `max_tile_width` does."""
    max_tile_width = max(max_tile_width, 1)
    if not isinstance(row_width, int):
        return min(max_tile_width, _MAX_DYNAMIC_TILE_WIDTH)
    tile_count = -(-row_width // max_tile_width)
    return -(-row_width // tile_count)
