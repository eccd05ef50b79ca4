"""Emits the vector loads and stores of a tensor with any strides and storage format."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Final, NamedTuple

from ulna.backends.cpu.kernels.views import StorageFormat
from ulna.codegen.llvm.lazy_values import TableLookup, pack_vectors
from ulna.codegen.llvm.math import get_register_dtype
from ulna.codegen.llvm.shuffles import LaneSource, permute_lanes
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import BOOL, INT32, INT64, UINT8, DType

type LaneMap = tuple[tuple[int, int], ...]
"""The `(pixel, channel)` in each lane of a vector. Lanes past the last entry are unused."""

_VECTORS_PER_PACK: Final = 4
"""Four vectors of 32-bit lanes narrow to one vector of bytes."""
_WORD_DTYPES: Final = {INT32.itemsize: INT32, INT64.itemsize: INT64}


@lru_cache(1024)
def map_lanes_per_pixel(
    pixel_count: int, channel_count: int, lane_count: int, first_pixel: int = 0
) -> tuple[LaneMap, ...]:
    """Map a block of pixels to vectors so that no vector holds channels of two pixels."""
    return tuple(
        tuple((pixel, channel) for channel in range(start, min(start + lane_count, channel_count)))
        for pixel in range(first_pixel, first_pixel + pixel_count)
        for start in range(0, channel_count, lane_count)
    )


@lru_cache(1024)
def map_lanes_packed(pixel_count: int, channel_count: int, lane_count: int) -> tuple[LaneMap, ...]:
    """Map a block of pixels to vectors in row-major order, so that only the last is partial."""
    elements = [
        (pixel, channel) for pixel in range(pixel_count) for channel in range(channel_count)
    ]
    starts = range(0, len(elements), lane_count)
    return tuple(tuple(elements[start : start + lane_count]) for start in starts)


class _Address(NamedTuple):
    """The address of an element, relative to a `StridedPointer`.

    `pixel` and `channel` multiply dynamic strides. Static strides are folded into `offset`.
    """

    pixel: int
    channel: int
    offset: int


@dataclass(frozen=True)
class StridedPointer:
    """A pointer to pixel 0, channel 0 of a block of a tensor. Strides count elements."""

    pointer: Pointer
    dtype: DType
    storage_format: StorageFormat
    pixel_stride: Index
    channel_stride: Index

    @property
    def storage_dtype(self) -> DType:
        return UINT8 if self.storage_format.dtype == BOOL else self.storage_format.dtype

    def advance(self, pixels: Index = 0, channels: Index = 0) -> StridedPointer:
        builder = self.pointer.builder
        pixel_offset = builder.emit_mul(pixels, self.pixel_stride)
        channel_offset = builder.emit_mul(channels, self.channel_stride)
        byte_offset = (pixel_offset + channel_offset) * self.storage_dtype.itemsize
        return self.with_pointer(self.pointer + byte_offset)

    def with_pointer(self, pointer: Pointer) -> StridedPointer:
        return StridedPointer(
            pointer, self.dtype, self.storage_format, self.pixel_stride, self.channel_stride
        )

    def load(self, lane_maps: Sequence[LaneMap]) -> list[Value]:
        """Load a vector of values for each of `lane_maps`."""
        raw_vectors = self.load_raw(lane_maps, self.pointer.builder.lane_count)
        return [self.decode(vector) for vector in raw_vectors]

    def decode(self, raw_vector: Value) -> Value:
        """Convert a vector from the storage format to the register type of `dtype`."""
        value = raw_vector.convert(get_register_dtype(self.dtype))
        return value + self.storage_format.offset if self.storage_format.offset else value

    def load_raw(self, lane_maps: Sequence[LaneMap], lane_count: int) -> list[Value]:
        """Load vectors in the storage format, reading nothing outside the elements' extent."""
        address_lists = [self._get_addresses(lane_map) for lane_map in lane_maps]
        vectors: dict[tuple[_Address, ...], Value] = {}
        strided_lists = []
        for addresses in dict.fromkeys(address_lists):
            element_count = len(addresses)
            if addresses.count(addresses[0]) == element_count:
                scalar = self._emit_pointer(addresses[0]).load(self.storage_dtype)
                vectors[addresses] = scalar.splat(lane_count)
            elif _count_contiguous(addresses) == element_count:
                pointer = self._emit_pointer(addresses[0])
                vectors[addresses] = pointer.load(self.storage_dtype, lane_count, element_count)
            else:
                strided_lists.append(addresses)
        if strided_lists:
            strided_vectors = self._load_strided(strided_lists, lane_count)
            vectors.update(zip(strided_lists, strided_vectors, strict=True))
        return [vectors[addresses] for addresses in address_lists]

    def store(self, lane_maps: Sequence[LaneMap], values: Sequence[Value]) -> None:
        """Convert each of `values` to the storage format, and store it at its lane map."""
        if self.storage_format.offset:
            values = [value - self.storage_format.offset for value in values]
        dtype = self.storage_dtype
        is_narrow_integer = dtype.kind != "f" and dtype.itemsize < INT32.itemsize
        if is_narrow_integer or isinstance(values[0], TableLookup):
            for start in range(0, len(lane_maps), _VECTORS_PER_PACK):
                end = start + _VECTORS_PER_PACK
                packed = pack_vectors(values[start:end], dtype)
                self.store_raw(lane_maps[start:end], packed, values[0].lane_count)
        else:
            for lane_map, value in zip(lane_maps, values, strict=True):
                self.store_raw([lane_map], value.convert(dtype))

    def store_raw(
        self, lane_maps: Sequence[LaneMap], packed: Value, lanes_per_map: int = 0
    ) -> None:
        """Store `packed`, in which the elements of lane map `n` start at `n * lanes_per_map`.

        Each contiguous run of elements takes one store.
        """
        lanes = [
            map_index * lanes_per_map + lane
            for map_index, lane_map in enumerate(lane_maps)
            for lane in range(len(lane_map))
        ]
        addresses = [address for lane_map in lane_maps for address in self._get_addresses(lane_map)]
        while addresses:
            run_length = _count_contiguous(addresses)
            _store_lanes(self._emit_pointer(addresses[0]), packed, lanes[:run_length])
            del lanes[:run_length]
            del addresses[:run_length]

    def _load_strided(
        self, address_lists: Sequence[Sequence[_Address]], lane_count: int
    ) -> list[Value]:
        """Load contiguous vectors that cover `address_lists`, and shuffle one vector per list."""
        offsets_by_base: dict[tuple[int, int], list[int]] = defaultdict(list)
        for pixel, channel, offset in sorted(set().union(*address_lists)):
            offsets_by_base[pixel, channel].append(offset)
        vectors: list[Value] = []
        lane_sources: dict[tuple[int, int, int], LaneSource] = {}
        for base, offsets in offsets_by_base.items():
            end_offset = offsets[-1] + 1
            load_length = min(lane_count, end_offset - offsets[0])
            load_start = load_end = offsets[0]
            for offset in offsets:
                if offset >= load_end:
                    load_start = min(offset, end_offset - load_length)
                    load_end = load_start + load_length
                    pointer = self._emit_pointer(_Address(*base, load_start))
                    vectors.append(pointer.load(self.storage_dtype, lane_count, load_length))
                lane_sources[*base, offset] = (len(vectors) - 1, offset - load_start)
        shuffles = [[lane_sources[address] for address in addresses] for addresses in address_lists]
        return permute_lanes(vectors, shuffles, lane_count)

    def _get_addresses(self, lane_map: LaneMap) -> tuple[_Address, ...]:
        pixel_stride = self.pixel_stride if isinstance(self.pixel_stride, int) else None
        channel_stride = self.channel_stride if isinstance(self.channel_stride, int) else None
        return _compute_addresses(lane_map, pixel_stride, channel_stride)

    def _emit_pointer(self, address: _Address) -> Pointer:
        base = self.advance(address.pixel, address.channel).pointer
        return base + address.offset * self.storage_dtype.itemsize


@lru_cache(4096)
def _compute_addresses(
    lane_map: LaneMap, pixel_stride: int | None, channel_stride: int | None
) -> tuple[_Address, ...]:
    """Return the address of each lane. A stride is `None` if it is dynamic."""
    return tuple(
        _Address(
            pixel=pixel if pixel_stride is None else 0,
            channel=channel if channel_stride is None else 0,
            offset=pixel * (pixel_stride or 0) + channel * (channel_stride or 0),
        )
        for pixel, channel in lane_map
    )


def _store_lanes(pointer: Pointer, packed: Value, lanes: Sequence[int]) -> None:
    """Store the `lanes` of `packed` contiguously at `pointer`."""
    count = len(lanes)
    word_dtype = _WORD_DTYPES.get(count * packed.dtype.itemsize)
    is_narrow = packed.dtype.itemsize < INT32.itemsize
    is_aligned_run = lanes[0] % count == 0 and lanes[-1] - lanes[0] == count - 1
    if word_dtype and is_narrow and is_aligned_run and packed.lane_count % count == 0:
        # LLVM would compile the equivalent shuffle to one move per byte.
        pointer.store(packed.bitcast(word_dtype).extract_lane(lanes[0] // count))
    else:
        vector_length = min(1 << (count - 1).bit_length(), packed.lane_count)
        unused_lanes = [None] * (vector_length - count)
        pointer.store(packed.shuffle([*lanes, *unused_lanes]), count)


def _count_contiguous(addresses: Sequence[_Address]) -> int:
    """Return the length of the longest prefix of `addresses` that is contiguous in memory."""
    pixel, channel, offset = addresses[0]
    for index, address in enumerate(addresses):
        if address != (pixel, channel, offset + index):
            return index
    return len(addresses)
