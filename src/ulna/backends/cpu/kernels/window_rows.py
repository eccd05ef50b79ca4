"""Addresses the input rows under a sliding window. A row outside the image is a row of padding."""

from collections.abc import Iterable

from ulna.backends.cpu.kernels.base import Kernel, KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer
from ulna.backends.cpu.kernels.views import View
from ulna.backends.cpu.runtime.program import WindowRows
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import UINT8
from ulna.ops.generators import Fill
from ulna.ops.window import Window


class WindowedRows:
    """The NHWC input of a kernel with a sliding window. Rows are counted through the batch."""

    def __init__(
        self, kernel: Kernel, view: View, window: Window, fill_value: float, rows_per_tile: int = 1
    ) -> None:
        """Register the read of `view` by `kernel`, and allocate the row of padding.

        `fill_value` is the padding in the storage format of `view`. `rows_per_tile` consecutive
        output rows share one window, as in Winograd convolution.
        """
        self.view = view
        self.window = window
        self.fill_value = fill_value
        self.rows_per_tile = rows_per_tile
        self.input_height = view.shape[1]
        self.output_height = kernel.output.view.shape[1]
        row_map = WindowRows(
            self.input_height,
            self.output_height,
            window.strides[0],
            window.spans[0],
            window.pads[0][0],
            rows_per_tile,
        )
        self.iteration_view = kernel.add_read(view, row_map)
        pad_left, pad_right = window.pads[1] if view.buffer.row_padding else (0, 0)
        pixel_stride = view.strides[2]
        length = (pad_left + view.shape[2] + pad_right) * pixel_stride + view.shape[3]
        padding = Fill(length, fill_value, view.storage_format.dtype)
        padding_row = kernel.allocator.allocate_generated(padding)
        self._padding_row = padding_row.slice(0, pad_left * pixel_stride, 1)

    def get_padding_pointer(self, builder: KernelBuilder) -> Pointer:
        """Return the address of the first pixel in the row of padding."""
        return builder.get_pointer(self._padding_row)

    def emit_position(self, builder: KernelBuilder, row: Index) -> tuple[Index, Index]:
        """Split output `row` into its batch index and its y coordinate."""
        if self.view.shape[0] == 1:
            return 0, row
        return builder.emit_divmod(row, builder.load_dim(self.output_height))

    def emit_row_pointers(
        self, builder: KernelBuilder, row: Index, offsets: Iterable[Index]
    ) -> list[tuple[StridedPointer, Value]]:
        """Return the input rows at `offsets` from the top of the window of output `row`.

        Each comes with a flag that is false if the row is padding.
        """
        batch_index, y = self.emit_position(builder, row)
        height = builder.load_dim(self.input_height)
        top = builder.make_index(self._emit_window_top(builder, y))
        rows = []
        for offset in offsets:
            is_inside = (top + offset >= 0) & (top + offset < height)
            input_row = builder.emit_mul(batch_index, height) + top + offset
            source = builder.get_row_pointer(self.iteration_view, input_row)
            pointer = source.pointer.select_or(is_inside, self.get_padding_pointer(builder))
            rows.append((source.with_pointer(pointer), is_inside))
        return rows

    def emit_row_padding(self, builder: KernelBuilder) -> None:
        """Fill the left and right padding of each input row that the work item reads."""
        dtype = self.view.storage_format.dtype
        pixel_bytes = self.view.strides[2] * dtype.itemsize
        pad_left, pad_right = self.window.pads[1]
        lane_count = builder.target.vector_bytes // dtype.itemsize
        fill_vector = builder.make_constant(self.fill_value, dtype, lane_count).bitcast(UINT8)
        first_row = self._emit_clamped_row(builder, builder.first_row, 0)
        end_row = self._emit_clamped_row(builder, builder.end_row - 1, self.window.spans[0])
        for row in builder.emit_for(first_row, end_row):
            row_start = builder.get_row_pointer(self.iteration_view, row).pointer
            for first_pixel, pixel_count in (-pad_left, pad_left), (self.view.shape[2], pad_right):
                padding = row_start + builder.load_dim(first_pixel * pixel_bytes)
                byte_count = builder.load_dim(pixel_count * pixel_bytes)
                for offset, size in builder.emit_blocked_loop(byte_count, [fill_vector.lane_count]):
                    (padding + offset).store(fill_vector, size)

    def _emit_window_top(self, builder: KernelBuilder, y: Index) -> Index:
        return y * self.window.strides[0] - builder.load_dim(self.window.pads[0][0])

    def _emit_clamped_row(self, builder: KernelBuilder, row: Index, offset: int) -> Index:
        """Return the input row at `offset` in the window of output `row`, clamped to its image."""
        height = builder.load_dim(self.input_height)
        batch_index, y = self.emit_position(builder, row)
        if self.rows_per_tile > 1:
            y -= y % self.rows_per_tile
        top = self._emit_window_top(builder, y)
        image_start = builder.emit_mul(batch_index, height)
        return image_start + builder.emit_min(builder.emit_max(top + offset, 0), height)
