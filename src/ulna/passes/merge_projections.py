"""Merges the block-quantized projections of one input, such as a query, a key and a value.

One product packs the activations once, and its threads synchronize once.
"""

from collections.abc import Sequence

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Node
from ulna.ops import build
from ulna.ops.block_quantization import BlockDense


def merge_projections(graph: Graph) -> Graph:
    """block_dense(x, a), block_dense(x, b)  ->  split(block_dense(x, concat(a, b)))."""
    groups: dict[object, list[Node]] = {}
    for node in graph.nodes:
        if key := _get_group_key(node):
            groups.setdefault(key, []).append(node)
    siblings = {group[0]: group for group in groups.values() if len(group) > 1}
    if not siblings:
        return graph
    replacements: dict[Node, Node] = {}
    for node in graph.nodes:
        operands = [replacements.get(operand, operand) for operand in node.inputs]
        if node in siblings:
            results = _build_merged_product(operands[0], siblings[node])
            replacements.update(zip(siblings[node], results, strict=True))
        elif node not in replacements:
            replacements[node] = node.with_inputs(operands)
    return Graph(graph.inputs, [replacements.get(output, output) for output in graph.outputs])


def _get_group_key(node: Node) -> object:
    """Return a key that the projections which can merge with `node` share, or else `None`."""
    match node:
        case Node(BlockDense() as op, [x, Constant(), Constant(), Constant(zero_points)]):
            return op, x, None if zero_points.ndim else zero_points.item()
    return None


def _build_merged_product(x: Node, projections: Sequence[Node]) -> list[Node]:
    weights = []
    for operands in zip(*(node.inputs[1:] for node in projections), strict=True):
        arrays = [operand.value for operand in operands if isinstance(operand, Constant)]
        weights.append(Constant(np.concatenate(arrays)) if operands[0].rank else operands[0])
    product = projections[0].op(x, *weights)
    locations = {location for node in projections for location in node.source_locations}
    product.source_locations = tuple(sorted(locations))
    return build.split(product, -1, [node.shape[-1] for node in projections])
