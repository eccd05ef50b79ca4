"""The layout of block-quantized weights in panels of `nr` output channels.

A word holds eight consecutive nibbles of one channel. An 8-bit code is split into two planes of
nibbles, the high one first. The words of a block are dealt in turn to up to four streams, because
one core reads several sequential streams from memory faster than a single one:

    words        uint32[stream, panel, block, words per stream, nr]
    scales       [panel, block, nr]
    zero_points  [panel, block, nr], only if they are not all equal
"""

import math
from dataclasses import dataclass
from typing import Final, Self

import numpy as np

from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import FLOAT16, FLOAT32, UINT8, Array, DType
from ulna.ops.block_quantization import BlockFormat, pack_codes
from ulna.platform.memory import CACHE_LINE_BYTES

NIBBLE_BITS: Final = 4
NIBBLES_PER_WORD: Final = 8
_WORD: Final = np.dtype(np.uint32)
_MAX_STREAM_COUNT: Final = 4
_PREFETCH_DISTANCE_BYTES: Final = 1024


@dataclass(frozen=True)
class PanelLayout:
    """The sizes and types with which the operands of a `BlockDense` are packed."""

    format: BlockFormat
    panel_count: int
    blocks_per_panel: int
    nr: int
    scale_dtype: DType
    zero_point_dtype: DType
    uniform_zero_point: float | None

    @classmethod
    def from_weights(
        cls, block_format: BlockFormat, scales: Array, zero_points: Array, nr: int, target: Target
    ) -> Self:
        """Select the narrowest types that hold `scales` and `zero_points` exactly."""
        first_zero_point = float(zero_points.flat[0])
        is_uniform = (zero_points == first_zero_point).all()
        has_half_scales = target.has_float16_conversion and _is_exact(scales, FLOAT16)
        return cls(
            format=block_format,
            panel_count=-(-len(scales) // nr),
            blocks_per_panel=scales.shape[1],
            nr=nr,
            scale_dtype=FLOAT16 if has_half_scales else FLOAT32,
            zero_point_dtype=UINT8 if _is_exact(zero_points, UINT8) else FLOAT32,
            uniform_zero_point=first_zero_point if is_uniform else None,
        )

    @property
    def plane_count(self) -> int:
        return -(-self.format.bits // NIBBLE_BITS)

    @property
    def words_per_plane(self) -> int:
        return self.format.block_size // NIBBLES_PER_WORD

    @property
    def stream_count(self) -> int:
        return math.gcd(self.words_per_plane, _MAX_STREAM_COUNT)

    @property
    def words_per_stream(self) -> int:
        """The number of words of one block and one channel in each stream."""
        return self.plane_count * self.words_per_plane // self.stream_count

    @property
    def stream_bytes(self) -> int:
        return self._scale_count * self.words_per_stream * _WORD.itemsize

    @property
    def scales_offset(self) -> int:
        return self.stream_count * self.stream_bytes

    @property
    def zero_points_offset(self) -> int:
        return self.scales_offset + self._scale_count * self.scale_dtype.itemsize

    @property
    def byte_count(self) -> int:
        if self.uniform_zero_point is not None:
            return self.zero_points_offset
        return self.zero_points_offset + self._scale_count * self.zero_point_dtype.itemsize

    @property
    def _scale_count(self) -> int:
        return self.panel_count * self.blocks_per_panel * self.nr

    def pack(self, data: Array, scales: Array, zero_points: Array) -> Array:
        """Return the packed bytes. The channels that pad the last panel are zero."""
        words = np.ascontiguousarray(self._split_planes(data)).view(_WORD)
        fields = [words[..., index :: self.stream_count] for index in range(self.stream_count)]
        fields.append(scales.astype(self.scale_dtype))
        if self.uniform_zero_point is None:
            fields.append(zero_points.astype(self.zero_point_dtype))
        return np.concatenate([self._interleave_channels(field) for field in fields])

    def _split_planes(self, data: Array) -> Array:
        """Convert the last axis of `data` from packed codes to planes of packed nibbles."""
        if self.format.bits == NIBBLE_BITS:
            return data
        if self.format.bits < NIBBLE_BITS:
            codes = np.stack([(data >> shift) & 3 for shift in (0, 2, 4, 6)], axis=-1)
            return pack_codes(codes.reshape(*data.shape[:-1], -1), NIBBLE_BITS)
        planes = [pack_codes(nibbles, NIBBLE_BITS) for nibbles in (data >> 4, data & 0xF)]
        return np.concatenate(planes, axis=-1)

    def _interleave_channels(self, field: Array) -> Array:
        """Convert `[channel, ...]` to the bytes of `[panel, ..., nr]`."""
        padded = np.pad(field.reshape(len(field), -1), [(0, -len(field) % self.nr), (0, 0)])
        panels = padded.reshape(self.panel_count, self.nr, -1).swapaxes(1, 2)
        return np.ascontiguousarray(panels).ravel().view(UINT8)


@dataclass(frozen=True)
class WeightBlock:
    """Emits the loads from one block of one panel. Each returns the vectors of `nr` channels."""

    layout: PanelLayout
    weights: Pointer
    index: Index
    """The number of blocks before this one, in all panels."""

    def load_words(self, plane: int, word_index: Index) -> list[Value]:
        layout = self.layout
        word_index += plane * layout.words_per_plane
        stream = self.weights + word_index % layout.stream_count * layout.stream_bytes
        position = self.index * layout.words_per_stream + word_index // layout.stream_count
        return self._load_channels(stream, position, _WORD)

    def load_scales(self) -> list[Value]:
        scales = self.weights + self.layout.scales_offset
        vectors = self._load_channels(scales, self.index, self.layout.scale_dtype)
        return [vector.convert(FLOAT32) for vector in vectors]

    def load_zero_points(self) -> list[Value]:
        layout = self.layout
        builder = self.weights.builder
        if layout.uniform_zero_point is not None:
            vector = builder.make_constant(layout.uniform_zero_point, FLOAT32, builder.lane_count)
            return [vector] * (layout.nr // builder.lane_count)
        zero_points = self.weights + layout.zero_points_offset
        vectors = self._load_channels(zero_points, self.index, layout.zero_point_dtype)
        return [vector.convert(FLOAT32) for vector in vectors]

    def _load_channels(self, stream: Pointer, position: Index, dtype: DType) -> list[Value]:
        """Load the `nr` elements at `position` of `stream`, and prefetch those further on."""
        byte_count = self.layout.nr * dtype.itemsize
        pointer = stream + position * byte_count
        for offset in range(0, byte_count, CACHE_LINE_BYTES):
            (pointer + _PREFETCH_DISTANCE_BYTES + offset).prefetch(1)
        lane_count = pointer.builder.lane_count
        offsets = range(0, byte_count, lane_count * dtype.itemsize)
        return [(pointer + offset).load(dtype, lane_count) for offset in offsets]


def _is_exact(values: Array, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype), values)
