"""Finds the float arithmetic that must round exactly as the reference backend's does.

An exact operation costs tens of integer operations, so it is used only where it can decide a
quantized result. That excludes the producers and the consumers of a float sum, whose rounding
depends on the order of summation in any case.
"""

from ulna.backends.common.normalization import Normalize
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ops.pooling import AveragePool
from ulna.ops.reduction import Reduce, Softmax


def find_exact_nodes(graph: Graph) -> set[Node]:
    inexact_nodes: set[Node] = set()
    for node in graph.nodes:
        if node.dtype.kind != "f":
            continue
        if _is_float_sum(node) or not inexact_nodes.isdisjoint(node.inputs):
            inexact_nodes.add(node)
    exact_nodes = set()
    quantizable_nodes = set(graph.outputs)  # Another backend may quantize an output.
    for node in reversed(graph.nodes):
        if node.dtype.kind != "f" or (node in quantizable_nodes and node not in inexact_nodes):
            exact_nodes.add(node)
            quantizable_nodes.update(node.inputs)
    return exact_nodes


def _is_float_sum(node: Node) -> bool:
    match node.op:
        case Reduce("sum" | "mean" | "prod") | AveragePool() | Softmax() | Normalize():
            return node.inputs[0].dtype.kind == "f"
    return node.op.count_macs(node) != 0
