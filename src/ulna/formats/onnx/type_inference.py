"""Result types from the onnx package's inference, for nodes that Ulna's shape rules do not see."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Final

from onnx import NodeProto, TypeProto, helper, numpy_helper, shape_inference
from onnx.checker import ValidationError

from ulna.errors import ShapeError
from ulna.formats.onnx.node_context import NodeContext
from ulna.formats.onnx.types import UNKNOWN, from_type_proto, to_type_proto
from ulna.ir.dims import Dim, get_size_hint, make_data_dependent_dim
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Node
from ulna.ir.types import TensorType
from ulna.ops.sequences import ListType

_MAX_CONSTANT_ELEMENTS: Final = 64
"""A larger constant cannot be a shape, so its value is not passed to shape inference."""


@contextmanager
def translate_inference_errors() -> Iterator[None]:
    """Raise the errors of the onnx package's inference and checker as `ShapeError`."""
    try:
        yield
    except (shape_inference.InferenceError, ValidationError) as error:
        raise ShapeError(str(error)) from error


def infer_result_types(context: NodeContext) -> tuple[TensorType, ...]:
    """Return the type of each named output, refined by `context.expected_shape`."""
    node = context.make_standalone_node()
    operands = {name: x for name, x in zip(node.input, context.stored_inputs, strict=True) if x}
    type_protos = _run_shape_inference(context, node, operands)
    dims_by_name = {str(dim): dim for x in operands.values() for dim in x.shape}
    types = [
        from_type_proto(type_protos.get(name, TypeProto()), dims_by_name)
        for name in node.output
        if name
    ]
    if context.expected_shape is not None:
        types = [_replace_shape(type, context.expected_shape) for type in types]
    for result_type in types:
        for dim in result_type.shape:
            require_at_least(dim, 0, f"the result {result_type} has a negative size")
    return tuple(types)


def _run_shape_inference(
    context: NodeContext, node: NodeProto, operands: Mapping[str, Node]
) -> dict[str, TypeProto]:
    """Return the output types by name: none if the schema or an operand's type is unknown."""
    if not context.schema or any(x.type == UNKNOWN for x in operands.values()):
        return {}
    constants = {}
    for name, x in operands.items():
        if get_size_hint(x.type.size) <= _MAX_CONSTANT_ELEMENTS and not x.dtype.hasobject:
            if (value := context.get_constant(x)) is not None:
                constants[name] = numpy_helper.from_array(value)
    with translate_inference_errors():
        return shape_inference.infer_node_outputs(
            context.schema.definition,
            node,
            {name: to_type_proto(x.type) for name, x in operands.items()},
            constants,
            opset_imports=[helper.make_opsetid(*opset) for opset in context.opsets.items()],
        )


def _replace_shape(result_type: TensorType, dims: Sequence[Dim | None]) -> TensorType:
    """Return `result_type` with the shape `dims`, in which `None` is data-dependent."""
    if result_type == UNKNOWN:
        return result_type
    shape = tuple(make_data_dependent_dim() if dim is None else dim for dim in dims)
    tensor_type = TensorType(shape, result_type.dtype)
    return ListType.from_item(tensor_type) if isinstance(result_type, ListType) else tensor_type
