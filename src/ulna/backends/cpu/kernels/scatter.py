"""`ScatterND`, and the cumulative sum and product. Both apply their terms in index order."""

from collections.abc import Mapping
from typing import Final

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.index_check import emit_index_check
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import StorageFormat, View
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index
from ulna.ir.dims import Dim, ceil_div, get_size_hint, multiply_dims, require_static
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32, INT32, INT64
from ulna.ops.elementwise import Add, Elementwise, Max, Min, Mul
from ulna.ops.scatter import CumSum, Cumulative, ScatterND

_ARITHMETIC_DTYPES: Final = (FLOAT32, INT32, INT64)
_REDUCTIONS: Final[Mapping[str, Elementwise]] = {
    "add": Add(),
    "mul": Mul(),
    "max": Max(),
    "min": Min(),
}
_MAX_REPLACED_BYTES: Final = 4 << 20
"""Above this size, the kernel's second copy costs more than a step on the reference backend."""


class ScatterKernel(Kernel):
    """Copies the tensor to the workspace, updates it there, and passes it to the epilogue.

    Updates may collide, so the kernel has a single row, which one thread computes.
    """

    name = "scatter"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        assert isinstance(node.op, ScatterND)
        reduction = node.op.reduction
        if reduction == "none":
            is_large = get_size_hint(node.type.nbytes) > _MAX_REPLACED_BYTES
            return f"the tensor has more than {_MAX_REPLACED_BYTES:,} bytes" if is_large else None
        if reduction not in _REDUCTIONS or node.dtype not in _ARITHMETIC_DTYPES:
            return f"a scatter with reduction {reduction!r} of {node.dtype} has no cpu kernel"
        return None

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        node = group.nodes[0]
        assert isinstance(node.op, ScatterND)
        super().__init__(group, allocator)
        self.reduction = _REDUCTIONS.get(node.op.reduction)
        self.dtype = node.dtype
        indices = node.inputs[1]
        (index_depth,) = require_static(indices.shape[-1:])
        self.indexed_sizes = node.shape[:index_depth]
        self.slice_size = multiply_dims(node.shape[index_depth:])
        self.update_count = multiply_dims(indices.shape[:-1])
        self.workspace_bytes = node.type.nbytes
        self.source = self.add_read(self.get_operand(0), is_streamable=False)
        index_rows = allocator.reshape_view(self.get_operand(1), (self.update_count, index_depth))
        self.indices = self.add_read(index_rows, is_streamable=False)
        updates = allocator.reshape_view(self.get_operand(2), (self.update_count, self.slice_size))
        self.updates = self.add_read(updates, is_streamable=False)

    @property
    def rows(self) -> Dim:
        return 1

    def estimate_cycles(self) -> float:
        return 2 * super().estimate_cycles() + 10 * get_size_hint(self.update_count)

    def emit(self, builder: KernelBuilder) -> None:
        self._emit_copy(builder, is_to_output=False)
        slices = self._get_workspace(builder, self.slice_size)
        for update in builder.emit_for(0, builder.load_dim(self.update_count)):
            destination = slices.advance(self._emit_slice_index(builder, update))
            self._emit_update(builder, destination, builder.get_row_pointer(self.updates, update))
        self._emit_copy(builder, is_to_output=True)

    def _get_workspace(self, builder: KernelBuilder, row_size: Dim) -> StridedPointer:
        storage_format = StorageFormat(self.dtype)
        row_stride = builder.load_dim(row_size)
        return StridedPointer(builder.scratch, self.dtype, storage_format, row_stride, 1)

    def _emit_copy(self, builder: KernelBuilder, *, is_to_output: bool) -> None:
        """Copy the source to the workspace, or else the workspace through the epilogue."""
        width = builder.load_dim(self.output.width)
        channel_count = builder.load_dim(self.output.channels)
        workspace = self._get_workspace(builder, self.output.channels)
        for row in builder.emit_for(0, builder.load_dim(self.output.rows)):
            workspace_row = workspace.advance(builder.emit_mul(row, width))
            source = workspace_row if is_to_output else builder.get_row_pointer(self.source, row)
            destination = self.make_epilogue(builder, row) if is_to_output else workspace_row
            for pixel in builder.emit_for(0, width):
                for start, count in builder.emit_blocked_loop(channel_count, [builder.lane_count]):
                    lanes = map_lanes_per_pixel(1, count, builder.lane_count)
                    vectors = source.advance(pixel, start).load(lanes)
                    destination.advance(pixel, start).store(lanes, vectors)

    def _emit_slice_index(self, builder: KernelBuilder, update: Index) -> Index:
        coordinates = builder.get_row_pointer(self.indices, update)
        lanes = map_lanes_per_pixel(1, 1, builder.lane_count)
        slice_index: Index = 0
        for axis, size in enumerate(self.indexed_sizes):
            (index,) = coordinates.advance(0, axis).load(lanes)
            index = emit_index_check(builder, index.convert(INT64), size, allow_negative=True)
            slice_offset = builder.emit_mul(slice_index, builder.load_dim(size))
            slice_index = index.extract_lane(0) + slice_offset
        return slice_index

    def _emit_update(
        self, builder: KernelBuilder, destination: StridedPointer, update: StridedPointer
    ) -> None:
        slice_size = builder.load_dim(self.slice_size)
        for start, count in builder.emit_exact_blocked_loop(0, slice_size, builder.lane_count):
            lanes = map_lanes_per_pixel(1, count, builder.lane_count)
            (value,) = update.advance(0, start).load(lanes)
            if self.reduction:
                (previous,) = destination.advance(0, start).load(lanes)
                value = self.reduction.formula(builder.math, previous, value)
            destination.advance(0, start).store(lanes, [value])


class CumulativeKernel(Kernel):
    """Iterates the op's axis as the pixels, and the last axis after it, if any, as the channels."""

    name = "cumulative"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        if node.dtype in _ARITHMETIC_DTYPES:
            return None
        return f"{type(node.op).__name__} of {node.dtype} has no cpu kernel"

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        node = group.nodes[0]
        op = node.op
        assert isinstance(op, Cumulative)
        self.op = op

        def arrange_axes(view: View) -> View:
            if op.axis == node.rank - 1:
                return view.with_unit_axes((1, 1, *view.shape, 1))
            outer_axes = [axis for axis in range(node.rank - 1) if axis != op.axis]
            transposed = view.transpose([*outer_axes, op.axis, node.rank - 1])
            return transposed.with_unit_axes((1, 1, *transposed.shape))

        super().__init__(group, allocator, arrange_axes)
        self.source = self.add_read(arrange_axes(self.get_operand(0)))
        self.channel_block_count = ceil_div(self.output.channels, self.target.lane_count)

    def estimate_cycles(self) -> float:
        term_count = get_size_hint(self.rows * self.output.width * self.channel_block_count)
        return super().estimate_cycles() + 3 * term_count

    def emit(self, builder: KernelBuilder) -> None:
        combine, identity = (Add(), 0) if isinstance(self.op, CumSum) else (Mul(), 1)
        identities = builder.make_constant(identity, self.source.view.dtype, builder.lane_count)
        length = builder.load_dim(self.output.width)
        for row in builder.emit_row_loop():
            source = builder.get_row_pointer(self.source, row)
            epilogue = self.make_epilogue(builder, row)
            blocks = builder.emit_channel_block_loop(
                self, self.output.channels, [builder.lane_count]
            )
            for channel, count in blocks:
                lanes = map_lanes_per_pixel(1, count, builder.lane_count)
                accumulator = builder.make_variable(identities)
                for step in builder.emit_for(0, length):
                    pixel = length - 1 - step if self.op.reverse else step
                    (term,) = source.advance(pixel, channel).load(lanes)
                    previous = accumulator.value
                    accumulator.value = combine.formula(builder.math, previous, term)
                    result = previous if self.op.exclusive else accumulator.value
                    epilogue.advance(pixel, channel).store(lanes, [result])
