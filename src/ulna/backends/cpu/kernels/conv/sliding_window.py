"""The loop nest of depthwise convolution and pooling, which slide a window over each channel.

A tile is a few rows by a few columns of output. Each input column under the tile is loaded once,
and accumulated into every output whose window contains it.
"""

import dataclasses
import itertools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple, Protocol

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Epilogue, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.conv.column_tiling import ColumnTile, ColumnTiling
from ulna.backends.cpu.kernels.strided_pointer import LaneMap, StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.window_rows import WindowedRows
from ulna.backends.cpu.runtime.command_buffer import CACHE_LINE_BYTES
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import ceil_div, get_size_hint
from ulna.ir.types import INT64
from ulna.ops.window import Window

_MAX_EMITTED_TAPS: Final = 3000
"""Bounds the code size: the taps of all specialized copies of a tile, together."""
_PREFETCH_DISTANCE_BYTES: Final = 8192
_MAX_PREFETCHES_PER_ROW: Final = 16

type RowTaps = tuple[int | None, ...]
"""For each input row of a row group, its row index in the window of one output, or `None`."""

type _Accumulators = dict[tuple[int, int, int], Value]
"""Indexed by output row, output column and channel vector."""


class WindowReducer(Protocol):
    """The arithmetic on the pixels under a window, for one block of channels."""

    def merge_rows(self, rows: Sequence[Value]) -> Sequence[Value]:
        """Convert one column of a row group, as stored, to one operand per channel vector."""

    def accumulate(
        self,
        accumulator: Value | None,
        operand: Value | None,
        taps: RowTaps,
        column: int,
        vector_index: int,
    ) -> Value | None:
        """Add `operand`, which is `None` in the padding. `accumulator` is initially `None`."""

    def finalize(self, accumulator: Value | None, emit_tap_count: Callable[[], Index]) -> Value:
        """Return the output. `emit_tap_count` counts the taps that are inside the image."""


@dataclass(frozen=True, kw_only=True)
class WindowTileConfig:
    """The register tile of a sliding-window kernel."""

    height: int
    width: int
    channel_vectors: int = 1
    row_group_size: int = 1
    """The input rows that are merged into one operand."""
    is_column_major: bool = True
    """Whether each input column is finished before the next. All weights must stay in registers."""


class _Tile(NamedTuple):
    columns: ColumnTile
    channel_count: int
    input_rows: Mapping[int, StridedPointer]
    """Pointers to the tile's left edge, by the offset of the row from the top of the tile."""
    is_row_inside: Mapping[int, Value]
    epilogues: Sequence[Epilogue]
    """One for each output row."""


class SlidingWindowKernel(Kernel):
    """Emits the loops and the loads. A subclass supplies the arithmetic as a `WindowReducer`."""

    def __init__(
        self,
        group: FusionGroup,
        allocator: BufferAllocator,
        window: Window,
        config: WindowTileConfig,
        fill_value: float,
        *,
        can_pack_pixels: bool = True,
    ) -> None:
        """`can_pack_pixels` allows several pixels per vector, if there are few channels."""
        super().__init__(group, allocator)
        self.window = window
        self.config = config
        self.row_granularity = config.height
        self.input = WindowedRows(self, self.get_operand(0), window, fill_value)
        self.channel_block_size = config.channel_vectors * self.target.lane_count
        self.channel_block_count = ceil_div(self.output.channels, self.channel_block_size)
        self.columns = self._select_column_tiling(can_pack_pixels=can_pack_pixels)
        self.pixels_per_vector = self.columns.pixels_per_vector
        tile_width = self.columns.vector_count * self.pixels_per_vector
        tile_channels = self.channel_block_size // self.pixels_per_vector
        self.tile = f"{config.height}x{tile_width}x{tile_channels}"
        if config.height > 1:  # The rows of a tile that are past the work item are stored here.
            row_length = self.output.width * self.output.pixel_stride + self.output.channels
            self.workspace_bytes = row_length * self.output.view.storage_format.dtype.itemsize

        self.window_rows = [self._get_tap_offsets(0, y) for y in range(config.height)]
        """For each output row of a tile, the offsets of its input rows."""
        self.row_offsets = sorted(set(itertools.chain(*self.window_rows)))
        self.row_groups = [
            *itertools.batched(self.row_offsets, config.row_group_size, strict=False)
        ]
        self.row_taps: list[list[RowTaps]] = [
            [
                tuple(rows.index(offset) if offset in rows else None for offset in row_group)
                for rows in self.window_rows
            ]
            for row_group in self.row_groups
        ]
        """Indexed by row group, and then by output row."""

    def _select_column_tiling(self, *, can_pack_pixels: bool) -> ColumnTiling:
        channels = self.output.channels
        lane_count = self.target.lane_count
        pixels_per_vector = 1
        vector_count = self.config.width
        if can_pack_pixels and isinstance(channels, int) and channels <= lane_count // 2:
            interior_width = get_size_hint(self.output.width) - self.window.spans[1]
            interior_vectors = interior_width // (lane_count // channels)
            if interior_vectors > 0:
                pixels_per_vector = lane_count // channels
                vector_count = min(vector_count, 4, max(interior_vectors // 4, 1))
        return ColumnTiling(
            window=self.window,
            input_width=self.input.iteration_view.width,
            output_width=self.output.width,
            vector_count=vector_count,
            pixels_per_vector=pixels_per_vector,
        )

    @abstractmethod
    def make_reducer(self, builder: KernelBuilder, channel: Index, count: int) -> WindowReducer:
        """Return the reducer of the `count` channels that start at `channel`."""

    def estimate_cycles(self) -> float:
        operand_count = self.estimate_vector_count() * self.window.kernel[1] * len(self.row_groups)
        return super().estimate_cycles() + operand_count / self.target.costs.multiplies_per_cycle

    def emit(self, builder: KernelBuilder) -> None:
        next_row = builder.make_variable(builder.first_row)
        with builder.emit_while(lambda: next_row.value < builder.end_row, at_least_once=True):
            row = next_row.value
            output_height = builder.load_dim(self.input.output_height)
            _, y = self.input.emit_position(builder, row)
            rows_left_in_image = output_height - y
            rows_left = builder.emit_min(builder.end_row - row, rows_left_in_image)
            row_count = builder.make_index(builder.emit_min(rows_left, self.config.height))
            self._emit_rows(builder, row, row_count)
            next_row.value = row + row_count

    def _emit_rows(self, builder: KernelBuilder, first_row: Value, row_count: Value) -> None:
        """Emit all tiles of `row_count` output rows, which is at most the tile height."""
        config = self.config
        rows = self.input.emit_row_pointers(builder, first_row, self.row_offsets)
        pointers, flags = zip(*rows, strict=True)
        is_row_inside = dict(zip(self.row_offsets, flags, strict=True))
        epilogues = self._make_row_epilogues(builder, first_row, row_count)
        output_vector_count = config.height * config.width * config.channel_vectors
        max_tile_copies = _MAX_EMITTED_TAPS // (math.prod(self.window.kernel) * output_vector_count)
        for channel, channel_count in builder.emit_channel_block_loop(
            self, self.output.channels, [self.channel_block_size]
        ):
            reducer = self.make_reducer(builder, channel, channel_count)
            for x, columns in self.columns.emit_tile_loop(builder, max_tile_copies):
                left = x * self.window.strides[1] - builder.load_dim(self.window.pads[1][0])
                input_rows = {
                    offset: pointer.advance(left, channel)
                    for offset, pointer in zip(self.row_offsets, pointers, strict=True)
                }
                tile_epilogues = [epilogue.advance(x, channel) for epilogue in epilogues]
                tile = _Tile(columns, channel_count, input_rows, is_row_inside, tile_epilogues)
                if self.input.view.buffer.is_graph_io and self.pixels_per_vector > 1:
                    self._emit_prefetches(tile)
                self._emit_tile(builder, reducer, tile)

    def _make_row_epilogues(
        self, builder: KernelBuilder, first_row: Value, row_count: Value
    ) -> list[Epilogue]:
        """Make one epilogue per row of a tile. Rows past `row_count` store to the workspace."""
        epilogues = [self.make_epilogue(builder, first_row)]
        for index in range(1, self.config.height):
            row = first_row + builder.emit_min(index, row_count - 1)
            epilogue = self.make_epilogue(builder, row)
            pointer = epilogue.output.pointer.select_or(row_count > index, builder.scratch)
            output = epilogue.output.with_pointer(pointer)
            epilogues.append(dataclasses.replace(epilogue, output=output))
        return epilogues

    def _emit_prefetches(self, tile: _Tile) -> None:
        """Prefetch a graph input. The hardware prefetcher misses several short rows in one page."""
        stride_y, stride_x = self.window.strides
        itemsize = self.input.view.storage_format.dtype.itemsize
        pixel_bytes = get_size_hint(self.input.iteration_view.pixel_stride) * itemsize
        pixel_count = tile.columns.vector_count * tile.columns.pixels_per_vector * stride_x
        byte_offsets = range(0, pixel_count * pixel_bytes, max(pixel_bytes, CACHE_LINE_BYTES))
        for row_offset in self.row_offsets[-self.config.height * stride_y :]:
            pointer = tile.input_rows[row_offset].pointer
            for offset in byte_offsets[:_MAX_PREFETCHES_PER_ROW]:
                (pointer + (offset + _PREFETCH_DISTANCE_BYTES)).prefetch(level=2)

    def _emit_tile(self, builder: KernelBuilder, reducer: WindowReducer, tile: _Tile) -> None:
        """Load each input column of each row group once, and store outputs as they complete."""
        vector_count = -(-tile.channel_count // builder.lane_count)
        itemsize = self.output.view.storage_format.dtype.itemsize
        loads = list(itertools.product(range(len(self.row_groups)), tile.columns.is_inside))
        if self.config.is_column_major:
            loads.sort(key=lambda load: load[1])
        consumers = self._map_column_consumers(tile.columns)
        accumulators: _Accumulators = {}
        completed: list[int] = []
        for group_index, column in loads:
            row_group = self.row_groups[group_index]
            operands = self._emit_operands(builder, reducer, tile, row_group, column)
            for x, window_column in consumers[column]:
                for y, taps in enumerate(self.row_taps[group_index]):
                    if all(tap is None for tap in taps):
                        continue
                    for index, operand in enumerate(operands):
                        previous = accumulators.get((y, x, index))
                        result = reducer.accumulate(previous, operand, taps, window_column, index)
                        if result is not None:
                            accumulators[y, x, index] = result
                is_last_group = group_index == len(self.row_groups) - 1
                if is_last_group and window_column == self.window.kernel[1] - 1:
                    completed.append(x)
            # Narrow outputs are held back until they fill a register.
            fills_register = len(completed) * vector_count * itemsize >= 4
            if fills_register or tile.columns.vector_count - 1 in completed:
                self._emit_stores(builder, reducer, tile, accumulators, completed)
                completed = []

    def _map_column_consumers(self, columns: ColumnTile) -> Mapping[int, list[tuple[int, int]]]:
        """Map each input column to the `(output column, window column)` pairs that read it."""
        consumers = defaultdict(list)
        for x in range(columns.vector_count):
            offsets = self._get_tap_offsets(1, x * columns.pixels_per_vector)
            for window_column, column in enumerate(offsets):
                consumers[column].append((x, window_column))
        return consumers

    def _emit_operands(
        self,
        builder: KernelBuilder,
        reducer: WindowReducer,
        tile: _Tile,
        row_group: Sequence[int],
        column: int,
    ) -> Sequence[Value | None]:
        """Load `column` of `row_group` as one operand per vector; static padding gives `None`."""
        vector_count = -(-tile.channel_count // builder.lane_count)
        is_inside = tile.columns.is_inside[column]
        if is_inside is False:
            return [None] * vector_count
        rows = [tile.input_rows[offset] for offset in row_group]
        if isinstance(is_inside, Value):
            padding = self.input.get_padding_pointer(builder)
            rows = [
                row.with_pointer(row.advance(column).pointer.select_or(is_inside, padding))
                for row in rows
            ]
            column = 0
        lane_count = vector_count * builder.lane_count
        lane_maps = _map_lanes(tile, column, self.window.strides[1], lane_count)
        operands = reducer.merge_rows([row.load_raw(lane_maps, lane_count)[0] for row in rows])
        return operands[:vector_count]

    def _emit_stores(
        self,
        builder: KernelBuilder,
        reducer: WindowReducer,
        tile: _Tile,
        accumulators: _Accumulators,
        columns: Sequence[int],
    ) -> None:
        """Finalize the output `columns` of each row of `tile`, and run the epilogue on them."""
        vector_count = -(-tile.channel_count // builder.lane_count)
        lane_maps: list[LaneMap] = []
        for x in columns:
            lane_maps += _map_lanes(tile, x * tile.columns.pixels_per_vector, 1, builder.lane_count)
        for y, epilogue in enumerate(tile.epilogues):
            results = [
                reducer.finalize(
                    accumulators.get((y, x, index)), partial(self._emit_tap_count, tile, y, x)
                )
                for x, index in itertools.product(columns, range(vector_count))
            ]
            epilogue.store(lane_maps, results)

    def _emit_tap_count(self, tile: _Tile, y: int, x: int) -> Index:
        """Count the taps of output `(y, x)` of `tile` that are inside the image."""
        columns = self._get_tap_offsets(1, x * tile.columns.pixels_per_vector)
        row_count = _count_true(tile.is_row_inside[offset] for offset in self.window_rows[y])
        column_count = _count_true(tile.columns.is_inside[column] for column in columns)
        return row_count * column_count

    def _get_tap_offsets(self, axis: int, output_index: int) -> range:
        """Return the input offsets along `axis` that output `output_index` of a tile reads."""
        first = output_index * self.window.strides[axis]
        return range(first, first + self.window.spans[axis], self.window.dilations[axis])


def _count_true(flags: Iterable[bool | Value]) -> Index:
    return sum(flag.convert(INT64) if isinstance(flag, Value) else int(flag) for flag in flags)


def _map_lanes(tile: _Tile, first_pixel: int, stride: int, lane_count: int) -> Sequence[LaneMap]:
    """Map vector lanes to the channels of `first_pixel`, or of several pixels `stride` apart."""
    pixel_count = tile.columns.pixels_per_vector
    if pixel_count == 1:
        return map_lanes_per_pixel(1, tile.channel_count, lane_count, first_pixel)
    pixels = range(first_pixel, first_pixel + pixel_count * stride, stride)
    return [tuple(itertools.product(pixels, range(tile.channel_count)))]
