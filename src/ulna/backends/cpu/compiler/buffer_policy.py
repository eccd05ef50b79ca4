"""The CPU backend's policy for buffer assignment: memory spaces, storage formats and padding."""

import dataclasses
from dataclasses import dataclass
from typing import Final

from ulna.backends.common.buffer_assignment import OperandSlice
from ulna.backends.cpu.compiler.layout_propagation import LayoutConstraints, satisfies_consumers
from ulna.backends.cpu.kernels.views import NO_CONSTRAINT, LayoutConstraint, StorageFormat, View
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.ir.dims import get_size_hint
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Node, Op
from ulna.ir.types import FLOAT16, FLOAT32

MAX_FLOAT32_ELEMENTS: Final = 4096
"""With float16 storage, tensors up to this size stay in float32: they cost little bandwidth."""


def allocate_io_views(graph: Graph) -> tuple[list[View], list[View]]:
    """Return the views of the graph's inputs and outputs, each in a memory space of its own."""
    nodes = [*graph.inputs, *graph.outputs]
    views = [
        View.allocate(MemorySpace.FIRST_IO + index, node.type) for index, node in enumerate(nodes)
    ]
    return views[: len(graph.inputs)], views[len(graph.inputs) :]


def allocate_generated_view(op: Op) -> View:
    """Allocate the result of an op without operands: a weight, unless it has dynamic dimensions."""
    if op.get_dynamic_dims():
        return View.allocate(MemorySpace.COMMAND_BUFFER, op.infer(), content=op)
    return View.allocate(MemorySpace.WEIGHTS, op.infer(), content=op.evaluate)


@dataclass(frozen=True)
class CpuBufferPolicy:
    """Allocates each intermediate tensor in the arena, in the layout that its consumers require."""

    constraints: LayoutConstraints
    use_float16_storage: bool

    def allocate_intermediate(self, node: Node, anchor: Node | None) -> View:
        # An unused member of a tuple is not in the graph, and so has no constraint.
        constraint = self.constraints.merged.get(node, NO_CONSTRAINT)
        if (
            self.use_float16_storage
            and node.dtype == FLOAT32
            and constraint.storage_format is None
            and get_size_hint(node.type.size) > MAX_FLOAT32_ELEMENTS
        ):
            constraint = dataclasses.replace(constraint, storage_format=StorageFormat(FLOAT16))
        return View.allocate(MemorySpace.ARENA, node.type, constraint)

    def allocate_constant(self, constant: Constant) -> View:
        return View.allocate(MemorySpace.WEIGHTS, constant.type, content=lambda: constant.value)

    def allocate_generated(self, op: Op) -> View:
        return allocate_generated_view(op)

    def can_write_in_place(self, operand_slice: OperandSlice[View]) -> bool:
        return satisfies_consumers(self.constraints.required, operand_slice)

    def select_reshape_output(self, source: View, preferred: View) -> View:
        """The copy iterates over the shape of `source`, so its output must reshape to that."""
        if preferred.try_reshape(source.shape):
            return preferred
        row_major = LayoutConstraint(source.storage_format)
        return View.allocate(MemorySpace.ARENA, preferred.type, row_major)
