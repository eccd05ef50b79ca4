"""Describes a `Conv`, `Dense` or `MatMul` node as a GEMM whose left operand is in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from ulna.backends.common.lowering import extract_window_axis
from ulna.backends.cpu.kernels.base import Kernel, KernelBuilder
from ulna.backends.cpu.kernels.gemm.arithmetic import GemmArithmetic, select_arithmetic
from ulna.backends.cpu.kernels.gemm.config import GemmShape
from ulna.backends.cpu.kernels.gemm.signal import SignalBuffer, is_signal_conv
from ulna.backends.cpu.kernels.views import IterationView, View
from ulna.backends.cpu.kernels.window_rows import WindowedRows
from ulna.codegen.llvm.target import DotInstruction
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.dims import Dim, get_size_hint
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import Array
from ulna.ops.linear import Conv, MatMul
from ulna.ops.window import Window

_MAX_UNPARTITIONED_PIXELS: Final = 64
"""An output of at most this many pixels is assumed to be computed as one work item."""


@dataclass(frozen=True, kw_only=True)
class GemmProblem:
    """The operands and dimensions that all strategies and weight formats of a GEMM share.

    A convolution is an implicit GEMM: there is no im2col buffer. K is a sequence of contiguous
    runs of the input, `runs_per_row` for each row of the window.
    """

    kernel: Kernel
    """Supplies the allocator, the output view and the epilogue."""
    node: Node
    arithmetic: GemmArithmetic
    window: Window
    group_count: int
    lhs: IterationView
    input_rows: WindowedRows | None
    """The input rows under the window, or `None` if the window is pointwise."""
    signal: SignalBuffer | None
    """The copy of an input of width 1. `window` is then transposed, to slide along that copy."""
    pixel_stride: Dim
    """The elements between adjacent pixels of the left operand."""
    runs_per_row: int
    run_length: Dim

    @staticmethod
    def from_kernel(kernel: Kernel) -> GemmProblem:
        """Describe the anchor node of `kernel`, and register the read of its left operand."""
        node = kernel.group.nodes[0]
        arithmetic = select_arithmetic(node, kernel.target)
        window = get_window(node)
        group_count = node.op.groups if isinstance(node.op, Conv) else 1
        view = kernel.get_operand(0)
        if isinstance(node.op, MatMul):
            view = view_as_matrix_batch(view.broadcast((*node.shape[:-1], view.shape[-1])))
        input_rows = signal = None
        if window.is_pointwise:
            lhs = kernel.add_read(view)
            pixel_stride = lhs.pixel_stride
        else:
            input_rows = WindowedRows(kernel, view, window, arithmetic.zero_point)
            lhs = input_rows.iteration_view
            pixel_stride = view.strides[-2]
            if is_signal_conv(node):
                signal = SignalBuffer(input_rows)
                window = extract_window_axis(window, 0, target_axis=1)
                pixel_stride = view.shape[-1]
        runs_per_row = window.kernel[1]
        run_length = get_channel_count(node)
        if group_count == 1 and window.dilations[1] == 1 and pixel_stride == run_length:
            # The pixels under one row of the window are contiguous.
            run_length *= runs_per_row
            runs_per_row = 1
        return GemmProblem(
            kernel=kernel,
            node=node,
            arithmetic=arithmetic,
            window=window,
            group_count=group_count,
            lhs=lhs,
            input_rows=input_rows,
            signal=signal,
            pixel_stride=pixel_stride,
            runs_per_row=runs_per_row,
            run_length=run_length,
        )

    @property
    def is_matmul(self) -> bool:
        """Whether each output row is a matrix with its own right operand, and there is no bias."""
        return isinstance(self.node.op, MatMul)

    @property
    def pixel_count(self) -> Dim:
        """M, over all output rows."""
        return self.kernel.output.rows * self.kernel.output.width

    @property
    def filter_count(self) -> Dim:
        """N, the output channels of one group."""
        return self.node.shape[-1] // self.group_count

    @property
    def channel_count(self) -> Dim:
        """The input channels of one group."""
        return get_channel_count(self.node)

    @property
    def lhs_itemsize(self) -> int:
        return self.arithmetic.storage_format.dtype.itemsize

    @property
    def run_count(self) -> int:
        """The contiguous runs of the input that K consists of."""
        return self.window.kernel[0] * self.runs_per_row

    @property
    def constant_weights(self) -> Array | None:
        """The weights as `[group, filter, run, element]`, if they can be packed at compile time."""
        weights = self.node.inputs[1]
        if self.is_matmul or not isinstance(weights, Constant):
            return None
        filter_count = get_size_hint(self.filter_count)
        run_length = get_size_hint(self.run_length)
        return weights.value.reshape(self.group_count, filter_count, -1, run_length)

    @property
    def can_merge_rows(self) -> bool:
        """Whether consecutive output rows can be computed as one sequence of pixels."""
        if self.signal:
            return True
        if self.input_rows or self.is_matmul:
            return False
        return all(view.has_contiguous_rows for view in (self.lhs, *self.kernel.epilogue_views))

    def make_shape(
        self, *, allows_k_split: bool, instruction: DotInstruction | None = None
    ) -> GemmShape:
        """Summarize the problem for the cost model. `instruction` overrides the arithmetic's."""
        pixel_count = self.kernel.output.width
        merges_rows = self.can_merge_rows
        if merges_rows and get_size_hint(self.pixel_count) <= _MAX_UNPARTITIONED_PIXELS:
            pixel_count = self.pixel_count
            merges_rows = False
        instruction = instruction or self.arithmetic.instruction
        return GemmShape(
            instruction=instruction,
            pixel_count=pixel_count if isinstance(pixel_count, int) else None,
            filter_count=get_size_hint(self.filter_count),
            run_length=get_size_hint(self.run_length),
            run_count=self.run_count,
            has_variable_pixel_count=merges_rows or not isinstance(pixel_count, int),
            allows_k_split=allows_k_split,
            allows_overread=instruction.group_size > 1 and not self.lhs.buffer.is_graph_io,
        )

    def emit_row_padding(self, builder: KernelBuilder) -> None:
        """Fill the left and right padding, if any, of the input rows that the work item reads."""
        if self.input_rows and self.lhs.buffer.row_padding and not self.signal:
            self.input_rows.emit_row_padding(builder)

    def load_stride_bytes(self, builder: KernelBuilder, pixel_count: int) -> Index:
        """Load the distance in bytes between input pixels that are `pixel_count` apart."""
        return builder.load_dim(self.pixel_stride * pixel_count * self.lhs_itemsize)

    def emit_window_rows(self, builder: KernelBuilder, row: Index, group: Index) -> list[Pointer]:
        """Emit the address of each row of the window, for the first pixel of output `row`."""
        window = self.window
        offset = builder.emit_mul(group, builder.load_dim(self.channel_count * self.lhs_itemsize))
        if self.signal:
            return [self.signal.get_window_pointer(builder, row) + offset]
        if not self.input_rows:
            return [builder.get_row_pointer(self.lhs, row).pointer + offset]
        offset -= builder.load_dim(window.pads[1][0] * self.pixel_stride * self.lhs_itemsize)
        row_offsets = range(0, window.spans[0], window.dilations[0])
        input_rows = self.input_rows.emit_row_pointers(builder, row, row_offsets)
        return [input_row.pointer + offset for input_row, _ in input_rows]

    def emit_row_loop(self, builder: KernelBuilder) -> Iterator[tuple[Index, Index]]:
        """Yield the first row and the pixel count of each contiguous range of the work item."""
        if self.can_merge_rows:
            lhs_views = [] if self.signal else [self.lhs]
            yield from builder.emit_row_run_loop([*lhs_views, *self.kernel.epilogue_views])
            return
        for row in builder.emit_row_loop():
            yield row, builder.load_dim(self.kernel.output.width)


def get_window(node: Node) -> Window:
    """Return the window of a `Conv`, or the 1x1 window for a `Dense` or `MatMul`."""
    return node.op.window if isinstance(node.op, Conv) else Window.create((1, 1))


def get_channel_count(node: Node) -> Dim:
    """Return the number of input channels that one filter of `node` reads."""
    return node.inputs[1].shape[-2 if isinstance(node.op, MatMul) else -1]


def view_as_matrix_batch(view: View) -> View:
    """Extend `view` to rank 4, so that each of its matrices is one row of an `IterationView`."""
    return view.broadcast((1,) * (4 - len(view.shape)) + view.shape)
