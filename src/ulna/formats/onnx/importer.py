"""`GraphImporter`: converts the nodes of an ONNX graph to IR, by calling their readers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Final

from onnx import FunctionProto, GraphProto, NodeProto

from ulna._limits import limits
from ulna.errors import ModelError, UnsupportedError
from ulna.formats import custom
from ulna.formats.error_context import locate_errors
from ulna.formats.onnx.control_flow import CONTROL_FLOW_READERS
from ulna.formats.onnx.dependencies import get_used_names, index_producers, sort_required_nodes
from ulna.formats.onnx.functions import find_standard_function, instantiate_function
from ulna.formats.onnx.node_context import NodeContext, get_qualified_op_type
from ulna.formats.onnx.reference_op import read_reference_op
from ulna.formats.onnx.registry import is_built_in
from ulna.formats.onnx.runtime_import import read_or_defer_node
from ulna.formats.onnx.schemas import MIN_OPSET
from ulna.formats.onnx.scope import Environment, read_opsets
from ulna.formats.onnx.tensors import decode_text, to_array
from ulna.formats.onnx.types import UNKNOWN, from_type_proto
from ulna.ir.graph import assign_source_location
from ulna.ir.nodes import Constant, Input, Node, SourceLocation

_POISON: Final = Input("poison", UNKNOWN)
"""Replaces all values that depend on an unsupported node, so that the import can report more."""


class GraphImporter:
    """Imports one graph, and holds its tensors by name. An inlined graph sees those of `parent`."""

    def __init__(
        self,
        environment: Environment,
        graph: GraphProto,
        inputs: Mapping[str, Node | None],
        parent: GraphImporter | None = None,
    ) -> None:
        self.environment = environment
        self._graph = graph
        self._parent = parent
        self._tensors = dict(inputs)
        self._nodes = list(graph.node)
        self._initializers = {
            **{tensor.name: tensor for tensor in graph.initializer},
            **{tensor.values.name: tensor for tensor in graph.sparse_initializer},
        }
        self._producers = index_producers(self._nodes, [*inputs, *self._initializers])

    @classmethod
    def import_graph(
        cls,
        environment: Environment,
        graph: GraphProto,
        inputs: Mapping[str, Node | None],
        output_names: Sequence[str],
    ) -> list[Node]:
        return cls(environment, graph, inputs).import_tensors(output_names)

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors or name in self._initializers or name in self._producers

    def import_tensors(self, names: Sequence[str]) -> list[Node]:
        """Import the nodes that the tensors `names` depend on, and return those tensors."""
        indices = sort_required_nodes(self._nodes, self._producers, names)
        registry = self.environment.registry
        summaries = {
            index: registry.summarize_nodes([self._nodes[index]]) for index in sorted(indices)
        }
        node_count = sum(summary.node_count for summary in summaries.values())
        limits.enforce("nodes", node_count, "the number of nodes")
        for index, summary in summaries.items():
            for op_type in sorted(summary.unknown_ops):
                self._report_unsupported(index, f"operator {op_type}\n  {custom.HELP}")
        for index in indices:
            self._import_node(index)
        return [self._get_tensor(name) for name in names]

    def find_tensor(self, name: str) -> Node | None:
        if name in self._tensors:
            return self._tensors[name]
        if name in self._initializers:
            value = to_array(self._initializers[name], self.environment.file)
            self._tensors[name] = Constant(value)
            return self._tensors[name]
        if self._parent is None:
            raise ModelError(f"nothing defines the tensor {name!r}")
        return self._parent.find_tensor(name)

    def inline_graph(
        self, graph: GraphProto, opsets: Mapping[str, int] | None = None
    ) -> list[Node]:
        environment = self.environment.enter_subgraph()
        environment = dataclasses.replace(environment, opsets=opsets or environment.opsets)
        importer = GraphImporter(environment, graph, {}, parent=self)
        return importer.import_tensors([output.name for output in graph.output])

    def _get_tensor(self, name: str) -> Node:
        x = self.find_tensor(name)
        if x is None:
            raise ModelError(f"the optional input {name!r} is required here, but was omitted")
        return x

    def _import_node(self, index: int) -> None:
        node = self._nodes[index]
        environment = self.environment
        node_name = decode_text(node.name or node.output[0])
        with locate_errors(f"{get_qualified_op_type(node)} at node {index} {node_name!r}"):
            operands = [self.find_tensor(name) for name in get_used_names(node)]
            is_reported = any(self._tensors.get(name) is _POISON for name in node.output)
            if is_reported or _POISON in operands:
                self._poison_outputs(node)
                return
            try:
                inputs = [self.find_tensor(name) if name else None for name in node.input]
                context = NodeContext(
                    node, inputs, environment.opsets, environment.file, environment.import_context
                )
                results = self._dispatch_node(context)
            except UnsupportedError as error:
                self._report_unsupported(index, str(error))
                return

        outputs = {name: x for name, x in zip(node.output, results, strict=True) if name and x}
        self._tensors.update(outputs)
        for output in outputs.values():
            environment.import_context.shape_dependencies.record_producer(output)
        if environment.assigns_source_locations and _POISON not in outputs.values():
            location = SourceLocation(
                index, context.op_type, node_name, decode_text(node.output[0])
            )
            existing_nodes = filter(None, [*operands, *context.inputs])
            assign_source_location(outputs.values(), existing_nodes, location)

    def _report_unsupported(self, index: int, feature: str) -> None:
        node = self._nodes[index]
        unsupported_features = self.environment.import_context.unsupported_features
        unsupported_features.add(feature, index, decode_text(node.name))
        self._poison_outputs(node)

    def _poison_outputs(self, node: NodeProto) -> None:
        self._tensors.update(dict.fromkeys(filter(None, node.output), _POISON))

    def _dispatch_node(self, context: NodeContext) -> Sequence[Node | None]:
        """Import the node by the first of the mechanisms that defines its op."""
        node = context.node
        registry = self.environment.registry
        if function := registry.find_function(node):
            return self._inline_function(context, function, is_local=True)
        custom_op_name = registry.find_custom_op(node)
        if custom_op_name and not is_built_in(node):
            return self._read_custom_op(context, custom_op_name)
        if context.schema and context.schema.is_obsolete:
            raise UnsupportedError(
                f"{context.op_type} of opset {context.opset}\n"
                f"  help: convert the model to opset {MIN_OPSET} with onnx.version_converter"
            )
        context.validate_inputs()
        if read_control_flow := CONTROL_FLOW_READERS.get(get_qualified_op_type(node)):
            return context.run_reader(lambda _: read_control_flow(context, self))
        if results := read_or_defer_node(context):
            return results
        if function := find_standard_function(context):
            return self._inline_function(context, function, is_local=False)
        return read_reference_op(context)

    def _inline_function(
        self, context: NodeContext, function: FunctionProto, *, is_local: bool
    ) -> list[Node | None]:
        """Import the body of `function`. `is_local` is whether the file defines it."""
        node = context.node
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise ModelError(
                f"the node has {len(node.input)} inputs and {len(node.output)} outputs; function"
                f" {function.name!r} declares {len(function.input)} and {len(function.output)}"
            )
        environment = dataclasses.replace(
            self.environment.enter_subgraph(),
            opsets={**context.opsets, **read_opsets(function.opset_import)},
            assigns_source_locations=is_local and self.environment.assigns_source_locations,
        )
        arguments: dict[str, Node | None] = dict.fromkeys(function.input)
        arguments.update(zip(function.input, context.stored_inputs, strict=False))
        output_pairs = zip(function.output, node.output, strict=False)
        output_names = [formal_name for formal_name, actual_name in output_pairs if actual_name]
        body = instantiate_function(function, node)
        results = self.import_graph(environment, body, arguments, output_names)
        return context.align_with_outputs(results)

    def _read_custom_op(self, context: NodeContext, op_name: str) -> list[Node | None]:
        """An output whose type the file does not declare may have any type."""
        declared_types = {
            value.name: value.type for value in (*self._graph.value_info, *self._graph.output)
        }
        result_types = [
            from_type_proto(declared_types[name], {}) if name in declared_types else UNKNOWN
            for name in context.node.output
        ]
        attributes = context.get_all_attributes()
        return list(
            custom.apply_custom_op(op_name, context.stored_inputs, attributes, result_types)
        )
