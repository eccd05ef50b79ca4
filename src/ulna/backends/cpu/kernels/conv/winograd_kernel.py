"""The kernel of Winograd convolution.

The output is divided into blocks. The inputs of a batch of blocks are transformed into the
workspace. For each point of the transform, one GEMM multiplies their channels by a panel of
filters. The output transform then feeds the epilogue directly. The position of a block does not
depend on the partition of rows among threads, so neither does the result.

A block whose inputs fail the test of `WinogradGuard` takes no slot in the batch.
It is computed by the direct sum, from a second copy of the weights.
"""

import dataclasses
from collections.abc import Iterator
from typing import Final, NamedTuple

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.conv.winograd import WinogradConv
from ulna.backends.cpu.kernels.conv.winograd_direct import DirectBlock
from ulna.backends.cpu.kernels.conv.winograd_gemm import WinogradGemm, make_matrix_pointer
from ulna.backends.cpu.kernels.conv.winograd_guard import BlockGuard
from ulna.backends.cpu.kernels.conv.winograd_transforms import (
    emit_input_transform,
    emit_output_transform,
)
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import LayoutConstraint, RowPadding, StorageFormat
from ulna.backends.cpu.kernels.window_rows import WindowedRows
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import ceil_div
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT64
from ulna.ops.window import Window

_NO_SLOT: Final = -1
"""The entry in the run-time slot table of a block that is computed by the direct sum."""
_MIN_BLOCKS_PER_IMAGE: Final = 3
"""A smaller dynamic image, such as a chunk of a stream, cannot amortize the larger weights."""


class _Block(NamedTuple):
    """The top-left output pixel of a block."""

    row: Index
    """Counted through the batch, whereas `y` is counted within the image."""
    y: Index
    x: Index


class WinogradKernel(Kernel):
    """Computes a `WinogradConv`."""

    name = "winograd"

    @classmethod
    def get_layout_constraint(cls, node: Node, operand: int, target: Target) -> LayoutConstraint:
        pads = _compute_block_window(node).pads[1]
        row_padding = RowPadding(*pads, 0) if pads != (0, 0) else None
        return LayoutConstraint(StorageFormat(FLOAT32), contiguous=True, row_padding=row_padding)

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        node = self.node = group.nodes[0]
        _, weights, bias = node.inputs
        assert isinstance(node.op, WinogradConv)
        assert isinstance(weights, Constant)
        op = self.op = node.op
        self.vertical, self.horizontal = op.transforms
        self.block_height, self.block_width = op.block
        self.filter_count = len(weights.value)
        block_window = _compute_block_window(node)
        self.input = WindowedRows(self, self.get_operand(0), block_window, 0, self.block_height)
        self.blocks_per_row = ceil_div(self.output.width, self.block_width)
        self.blocks_per_column = ceil_div(self.input.output_height, self.block_height)
        self.gemm = WinogradGemm(allocator, node, op, weights.value)
        self.direct = DirectBlock(allocator, weights.value, op.window, op.block, self.gemm.config)
        self.guard = BlockGuard(allocator, weights.value, op.window, op.block)
        self.bias = self.add_read(allocator.get_view(bias), is_streamable=False)

        self.tile = f"{self.block_height}x{self.block_width} blocks, {self.gemm.config}"
        self.row_granularity = self.block_height
        if self.blocks_per_row == 1:  # A register tile then spans several rows of blocks.
            self.row_granularity *= self.gemm.config.mr
        self.channel_block_count = self.gemm.panel_count
        self.weight_bytes = self.gemm.weights.nbytes
        self.workspace_bytes = self.gemm.workspace_bytes

    def estimate_cycles(self) -> float:
        return self.op.estimate_cycles(self.node, self.target)

    def emit(self, builder: KernelBuilder) -> None:
        gemm = self.gemm
        if self.input.window.pads[1] != (0, 0):
            self.input.emit_row_padding(builder)
        blocks_per_row = builder.load_dim(self.blocks_per_row)
        first_block = self._emit_block_row(builder, builder.first_row) * blocks_per_row
        end_block = (self._emit_block_row(builder, builder.end_row - 1) + 1) * blocks_per_row
        inputs = gemm.get_input_pointer(builder)
        products = gemm.get_product_pointer(builder)
        slot_table = builder.allocate_stack(gemm.batch_size * INT64.itemsize)
        for start in builder.emit_for(first_block, end_block, gemm.batch_size):
            block_count = builder.emit_min(end_block - start, gemm.batch_size)
            slot_count = self._emit_input_batch(builder, start, block_count, inputs, slot_table)
            panels = builder.emit_channel_block_loop(self, self.filter_count, [gemm.config.nr])
            for first_filter, filter_count in panels:
                with builder.emit_if(slot_count > 0):
                    gemm.emit_panel(builder, inputs, products, slot_count, first_filter)
                for index, block in self._emit_block_loop(builder, start, block_count):
                    slot = (slot_table + index * INT64.itemsize).load()
                    with builder.emit_if(slot != _NO_SLOT):
                        self._emit_output_block(
                            builder, block, products.advance(slot), first_filter, filter_count
                        )
                    with builder.emit_if(slot == _NO_SLOT):
                        self._emit_direct_block(builder, block, first_filter, filter_count)

    def _emit_block_row(self, builder: KernelBuilder, row: Index) -> Index:
        """Return the row of blocks, counted through the batch, that contains output `row`."""
        batch_index, y = self.input.emit_position(builder, row)
        image_start = builder.emit_mul(batch_index, builder.load_dim(self.blocks_per_column))
        return image_start + y // self.block_height

    def _emit_block_loop(
        self, builder: KernelBuilder, start: Index, block_count: Index
    ) -> Iterator[tuple[Index, _Block]]:
        """Enumerate `block_count` blocks in row-major order, from block `start` on."""
        for index in builder.emit_for(0, block_count):
            block_row, block_x = builder.emit_divmod(
                start + index, builder.load_dim(self.blocks_per_row)
            )
            batch_index, block_y = builder.emit_divmod(
                block_row, builder.load_dim(self.blocks_per_column)
            )
            y = block_y * self.block_height
            row = batch_index * builder.load_dim(self.input.output_height) + y
            yield index, _Block(row, y, block_x * self.block_width)

    def _emit_input_batch(
        self,
        builder: KernelBuilder,
        start: Index,
        block_count: Index,
        inputs: StridedPointer,
        slot_table: Pointer,
    ) -> Value:
        """Transform the blocks that pass the guard into consecutive slots. Return their count."""
        slot_count = builder.make_variable(builder.make_index(0))
        blocks_per_image = builder.load_dim(self.blocks_per_row * self.blocks_per_column)
        for index, block in self._emit_block_loop(builder, start, block_count):
            rows = self._emit_input_rows(builder, block)
            valid_rows = builder.load_dim(self.input.output_height) - block.y
            valid_columns = builder.load_dim(self.output.width) - block.x
            is_transformed = self.guard.emit_test(builder, rows, valid_rows, valid_columns)
            if not isinstance(blocks_per_image, int):
                is_transformed &= blocks_per_image >= _MIN_BLOCKS_PER_IMAGE
            slot = slot_count.value
            (slot_table + index * INT64.itemsize).store(is_transformed.select(slot, _NO_SLOT))
            with builder.emit_if(is_transformed):
                self._emit_input_block(builder, rows, inputs.advance(slot))
                slot_count.value = slot + 1
        return slot_count.value

    def _emit_input_rows(self, builder: KernelBuilder, block: _Block) -> list[StridedPointer]:
        """Return a pointer to the first pixel of each input row that `block` reads."""
        window = self.input.window
        left = block.x * window.strides[1] - builder.load_dim(window.pads[1][0])
        stride = builder.load_dim(self.input.view.strides[2])
        rows = self.input.emit_row_pointers(builder, block.row, range(window.kernel[0]))
        return [dataclasses.replace(row, pixel_stride=stride).advance(left) for row, _ in rows]

    def _emit_input_block(
        self, builder: KernelBuilder, rows: list[StridedPointer], slot: StridedPointer
    ) -> None:
        """Transform the input tile at `rows` vertically and then horizontally, into `slot`."""
        lane_count = builder.lane_count
        for channel, count in builder.emit_blocked_loop(self.gemm.channel_count, [lane_count]):
            lane_maps = map_lanes_per_pixel(1, count, lane_count)
            columns = []
            for x in range(self.input.window.kernel[1]):
                vectors = [row.advance(x, channel).load(lane_maps)[0] for row in rows]
                columns.append(emit_input_transform(self.vertical.inputs, vectors))
            values = (
                value
                for row_vectors in zip(*columns, strict=True)
                for value in emit_input_transform(self.horizontal.inputs, row_vectors)
            )
            for point, value in enumerate(values):
                slot.advance(0, channel + point * self.gemm.input_point_stride).pointer.store(value)

    def _emit_output_block(
        self,
        builder: KernelBuilder,
        block: _Block,
        slot: StridedPointer,
        first_filter: Index,
        filter_count: int,
    ) -> None:
        """Transform the products in `slot` into outputs, add the bias, and run the epilogue."""
        rows = [builder.make_index(block.row + y) for y in range(self.block_height)]
        width = builder.load_dim(self.output.width)
        row_flags = [self._is_row_stored(builder, block, y) for y in range(self.block_height)]
        epilogues = [
            self.make_epilogue(builder, row).advance(block.x, first_filter) for row in rows
        ]
        has_partial_block = self.output.width % self.block_width != 0
        for channel, count in builder.emit_blocked_loop(filter_count, [builder.lane_count]):
            lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
            biases = builder.get_row_pointer(self.bias)
            (bias,) = biases.advance(0, first_filter + channel).load(lane_maps)
            transformed_rows = self._emit_vertical_output_transform(builder, slot, channel)
            for y, vectors in enumerate(transformed_rows):
                with builder.emit_if(row_flags[y]):
                    values = emit_output_transform(self.horizontal.outputs, vectors)
                    for x, value in enumerate(values):
                        is_checked = has_partial_block and x > 0
                        with builder.emit_if(
                            builder.make_index(block.x + x) < width if is_checked else True
                        ):
                            epilogues[y].advance(x, channel).store(lane_maps, [value + bias])

    def _emit_vertical_output_transform(
        self, builder: KernelBuilder, slot: StridedPointer, channel: Index
    ) -> list[tuple[Value, ...]]:
        """Return, for each output row, its vector of `channel` at each horizontal point."""
        pointers = [
            slot.advance(0, channel + point * self.gemm.product_point_stride).pointer
            for point in range(self.gemm.point_count)
        ]
        column_count = len(self.horizontal.inputs)
        columns = []
        for x in range(column_count):
            column_pointers = pointers[x::column_count]
            vectors = [pointer.load(FLOAT32, builder.lane_count) for pointer in column_pointers]
            columns.append(emit_output_transform(self.vertical.outputs, vectors))
        return list(zip(*columns, strict=True))

    def _is_row_stored(self, builder: KernelBuilder, block: _Block, y: Index) -> Value:
        """Return whether row `y` of `block` is inside both the image and the work item."""
        row = builder.make_index(block.row + y)
        is_in_image = builder.make_index(block.y + y) < builder.load_dim(self.input.output_height)
        return (row >= builder.first_row) & (row < builder.end_row) & is_in_image

    def _emit_direct_block(
        self, builder: KernelBuilder, block: _Block, first_filter: Index, filter_count: int
    ) -> None:
        """Compute one panel of `block` by the direct sum, with only one copy of the epilogue."""
        pixel_count = self.block_height * self.block_width
        pixel_stride = self.gemm.product_slot_stride
        buffer = builder.allocate_stack(pixel_count * pixel_stride * FLOAT32.itemsize)
        results = make_matrix_pointer(buffer, pixel_stride)
        rows = self._emit_input_rows(builder, block)
        self.direct.emit_panel(builder, rows, results, first_filter)
        for pixel in builder.emit_for(0, pixel_count):
            y, x = builder.emit_divmod(pixel, self.block_width)
            is_in_image = builder.make_index(block.x + x) < builder.load_dim(self.output.width)
            with builder.emit_if(self._is_row_stored(builder, block, y) & is_in_image):
                row_epilogue = self.make_epilogue(builder, block.row + y)
                epilogue = row_epilogue.advance(block.x + x, first_filter)
                for channel, count in builder.emit_blocked_loop(filter_count, [builder.lane_count]):
                    lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
                    biases = builder.get_row_pointer(self.bias)
                    (bias,) = biases.advance(0, first_filter + channel).load(lane_maps)
                    (value,) = results.advance(pixel, channel).load(lane_maps)
                    epilogue.advance(0, channel).store(lane_maps, [value + bias])


def _compute_block_window(node: Node) -> Window:
    """Compute the window that one block reads. A partial last block widens the right padding."""
    assert isinstance(node.op, WinogradConv)
    window = node.op.window
    vertical_pads, (pad_left, pad_right) = window.pads
    width = node.shape[2]
    block_width = node.op.block[1]
    excess_width = -width % block_width if isinstance(width, int) else block_width - 1
    pad_right += excess_width * window.strides[1]
    spans = [axis.inputs.shape[1] for axis in node.op.transforms]
    return Window.create(spans, window.strides, pads=[vertical_pads, (pad_left, pad_right)])
