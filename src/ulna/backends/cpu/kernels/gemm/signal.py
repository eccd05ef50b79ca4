"""Lets the GEMM kernel convolve a signal that has one pixel per row.

Threads and pipelines divide rows, so a 1-D convolution is lowered to an image of width 1. The
microkernel needs adjacent pixels instead. Each block of rows is therefore copied to the workspace,
with its padding, and is then convolved as one row of pixels.
"""

from collections.abc import Iterator
from typing import Final

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.window_rows import WindowedRows
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Node
from ulna.ir.types import UINT8
from ulna.ops.linear import Conv
from ulna.platform.memory import CACHE_LINE_BYTES

_MIN_BLOCK_ROWS: Final = 128
_BLOCKS_PER_L2: Final = 4


def is_signal_conv(node: Node) -> bool:
    """Return whether `node` slides a vertical window over an image of width 1."""
    if not isinstance(node.op, Conv) or node.op.window.is_pointwise or node.shape[1] == 1:
        return False
    return node.inputs[0].shape[2] == 1 and node.op.window.pads[1] == (0, 0)


class SignalBuffer:
    """The copy of the input rows that one block of output rows reads."""

    def __init__(self, input_rows: WindowedRows) -> None:
        self._input_rows = input_rows
        view = input_rows.view
        self._pixel_bytes = get_size_hint(view.shape[-1]) * view.storage_format.dtype.itemsize
        self._stride = input_rows.window.strides[0]
        self._span = input_rows.window.spans[0]
        self._offset = 0
        self._block_rows = 0

    def reserve_workspace(self, used_bytes: int, mr: int, l2_bytes: int) -> int:
        """Place the buffer after `used_bytes` of the workspace, and return the workspace's size."""
        self._offset = used_bytes + -used_bytes % CACHE_LINE_BYTES
        block_rows = l2_bytes // _BLOCKS_PER_L2 // (self._pixel_bytes * self._stride)
        block_rows = max(block_rows, _MIN_BLOCK_ROWS)
        self._block_rows = block_rows + -block_rows % mr
        if isinstance(self._input_rows.output_height, int):
            self._block_rows = min(self._block_rows, self._input_rows.output_height)
        input_row_count = (self._block_rows - 1) * self._stride + self._span
        return self._offset + input_row_count * self._pixel_bytes + CACHE_LINE_BYTES

    def emit_block_loop(self, builder: KernelBuilder) -> Iterator[None]:
        """Fill the buffer for each block of the work item, and restrict `builder` to that block."""
        output_height = builder.load_dim(self._input_rows.output_height)
        next_row = builder.make_variable(builder.first_row)
        with builder.emit_while(lambda: next_row.value < builder.end_row, at_least_once=True):
            first_row = next_row.value
            _, y = self._input_rows.emit_position(builder, first_row)
            row_count = builder.emit_min(builder.end_row - first_row, output_height - y)
            row_count = builder.emit_min(row_count, self._block_rows)
            self._emit_copy(builder, first_row, (row_count - 1) * self._stride + self._span)
            end_row = first_row + row_count
            with builder.restrict_rows(first_row, end_row):
                yield
            next_row.value = end_row

    def get_window_pointer(self, builder: KernelBuilder, row: Index) -> Pointer:
        """Return the address of the window of output `row`, which is in the current block."""
        byte_offset = (row - builder.first_row) * (self._stride * self._pixel_bytes)
        return builder.scratch + self._offset + byte_offset

    def _emit_copy(self, builder: KernelBuilder, first_row: Index, input_row_count: Index) -> None:
        vector_bytes = builder.target.vector_bytes
        for index in builder.emit_for(0, input_row_count):
            ((source, _),) = self._input_rows.emit_row_pointers(builder, first_row, [index])
            destination = builder.scratch + self._offset + index * self._pixel_bytes
            for offset, size in builder.emit_blocked_loop(self._pixel_bytes, [2 * vector_bytes]):
                (destination + offset).store((source.pointer + offset).load(UINT8, size))
