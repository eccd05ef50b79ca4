"""The base class of ops that keep an ONNX node until run time."""

from dataclasses import dataclass, field
from functools import cached_property

from onnx import NodeProto

from ulna.formats.onnx.node_context import NodeContext
from ulna.formats.onnx.type_inference import infer_result_types
from ulna.ir.nodes import Node, Op
from ulna.ir.types import TensorType, TupleType


@dataclass(frozen=True)
class SerializedNodeOp(Op):
    """An ONNX node, kept in serialized form until the values of its operands are available."""

    op_type: str
    serialized_node: bytes = field(repr=False)
    opsets: tuple[tuple[str, int], ...] = field(repr=False)
    result_types: tuple[TensorType, ...] = field(repr=False)

    foldable = False

    @classmethod
    def make_node(cls, context: NodeContext) -> Node:
        """Return a tuple-valued node with one member for each named output of `context.node`."""
        op = cls(
            op_type=context.op_type,
            serialized_node=context.make_standalone_node().SerializeToString(),
            opsets=tuple(context.opsets.items()),
            result_types=infer_result_types(context),
        )
        return op(*filter(None, context.stored_inputs))

    @cached_property
    def proto(self) -> NodeProto:
        node: NodeProto = NodeProto.FromString(self.serialized_node)
        return node

    def infer(self, *operands: TensorType) -> TensorType:
        return TupleType.from_members(*self.result_types)
