"""Layout propagation: selects for each tensor the layout that its consumers' kernels require.

A producer that stores its result in that layout saves its consumers a copy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ulna.backends.common.buffer_assignment import OperandSlice, place_operands
from ulna.backends.cpu.compiler.kernel_selection import KernelSelection
from ulna.backends.cpu.kernels.views import LayoutConstraint, RowPadding, StorageFormat, View
from ulna.codegen.llvm.target import Target
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ops.movement import Reshape

type RequiredLayouts = Mapping[Node, Mapping[Node, LayoutConstraint]]
"""For each node, the constraint that the kernel of each of its consumers places on it."""


@dataclass(frozen=True)
class LayoutConstraints:
    """The result of layout propagation."""

    required: RequiredLayouts
    merged: Mapping[Node, LayoutConstraint]
    """The layout in which to allocate each node."""


def propagate_layout_constraints(
    graph: Graph, kernels: KernelSelection, output_views: Sequence[View], target: Target
) -> LayoutConstraints:
    """Merge the constraints of each node's consumers, from the graph's outputs backward.

    A storage format propagates through views and concatenations, unless they are placed in
    `output_views`, whose format is the caller's.
    """
    required = {
        node: {
            consumer: kernel.get_layout_constraint(consumer, consumer.inputs.index(node), target)
            for consumer in graph.consumers[node]
            if (kernel := kernels.get(consumer))
        }
        for node in graph.nodes
    }
    placed_in_outputs = place_operands(graph, output_views, partial(satisfies_consumers, required))
    merged: dict[Node, LayoutConstraint] = {}
    for node in reversed(graph.nodes):
        constraints = []
        for consumer in graph.consumers[node]:
            if consumer in kernels:
                constraints.append(required[node][consumer])
            elif consumer not in placed_in_outputs:
                layout = merged[consumer]
                row_padding = layout.row_padding if _preserves_rows(consumer) else None
                constraints.append(LayoutConstraint(layout.storage_format, row_padding=row_padding))
        allow_padding = all(
            _preserves_rows(consumer) and merged[consumer].row_padding
            for consumer in graph.consumers[node]
            if isinstance(consumer.op, Reshape)
        )
        merged[node] = merge_constraints(constraints, allow_padding=allow_padding)
    return LayoutConstraints(required, merged)


def _preserves_rows(node: Node) -> bool:
    """Whether `node` is a reshape that keeps the last two axes, as around a 1-D convolution."""
    if not isinstance(node.op, Reshape):
        return False
    row_shape = node.shape[-2:]
    return len(row_shape) == 2 and 1 not in row_shape and row_shape == node.inputs[0].shape[-2:]


def satisfies_consumers(required: RequiredLayouts, operand_slice: OperandSlice[View]) -> bool:
    """Whether every kernel that reads the slice's operand can read it from the slice."""
    return all(map(operand_slice.view.satisfies, required[operand_slice.operand].values()))


def merge_constraints(
    constraints: Sequence[LayoutConstraint], *, allow_padding: bool
) -> LayoutConstraint:
    """Return one layout for all of `constraints`. Where they conflict, the first one prevails."""
    storage_formats = (constraint.storage_format for constraint in constraints)
    storage_format = next(filter(None, storage_formats), None)
    if not allow_padding:
        return LayoutConstraint(storage_format)
    return LayoutConstraint(
        storage_format,
        row_padding=_merge_row_paddings(constraints, storage_format),
        pixel_multiple=max((constraint.pixel_multiple for constraint in constraints), default=1),
    )


def _merge_row_paddings(
    constraints: Sequence[LayoutConstraint], storage_format: StorageFormat | None
) -> RowPadding | None:
    """Merge the paddings of the constraints with `storage_format`. The others read a copy."""
    merged = None
    for constraint in constraints:
        if constraint.row_padding and constraint.storage_format == storage_format:
            merged = merged or constraint.row_padding
            merged = merged.try_merge(constraint.row_padding) or merged
    return merged
