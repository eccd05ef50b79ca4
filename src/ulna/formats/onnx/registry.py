"""The ops that one file may use: built-in ops, its local functions and registered custom ops."""

from collections.abc import Iterable
from typing import NamedTuple

from onnx import FunctionProto, NodeProto, defs

from ulna._limits import limits
from ulna.formats import custom
from ulna.formats.onnx.dependencies import get_subgraphs
from ulna.formats.onnx.node_context import get_qualified_op_type, normalize_domain
from ulna.formats.onnx.readers import READERS
from ulna.formats.onnx.tensors import decode_text


class NodeSummary(NamedTuple):
    """Totals over some nodes, including their subgraphs and the functions that they call."""

    node_count: int
    unknown_ops: frozenset[str]


class OpRegistry:
    """Finds the definition of a node's op."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions = {
            (normalize_domain(function.domain), function.name, function.overload): function
            for function in functions
        }
        self._summaries_by_function_id: dict[int, NodeSummary] = {}

    def find_function(self, node: NodeProto) -> FunctionProto | None:
        """Return the local function that defines the op of `node`, if any."""
        return self._functions.get((normalize_domain(node.domain), node.op_type, node.overload))

    def find_custom_op(self, node: NodeProto) -> str | None:
        """Return the name under which `register_op` defined the op of `node`, if any."""
        names = get_qualified_op_type(node), decode_text(node.op_type)
        return next(filter(custom.is_registered, names), None)

    def summarize_nodes(self, nodes: Iterable[NodeProto], depth: int = 0) -> NodeSummary:
        """Summarize `nodes` in time linear in the file's size, by visiting each function once."""
        limits.enforce("nesting", depth, "the depth of subgraphs and functions")
        summaries = []
        for node in nodes:
            summaries += [
                self.summarize_nodes(graph.node, depth + 1) for graph in get_subgraphs(node)
            ]
            if function := self.find_function(node):
                summaries.append(self._summarize_function(function, depth + 1))
            elif is_built_in(node) or self.find_custom_op(node):
                summaries.append(NodeSummary(1, frozenset()))
            else:
                summaries.append(NodeSummary(1, frozenset([get_qualified_op_type(node)])))
        node_count = sum(summary.node_count for summary in summaries)
        unknown_ops = frozenset().union(*(summary.unknown_ops for summary in summaries))
        return NodeSummary(max(node_count, 1), unknown_ops)

    def _summarize_function(self, function: FunctionProto, depth: int) -> NodeSummary:
        key = id(function)  # Protobuf messages are not hashable.
        if key not in self._summaries_by_function_id:
            self._summaries_by_function_id[key] = self.summarize_nodes(function.node, depth)
        return self._summaries_by_function_id[key]


def is_built_in(node: NodeProto) -> bool:
    """Return whether the op of `node` has a reader or is defined by the ONNX standard."""
    if get_qualified_op_type(node) in READERS:
        return True
    return defs.has(decode_text(node.op_type), normalize_domain(node.domain))
