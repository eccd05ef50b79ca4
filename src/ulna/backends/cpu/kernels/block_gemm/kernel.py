"""The kernel of `BlockDense`, which decodes the weights in registers.

One function serves both phases of text generation. Many rows are multiplied in tiles of `mr` rows
that share each decoded vector. A single row makes one pass over the weights.
"""

from functools import partial
from typing import Final

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.block_gemm.arithmetic import (
    Float32Arithmetic,
    Int8Arithmetic,
)
from ulna.backends.cpu.kernels.block_gemm.panels import NIBBLES_PER_WORD, PanelLayout, WeightBlock
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_per_pixel
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, UINT8, TensorType
from ulna.ops.block_quantization import BlockDense
from ulna.platform.memory import CACHE_LINE_BYTES

_INT8_BLOCK_SIZES: Final = (16, 32, 64, 128, 256)
"""The integer sums over blocks of these sizes are exact in float32."""
_MAX_PACKED_ROWS: Final = 64


class BlockGemmKernel(Kernel):
    name = "block matmul"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        op = node.op
        assert isinstance(op, BlockDense)
        block_size = op.format.block_size
        if not all(isinstance(operand, Constant) for operand in node.inputs[1:]):
            return "the weights are not constants"
        if node.rank > 3:
            return f"the input has rank {node.rank}; the maximum is 3"
        if block_size % NIBBLES_PER_WORD:
            return f"the block size {block_size} is not a multiple of {NIBBLES_PER_WORD}"
        if op.quantizes_activations and block_size not in _INT8_BLOCK_SIZES:
            return f"int8 activations need a block size in {_INT8_BLOCK_SIZES}, not {block_size}"
        return None

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        node = group.nodes[0]
        op = node.op
        assert isinstance(op, BlockDense)
        data, scales, zero_points = (x.value for x in node.inputs[1:] if isinstance(x, Constant))
        self.source = self.add_read(self.get_operand(0))
        self.mr, self.nr = _select_tile(self.target)
        self.layout = PanelLayout.from_weights(op.format, scales, zero_points, self.nr, self.target)
        arithmetic_class = Int8Arithmetic if op.quantizes_activations else Float32Arithmetic
        self.arithmetic = arithmetic_class(self.layout)
        self.tile = f"{self.mr}x{self.nr}"
        self.row_granularity = self.mr
        self.channel_block_count = self.layout.panel_count
        self.weight_bytes = self.layout.byte_count
        self.weights = allocator.allocate_weights(
            TensorType((self.weight_bytes,), UINT8),
            partial(self.layout.pack, data, scales, zero_points),
        )

        # The workspace holds the accumulators and then the packed activations of `packed_rows`.
        self.accumulator_row_bytes = self.nr * FLOAT32.itemsize
        lhs_bytes = self.layout.blocks_per_panel * self.arithmetic.lhs_block_bytes
        self.lhs_row_bytes = lhs_bytes + CACHE_LINE_BYTES  # Rows then map to different cache sets.
        rows_in_cache = min(self.target.l2_bytes // 2 // self.lhs_row_bytes, _MAX_PACKED_ROWS)
        self.packed_rows = max(rows_in_cache // self.mr, 2) * self.mr
        self.workspace_bytes = self.packed_rows * (self.accumulator_row_bytes + self.lhs_row_bytes)

    def estimate_cycles(self) -> float:
        k_size = get_size_hint(self.source.channels)
        product_cycles = self.estimate_vector_count() * k_size * self.arithmetic.cycles_per_vector
        return super().estimate_cycles() + product_cycles

    def emit(self, builder: KernelBuilder) -> None:
        lhs = builder.scratch + self.packed_rows * self.accumulator_row_bytes
        is_single_row = self.rows == 1
        for first_row in builder.emit_for(builder.first_row, builder.end_row, self.packed_rows):
            remaining_rows = 1 if is_single_row else builder.end_row - first_row
            row_count = builder.emit_min(remaining_rows, self.packed_rows)
            for row in builder.emit_for(0, row_count):
                self._emit_pack_row(builder, first_row + row, lhs + row * self.lhs_row_bytes)
            for panel in builder.emit_for(builder.first_channel_block, builder.end_channel_block):
                for row, mr in builder.emit_exact_blocked_loop(0, row_count, self.mr):
                    accumulators = builder.scratch + row * self.accumulator_row_bytes
                    tile_lhs = lhs + row * self.lhs_row_bytes
                    self._emit_tile(builder, tile_lhs, panel, accumulators, mr)
                self._emit_epilogue(builder, first_row, row_count, panel * self.nr)

    def _emit_pack_row(self, builder: KernelBuilder, row: Index, lhs: Pointer) -> None:
        source_row = builder.get_row_pointer(self.source, row)
        for block_index in builder.emit_for(0, self.layout.blocks_per_panel):
            source = source_row.advance(0, block_index * self.layout.format.block_size)
            destination = lhs + block_index * self.arithmetic.lhs_block_bytes
            self.arithmetic.emit_pack_block(builder, source, destination)

    def _emit_tile(
        self, builder: KernelBuilder, lhs: Pointer, panel: Index, accumulators: Pointer, mr: int
    ) -> None:
        """Store the product of `mr` rows at `lhs` and `panel` to `accumulators`.

        The sums within a block take the registers, so the sums across blocks are in memory.
        """
        vector_bytes = self.target.vector_bytes
        zeros = builder.make_constant(0, FLOAT32, builder.lane_count)
        for offset in range(0, mr * self.accumulator_row_bytes, vector_bytes):
            (accumulators + offset).store(zeros)
        weights = builder.get_pointer(self.weights)
        first_block = panel * self.layout.blocks_per_panel
        for block_index in builder.emit_for(0, self.layout.blocks_per_panel):
            block = WeightBlock(self.layout, weights, first_block + block_index)
            lhs_block = lhs + block_index * self.arithmetic.lhs_block_bytes
            lhs_rows = [lhs_block + row * self.lhs_row_bytes for row in range(mr)]
            products = self.arithmetic.emit_block_product(builder, lhs_rows, block)
            scales = block.load_scales()
            for (row, column), product in products.items():
                address = accumulators + (row * self.accumulator_row_bytes + column * vector_bytes)
                previous = address.load(FLOAT32, builder.lane_count)
                address.store(builder.math.multiply_add(product, scales[column], previous))

    def _emit_epilogue(
        self, builder: KernelBuilder, first_row: Index, row_count: Index, first_channel: Index
    ) -> None:
        channel_range = first_channel, first_channel + self.nr
        channel_count = builder.load_dim(self.output.channels)
        for channel, count in builder.emit_blocked_loop(channel_count, [self.nr], channel_range):
            lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
            offsets = [index * self.target.vector_bytes for index in range(len(lane_maps))]
            for row in builder.emit_for(0, row_count):
                accumulators = builder.scratch + row * self.accumulator_row_bytes
                results = [(accumulators + x).load(FLOAT32, builder.lane_count) for x in offsets]
                epilogue = self.make_epilogue(builder, first_row + row)
                epilogue.advance(0, channel).store(lane_maps, results)


def _select_tile(target: Target) -> tuple[int, int]:
    """Return `mr` and `nr`. The tile takes half of the registers, and decoding the others."""
    accumulator_count = target.register_count // 2
    vector_count = max(2, accumulator_count // target.lane_count)
    return accumulator_count // vector_count, vector_count * target.lane_count
