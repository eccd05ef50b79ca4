"""The bodies of ops that the file or the ONNX standard defines as functions of other ops."""

from collections.abc import Iterable, Iterator
from typing import Any

from onnx import FunctionProto, GraphProto, NodeProto, TypeProto

from ulna.formats.onnx.dependencies import get_subgraphs
from ulna.formats.onnx.node_context import NodeContext
from ulna.formats.onnx.type_inference import translate_inference_errors
from ulna.formats.onnx.types import to_type_proto


def find_standard_function(context: NodeContext) -> FunctionProto | None:
    """Return the standard's function body for the node's op, if there is one."""
    if context.schema is None:
        return None
    schema: Any = context.schema.definition  # The package's type stubs lack these methods.
    if versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(_select_version(versions, context.opset))
    elif versions := schema.context_dependent_function_opset_versions:
        input_types = [to_type_proto(x.type) if x else TypeProto() for x in context.stored_inputs]
        with translate_inference_errors():
            body = schema.get_context_dependent_function_with_opset_version(
                _select_version(versions, context.opset),
                context.make_standalone_node().SerializeToString(),
                [input_type.SerializeToString() for input_type in input_types],
            )
    else:
        return None
    function = FunctionProto.FromString(body)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function if function.node else None


def instantiate_function(function: FunctionProto, call: NodeProto) -> GraphProto:
    """Return the body of `function`, with attribute references bound to the values of `call`."""
    arguments = {
        argument.name: argument for argument in (*function.attribute_proto, *call.attribute)
    }
    graph = GraphProto(node=function.node, value_info=function.value_info)
    for node in _walk_nodes(graph.node):
        references = [attribute for attribute in node.attribute if attribute.ref_attr_name]
        for attribute in references:
            argument = arguments.get(attribute.ref_attr_name)
            if argument is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(argument)
                attribute.name = name
    return graph


def _select_version(versions: list[int], opset: int) -> int:
    """Return the newest of `versions` up to `opset`, or the oldest if all are newer."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        # Collected first, so that graphs that the caller substitutes into `node` are not visited.
        subgraphs = get_subgraphs(node)
        yield node
        for graph in subgraphs:
            yield from _walk_nodes(graph.node)
