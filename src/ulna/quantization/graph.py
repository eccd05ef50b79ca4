"""An ONNX graph as a map from each tensor to its producer, which makes rewriting it local."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ulna.ir.types import Array

_MIN_IR_VERSION: Final = 7
"""The IR version of opset 13. Before version 4, every initializer must also be an input."""


class OnnxGraph:
    """The top-level graph of a model. Subgraphs are opaque, and nodes are never mutated.

    To rewrite a tensor, add a node with that output name. `to_proto` drops unreachable nodes.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self.producers: dict[str, onnx.NodeProto] = {}
        for node in graph.node:
            self.insert_node(copy.copy(node))
        self.inputs = [copy.copy(x) for x in graph.input if x.name not in self.constants]
        self.outputs = [copy.copy(x) for x in graph.output]
        self.output_names = [x.name for x in graph.output]
        self.shapes = {
            x.name: tuple(dim.dim_value for dim in x.type.tensor_type.shape.dim)
            for x in (*graph.input, *graph.value_info, *graph.output)
        }
        """Inferred shapes. An unknown dimension is 0, and an unknown rank gives `()`."""
        self.opsets = {x.domain: x.version for x in model.opset_import}
        self._names = set(_iterate_names(graph))
        self._constant_names: dict[object, str] = {}
        self._header = _copy_header(model)

    def copy(self) -> Self:
        """Return a graph that shares this one's nodes and arrays, and can be edited apart."""
        clone = copy.copy(self)
        vars(clone).update({name: copy.copy(value) for name, value in vars(self).items()})
        return clone

    def make_name(self, prefix: str) -> str:
        """Reserve a tensor name that no graph or subgraph uses."""
        name = prefix
        suffix = 1
        while name in self._names:
            suffix += 1
            name = f"{prefix}_{suffix}"
        self._names.add(name)
        return name

    def add_constant(self, prefix: str, value: Array | np.generic) -> str:
        """Add an initializer, unless an equal one was added before, and return its name."""
        array = np.asarray(value, order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constant_names:
            self._constant_names[key] = self.make_name(prefix)
            self.constants[self._constant_names[key]] = array
        return self._constant_names[key]

    def insert_node(self, node: onnx.NodeProto) -> None:
        self.producers.update((name, node) for name in node.output if name)

    def add_node(self, op_type: str, inputs: Sequence[str], prefix: str, **attributes: Any) -> str:
        """Add a node with one output, and return the new name of that output."""
        output_name = self.make_name(prefix)
        self.insert_node(helper.make_node(op_type, inputs, [output_name], **attributes))
        return output_name

    def sort_nodes(self, output_names: Iterable[str] | None = None) -> list[onnx.NodeProto]:
        """Return the nodes that `output_names` depend on, each after its producers."""
        nodes: dict[int, onnx.NodeProto] = {}
        visited: set[str] = set()
        roots = self.output_names if output_names is None else list(output_names)
        stack = [(name, False) for name in reversed(roots)]
        while stack:
            name, is_expanded = stack.pop()
            node = self.producers.get(name)
            if node is not None and is_expanded:
                nodes.setdefault(id(node), node)
            elif node is not None and name not in visited:
                visited.add(name)
                stack.append((name, True))
                stack.extend((operand, False) for operand in reversed(list_operands(node)))
        return list(nodes.values())

    def index_consumers(self) -> dict[str, list[onnx.NodeProto | None]]:
        """Map each tensor to one entry for each use. `None` is its use as a graph output."""
        consumers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for node in self.sort_nodes():
            for name in list_operands(node):
                consumers[name].append(node)
        for name in self.output_names:
            consumers[name].append(None)
        return consumers

    def to_proto(self, output_names: Sequence[str] | None = None) -> onnx.ModelProto:
        """Build a model that computes `output_names`, by default the graph's outputs."""
        output_names = self.output_names if output_names is None else output_names
        model = copy.copy(self._header)
        declared = {x.name: x for x in self.outputs}
        model.graph.output.extend(
            declared.get(name, helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
            for name in output_names
        )
        model.opset_import.extend(helper.make_opsetid(*item) for item in self.opsets.items())
        model.graph.input.extend(self.inputs)
        model.graph.node.extend(self.sort_nodes(output_names))
        used = {name for node in model.graph.node for name in list_operands(node)}
        used.update(output_names)
        for name, value in self.constants.items():
            if name in used:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
        return model


def get_op_type(node: onnx.NodeProto | None) -> str | None:
    """Return the type of a standard operator, or `None` for another domain or no node."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else None


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {x.name: helper.get_attribute_value(x) for x in node.attribute}


def list_operands(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of `node`, and every name that its subgraphs read."""
    names = [name for name in node.input if name]
    for subgraph in iterate_subgraphs(node):
        names += [name for inner in subgraph.node for name in list_operands(inner)]
        names += [x.name for x in subgraph.output]
    return names


def find_variable_names(nodes: Iterable[onnx.NodeProto], input_names: Iterable[str]) -> set[str]:
    """Return the tensors that depend on `input_names`. `nodes` are in topological order."""
    names = set(input_names)
    for node in nodes:
        if not names.isdisjoint(list_operands(node)):
            names.update(node.output)
    return names


def iterate_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and its subgraphs at every depth."""
    yield graph
    for node in graph.node:
        for subgraph in iterate_subgraphs(node):
            yield from iterate_graphs(subgraph)


def _iterate_names(graph: onnx.GraphProto) -> Iterator[str]:
    for scope in iterate_graphs(graph):
        yield from (x.name for x in (*scope.input, *scope.initializer))
        yield from (name for node in scope.node for name in node.output)


def _copy_header(model: onnx.ModelProto) -> onnx.ModelProto:
    """Copy the parts of `model` that no rewrite changes."""
    graph = onnx.GraphProto(
        name=model.graph.name or "main",
        doc_string=model.graph.doc_string,
        sparse_initializer=model.graph.sparse_initializer,
    )
    return onnx.ModelProto(
        ir_version=max(model.ir_version, _MIN_IR_VERSION),
        producer_name="ulna",
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        metadata_props=model.metadata_props,
        functions=model.functions,
        graph=graph,
    )
