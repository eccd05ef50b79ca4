"""Subtracts the zero point before an average whose result is never quantized.

The quantized formula averages the stored integers and subtracts the zero point afterwards. That
rounds at the magnitude of the zero point, which only a quantized result absorbs.
"""

from ulna.ir.graph import Graph, sort_topologically
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32
from ulna.ops.elementwise import Cast, Sub
from ulna.ops.pooling import AveragePool
from ulna.ops.quantization import Quantize
from ulna.ops.reduction import Reduce
from ulna.ops.resize import Resize


def center_float_averages(graph: Graph) -> Graph:
    """mean(x) - zero_point  ->  mean(x - zero_point), if no `Quantize` depends on it."""
    averages = set(filter(_center_average, graph.nodes))
    if averages:
        quantizations = (node for node in graph.nodes if isinstance(node.op, Quantize))
        averages.difference_update(sort_topologically(quantizations))
    if not averages:
        return graph
    rebuilt: dict[Node, Node] = {}
    for node in graph.nodes:
        updated = node.with_inputs(rebuilt.get(operand, operand) for operand in node.inputs)
        rebuilt[node] = (node in averages and _center_average(updated)) or updated
    return Graph(graph.inputs, [rebuilt.get(output, output) for output in graph.outputs])


def _center_average(node: Node) -> Node | None:
    match node:
        case Node(Sub(), [average, Constant(value) as zero_point]) if value.ndim == 0 and value:
            if node.dtype == FLOAT32 and _is_average(average):
                return _subtract_from_integers(average, zero_point)
    return None


def _subtract_from_integers(x: Node, zero_point: Constant) -> Node | None:
    """Rebuild the chain of averages `x` on its integer input less `zero_point`, if it has one."""
    if x.dtype.kind in "iu":
        return Sub()(Cast(FLOAT32)(x), zero_point)
    centered = _subtract_from_integers(x.inputs[0], zero_point) if _is_average(x) else None
    return x.with_inputs([centered]) if centered else None


def _is_average(node: Node) -> bool:
    match node.op:
        case Reduce("mean", _) | AveragePool() | Resize(mode="linear"):
            return True
    return False
