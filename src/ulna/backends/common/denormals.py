"""Finds the nodes whose results change materially if denormals are flushed to zero.

Flushing is harmless except where a tiny value prevents a singularity in a later op, as in
`log(x + 1e-38)` or `x / max(norm, 1e-40)`.
"""

from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Input, Node
from ulna.ir.types import FLOAT32
from ulna.ops.activation import Clip
from ulna.ops.elementwise import Compare, Div, FloorDiv, Function
from ulna.ops.indexing import Gather

_TINY_THRESHOLD: Final = 2.0**-100
"""An epsilon below this is denormal, or can become so when it is scaled."""
_SINGULAR_FUNCTIONS: Final = frozenset({"log", "power", "reciprocal", "sign", "sqrt"})


def find_denormal_sensitive_nodes(graph: Graph) -> set[Node]:
    """Return the nodes on a path from a possible epsilon to an op that is singular at zero.

    `graph` may be one partition of a model. So an input may hold an epsilon, and an output of a
    tiny constant may reach a singular op.
    """
    singular = {
        node: operands for node in graph.nodes if (operands := _get_singular_operands(node))
    }
    before_singularity = _collect_upstream(
        graph, {x for operands in singular.values() for x in operands}
    )
    before_output = _collect_upstream(graph, set(graph.outputs))
    after_constant: set[Node] = set()
    after_input: set[Node] = set()
    for node in graph.nodes:
        operands = _get_propagating_operands(node)
        if has_tiny_constant(node) or not after_constant.isdisjoint(operands):
            after_constant.add(node)
        if any(isinstance(x, Input) or x in after_input for x in operands):
            after_input.add(node)
    sensitive = (after_constant & before_output) | (
        (after_constant | after_input) & before_singularity
    )
    return sensitive | {
        node
        for node, operands in singular.items()
        if any(x in sensitive or isinstance(x, Input) or _is_tiny_constant(x) for x in operands)
    }


def has_tiny_constant(node: Node) -> bool:
    """Return whether `node` adds, selects or clamps to a constant that may be an epsilon."""
    if isinstance(node.op, Clip):
        return any(0 < abs(bound) < _TINY_THRESHOLD for bound in (node.op.low, node.op.high))
    if isinstance(node.op, Gather):  # Its constant is an embedding table.
        return False
    return any(map(_is_tiny_constant, _get_propagating_operands(node)))


def _is_tiny_constant(node: Node) -> bool:
    if not isinstance(node, Constant) or node.dtype != FLOAT32:
        return False
    magnitudes = np.abs(node.value)
    return bool(np.any((magnitudes > 0) & (magnitudes < _TINY_THRESHOLD)))


def _get_singular_operands(node: Node) -> Sequence[Node]:
    """Return the float32 operands for which `node` distinguishes a denormal from zero."""
    match node.op:
        case Div() | FloorDiv():
            operands = node.inputs[1:]
        case Compare():
            operands = node.inputs
        case Function(name) if name in _SINGULAR_FUNCTIONS:
            operands = node.inputs
        case _:
            return ()
    return [x for x in operands if x.dtype == FLOAT32]


def _get_propagating_operands(node: Node) -> Sequence[Node]:
    """Return the operands that can propagate an epsilon: for a matrix product, only the bias.

    Trained weights often hold denormals, which are very slow to multiply on some processors.
    """
    operands: Sequence[Node] = node.inputs
    if node.op.count_macs(node) != 0:
        operands = [x for x in operands[2:] if x.rank == 1]
    return [x for x in operands if x.dtype == FLOAT32]


def _collect_upstream(graph: Graph, roots: set[Node]) -> set[Node]:
    upstream = set(roots)
    for node in reversed(graph.nodes):
        if node in upstream:
            upstream.update(_get_propagating_operands(node))
    return upstream
