"""The two ways to multiply a block of activations by a block of codes: in int8, or in float32."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Final

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.block_gemm.panels import (
    NIBBLE_BITS,
    NIBBLES_PER_WORD,
    PanelLayout,
    WeightBlock,
)
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.codegen.llvm.shuffles import concatenate, reduce_lanes
from ulna.codegen.llvm.target import MAX_NIBBLE_STEPS
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import FLOAT32, INT8, INT32, UINT8
from ulna.ops.block_quantization import MAX_ACTIVATION, MIN_ACTIVATION_RANGE

type Tile = dict[tuple[int, int], Value]
"""A vector for each row, and for each vector of a panel's channels."""

_MAX_WORDS_PER_CHUNK: Final = MAX_NIBBLE_STEPS // 2
"""A word takes two steps: one for the low nibbles of its bytes, and one for the high nibbles."""
_LOW_NIBBLES: Final = 0x0F0F0F0F
_MAGNITUDE_BITS: Final = 0x7FFFFFFF


class BlockArithmetic(ABC):
    """Packs the activations for the panels of `layout`, and multiplies the two block by block."""

    lhs_block_bytes: int
    """The size of one packed block of activations."""
    cycles_per_vector: float
    """The estimated cycles to multiply one activation by one vector of channels."""

    def __init__(self, layout: PanelLayout) -> None:
        self.layout = layout
        self.block_size = layout.format.block_size

    @abstractmethod
    def emit_pack_block(self, builder: KernelBuilder, source: StridedPointer, lhs: Pointer) -> None:
        """Write the block of activations at `source` to `lhs`."""

    @abstractmethod
    def emit_block_product(
        self, builder: KernelBuilder, lhs_rows: Sequence[Pointer], block: WeightBlock
    ) -> Tile:
        """Return the sums of `activation * (code - zero_point)` over one block, in float32."""

    def _list_tile_indices(self, builder: KernelBuilder, row_count: int) -> list[tuple[int, int]]:
        return list(product(range(row_count), range(self.layout.nr // builder.lane_count)))


class Int8Arithmetic(BlockArithmetic):
    """Sums exactly in integers. A packed block is its int8 levels, its scale and its negated sum.

    Each eight levels are stored in the order 0, 2, 4, 6, 1, 3, 5, 7, so that the low nibbles of a
    word of codes pair with the first four, and the high nibbles with the others.
    """

    def __init__(self, layout: PanelLayout) -> None:
        super().__init__(layout)
        self.lhs_block_bytes = self.block_size + 2 * FLOAT32.itemsize
        self.cycles_per_vector = 0.2 * layout.plane_count

    def emit_pack_block(self, builder: KernelBuilder, source: StridedPointer, lhs: Pointer) -> None:
        vectors = source.load(map_lanes_per_pixel(1, self.block_size, builder.lane_count))
        # Magnitudes have the same order as their bits, in which NaN is the largest.
        magnitudes = [vector.bitcast(INT32) & _MAGNITUDE_BITS for vector in vectors]
        maximum = reduce_lanes(reduce(builder.math.maximum, magnitudes), builder.math.maximum)
        value_range = builder.math.maximum(maximum.bitcast(FLOAT32), MIN_ACTIVATION_RANGE)
        multiplier = MAX_ACTIVATION / value_range
        levels = [builder.target.round(vector * multiplier) for vector in vectors]
        level_sum = reduce_lanes(reduce(Value.__add__, levels), Value.__add__)
        order = [
            start + offset
            for start in range(0, self.block_size, NIBBLES_PER_WORD)
            for offset in (0, 2, 4, 6, 1, 3, 5, 7)
        ]
        lhs.store(concatenate(levels).convert(INT8).shuffle(order))
        parameters = lhs + self.block_size
        parameters.store(value_range.extract_lane(0) * (1 / MAX_ACTIVATION))
        (parameters + FLOAT32.itemsize).store((-level_sum).convert(FLOAT32).extract_lane(0))

    def emit_block_product(
        self, builder: KernelBuilder, lhs_rows: Sequence[Pointer], block: WeightBlock
    ) -> Tile:
        zeros = builder.make_constant(0, INT32, builder.lane_count)
        indices = self._list_tile_indices(builder, len(lhs_rows))
        accumulators = {index: builder.make_variable(zeros) for index in indices}
        chunk_words = min(self.layout.words_per_plane, _MAX_WORDS_PER_CHUNK)
        for plane in range(self.layout.plane_count):
            for accumulator in accumulators.values() if plane else ():
                accumulator.value <<= NIBBLE_BITS
            for start in builder.emit_for(0, self.layout.words_per_plane, chunk_words):
                word_indices = [start + offset for offset in range(chunk_words)]
                chunk = self._emit_chunk(builder, lhs_rows, block, plane, word_indices)
                for index, partial_sums in chunk.items():
                    accumulators[index].value += builder.target.widen_partial_sums(partial_sums)

        tile: Tile = {}
        zero_points = block.load_zero_points()
        for row, lhs in enumerate(lhs_rows):
            parameters = lhs + self.block_size
            scale = parameters.load(FLOAT32).splat(builder.lane_count)
            negated_sum = (parameters + FLOAT32.itemsize).load(FLOAT32).splat(builder.lane_count)
            for column, zero_point in enumerate(zero_points):
                code_sum = accumulators[row, column].value.convert(FLOAT32)
                centered_sum = builder.math.multiply_add(zero_point, negated_sum, code_sum)
                tile[row, column] = centered_sum * scale
        return tile

    def _emit_chunk(
        self,
        builder: KernelBuilder,
        lhs_rows: Sequence[Pointer],
        block: WeightBlock,
        plane: int,
        word_indices: Sequence[Index],
    ) -> Tile:
        """Return the target's partial sums over `word_indices` of one plane."""
        tile: Tile = {}
        for word_index in word_indices:
            words = block.load_words(plane, word_index)
            for shift in (0, NIBBLE_BITS):
                nibbles = [((x >> shift) & _LOW_NIBBLES).bitcast(UINT8) for x in words]
                for row, lhs in enumerate(lhs_rows):
                    address = lhs + word_index * NIBBLES_PER_WORD + (INT32.itemsize if shift else 0)
                    levels = address.load(INT32).splat(builder.lane_count).bitcast(INT8)
                    for column, codes in enumerate(nibbles):
                        tile[row, column] = builder.target.accumulate_nibbles(
                            tile.get((row, column)), codes, levels
                        )
        return tile


class Float32Arithmetic(BlockArithmetic):
    """Converts the codes to float32 in registers. A packed block is a copy of the activations."""

    def __init__(self, layout: PanelLayout) -> None:
        super().__init__(layout)
        self.lhs_block_bytes = self.block_size * FLOAT32.itemsize
        self.cycles_per_vector = 0.7

    def emit_pack_block(self, builder: KernelBuilder, source: StridedPointer, lhs: Pointer) -> None:
        for start, count in builder.emit_blocked_loop(self.block_size, [builder.lane_count]):
            lanes = map_lanes_per_pixel(1, count, builder.lane_count)
            (vector,) = source.advance(0, start).load(lanes)
            (lhs + start * FLOAT32.itemsize).store(vector, count)

    def emit_block_product(
        self, builder: KernelBuilder, lhs_rows: Sequence[Pointer], block: WeightBlock
    ) -> Tile:
        zeros = builder.make_constant(0, FLOAT32, builder.lane_count)
        indices = self._list_tile_indices(builder, len(lhs_rows))
        accumulators = {index: builder.make_variable(zeros) for index in indices}
        zero_points = block.load_zero_points()
        for word_index in builder.emit_for(0, self.layout.words_per_plane):
            plane_indices = range(self.layout.plane_count)
            planes = [block.load_words(plane, word_index) for plane in plane_indices]
            for nibble_index in range(NIBBLES_PER_WORD):
                weights = [
                    _extract_code(words, nibble_index) - zero_point
                    for *words, zero_point in zip(*planes, zero_points, strict=True)
                ]
                for row, lhs in enumerate(lhs_rows):
                    address = lhs + word_index * (NIBBLES_PER_WORD * FLOAT32.itemsize)
                    address += nibble_index * FLOAT32.itemsize
                    x = address.load(FLOAT32).splat(builder.lane_count)
                    for column, weight in enumerate(weights):
                        accumulator = accumulators[row, column]
                        accumulator.value = builder.math.multiply_add(x, weight, accumulator.value)
        return {index: accumulator.value for index, accumulator in accumulators.items()}


def _extract_code(words: Sequence[Value], nibble_index: int) -> Value:
    """Join the nibbles at `nibble_index` of a word from each plane, and convert to float32."""
    nibbles = [(word >> nibble_index * NIBBLE_BITS) & 0xF for word in words]
    code = reduce(lambda high, low: high << NIBBLE_BITS | low, nibbles)
    return code.bitcast(INT32).convert(FLOAT32)
