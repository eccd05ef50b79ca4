"""Replaces global pooling by a reduction."""

from ulna.ir.nodes import Node
from ulna.ir.rewrite import UseCounts
from ulna.ops.pooling import AveragePool
from ulna.ops.reduction import Reduce


def convert_global_pool_to_mean(node: Node, uses: UseCounts) -> Node | None:
    """average_pool(x)  ->  mean(x), if one unpadded window covers the image."""
    match node:
        case Node(AveragePool(window), [x]):
            if window.kernel == x.shape[1:-1] and not window.is_padded:
                return Reduce("mean", tuple(range(1, x.rank - 1)))(x)
    return None
