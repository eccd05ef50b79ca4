"""The attention kernel, which divides the work and selects the prefill or the decode code."""

from collections.abc import Iterator

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.attention.decode import DecodeEmitter, DecodeLayout
from ulna.backends.cpu.kernels.attention.operands import AttentionOperands, Head
from ulna.backends.cpu.kernels.attention.prefill import PrefillEmitter
from ulna.backends.cpu.kernels.attention.prefill_layout import PrefillLayout
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.views import NO_CONSTRAINT, LayoutConstraint
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index
from ulna.ir.dims import ceil_div, get_size_hint, is_static
from ulna.ir.nodes import Node
from ulna.ops.attention import Attention, get_group_size
from ulna.ops.movement import Broadcast


class AttentionKernel(Kernel):
    """It has one row. A channel block is one block of the queries of one head."""

    name = "attention"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        query, key, value, *_ = node.inputs
        if not is_static([query.shape[3], value.shape[3], get_group_size(query.type, key.type)]):
            return "the head size or the number of heads in a group is dynamic"
        return None

    @classmethod
    def get_layout_constraint(
        cls, node: Node, operand_index: int, target: Target
    ) -> LayoutConstraint:
        is_broadcast = isinstance(node.inputs[operand_index].op, Broadcast)
        return NO_CONSTRAINT if is_broadcast else LayoutConstraint(contiguous=True)

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        self._node = group.nodes[0]
        assert isinstance(self._node.op, Attention)
        views = [self.get_operand(index) for index in range(len(self._node.inputs))]
        for view in views:
            self.add_read(view, is_streamable=False)
        query, key, value, key_start, key_end, *modifiers = views
        operands = AttentionOperands(
            self._node.op, self, query, key, value, key_start, key_end, modifiers
        )
        self._operands = operands
        self._prefill_layout = PrefillLayout(self.target, operands.head_size, operands.value_size)
        self._max_decode_queries = self._prefill_layout.tile_queries // 2
        self._decode_layout = DecodeLayout(self.target, operands, self._max_decode_queries)
        self.workspace_bytes = max(
            self._prefill_layout.workspace_bytes, self._decode_layout.workspace_bytes
        )
        batch, head_count, query_count, _ = query.shape
        self._query_block_count = ceil_div(query_count, self._prefill_layout.block_queries)
        self.channel_block_count = batch * head_count * self._query_block_count
        self.tile = f"{self._prefill_layout.microkernel_rows}x{self._prefill_layout.tile_queries}"

    @property
    def rows(self) -> int:
        return 1

    def estimate_cycles(self) -> float:
        mac_count = get_size_hint(self._node.op.count_macs(self._node))
        return super().estimate_cycles() + mac_count / self.target.lane_count

    def emit(self, builder: KernelBuilder) -> None:
        query_count = builder.load_dim(self._operands.query.shape[2])
        is_decode = query_count <= self._max_decode_queries
        if is_decode is not False:
            with builder.emit_if(is_decode):
                for head, head_count in self._emit_group_loop(builder):
                    DecodeEmitter(
                        builder, self._operands, self._decode_layout, head, head_count
                    ).emit_heads()
        is_prefill = query_count > self._max_decode_queries
        if is_prefill is not False:
            with builder.emit_if(is_prefill):
                for head, first_query in self._emit_query_block_loop(builder):
                    PrefillEmitter(
                        builder, self._operands, self._prefill_layout, head, first_query
                    ).emit_block()

    def _emit_group_loop(self, builder: KernelBuilder) -> Iterator[tuple[Head, Index]]:
        """Yield the first head and the head count of each run of heads that share a key head."""
        group_size = self._operands.group_size
        next_index = builder.make_variable(builder.first_channel_block)
        with builder.emit_while(lambda: next_index.value < builder.end_channel_block):
            index = next_index.value
            head_count = builder.emit_min(
                group_size - index % group_size, builder.end_channel_block - index
            )
            yield self._get_head(builder, index), head_count
            next_index.value = index + head_count

    def _emit_query_block_loop(self, builder: KernelBuilder) -> Iterator[tuple[Head, Index]]:
        """Yield the head and the first query of each channel block of the work item."""
        block_count = builder.load_dim(self._query_block_count)
        for index in builder.emit_for(builder.first_channel_block, builder.end_channel_block):
            head_index, block = builder.emit_divmod(index, block_count)
            yield self._get_head(builder, head_index), block * self._prefill_layout.block_queries

    def _get_head(self, builder: KernelBuilder, index: Index) -> Head:
        return Head(*builder.emit_divmod(index, builder.load_dim(self._operands.query.shape[1])))
