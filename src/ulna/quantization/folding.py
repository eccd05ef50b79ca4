"""Folding constants, and the per-channel scales and shifts after a layer, into its weights."""

import dataclasses
from typing import Final

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ulna.ir.types import Array
from ulna.quantization.graph import OnnxGraph, find_variable_names, get_attributes, get_op_type
from ulna.quantization.layers import Layer, match_layer

_FOLDABLE_OP_TYPES: Final = frozenset({
    "Add", "Cast", "Concat", "Constant", "Div", "Flatten", "Identity", "Mul", "Neg", "Pow",
    "ReduceL2", "Reshape", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze",
})  # fmt: skip
"""The operators that exporters apply to weights, weight normalization included."""


def extract_layers(graph: OnnxGraph) -> list[Layer]:
    """Fold what can be folded in `graph`, and return its layers in topological order."""
    _fold_constants(graph)
    consumers = graph.index_consumers()
    nodes = graph.sort_nodes()
    variable_names = find_variable_names(nodes, (x.name for x in graph.inputs))
    layers = []
    for node in nodes:
        layer = match_layer(graph, node)
        if layer is None or layer.input_name not in variable_names:
            continue
        while len(readers := consumers[layer.output_name]) == 1 and readers[0] is not None:
            folded = _fold_affine_node(graph, layer, readers[0])
            if folded is None:
                break
            layer = folded
        layers.append(layer)
        layer.emit_float(graph, layer.input_name)
    return layers


def _fold_constants(graph: OnnxGraph) -> None:
    for node in graph.sort_nodes():
        operand_names = {name for name in node.input if name}
        if get_op_type(node) not in _FOLDABLE_OP_TYPES or operand_names - graph.constants.keys():
            continue
        if any(attribute.name == "sparse_value" for attribute in node.attribute):
            continue
        operands = {name: graph.constants[name] for name in operand_names}
        function = onnx.helper.make_function(
            "", "fold", list(operands), node.output, [node], _make_opset_ids(graph)
        )
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(function).run(None, operands, attributes={})
        for name, result in zip(node.output, results, strict=True):
            graph.constants[name] = np.asarray(result)
            del graph.producers[name]


def _make_opset_ids(graph: OnnxGraph) -> list[onnx.OperatorSetIdProto]:
    version = graph.opsets.get("") or graph.opsets["ai.onnx"]
    return [onnx.helper.make_opsetid("", version)]


def _fold_affine_node(graph: OnnxGraph, layer: Layer, node: onnx.NodeProto) -> Layer | None:
    """(w @ x + b) * scale + shift  ->  (w * scale) @ x + (b * scale + shift)."""
    with np.errstate(all="ignore"):
        affine = _match_affine_node(graph, layer, node)
        if affine is None:
            return None
        scale, shift = (np.broadcast_to(x, layer.bias.shape).astype(np.float32) for x in affine)
        weights = layer.weights
        if np.any(scale != 1):
            weights = weights * layer.broadcast_over_filters(scale)
        bias = layer.bias * scale + shift
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return None
    return dataclasses.replace(layer, output_name=node.output[0], weights=weights, bias=bias)


def _match_affine_node(
    graph: OnnxGraph, layer: Layer, node: onnx.NodeProto
) -> tuple[Array | float, Array | float] | None:
    """Return the scale and the shift that `node` applies to each output channel of `layer`."""
    other_names = [name for name in node.input if name != layer.output_name]
    if not graph.constants.keys() >= set(other_names):
        return None
    is_first = node.input[0] == layer.output_name
    match get_op_type(node), [graph.constants[name] for name in other_names]:
        case "BatchNormalization", [gamma, beta, mean, variance] if is_first:
            attributes = get_attributes(node)
            has_channel_axis_1 = layer.node.op_type != "MatMul" or _get_rank(graph, layer) == 2
            if has_channel_axis_1 and len(node.output) == 1 and not attributes.get("training_mode"):
                scale = gamma / np.sqrt(variance + attributes.get("epsilon", 1e-5))
                return scale, beta - mean * scale
        case op_type, [constant] if _is_per_channel(constant, layer):
            values = constant.ravel()
            match op_type:
                case "Add":
                    return 1, values
                case "Sub":
                    return (1, -values) if is_first else (-1, values)
                case "Mul":
                    return values, 0
                case "Div" if is_first:
                    return 1 / values, 0
    return None


def _get_rank(graph: OnnxGraph, layer: Layer) -> int:
    return len(graph.shapes.get(layer.output_name, ()))


def _is_per_channel(constant: Array, layer: Layer) -> bool:
    """Return whether `constant` varies only by channel, and leaves the output's shape as it is."""
    min_output_rank = 1 if layer.node.op_type == "MatMul" else 2 + len(layer.kernel_shape)
    if constant.ndim > min_output_rank:
        return False
    if constant.size == 1:
        return True
    has_channel_axis = constant.ndim >= -layer.channel_axis
    return has_channel_axis and constant.size == constant.shape[layer.channel_axis] == len(
        layer.bias
    )
