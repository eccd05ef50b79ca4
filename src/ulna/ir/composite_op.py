"""The base class of fused ops that are defined by a decomposition into simpler ops."""

from abc import abstractmethod
from typing import Any

from ulna.ir.graph import sort_topologically
from ulna.ir.nodes import Constant, Input, Node, Op
from ulna.ir.types import Array, TensorType, TupleType


class CompositeOp(Op):
    """An op that a backend may run as one fused kernel, such as attention or a normalization.

    A subclass implements only `decompose`, which defines both its type and its value. Before
    partitioning, a node that no backend has a kernel for is replaced by its decomposition.
    """

    @abstractmethod
    def decompose(self, *args: Any, **kwargs: Any) -> Node | tuple[Node, ...]:
        """Build the result from simpler ops. The arguments are the operand nodes.

        An op with several results returns a tuple. No size may depend on the operands' values.
        """

    def infer(self, *operands: TensorType) -> TensorType:
        inputs = [Input(f"operand_{index}", type) for index, type in enumerate(operands)]
        decomposition = self.decompose(*inputs)
        if isinstance(decomposition, Node):
            return decomposition.type
        return TupleType.from_members(*(result.type for result in decomposition))

    def evaluate(self, *operands: Array) -> Array | tuple[Array, ...]:
        decomposition = self.decompose(*map(Constant, operands))
        if isinstance(decomposition, Node):
            return _evaluate_nodes((decomposition,))[0]
        return _evaluate_nodes(decomposition)


def _evaluate_nodes(results: tuple[Node, ...]) -> tuple[Array, ...]:
    """Compute `results`, which depend only on constants."""
    values: dict[Node, Array] = {}
    for node in sort_topologically(results):
        if isinstance(node, Constant):
            values[node] = node.value
        else:
            values[node] = node.op.evaluate(*(values[operand] for operand in node.inputs))
    return tuple(values[result] for result in results)
