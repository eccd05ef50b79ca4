"""Indexing along one axis: `Gather`, and `Resize`, which interpolates between gathered taps."""

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Epilogue, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.elementwise import emit_tile_loop
from ulna.backends.cpu.kernels.index_check import emit_index_check
from ulna.backends.cpu.kernels.strided_pointer import LaneMap, StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView, View
from ulna.backends.cpu.runtime.resize_rows import ResizeRows
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import get_size_hint, is_static, multiply_dims
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT64, Array
from ulna.ops.indexing import Gather
from ulna.ops.resize import Resize, ResizeTaps

_MAX_SHUFFLED_INDICES: Final = 1024
"""Up to this many constant indices along the vectorized axis are emitted as shuffles."""
_MAX_TAP_COUNT: Final = 64


class _IndexedAxis(enum.Enum):
    """The axis of the `IterationView` that contains the op's axis."""

    ROW = enum.auto()
    PIXEL = enum.auto()
    CHANNEL = enum.auto()


class GatherKernel(Kernel):
    """Computes `Resize`, or `Gather` with indices of rank 1, which has one tap and no weights."""

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        op = node.op
        if not isinstance(op, Resize) or not op.antialias:
            return None
        input_size = node.inputs[0].shape[op.axis]
        if not is_static([op.size, input_size]):
            return f"antialiasing requires static sizes, not {input_size} and {op.size}"
        tap_count = ResizeTaps(op, input_size, weights=False).tap_count
        if tap_count > _MAX_TAP_COUNT:
            return f"the filter has {tap_count} taps; the maximum is {_MAX_TAP_COUNT}"
        return None

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        node = group.nodes[0]
        op = node.op
        assert isinstance(op, Gather | Resize)
        self.op = op
        self.name = "gather" if isinstance(op, Gather) else "resize"
        source = self.get_operand(0)
        self.input_size = source.shape[op.axis]
        self.output_size = node.shape[op.axis]
        self.static_indices = _compute_static_indices(node)
        self.index_views = [
            self.add_read(view, is_streamable=False)
            for view in _split_taps(self._get_indices(node))
        ]
        self.weight_views: list[IterationView] = []
        if isinstance(op, Resize) and op.mode != "nearest":
            weights = allocator.allocate_generated(ResizeTaps(op, self.input_size, weights=True))
            self.weight_views = [IterationView(view) for view in _split_taps(weights)]

        last_row_axis = node.rank - (3 if node.rank >= 4 else 2)
        self.inner_row_count = multiply_dims(node.shape[op.axis + 1 : last_row_axis + 1])
        if op.axis > last_row_axis:
            is_last_axis = op.axis == node.rank - 1
            self.axis = _IndexedAxis.CHANNEL if is_last_axis else _IndexedAxis.PIXEL
            self.source = self.add_read(source)
        elif isinstance(op, Resize) and self.inner_row_count == 1:
            self.axis = _IndexedAxis.ROW
            self.source = self.add_read(source, ResizeRows(op, self.input_size))
        else:
            self.axis = _IndexedAxis.ROW
            self.source = self.add_read(source, is_streamable=False)

    def _get_indices(self, node: Node) -> View:
        """Return a view of shape `[tap, output position]`."""
        if isinstance(self.op, Resize):
            taps = ResizeTaps(self.op, self.input_size, weights=False)
            return self.allocator.allocate_generated(taps)
        return self.allocator.get_view(node.inputs[1]).broadcast((1, self.output_size))

    def estimate_cycles(self) -> float:
        gathers_lanes = self.axis is _IndexedAxis.CHANNEL and self.static_indices is None
        cycles_per_tap = self.target.lane_count if gathers_lanes else 1.5
        tap_count = self.estimate_vector_count() * len(self.index_views)
        return super().estimate_cycles() + tap_count * cycles_per_tap

    def emit(self, builder: KernelBuilder) -> None:
        for row in builder.emit_row_loop():
            if self.axis is _IndexedAxis.ROW:
                self._emit_row_gather(builder, row)
            elif self.axis is _IndexedAxis.PIXEL and self.output.channels != 1:
                self._emit_pixel_gather(builder, row)
            else:
                self._emit_lane_gather(builder, row)

    def _emit_row_gather(self, builder: KernelBuilder, row: Index) -> None:
        inner_row_count = builder.load_dim(self.inner_row_count)
        outer_row = row
        inner_row: Index = 0
        if self.inner_row_count != 1:
            outer_row, inner_row = builder.emit_divmod(row, inner_row_count)
        image, position = builder.emit_divmod(outer_row, builder.load_dim(self.output_size))
        indices = self._load_indices(builder, position)
        weights = _load_taps(builder, self.weight_views, position)
        image_start = image * builder.load_dim(self.input_size)
        sources = []
        for index in indices:
            source_row = (image_start + _to_scalar_index(index)) * inner_row_count + inner_row
            sources.append(builder.get_row_pointer(self.source, source_row))
        epilogue = self.make_epilogue(builder, row)
        views = [*self.epilogue_views, self.source]
        width = builder.load_dim(self.output.width)
        for pixel, channel, lanes in emit_tile_loop(builder, views, width, builder.lane_count):
            taps = [source.advance(pixel, channel).load(lanes) for source in sources]
            epilogue.advance(pixel, channel).store(lanes, _interpolate(taps, weights))

    def _emit_pixel_gather(self, builder: KernelBuilder, row: Index) -> None:
        source_row = builder.get_row_pointer(self.source, row)
        epilogue = self.make_epilogue(builder, row)
        block_sizes = [4 * builder.lane_count, builder.lane_count]
        for pixel in builder.emit_for(0, builder.load_dim(self.output_size)):
            indices = self._load_indices(builder, pixel)
            weights = _load_taps(builder, self.weight_views, pixel)
            sources = [source_row.advance(_to_scalar_index(index)) for index in indices]
            channel_count = builder.load_dim(self.output.channels)
            for channel, count in builder.emit_blocked_loop(channel_count, block_sizes):
                lanes = map_lanes_per_pixel(1, count, builder.lane_count)
                taps = [source.advance(0, channel).load(lanes) for source in sources]
                epilogue.advance(pixel, channel).store(lanes, _interpolate(taps, weights))

    def _emit_lane_gather(self, builder: KernelBuilder, row: Index) -> None:
        """Index each lane separately: along the channels, or the pixels of a single channel."""
        source_row = builder.get_row_pointer(self.source, row)
        row_epilogue = self.make_epilogue(builder, row)
        pixel_count = 1 if self.axis is _IndexedAxis.PIXEL else builder.load_dim(self.output.width)
        indices = self.static_indices
        for pixel in builder.emit_for(0, pixel_count):
            source = source_row.advance(pixel)
            epilogue = row_epilogue.advance(pixel)
            if indices is not None and indices.size <= _MAX_SHUFFLED_INDICES:
                self._emit_shuffles(builder, source, epilogue, indices)
            else:
                self._emit_gather_instructions(builder, source, epilogue)

    def _emit_shuffles(
        self, builder: KernelBuilder, source: StridedPointer, epilogue: Epilogue, indices: Array
    ) -> None:
        positions = range(get_size_hint(self.output_size))
        lane_count = builder.lane_count
        blocks = [positions[start : start + lane_count] for start in positions[::lane_count]]
        taps = [
            source.load([self._map_lanes(tap_indices[block].tolist()) for block in blocks])
            for tap_indices in indices
        ]
        results = []
        for block_index, block in enumerate(blocks):
            weights = _load_taps(builder, self.weight_views, block[0], len(block))
            results += _interpolate([[tap[block_index]] for tap in taps], weights)
        epilogue.store([self._map_lanes(block) for block in blocks], results)

    def _emit_gather_instructions(
        self, builder: KernelBuilder, source: StridedPointer, epilogue: Epilogue
    ) -> None:
        indexes_pixels = self.axis is _IndexedAxis.PIXEL
        stride = source.pixel_stride if indexes_pixels else source.channel_stride
        strides = builder.make_index(stride).splat(builder.lane_count)
        output_size = builder.load_dim(self.output_size)
        for start, count in builder.emit_blocked_loop(output_size, [builder.lane_count]):
            taps = []
            for indices in self._load_indices(builder, start, count):
                offsets = indices.convert(INT64) * strides
                taps.append([source.decode(source.pointer.gather(source.storage_dtype, offsets))])
            block = epilogue.advance(start) if indexes_pixels else epilogue.advance(0, start)
            weights = _load_taps(builder, self.weight_views, start, count)
            block.store([self._map_lanes(range(count))], _interpolate(taps, weights))

    def _map_lanes(self, positions: Iterable[int]) -> LaneMap:
        if self.axis is _IndexedAxis.PIXEL:
            return tuple((position, 0) for position in positions)
        return tuple((0, position) for position in positions)

    def _load_indices(self, builder: KernelBuilder, position: Index, count: int = 1) -> list[Value]:
        """Load each tap's valid indices for `count` outputs from `position` on."""
        taps = _load_taps(builder, self.index_views, position, count)
        if isinstance(self.op, Resize):
            return taps
        # The lanes past `count` are set to 0, which is a valid index.
        indices = taps[0].resize(count).resize(builder.lane_count).convert(INT64)
        allow_negative = self.op.allow_negative
        return [emit_index_check(builder, indices, self.input_size, allow_negative=allow_negative)]


def _compute_static_indices(node: Node) -> Array | None:
    """Return nonnegative `[tap, output position]` indices, if they are constant and valid."""
    match node:
        case Node(Resize(axis) as op, [x]) if is_static([node.shape[axis], x.shape[axis]]):
            indices, _ = op.compute_taps(get_size_hint(x.shape[axis]))
            return indices.T
        case Node(Gather(axis) as gather, [x, Constant(indices)]) if is_static([x.shape[axis]]):
            size = get_size_hint(x.shape[axis])
            minimum_index = -size if gather.allow_negative else 0
            if minimum_index <= indices.min() and indices.max() < size:
                return np.asarray(indices.astype(INT64) % size)[None]
    return None


def _split_taps(table: View) -> list[View]:
    return [table.slice(0, tap, 1) for tap in range(get_size_hint(table.shape[0]))]


def _load_taps(
    builder: KernelBuilder, taps: Sequence[IterationView], position: Index, count: int = 1
) -> list[Value]:
    """Load `count` entries from each of `taps`. A single entry is broadcast to every lane."""
    lanes = map_lanes_per_pixel(1, count, builder.lane_count)
    return [builder.get_row_pointer(tap).advance(0, position).load(lanes)[0] for tap in taps]


def _to_scalar_index(indices: Value) -> Value:
    return indices.extract_lane(0).convert(INT64)


def _interpolate(taps: Sequence[Sequence[Value]], weights: Sequence[Value]) -> list[Value]:
    """Sum the vectors of each tap times its weight. Without `weights`, return the only tap."""
    if not weights:
        return list(taps[0])
    products = [
        [vector.convert(FLOAT32) * weight for vector in tap]
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return [functools.reduce(Value.__add__, terms) for terms in zip(*products, strict=True)]
