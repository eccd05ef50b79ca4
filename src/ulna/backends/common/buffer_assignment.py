"""Buffer assignment: gives every tensor a view of a buffer, and lists the steps that write them.

`place_operands` visits the graph backward. It places graph outputs in the caller's buffers, and the
operands of a concatenation in slices of its result, so that neither needs a copy. `assign_buffers`
then visits the fusion groups forward. Reshapes, transposes, slices and broadcasts become views of
their operand. A backend supplies a `BufferPolicy`, and turns the steps into kernels.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Final, Protocol

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.common.strided_view import StridedView
from ulna.ir.dims import Dim
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Node, Placeholder, TupleGetItem, unpack_tuple
from ulna.ir.types import TupleType
from ulna.ops.generators import Generator
from ulna.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose

VIEW_OPS: Final = (Reshape, Transpose, Slice, Broadcast, Concat, Generator, TupleGetItem)
"""The ops that buffer assignment implements, with views and copies. They need no kernel."""


@dataclass(frozen=True)
class OperandSlice[V: StridedView]:
    """The elements of a concatenation's or a reshape's result that come from `operand`."""

    operand: Node
    view: V
    """The elements, in the shape of `operand`."""
    parent: V
    """The entire result."""
    start: Dim = 0
    """The index of the first element along the axis of concatenation."""


class BufferPolicy[V: StridedView](Protocol):
    """How a backend lays out its buffers."""

    def allocate_intermediate(self, node: Node, anchor: Node | None) -> V:
        """Allocate a buffer for `node`, which is computed by a group with this `anchor`."""

    def allocate_constant(self, constant: Constant) -> V: ...

    def allocate_generated(self, op: Generator) -> V: ...

    def can_write_in_place(self, operand_slice: OperandSlice[V]) -> bool:
        """Whether the producer of the slice's operand may write directly to the slice."""

    def select_reshape_output(self, source: V, preferred: V) -> V:
        """Return `preferred` if a reshape can copy `source` to it, and otherwise a new buffer."""


@dataclass(frozen=True)
class ComputeStep[V: StridedView]:
    """A kernel computes `group`. It has several `outputs` if its result is a tuple."""

    group: FusionGroup
    outputs: tuple[V, ...]


@dataclass(frozen=True)
class ConcatStep[V: StridedView]:
    """Copies the operands of the concatenation `node` that were not written in place."""

    node: Node
    output: V
    copies: tuple[OperandSlice[V], ...]


@dataclass(frozen=True)
class ReshapeStep[V: StridedView]:
    """Copies the operand of the reshape `node`, whose strides cannot express the new shape."""

    node: Node
    output: V


@dataclass(frozen=True)
class OutputCopyStep[V: StridedView]:
    """Copies `node`, which was not written in place, to the buffer of a graph output."""

    node: Node
    output: V


type Step[V: StridedView] = ComputeStep[V] | ConcatStep[V] | ReshapeStep[V] | OutputCopyStep[V]


@dataclass(frozen=True)
class BufferAssignment[V: StridedView]:
    """The view of every tensor that is in memory, and the steps that write them, in order."""

    inputs: tuple[V, ...]
    outputs: tuple[V, ...]
    views: Mapping[Node, V]
    """The views of the graph's inputs and of the groups' results, except tuples."""
    steps: tuple[Step[V], ...]
    get_constant_view: Callable[[Constant], V]
    """Memoized. Kernels repack most constants, so these views are created on first use."""

    def get_view(self, node: Node) -> V:
        return self.get_constant_view(node) if isinstance(node, Constant) else self.views[node]


def place_operands[V: StridedView](
    graph: Graph,
    output_views: Sequence[V],
    can_write_in_place: Callable[[OperandSlice[V]], bool],
    allocate_concat: Callable[[Node], V] | None = None,
) -> dict[Node, V]:
    """Return the views to which graph outputs, concatenations and their operands are written.

    Without `allocate_concat`, the result holds only the nodes that are placed in `output_views`.
    """
    placements: dict[Node, V] = {}
    for node, view in zip(graph.outputs, output_views, strict=True):
        placements.setdefault(node, view)
    for node in reversed(graph.nodes):
        if allocate_concat and isinstance(node.op, Concat) and node not in placements:
            placements[node] = allocate_concat(node)
        if node not in placements:
            continue
        # A repeated operand is written to its first slice, and copied from there to the others.
        first_slices: dict[Node, OperandSlice[V]] = {}
        for operand_slice in _list_operand_slices(node, placements[node]):
            first_slices.setdefault(operand_slice.operand, operand_slice)
        for operand, operand_slice in first_slices.items():
            is_computed = not isinstance(operand.op, Placeholder)
            if is_computed and operand not in placements and can_write_in_place(operand_slice):
                placements[operand] = operand_slice.view
    return placements


def assign_buffers[V: StridedView](
    graph: Graph,
    groups: Sequence[FusionGroup],
    input_views: Sequence[V],
    output_views: Sequence[V],
    policy: BufferPolicy[V],
) -> BufferAssignment[V]:
    """Assign a view to the result of each of `groups`, which partition `graph`."""
    placements = place_operands(
        graph,
        output_views,
        policy.can_write_in_place,
        allocate_concat=lambda node: policy.allocate_intermediate(node, node),
    )
    assigner = _ViewAssigner(graph, input_views, placements, policy)
    for group in groups:
        assigner.visit_group(group)
    for node, output_view in dict.fromkeys(zip(graph.outputs, output_views, strict=True)):
        if not assigner.get_view(node).is_same_memory(output_view):
            assigner.steps.append(OutputCopyStep(node, output_view))
    return BufferAssignment(
        inputs=tuple(input_views),
        outputs=tuple(output_views),
        views=assigner.views,
        steps=tuple(assigner.steps),
        get_constant_view=assigner.get_constant_view,
    )


def _list_operand_slices[V: StridedView](node: Node, view: V) -> Iterator[OperandSlice[V]]:
    """Yield the slice of `view` for each operand of `node`, if it is a concatenation or reshape."""
    if isinstance(node.op, Concat):
        start: Dim = 0
        for operand in node.inputs:
            size = operand.shape[node.op.axis]
            # Guards make the other axes equal at run time, but their symbols may differ. A view
            # must have the symbols of its node, or reshapes of the two would disagree.
            sliced = dataclasses.replace(view.slice(node.op.axis, start, size), shape=operand.shape)
            yield OperandSlice(operand, sliced, view, start)
            start += size
    elif isinstance(node.op, Reshape):
        (operand,) = node.inputs
        if reshaped := view.try_reshape(operand.shape):
            yield OperandSlice(operand, reshaped, view)


class _ViewAssigner[V: StridedView]:
    """The state of the forward traversal of `assign_buffers`."""

    def __init__(
        self,
        graph: Graph,
        input_views: Sequence[V],
        placements: Mapping[Node, V],
        policy: BufferPolicy[V],
    ) -> None:
        self.views: dict[Node, V] = dict(zip(graph.inputs, input_views, strict=True))
        self.steps: list[Step[V]] = []
        self.get_constant_view = cache(policy.allocate_constant)
        self._graph = graph
        self._placements = placements
        self._policy = policy
        self._tuple_views: dict[Node, tuple[V, ...]] = {}

    def get_view(self, node: Node) -> V:
        return self.get_constant_view(node) if isinstance(node, Constant) else self.views[node]

    def visit_group(self, group: FusionGroup) -> None:
        node = group.result
        if isinstance(node.op, VIEW_OPS):
            self.views[node] = self._visit_view_op(node)
        elif isinstance(node.type, TupleType):
            members = self._list_tuple_members(node)
            outputs = tuple(self._select_output(member, node) for member in members)
            self._tuple_views[node] = outputs
            self.steps.append(ComputeStep(group, outputs))
        else:
            self.views[node] = self._select_output(node, group.anchor)
            self.steps.append(ComputeStep(group, (self.views[node],)))

    def _select_output(self, node: Node, anchor: Node | None) -> V:
        return self._placements.get(node) or self._policy.allocate_intermediate(node, anchor)

    def _list_tuple_members(self, node: Node) -> list[Node]:
        """Return a `TupleGetItem` for each member of `node`: its first in the graph, if any."""
        members = unpack_tuple(node)
        for consumer in reversed(self._graph.consumers[node]):
            assert isinstance(consumer.op, TupleGetItem)
            members[consumer.op.index] = consumer
        return members

    def _visit_view_op(self, node: Node) -> V:
        match node:
            case Node(Generator() as generator):
                return self._policy.allocate_generated(generator)
            case Node(TupleGetItem(index), [producer]):
                return self._tuple_views[producer][index]
            case Node(Transpose(order), [operand]):
                return self.get_view(operand).transpose(order)
            case Node(Slice(axis, start, count, step), [operand]):
                return self.get_view(operand).slice(axis, start, count, step)
            case Node(Broadcast(shape), [operand]):
                return self.get_view(operand).broadcast(shape)
            case Node(Reshape(), [operand]):
                return self._visit_reshape(node, self.get_view(operand))
        return self._visit_concat(node)

    def _visit_reshape(self, node: Node, source: V) -> V:
        if reshaped := source.try_reshape(node.shape):
            return reshaped
        output = self._policy.select_reshape_output(source, self._select_output(node, node))
        self.steps.append(ReshapeStep(node, output))
        return output

    def _visit_concat(self, node: Node) -> V:
        output = self._placements[node]
        copies = tuple(
            operand_slice
            for operand_slice in _list_operand_slices(node, output)
            if not self.get_view(operand_slice.operand).is_same_memory(operand_slice.view)
        )
        if copies:
            self.steps.append(ConcatStep(node, output, copies))
        return output
