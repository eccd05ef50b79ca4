"""Run-time import of nodes whose reader needs a shape, axis or count that depends on the data."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna.errors import ModelError
from ulna.formats.deferred import import_at_run_time
from ulna.formats.file import ModelFile
from ulna.formats.onnx.context import ImportContext
from ulna.formats.onnx.node_context import NodeContext, get_qualified_op_type
from ulna.formats.onnx.readers import OPAQUE_OPERAND_OPS, READER_CONDITIONS, READERS
from ulna.formats.onnx.readers.sequences import make_sequence
from ulna.formats.onnx.serialized_node import SerializedNodeOp
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Node, unpack_tuple


def read_or_defer_node(context: NodeContext) -> list[Node | None] | None:
    """Return the results of the node's reader, or `None` if it has no reader."""
    name = get_qualified_op_type(context.node)
    if name not in READERS or (name in READER_CONDITIONS and not READER_CONDITIONS[name](context)):
        return None
    if name in OPAQUE_OPERAND_OPS or not context.has_opaque_operand:
        with suppress(NotStaticError):
            return context.run_reader(READERS[name])
    return context.align_with_outputs(unpack_tuple(RuntimeImportedOp.make_node(context)))


@dataclass(frozen=True)
class RuntimeImportedOp(SerializedNodeOp):
    """Runs the node's reader at each call, with the operands as constants, and folds the result."""

    label = "Deferred"

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        return import_at_run_time(
            self.op_type, lambda: self._fold_node(operands), self.result_types
        )

    def _fold_node(self, operands: tuple[Any, ...]) -> list[Any]:
        node = self.proto
        qualified_op_type = get_qualified_op_type(node)
        values = iter(operands)
        inputs = [_make_constant(next(values)) if name else None for name in node.input]
        file = ModelFile(self.op_type, b"")
        context = NodeContext(node, inputs, dict(self.opsets), file, ImportContext())
        if context.has_opaque_operand and qualified_op_type not in OPAQUE_OPERAND_OPS:
            raise ModelError("an input must be a tensor, but is a sequence")
        context.validate_inputs()
        results = context.run_reader(READERS[qualified_op_type])
        return [
            context.folder.fold_to_array(result)
            for result, name in zip(results, node.output, strict=True)
            if result and name
        ]


def _make_constant(value: object) -> Node:
    if isinstance(value, list):
        return make_sequence([Constant(item) for item in value])
    if not isinstance(value, np.ndarray | np.generic):
        raise ModelError(f"an input must be a tensor, but is {type(value).__name__}")
    return Constant(value)
