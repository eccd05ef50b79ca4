"""Writes new rows into a key-value cache. It copies the other rows only to a separate buffer."""

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.common.strided_view import compute_contiguous_strides
from ulna.backends.cpu.kernels.attention.operands import (
    Head,
    get_matrix_pointer,
    load_columns,
    make_floats,
)
from ulna.backends.cpu.kernels.base import BufferAllocator, Epilogue, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import View
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32


class CacheUpdateKernel(Kernel):
    """It has one row. A channel block is one head of one batch item."""

    name = "cache update"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        return None if node.dtype == FLOAT32 else f"the cache is {node.dtype}, not float32"

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        self._cache = self.add_read(self.get_operand(0), is_streamable=False).view
        self._new_rows = self.add_read(self.get_operand(1), is_streamable=False).view
        self._positions = self.add_read(self.get_operand(2), is_streamable=False)
        batch, head_count, *_ = self._new_rows.shape
        self.channel_block_count = batch * head_count
        if not group.epilogue and _is_graph_io(self._cache) and _is_graph_io(self.output.view):
            self.donatable_input = self._cache

    @property
    def rows(self) -> int:
        return 1

    def estimate_cycles(self) -> float:
        if self.donatable_input:
            return get_size_hint(self._new_rows.type.size) / self.target.lane_count
        return super().estimate_cycles()

    def emit(self, builder: KernelBuilder) -> None:
        _, head_count, capacity, _ = map(builder.load_dim, self.output.view.shape)
        cached_count = builder.load_dim(self._cache.shape[2])
        new_count = builder.load_dim(self._new_rows.shape[2])
        output_address = builder.get_pointer(self.output.view).convert_to_integer()
        is_separate = output_address != builder.get_pointer(self._cache).convert_to_integer()
        for index in builder.emit_for(builder.first_channel_block, builder.end_channel_block):
            head = Head(*builder.emit_divmod(index, head_count))
            output = self.make_epilogue(builder, index)
            position = builder.get_row_pointer(self._positions).advance(0, head.batch).pointer
            first_row = builder.emit_max(builder.emit_min(position.load(), capacity - new_count), 0)
            new_rows = get_matrix_pointer(builder, self._new_rows, head)
            for row in builder.emit_for(0, new_count):
                self._store_row(output.advance(first_row + row), new_rows.advance(row))
            with builder.emit_if(is_separate):
                cache = get_matrix_pointer(builder, self._cache, head)
                for kept_index in builder.emit_for(0, capacity - new_count):
                    kept_row = builder.make_index(kept_index)
                    kept_row = (kept_row < first_row).select(kept_row, kept_row + new_count)
                    with builder.emit_if(kept_row < cached_count):
                        self._store_row(output.advance(kept_row), cache.advance(kept_row))
                    with builder.emit_if(kept_row >= cached_count):
                        self._store_row(output.advance(kept_row), None)

    def _store_row(self, output: Epilogue, source: StridedPointer | None) -> None:
        """Store the row at `source`, or zeros."""
        builder = output.builder
        size = builder.load_dim(self.output.channels)
        for channel, count in builder.emit_blocked_loop(size, [builder.lane_count]):
            if source:
                vector = load_columns(source.advance(0, channel), count)
            else:
                vector = make_floats(builder, 0)
            lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
            output.advance(0, channel).store(lane_maps, [vector])


def _is_graph_io(view: View) -> bool:
    """Whether `view` is an input or an output of the graph, in row-major order."""
    strides = compute_contiguous_strides(view.shape)
    row_major = View(view.shape, strides, 0, view.buffer, view.dtype)
    return view.buffer.is_graph_io and view.is_same_memory(row_major)
