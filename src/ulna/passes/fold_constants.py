"""Evaluates at compile time the nodes whose operands are all constants."""

from ulna.ir.dims import is_static
from ulna.ir.nodes import Constant, Node, TupleGetItem
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import OpaqueType, TupleType
from ulna.ops.folding import ConstantFolder
from ulna.ops.generators import DimValues
from ulna.ops.indexing import Gather
from ulna.ops.movement import Slice
from ulna.ops.quantization import Dequantize


def fold_constant(node: Node, uses: UseCounts) -> Node | None:
    """op(constants)  ->  constant. `Dequantize` is left for `dequantize_weights`.

    The static elements of a partly dynamic shape tensor are folded too.
    """
    match node:
        case Node(Dequantize()):
            return None
        case Node(Gather(0) | Slice(), [Node(DimValues(dims)), *indices]):
            if _are_constants(*indices):
                selected = ConstantFolder().fold_to_dims(node) if is_static(node.shape) else dims
                if is_static(selected):
                    return Constant(ConstantFolder().fold_to_array(node))
            return None
    return _evaluate_if_constant(node)


def dequantize_weights(node: Node, uses: UseCounts) -> Node | None:
    """dequantize(constant)  ->  constant, for layers that compute in floating point."""
    return _evaluate_if_constant(node) if isinstance(node.op, Dequantize) else None


def _evaluate_if_constant(node: Node) -> Constant | None:
    producer = node.inputs[0] if isinstance(node.op, TupleGetItem) else node
    if not _are_constants(*producer.inputs) or isinstance(node.type, TupleType | OpaqueType):
        return None
    if not producer.op.foldable or producer.op.get_dynamic_dims() or not is_static(node.shape):
        return None
    return Constant(ConstantFolder().fold_to_array(node))


def _are_constants(*nodes: Node) -> bool:
    return all(isinstance(node, Constant) for node in nodes)
