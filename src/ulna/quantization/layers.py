"""Convolutions and matrix products with constant weights, in one form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import onnx
from onnx import helper

from ulna.ir.types import Array
from ulna.quantization.graph import OnnxGraph, get_attributes, get_op_type

LAYER_OP_TYPES: Final = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True, eq=False)
class Layer:
    node: onnx.NodeProto
    """The original node, for its name, its type and its window."""
    output_name: str
    weights: Array
    """With shape `[group, filter of the group, channel of the group, kernel tap]`."""
    bias: Array
    kernel_shape: tuple[int, ...] = ()
    """Empty for a matrix product."""

    @property
    def name(self) -> str:
        return get_layer_name(self.node)

    @property
    def input_name(self) -> str:
        return str(self.node.input[0])

    @property
    def channel_axis(self) -> int:
        """The axis of the input's and the output's channels, counted from the end."""
        return -1 - len(self.kernel_shape)

    @property
    def filter_axis(self) -> int:
        """The axis of the output channels in the result of `to_operand_layout`."""
        return 1 if self.node.op_type in ("MatMul", "ConvTranspose") else 0

    def to_operand_layout(self, weights: Array) -> Array:
        """Convert an array with the shape of `self.weights` to the layout that the node takes."""
        filters = weights.reshape(len(self.bias), -1, *self.kernel_shape)
        return filters.swapaxes(0, self.filter_axis)

    def broadcast_over_filters(self, values: Array) -> Array:
        """Reshape one value for each output channel so that it broadcasts against `weights`."""
        return values.reshape(len(self.weights), -1, 1, 1)

    def broadcast_over_channels(self, values: Array) -> Array:
        """Reshape one value for each input channel so that it broadcasts against `weights`."""
        return values.reshape(len(self.weights), 1, -1, 1)

    def emit(self, graph: OnnxGraph, input_name: str, weights_name: str, bias_name: str) -> None:
        """Make this layer the producer of `output_name`. MatMul's `bias_name` may be empty."""
        inputs = [input_name, weights_name]
        node = helper.make_node(self.node.op_type, inputs, [self.output_name], self.name)
        if self.node.op_type != "MatMul":
            node.input.append(bias_name)
            gemm_attributes = [helper.make_attribute("transB", 1)]
            node.attribute.extend(self.node.attribute if self.kernel_shape else gemm_attributes)
        elif bias_name:
            node.output[0] = graph.make_name(f"{self.output_name}_product")
            graph.insert_node(
                helper.make_node("Add", [node.output[0], bias_name], [self.output_name])
            )
        graph.insert_node(node)

    def emit_bias(self, graph: OnnxGraph, product: onnx.NodeProto) -> None:
        """Produce `output_name` from `product`, a node that computes all but the bias."""
        product.name = self.name
        if self.bias.any():
            product.output[:] = [graph.make_name(f"{self.output_name}_product")]
            operands = [
                product.output[0],
                graph.add_constant(f"{self.output_name}_bias", self.bias),
            ]
            graph.insert_node(helper.make_node("Add", operands, [self.output_name]))
        graph.insert_node(product)

    def emit_float(self, graph: OnnxGraph, input_name: str) -> None:
        prefix = f"{self.output_name}_weights"
        weights_name = graph.add_constant(prefix, self.to_operand_layout(self.weights))
        if self.weights.dtype == np.float16:
            weights_name = graph.add_node("Cast", [weights_name], prefix, to=onnx.TensorProto.FLOAT)
        has_bias = self.node.op_type != "MatMul" or self.bias.any()
        bias_name = graph.add_constant(f"{self.output_name}_bias", self.bias) if has_bias else ""
        self.emit(graph, input_name, weights_name, bias_name)


def get_layer_name(node: onnx.NodeProto) -> str:
    return node.name or node.output[0]


def match_layer(graph: OnnxGraph, node: onnx.NodeProto) -> Layer | None:
    """Return `node` as a layer, if its weights and its bias are finite float32 constants."""
    op_type = get_op_type(node)
    if op_type not in LAYER_OP_TYPES:
        return None
    parameter_names = [name for name in node.input[1:] if name]
    if not graph.constants.keys() >= set(parameter_names):
        return None
    parameters = [graph.constants[name] for name in parameter_names]
    if not all(x.dtype == np.float32 and x.size and np.isfinite(x).all() for x in parameters):
        return None
    weights = parameters[0]
    bias = parameters[1] if len(parameters) > 1 else np.zeros((), np.float32)
    attributes = get_attributes(node)
    group_count = attributes.get("group", 1)
    match op_type:
        case "Conv":
            return _make_layer(node, weights, bias, group_count)
        case "ConvTranspose" if group_count == 1:
            return _make_layer(node, weights.swapaxes(0, 1), bias)
        case "MatMul" if weights.ndim == 2:
            return _make_layer(node, weights.T, bias)
        case "Gemm" if not attributes.get("transA") and math.prod(bias.shape[:-1]) == 1:
            filters = weights if attributes.get("transB") else weights.T
            alpha = attributes.get("alpha", 1)
            return _make_layer(node, filters * alpha, bias * attributes.get("beta", 1))
    return None


def group_by_input(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Group the layers that can share one quantized copy of their input."""
    groups: dict[tuple[str, int], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.input_name, layer.channel_axis), []).append(layer)
    return list(groups.values())


def _make_layer(node: onnx.NodeProto, filters: Array, bias: Array, group_count: int = 1) -> Layer:
    filter_count, channel_count, *kernel_shape = filters.shape
    weights = filters.reshape(group_count, filter_count // group_count, channel_count, -1)
    bias = np.broadcast_to(bias.ravel(), filter_count)
    return Layer(node, node.output[0], weights, bias, tuple(kernel_shape))
