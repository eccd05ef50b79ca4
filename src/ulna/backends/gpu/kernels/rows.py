"""Emits the loads and stores of a view."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ulna.backends.common.strided_view import coalesce_axes
from ulna.backends.gpu.kernels.shader import ShaderBuilder
from ulna.backends.gpu.kernels.views import View
from ulna.codegen.wgsl import storage
from ulna.codegen.wgsl.values import LANE_COUNT, Index, Value, get_type_name
from ulna.ir.dims import Dim
from ulna.ir.types import BOOL, INT32, INT64


@dataclass(frozen=True, eq=False)
class Row:
    """A pointer to one row of `view`."""

    builder: ShaderBuilder
    view: View
    offset: Index
    """In `vec4` units if the view is aligned, and otherwise in elements."""

    @staticmethod
    def from_index(builder: ShaderBuilder, view: View, row_index: Index = 0) -> Row:
        unit = _get_offset_unit(view)
        axes = [(size, stride // unit) for size, stride in view.row_axes]
        offset = _emit_offset(builder, row_index, axes) + builder.load_dim(view.offset // unit)
        return Row(builder, view, offset)

    def advance_rows(self, row_count: Index) -> Row:
        """Return the row that is `row_count` further along the last of the leading axes."""
        row_stride = self.builder.load_dim(self.view.strides[-2] // _get_offset_unit(self.view))
        return dataclasses.replace(self, offset=self.offset + row_count * row_stride)

    def load_vec4(self, vec4_index: Index) -> Value:
        view = self.view
        if view.is_aligned:
            return _restore_dtype(_load_vec4(self.builder, view, self.offset + vec4_index), view)
        if view.channel_stride == 0 or view.channel_count == 1:
            return self.gather_channels(0)
        channels = emit_clamped_channels(self.builder, vec4_index, view.channel_count)
        return self.gather_channels(channels)

    def load_packed_bytes(self, vec4_index: Index) -> Value:
        """Load four channels of an aligned buffer of 8-bit elements as one int32 scalar."""
        (entry,) = _format_entries(self.builder, self.view, self.offset + vec4_index)
        return self.builder.emit_pure(f"bitcast<i32>({entry})", INT32, 1)

    def gather_channels(self, channels: Index) -> Value:
        """Load a `vec4` of any four `channels`, or splat the channel at a scalar index."""
        channel_stride = self.builder.load_dim(self.view.channel_stride)
        offsets = self.offset * _get_offset_unit(self.view) + channels * channel_stride
        return _gather_offsets(self.builder, self.view, offsets)

    def store_vec4(self, vec4_index: Index, value: Value, should_store: Value) -> None:
        assert self.view.is_aligned
        buffer = self.view.buffer
        self.builder.bind_buffer(buffer, is_written=True)
        entries = _format_entries(self.builder, self.view, self.offset + vec4_index)
        with self.builder.emit_if(should_store):
            packed_entries = storage.pack_vec4(value, buffer.storage_dtype)
            for entry, packed in zip(entries, packed_entries, strict=True):
                self.builder.emit_statement(f"{entry} = {packed};")


def emit_channels(builder: ShaderBuilder, vec4_index: Index) -> Value:
    """Return the four channel indices of the `vec4` at `vec4_index`."""
    return builder.emit_pure("vec4(0, 1, 2, 3)", INT32) + vec4_index * LANE_COUNT


def emit_clamped_channels(builder: ShaderBuilder, vec4_index: Index, channel_count: Dim) -> Value:
    """Like `emit_channels`, but lanes in the row's padding repeat the last channel."""
    channels = emit_channels(builder, vec4_index)
    if channel_count % LANE_COUNT == 0:
        return channels
    return channels.call("min", builder.load_dim(channel_count - 1))


def emit_lane_mask(builder: ShaderBuilder, vec4_index: Index, channel_count: Dim) -> Value | None:
    """Return which lanes of the `vec4` are not padding, or `None` if the row has no padding."""
    if channel_count % LANE_COUNT == 0:
        return None
    return emit_channels(builder, vec4_index) < builder.load_dim(channel_count)


def gather_elements(builder: ShaderBuilder, view: View, flat_indices: Value) -> Value:
    """Load four elements of `view` by their row-major indices."""
    axes = coalesce_axes(list(zip(view.shape, view.strides, strict=True)))
    offsets = _emit_offset(builder, flat_indices, axes) + builder.load_dim(view.offset)
    return _gather_offsets(builder, view, offsets)


def _get_offset_unit(view: View) -> int:
    return LANE_COUNT if view.is_aligned else 1


def _emit_offset(builder: ShaderBuilder, index: Index, axes: Sequence[tuple[Dim, Dim]]) -> Index:
    """Convert a row-major `index` over `axes`, given as `(size, stride)`, to an offset."""
    if all(stride == 0 for _, stride in axes):
        return 0
    coordinates = builder.unravel_index(index, *(size for size, _ in axes))
    return sum(
        coordinate * builder.load_dim(stride)
        for coordinate, (_, stride) in zip(coordinates, axes, strict=True)
        if stride != 0
    )


def _format_entries(builder: ShaderBuilder, view: View, vec4_offset: Index) -> list[str]:
    array_name, first_entry = builder.bind_buffer(view.buffer)
    entry_count = storage.count_entries_per_vec4(view.buffer.storage_dtype)
    return [
        f"{array_name}[{vec4_offset * entry_count + builder.load_dim(first_entry + index)}]"
        for index in range(entry_count)
    ]


def _load_vec4(builder: ShaderBuilder, view: View, vec4_offset: Index) -> Value:
    entries = _format_entries(builder, view, vec4_offset)
    return storage.unpack_vec4(builder, view.buffer.storage_dtype, *entries)


def _load_element(builder: ShaderBuilder, view: View, offset: Index) -> Value:
    storage_dtype = view.buffer.storage_dtype
    vec4_offset, lane = builder.emit_divmod(offset, LANE_COUNT)
    if storage_dtype.itemsize != 4:
        return _load_vec4(builder, view, vec4_offset).extract_lane(lane)
    (entry,) = _format_entries(builder, view, vec4_offset)
    expression = f"bitcast<{get_type_name(storage_dtype, 1)}>({entry}[{lane}])"
    return builder.emit_pure(expression, storage_dtype, 1)


def _gather_offsets(builder: ShaderBuilder, view: View, offsets: Index) -> Value:
    if isinstance(offsets, int) or offsets.lane_count == 1:
        return _restore_dtype(_load_element(builder, view, offsets).splat(), view)
    elements = [
        _load_element(builder, view, offsets.extract_lane(lane)) for lane in range(LANE_COUNT)
    ]
    if view.buffer.storage_dtype == INT64:
        low_words = ", ".join(f"{element}.low.x" for element in elements)
        high_words = ", ".join(f"{element}.high.x" for element in elements)
        return builder.emit_pure(f"Int64(vec4({low_words}), vec4({high_words}))", INT64)
    return _restore_dtype(builder.make_vec4(elements), view)


def _restore_dtype(unpacked: Value, view: View) -> Value:
    """Give a value that storage has widened the dtype of `view`."""
    if view.dtype == BOOL:
        return unpacked != 0
    return Value(unpacked.builder, unpacked.text, view.dtype)
