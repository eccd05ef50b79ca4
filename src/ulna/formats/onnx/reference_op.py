"""Ops that run in the onnx package's reference evaluator.

The evaluator is wrong for many ops, so only those in `EVALUATOR_OPS` may reach it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

import numpy as np
from onnx import helper

from ulna.errors import UnsupportedError
from ulna.formats.custom import attribute_errors_to, make_read_only, validate_results
from ulna.formats.onnx.node_context import NodeContext, get_qualified_op_type
from ulna.formats.onnx.serialized_node import SerializedNodeOp
from ulna.formats.onnx.types import UNKNOWN
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Constant, Node, unpack_tuple
from ulna.ir.types import FLOAT64


def _validate_determinant(context: NodeContext) -> None:
    if not context.has_opaque_operand:
        matrices = context.get_input(0)
        *_, row_count, column_count = matrices.shape
        require_equal(row_count, column_count, f"the matrices {matrices.type} must be square")


def _validate_image_decoder(context: NodeContext) -> None:
    context.get_choice("pixel_format", "RGB", dict.fromkeys(["RGB", "BGR", "Grayscale"]))


def _validate_adam(context: NodeContext) -> None:
    # With several tensors, the evaluator rounds the results to float32.
    if len(context.node.output) > 3 and any(x.dtype == FLOAT64 for x in context.operands[2:]):
        raise UnsupportedError("Adam of several float64 tensors")


def _validate_momentum(context: NodeContext) -> None:
    context.get_choice("mode", None, dict.fromkeys(["standard", "nesterov"]))


EVALUATOR_OPS: Final[Mapping[str, Callable[[NodeContext], None] | None]] = {
    "DequantizePacked": None,
    "Det": _validate_determinant,
    "ImageDecoder": _validate_image_decoder,
    "ai.onnx.preview.training::Adagrad": None,
    "ai.onnx.preview.training::Adam": _validate_adam,
    "ai.onnx.preview.training::Momentum": _validate_momentum,
}
"""Each op has a differential test. Its function makes the checks that shape inference omits."""


@dataclass(frozen=True)
class OnnxReferenceOp(SerializedNodeOp):
    """Evaluates its node with `onnx.reference.ReferenceEvaluator`."""

    label = "Borrowed"

    @cached_property
    def evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and rarely needed.

        node = self.proto
        inputs = [helper.make_empty_tensor_value_info(name) for name in node.input if name]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], self.op_type, inputs, outputs)
        return ReferenceEvaluator(graph, {node.domain: 1} | dict(self.opsets))

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        input_names = filter(None, self.proto.input)
        inputs = dict(zip(input_names, map(make_read_only, operands), strict=True))
        with attribute_errors_to(self.op_type), np.errstate(all="ignore"):
            values = self.evaluator.run(None, inputs)
            # The evaluator does not always return the element type that the schema specifies.
            values = [
                value if type == UNKNOWN else np.asarray(value).astype(type.dtype, copy=False)
                for value, type in zip(values, self.result_types, strict=True)
            ]
        return validate_results(self.op_type, values, self.result_types)


def read_reference_op(context: NodeContext) -> list[Node | None]:
    """Return the node's results as the evaluator computes them, or reject an unverified op."""
    name = get_qualified_op_type(context.node)
    if name not in EVALUATOR_OPS:
        raise UnsupportedError(f"operator {name}")
    node = OnnxReferenceOp.make_node(context)
    if validate := EVALUATOR_OPS[name]:
        validate(context)
    values = [context.get_constant(x) for x in node.inputs]
    if context.has_opaque_operand or any(value is None for value in values):
        return context.align_with_outputs(unpack_tuple(node))
    return context.align_with_outputs([Constant(value) for value in node.op.evaluate(*values)])
