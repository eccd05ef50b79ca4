"""Steps a recurrent cell through time. Each sequence of the batch is one channel block."""

from typing import Final

import numpy as np

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView, LayoutConstraint, StorageFormat
from ulna.codegen.llvm.target import F32, Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import get_size_hint, require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, Array
from ulna.ops.recurrent import Recurrence

_ACCUMULATOR_COUNT: Final = 8


class RecurrenceKernel(Kernel):
    """A weight panel holds every gate of a block of units, so the cell runs on accumulators.

    The workspace holds two copies of the state, which alternate as the previous and the next.
    """

    name = "recurrence"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        is_constant = all(isinstance(operand, Constant) for operand in node.inputs[1:3])
        return None if is_constant else "the recurrent weights are not constants"

    @classmethod
    def get_layout_constraint(
        cls, node: Node, operand_index: int, target: Target
    ) -> LayoutConstraint:
        return LayoutConstraint(StorageFormat(FLOAT32), contiguous=True)

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        node = group.nodes[0]
        _, weights, bias, _ = node.inputs
        assert isinstance(node.op, Recurrence)
        assert isinstance(weights, Constant)
        assert isinstance(bias, Constant)
        self.cell = node.op.cell
        self.step_count, self.channel_block_count = node.shape[:2]
        (self.unit_count,) = require_static(node.shape[-1:])
        self.input_projection = self.add_read(self.get_operand(0), is_streamable=False)
        initial_state = self.get_operand(3).broadcast((1, *node.shape[1:]))
        self.initial_state = self.add_read(initial_state, is_streamable=False)

        lane_count = self.target.lane_count
        vectors_per_gate = max(1, _ACCUMULATOR_COUNT // self.cell.gate_count)
        self.units_per_block = vectors_per_gate * lane_count
        self.padded_unit_count = self.unit_count + -self.unit_count % self.units_per_block
        self.config = GemmConfig(F32, lane_count, 1, self.cell.gate_count * vectors_per_gate)
        self.weights = PackedWeights(
            allocator,
            self.config,
            (1, self.padded_unit_count * self.cell.gate_count, 1, self.unit_count),
            FLOAT32,
            lambda: self._interleave_gates(weights.value)[None, :, None],
        )
        packed_bias = Constant(self._interleave_gates(bias.value).ravel())
        self.bias = IterationView(allocator.get_view(packed_bias))
        self.state_bytes = self.cell.state_count * self.padded_unit_count * FLOAT32.itemsize
        self.workspace_bytes = 2 * self.state_bytes

    @property
    def rows(self) -> int:
        return 1

    def estimate_cycles(self) -> float:
        cell_count = get_size_hint(self.step_count * self.channel_block_count)
        return cell_count * self.weights.nbytes / self.target.vector_bytes

    def _interleave_gates(self, parameters: Array) -> Array:
        """Reorder the rows of `parameters` from `[gate, unit]` to `[block, gate, unit]`."""
        gate_count = self.cell.gate_count
        gates = parameters.reshape(gate_count, self.unit_count, -1)
        gates = np.pad(gates, [(0, 0), (0, self.padded_unit_count - self.unit_count), (0, 0)])
        row_length = gates.shape[-1]
        blocks = gates.reshape(gate_count, -1, self.units_per_block, row_length).swapaxes(0, 1)
        return blocks.reshape(-1, row_length)

    def emit(self, builder: KernelBuilder) -> None:
        for sequence in builder.emit_for(builder.first_channel_block, builder.end_channel_block):
            self._emit_state_initialization(builder, sequence)
            for step in builder.emit_for(0, builder.load_dim(self.step_count)):
                parity = builder.make_index(step) & 1
                state = self._get_state(builder.scratch + parity * self.state_bytes)
                next_state = self._get_state(builder.scratch + (parity ^ 1) * self.state_bytes)
                blocks = builder.emit_blocked_loop(self.unit_count, [self.units_per_block])
                for unit, unit_count in blocks:
                    row = step * builder.load_dim(self.channel_block_count) + sequence
                    self._emit_cell(builder, row, state, next_state, unit, unit_count)

    def _get_state(self, pointer: Pointer) -> StridedPointer:
        """Address a state with one pixel per state tensor and one channel per unit."""
        return StridedPointer(pointer, FLOAT32, StorageFormat(FLOAT32), self.padded_unit_count, 1)

    def _emit_state_initialization(self, builder: KernelBuilder, sequence: Index) -> None:
        initial_state = builder.get_row_pointer(self.initial_state, sequence)
        state = self._get_state(builder.scratch)
        for unit, count in builder.emit_blocked_loop(self.unit_count, [builder.lane_count]):
            lanes = map_lanes_per_pixel(self.cell.state_count, count, builder.lane_count)
            state.advance(0, unit).store(lanes, initial_state.advance(0, unit).load(lanes))

    def _emit_recurrent_projection(
        self, builder: KernelBuilder, state: StridedPointer, first_unit: Index
    ) -> list[Value]:
        """Multiply the previous output by one panel. The vectors are ordered by gate."""
        nr = self.config.nr
        lanes = map_lanes_per_pixel(1, nr, builder.lane_count)
        first_filter = first_unit * self.cell.gate_count
        bias = builder.get_row_pointer(self.bias).advance(0, first_filter).load(lanes)
        microkernel = GemmMicrokernel(builder, self.config, 1, nr, bias)
        panel = self.weights.get_panel(builder, FilterBlock(first_filter, nr))
        for k, step_count in builder.emit_blocked_loop(self.unit_count, [microkernel.k_unroll]):
            microkernel.emit_steps([state.advance(0, k).pointer], step_count, panel(k))
        return microkernel.emit_results(lanes)

    def _emit_cell(
        self,
        builder: KernelBuilder,
        row: Index,
        state: StridedPointer,
        next_state: StridedPointer,
        first_unit: Index,
        unit_count: int,
    ) -> None:
        recurrent_projection = self._emit_recurrent_projection(builder, state, first_unit)
        inputs = builder.get_row_pointer(self.input_projection, row).advance(0, first_unit)
        epilogue = self.make_epilogue(builder, row).advance(0, first_unit)
        vectors_per_gate = self.units_per_block // builder.lane_count
        for index, lane_map in enumerate(map_lanes_per_pixel(1, unit_count, builder.lane_count)):
            input_projection = [
                inputs.advance(0, gate * self.unit_count).load([lane_map])[0]
                for gate in range(self.cell.gate_count)
            ]
            state_lanes = [
                tuple((state_index, unit) for _, unit in lane_map)
                for state_index in range(self.cell.state_count)
            ]
            updated_state = self.cell.compute_step(
                builder.math,
                input_projection,
                recurrent_projection[index::vectors_per_gate],
                state.advance(0, first_unit).load(state_lanes),
            )
            next_state.advance(0, first_unit).store(state_lanes, updated_state)
            epilogue.store(state_lanes, updated_state)
