"""Replaces the composite ops that have no kernel by their decompositions."""

from collections.abc import Callable

from ulna.ir.composite_op import CompositeOp
from ulna.ir.graph import Graph, sort_topologically
from ulna.ir.nodes import Node, Placeholder, TupleGetItem


def decompose_composites(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph | None:
    """Decompose each composite node that `has_kernel` rejects. Return `None` if there is none.

    A decomposition may contain other composite ops, so the caller repeats this pass.
    """
    rejected_nodes = {
        node for node in graph.nodes if isinstance(node.op, CompositeOp) and not has_kernel(node)
    }
    if not rejected_nodes:
        return None
    replacements: dict[Node, Node] = {}
    tuple_results: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        operands = [replacements.get(operand, operand) for operand in node.inputs]
        if isinstance(node.op, TupleGetItem) and node.inputs[0] in tuple_results:
            replacements[node] = tuple_results[node.inputs[0]][node.op.index]
        elif isinstance(node.op, CompositeOp) and node in rejected_nodes:
            decomposition = node.op.decompose(*operands)
            if isinstance(decomposition, Node):
                replacements[node] = decomposition
                _copy_source_locations(node, (decomposition,), operands)
            else:
                tuple_results[node] = decomposition
                _copy_source_locations(node, decomposition, operands)
        else:
            replacements[node] = node.with_inputs(operands)
    return Graph(graph.inputs, [replacements.get(output, output) for output in graph.outputs])


def _copy_source_locations(
    composite: Node, results: tuple[Node, ...], operands: list[Node]
) -> None:
    """Give each node between `operands` and `results` the source locations of `composite`."""
    for node in sort_topologically(results, skip=operands.__contains__):
        if not isinstance(node.op, Placeholder):
            node.source_locations = composite.source_locations
