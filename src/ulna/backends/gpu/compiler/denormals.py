"""Finds the nodes that handle a denormal epsilon, which WGSL lets a device flush to zero."""

from typing import Final

import numpy as np

from ulna.backends.common.denormals import has_tiny_constant
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32
from ulna.ops.elementwise import Function

_MAX_SEARCHED_NODES: Final = 64
"""Bounds the search from each node, so that validating a graph takes linear time."""
_ABSORBING_FUNCTIONS: Final = frozenset({"exp", "log", "reciprocal", "sign", "sqrt"})
"""Their result for a denormal is not a denormal."""


def may_compute_denormal_epsilon(node: Node) -> bool:
    """Return whether `node` introduces an epsilon, or reads a tensor that may still hold one."""
    queue = [node]
    for current in queue:
        if _introduces_epsilon(current):
            return True
        if current.op.count_macs(current) != 0:
            continue
        for operand in current.inputs[:_MAX_SEARCHED_NODES]:
            if len(queue) < _MAX_SEARCHED_NODES and _passes_epsilon(operand):
                if operand not in queue:
                    queue.append(operand)
    return False


def _introduces_epsilon(node: Node) -> bool:
    """A trained bias may have a few tiny elements. One that is a folded epsilon has no others."""
    if not has_tiny_constant(node):
        return False
    if node.op.count_macs(node) == 0:
        constants = [operand for operand in node.inputs if isinstance(operand, Constant)]
        return not constants or not all(map(_is_trained_parameter, constants))
    bias = node.inputs[2]
    return isinstance(bias, Constant) and bool(np.abs(bias.value).max() < np.finfo(FLOAT32).tiny)


def _is_trained_parameter(constant: Constant) -> bool:
    """Whether `constant` has elements of ordinary size, and none that a device would flush."""
    magnitudes = np.abs(constant.value[constant.value != 0])
    has_denormal = np.any(magnitudes < np.finfo(FLOAT32).tiny)
    return not has_denormal and bool(np.any(magnitudes > np.finfo(FLOAT32).eps))


def _passes_epsilon(node: Node) -> bool:
    if isinstance(node.op, Function) and node.op.name in _ABSORBING_FUNCTIONS:
        return False
    return node.dtype == FLOAT32 and bool(node.inputs)
