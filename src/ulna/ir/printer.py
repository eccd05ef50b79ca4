"""Formats a graph as text, for dumps and error messages."""

from collections.abc import Mapping
from typing import Final

from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Node

_MAX_PRINTED_ELEMENT_COUNT: Final = 4


def format_graph(graph: Graph) -> str:
    """Return one line for each node, with its type, attributes, operands and source locations."""
    names = assign_node_names(graph)
    parameters = ", ".join(f"{names[node]}: {node.type}" for node in graph.inputs)
    lines = [f"graph({parameters}):"]
    lines += [f"  {format_node(node, names)}" for node in graph.nodes]
    lines.append(f"  return {', '.join(format_operand(node, names) for node in graph.outputs)}")
    return "\n".join(lines) + "\n"


def assign_node_names(graph: Graph) -> dict[Node, str]:
    """Name each input by its quoted name, and each computed node by its index."""
    names: dict[Node, str] = {node: repr(node.name) for node in graph.inputs}
    return names | {node: f"%{index}" for index, node in enumerate(graph.nodes)}


def format_node(node: Node, names: Mapping[Node, str]) -> str:
    """Return `name: type = Op(attributes)(operands)  # source locations`."""
    operands = ", ".join(format_operand(operand, names) for operand in node.inputs)
    text = f"{names[node]}: {node.type} = {node.op!r}({operands})"
    locations = [f"{location.op_type} {location.name!r}" for location in node.source_locations]
    return f"{text}  # {', '.join(locations)}" if locations else text


def format_operand(node: Node, names: Mapping[Node, str]) -> str:
    """Return the name of `node`. A constant is shown inline, with its values if it is small."""
    if not isinstance(node, Constant):
        return names[node]
    if node.value.size > _MAX_PRINTED_ELEMENT_COUNT:
        return f"constant {node.type}"
    return f"constant {node.type} {node.value.tolist()!r}"
