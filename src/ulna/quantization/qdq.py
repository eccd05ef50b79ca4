"""Writing quantized layers as QuantizeLinear and DequantizeLinear nodes.

Only the inputs of quantized layers are rounded. Activation functions, residual additions and the
model's outputs stay in float, and run in the epilogue of the integer kernel before them.
Equalization already divides each channel by its scale, so activations have a scale of 1.
"""

import copy
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import onnx

from ulna.ir.types import Array
from ulna.quantization.equalization import EQUALIZED_SUFFIX, encode_factors, expand_channels
from ulna.quantization.graph import OnnxGraph, get_attributes, get_op_type
from ulna.quantization.layers import Layer
from ulna.quantization.ranges import MAX_ACTIVATION, ActivationQuantizer
from ulna.quantization.rounding import QuantizedWeights

WEIGHT_ZERO_POINT: Final = np.uint8(128)
"""Weights are symmetric but stored as uint8. With int8 weights, the 16-bit partial sums of ONNX
Runtime saturate on processors without VNNI."""
_MIN_FLOAT16_SIZE: Final = 2**12
_MIN_FLOAT16_PEAK: Final = 2**-12
"""Below this, the weights of a filter would lose precision as subnormal float16 numbers."""


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """The layers that read one tensor. They are quantized, or left in float, together."""

    quantizer: ActivationQuantizer
    weights: dict[Layer, QuantizedWeights]

    @property
    def input_name(self) -> str:
        return next(iter(self.weights)).input_name

    @property
    def channel_axis(self) -> int:
        return next(iter(self.weights)).channel_axis


def build_qdq_graph(
    float_graph: OnnxGraph, layers: Sequence[Layer], groups: Sequence[LayerGroup]
) -> OnnxGraph:
    """Return `float_graph`, which holds `layers`, with those of `groups` quantized."""
    builder = _QdqBuilder(float_graph, layers)
    inputs = {group: builder.emit_input(group) for group in groups}
    group_by_layer = {layer: group for group in groups for layer in group.weights}
    for layer in layers:
        if group := group_by_layer.get(layer):
            builder.emit_quantized_layer(layer, group, inputs[group])
        else:
            builder.emit_float_layer(layer)
    return builder.graph


def find_relu_bound(graph: OnnxGraph, name: str) -> float | None:
    """Return `high` if tensor `name` is `clip(x, 0, high)` for some `x`, or else `None`."""
    node = graph.producers.get(name)
    if get_op_type(node) == "Relu":
        return math.inf
    if node is not None and get_op_type(node) == "Clip":
        match [graph.constants.get(operand) for operand in node.input[1:]]:
            case [np.ndarray() as low, np.ndarray() as high] if low.item() == 0 < high.item():
                return float(high.item())
    return None


def to_unsigned_weights(values: Array) -> Array:
    shifted: Array = values.astype(np.int16) + WEIGHT_ZERO_POINT
    return shifted.astype(np.uint8)


def _compress_weights(weights: Array) -> Array:
    """Return large weights in float16, if that holds every filter to its full precision."""
    peaks = np.abs(weights).max((2, 3))
    is_in_range = (peaks == 0) | ((peaks > _MIN_FLOAT16_PEAK) & (peaks < np.finfo(np.float16).max))
    is_compressed = weights.size >= _MIN_FLOAT16_SIZE and is_in_range.all()
    return weights.astype(np.float16 if is_compressed else np.float32)


class _QdqBuilder:
    def __init__(self, float_graph: OnnxGraph, layers: Sequence[Layer]) -> None:
        self.graph = float_graph.copy()
        self._consumers = float_graph.index_consumers()
        self._layers_by_output = {layer.output_name: layer for layer in layers}
        self._folded_outputs: dict[Layer, tuple[str, Array]] = {}
        """The new output name and the factors of each layer that equalizes its own output."""

    def emit_input(self, group: LayerGroup) -> str:
        factors = 1 / group.quantizer.channel_scales
        return self._emit_rounded(group.input_name, factors, group, len(group.weights))

    def emit_float_layer(self, layer: Layer) -> None:
        output_name, factors = self._get_output(layer)
        weights = _compress_weights(layer.weights * layer.broadcast_over_filters(factors))
        bias = (layer.bias * factors).astype(np.float32)
        layer = dataclasses.replace(layer, output_name=output_name, weights=weights, bias=bias)
        layer.emit_float(self.graph, layer.input_name)

    def emit_quantized_layer(self, layer: Layer, group: LayerGroup, input_name: str) -> None:
        quantized = group.weights[layer]
        output_name, factors = self._get_output(layer)
        weight_scales = (quantized.accumulator_scales * factors).astype(np.float32)
        weights_name = self._emit_dequantized_constant(
            f"{layer.output_name}_weights",
            layer.to_operand_layout(to_unsigned_weights(quantized.values)),
            weight_scales,
            WEIGHT_ZERO_POINT,
            layer.filter_axis,
        )
        bias_name = self._emit_dequantized_constant(
            f"{layer.output_name}_bias", quantized.bias, weight_scales, None, 0
        )
        layer = dataclasses.replace(layer, output_name=output_name)
        layer.emit(self.graph, input_name, weights_name, bias_name)

    def _get_output(self, layer: Layer) -> tuple[str, Array]:
        return self._folded_outputs.get(layer, (layer.output_name, np.ones(len(layer.bias))))

    def _emit_dequantized_constant(
        self, prefix: str, values: Array, scales: Array, zero_point: np.uint8 | None, axis: int
    ) -> str:
        inputs = [
            self.graph.add_constant(f"{prefix}_quantized", values),
            self.graph.add_constant(f"{prefix}_scale", scales),
        ]
        if zero_point is not None:
            zero_points = np.full(len(scales), zero_point)
            inputs.append(self.graph.add_constant(f"{prefix}_zero_point", zero_points))
        return self.graph.add_node("DequantizeLinear", inputs, f"{prefix}_dequantized", axis=axis)

    def _emit_rounded(self, name: str, factors: Array, group: LayerGroup, use_count: int) -> str:
        """Emit `dequantize(quantize(name * factors))`, to replace `use_count` uses of `name`."""
        is_replaceable = len(self._consumers[name]) == use_count
        doc_string = None
        if is_replaceable and (equalized_name := self._fold_into_layer(name, factors, group)):
            doc_string = encode_factors(factors, group.channel_axis)
        elif not (
            is_replaceable and (equalized_name := self._hoist_rounding(name, factors, group))
        ):
            constant = expand_channels(factors, group.channel_axis)
            operands = [name, self.graph.add_constant(f"{name}_factors", constant)]
            equalized_name = self.graph.add_node("Mul", operands, name + EQUALIZED_SUFFIX)
        parameters = [
            self.graph.add_constant(f"{name}_scale", np.float32(1)),
            self.graph.add_constant(f"{name}_zero_point", np.uint8(group.quantizer.zero_point)),
        ]
        quantized_name = self.graph.add_node(
            "QuantizeLinear",
            [equalized_name, *parameters],
            f"{name}_quantized",
            doc_string=doc_string,
        )
        return self.graph.add_node(
            "DequantizeLinear", [quantized_name, *parameters], f"{name}_dequantized"
        )

    def _fold_into_layer(self, name: str, factors: Array, group: LayerGroup) -> str | None:
        """relu(conv(x, w)) * factors  ->  relu(conv(x, w * factors)), with or without the ReLU."""
        bound = find_relu_bound(self.graph, name)
        linear_name = name if bound is None else self.graph.producers[name].input[0]
        layer = self._layers_by_output.get(linear_name)
        if layer is None or layer.channel_axis != group.channel_axis:
            return None
        if bound is None:
            self._folded_outputs[layer] = self.graph.make_name(name + EQUALIZED_SUFFIX), factors
            return self._folded_outputs[layer][0]
        # QuantizeLinear's saturation replaces the upper bound, if no channel's range passes it.
        limit = MAX_ACTIVATION - group.quantizer.zero_point
        if len(self._consumers[linear_name]) > 1 or limit / factors.min() > bound * (1 + 1e-6):
            return None
        output_name = self.graph.make_name(f"{linear_name}_scaled")
        self._folded_outputs[layer] = output_name, factors
        return self.graph.add_node("Relu", [output_name], name + EQUALIZED_SUFFIX)

    def _hoist_rounding(self, name: str, factors: Array, group: LayerGroup) -> str | None:
        """Round the operands of an op that only selects values, so that it runs on integers."""
        node = self.graph.producers.get(name)
        if node is None or group.channel_axis == -1:
            return None
        channel_counts = self._count_operand_channels(node, 1 - group.channel_axis)
        if sum(channel_counts) != len(factors) or not all(channel_counts):
            return None
        moved = copy.copy(node)
        for index, part in enumerate(np.split(factors, np.cumsum(channel_counts)[:-1])):
            moved.input[index] = self._emit_rounded(node.input[index], part, group, 1)
        moved.output[0] = self.graph.make_name(name + EQUALIZED_SUFFIX)
        self.graph.insert_node(moved)
        return str(moved.output[0])

    def _count_operand_channels(self, node: onnx.NodeProto, rank: int) -> list[int]:
        """Return the channels of each data operand if `node` only selects values, or else `[]`."""
        attributes = get_attributes(node)
        match get_op_type(node):
            case "Concat" if attributes["axis"] % rank == 1:
                operand_names = node.input[:]
            case "MaxPool" if len(node.output) == 1:
                operand_names = node.input[:1]
            case "Resize" if (
                attributes.get("mode", b"nearest") == b"nearest"
                and attributes.get("coordinate_transformation_mode") != b"tf_crop_and_resize"
            ):
                operand_names = node.input[:1]
            case _:
                return []
        if any(get_op_type(self.graph.producers.get(x)) == "Slice" for x in operand_names):
            return []  # A concatenation of slices is often one space-to-depth copy.
        shapes = [self.graph.shapes.get(name, ()) for name in operand_names]
        return [shape[1] if len(shape) == rank else 0 for shape in shapes]
