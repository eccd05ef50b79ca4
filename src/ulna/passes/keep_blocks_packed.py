"""Moves `BlockDequantize` into or past its consumers, so that the weights are never expanded."""

from typing import Final

from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import Rule, UseCounts
from ulna.ops.block_quantization import BlockDequantize, build_block_dense
from ulna.ops.elementwise import Add
from ulna.ops.indexing import Gather
from ulna.ops.linear import Dense


def fold_dequantize_into_dense(node: Node, uses: UseCounts) -> Node | None:
    """dense(x, block_dequantize(w), b)  ->  block_dense(x, w) + b."""
    match node:
        case Node(Dense(), [x, Node(BlockDequantize()) as weights, bias]):
            product = build_block_dense(x, weights)
            is_zero_bias = isinstance(bias, Constant) and not bias.value.any()
            return product if is_zero_bias else Add()(product, bias)
    return None


def gather_before_dequantize(node: Node, uses: UseCounts) -> Node | None:
    """gather(block_dequantize(w), i)  ->  block_dequantize(gather(w, i)), for whole rows."""
    match node:
        case Node(Gather(axis), [Node(BlockDequantize()) as table, indices]):
            if axis < table.rank - 1:
                rows = [node.op(x, indices) if x.rank else x for x in table.inputs]
                return Node(table.op, rows)
    return None


RULES: Final[tuple[Rule, ...]] = (fold_dequantize_into_dense, gather_before_dequantize)
