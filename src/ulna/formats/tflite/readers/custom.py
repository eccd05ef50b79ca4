"""The reader of custom operators that the user has defined with `ulna.register_op`."""

from contextlib import suppress

from flatbuffers import flexbuffers

from ulna.errors import ModelError
from ulna.formats.custom import apply_custom_op
from ulna.formats.error_context import locate_errors
from ulna.formats.tflite.context import NodeContext
from ulna.ir.nodes import Node


def read_user_defined_op(context: NodeContext) -> list[Node]:
    """The file's output shapes are trusted, because without `infer` there is no other source."""
    operator = context.operator
    declared_types = [tensor.make_declared_type() for tensor in operator.outputs]
    attributes = parse_attributes(operator.custom_options.tobytes())
    return apply_custom_op(operator.name, context.operands, attributes, declared_types)


def parse_attributes(options: bytes) -> dict[str, object]:
    """Parse the converter's FlexBuffers map. Other bytes become the attribute `options`."""
    with suppress(ModelError), locate_errors("custom_options"):
        if isinstance(attributes := flexbuffers.Loads(options), dict):
            return attributes
    return {"options": options} if options else {}
