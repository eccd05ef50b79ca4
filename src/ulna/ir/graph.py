"""A graph: inputs, outputs, and the nodes between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ulna._limits import limits
from ulna.errors import ModelError
from ulna.ir.nodes import Input, Node, Placeholder, SourceLocation


@dataclass(frozen=True, eq=False)
class Graph:
    """An immutable dataflow graph. It contains every node that `outputs` depend on."""

    inputs: Sequence[Input]
    outputs: Sequence[Node]

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes other than inputs and constants, in topological order."""
        nodes = sort_topologically(self.outputs)
        limits.enforce("nodes", len(nodes), "the number of nodes")
        declared_inputs = set(self.inputs)
        for node in nodes:
            if isinstance(node, Input) and node not in declared_inputs:
                raise ModelError(f"{node.name!r} is used but is not among the inputs")
        return [node for node in nodes if not isinstance(node.op, Placeholder)]

    @cached_property
    def consumers(self) -> Mapping[Node, list[Node]]:
        """The nodes that read each node, with one entry for each use."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for operand in node.inputs:
                consumers[operand].append(node)
        return consumers


def sort_topologically(
    roots: Iterable[Node], skip: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """Return `roots` and their dependencies, operands first.

    A node for which `skip` returns true is omitted, and its operands are not visited through it.
    """
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, has_visited_operands = stack.pop()
        if has_visited_operands:
            order.append(node)
        elif node not in visited and not skip(node):
            visited.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return order


def substitute_nodes(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> dict[Node, Node]:
    """Rebuild `roots` with `replacements` applied, and map each old node to its new node."""
    rebuilt = dict(replacements)
    for node in sort_topologically(roots, skip=replacements.__contains__):
        rebuilt[node] = node.with_inputs(rebuilt[operand] for operand in node.inputs)
    return rebuilt


def assign_source_location(
    results: Iterable[Node], operands: Iterable[Node], location: SourceLocation
) -> None:
    """Attach `location` to the nodes that an importer created between `operands` and `results`.

    Layout transposes get no location, because passes move them to other layers, unless the layer
    consists of nothing else.
    """
    operand_set = set(operands)

    def is_preexisting(node: Node) -> bool:
        if node in operand_set or node.source_locations:
            return True
        return isinstance(node.op, Placeholder)

    new_nodes = sort_topologically(results, skip=is_preexisting)
    for node in [node for node in new_nodes if not node.op.is_layout_transform] or new_nodes:
        node.source_locations = (location,)
