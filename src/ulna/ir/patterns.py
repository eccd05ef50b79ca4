"""Matchers that passes and lowering rules share."""

from ulna.ir.nodes import Constant, Node


def match_scalar_constant(node: Node) -> float | None:
    """Return the value of `node` if it is a constant with one element."""
    if isinstance(node, Constant) and node.value.size == 1:
        return float(node.value.item())
    return None
