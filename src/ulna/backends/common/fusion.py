"""Epilogue fusion: runs the elementwise consumers of a node while its result is in registers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Node
from ulna.ops.elementwise import Elementwise
from ulna.ops.math import Math, Number

MAX_EPILOGUE_NODES: Final = 32
MAX_EPILOGUE_OPERANDS: Final = 12


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """The nodes that one kernel computes. Only `result` has consumers outside the group."""

    anchor: Node | None = None
    """The node that is not elementwise, if the group has one. It is computed first."""
    epilogue: tuple[Node, ...] = ()
    """Elementwise nodes with the shape of `result`, in topological order."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.anchor, *self.epilogue) if self.anchor else self.epilogue

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def operands(self) -> list[Node]:
        """The nodes outside the group that the epilogue reads, in order of first use."""
        members = set(self.nodes)
        inputs = (operand for node in self.epilogue for operand in node.inputs)
        return [operand for operand in dict.fromkeys(inputs) if operand not in members]

    def evaluate(self, math: Math, input_values: Mapping[Node, Number]) -> Number:
        """Apply the epilogue's formulas to the values of `anchor` and `operands`."""
        values = dict(input_values)
        for node in self.epilogue:
            assert isinstance(node.op, Elementwise)
            values[node] = node.op.formula(math, *(values[operand] for operand in node.inputs))
        return values[self.result]


def fuse_epilogues(
    graph: Graph, accepts_epilogue: Callable[[Node], bool], max_tensor_operands: int | None = None
) -> tuple[FusionGroup, ...]:
    """Partition the nodes of `graph` into fusion groups, in topological order.

    `accepts_epilogue` selects the nodes that may anchor a group with an epilogue.
    `max_tensor_operands` limits the non-constant operands of a group, the anchor's included.
    """
    builders: list[_GroupBuilder] = []
    node_builders: dict[Node, _GroupBuilder] = {}
    graph_outputs = set(graph.outputs)
    for node in reversed(graph.nodes):
        consumer_builders = {node_builders[consumer] for consumer in graph.consumers[node]}
        builder = None
        if len(consumer_builders) == 1 and node not in graph_outputs:
            builder = consumer_builders.pop()
        if builder is None or not builder.can_prepend(node):
            builder = _GroupBuilder(accepts_epilogue, max_tensor_operands)
            builders.append(builder)
        builder.prepend_node(node)
        node_builders[node] = builder
    return tuple(builder.build_group() for builder in reversed(builders))


@dataclass(eq=False)
class _GroupBuilder:
    """A fusion group that grows from its result toward its operands."""

    accepts_epilogue: Callable[[Node], bool]
    max_tensor_operands: int | None
    anchor: Node | None = None
    epilogue: list[Node] = field(default_factory=list)
    operands: set[Node] = field(default_factory=set)

    def can_prepend(self, node: Node) -> bool:
        """Whether `node`, all of whose consumers are in this group, may join it."""
        if not self.epilogue or node.shape != self.epilogue[-1].shape:
            return False
        anchor_operands = self.anchor.inputs if self.anchor else ()
        if node in anchor_operands:
            return False
        other_operands = self.operands - {node}
        if not isinstance(node.op, Elementwise):
            return (
                self.anchor is None
                and self.accepts_epilogue(node)
                and self._is_within_tensor_limit([*other_operands, *node.inputs])
            )
        epilogue_operands = other_operands.union(node.inputs)
        return (
            len(self.epilogue) < MAX_EPILOGUE_NODES
            and len(epilogue_operands) <= MAX_EPILOGUE_OPERANDS
            and self._is_within_tensor_limit([*epilogue_operands, *anchor_operands])
        )

    def prepend_node(self, node: Node) -> None:
        self.operands.discard(node)
        if isinstance(node.op, Elementwise):
            self.epilogue.insert(0, node)
            self.operands.update(node.inputs)
        else:
            self.anchor = node

    def build_group(self) -> FusionGroup:
        return FusionGroup(self.anchor, tuple(self.epilogue))

    def _is_within_tensor_limit(self, operands: Collection[Node]) -> bool:
        if self.max_tensor_operands is None:
            return True
        tensors = [operand for operand in operands if not isinstance(operand, Constant)]
        return len(tensors) <= self.max_tensor_operands
