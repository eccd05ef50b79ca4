"""Measuring how much each group of layers adds to the error of the model's outputs."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
import onnx

from ulna.ir.types import Array
from ulna.quantization.equalization import expand_channels
from ulna.quantization.files import compile_proto
from ulna.quantization.graph import OnnxGraph
from ulna.quantization.layers import Layer
from ulna.quantization.qdq import LayerGroup
from ulna.quantization.ranges import MAX_ACTIVATION

_SELECTING_OP_TYPES: Final = frozenset({"NonMaxSuppression", "NonZero", "TopK"})
"""Small errors reorder or resize the results of these, so their differences mean little."""


class SensitivityProbe:
    """The float model, with one more input that selects the group whose input is rounded.

    One compilation then serves the measurement of every group.
    """

    def __init__(
        self,
        float_graph: OnnxGraph,
        layers: Sequence[Layer],
        groups: Sequence[LayerGroup],
        threads: int | None,
    ) -> None:
        graph = float_graph.copy()
        self._groups = groups
        self._selector_name = graph.make_name("selected_group")
        graph.inputs.append(
            onnx.helper.make_tensor_value_info(self._selector_name, onnx.TensorProto.FLOAT, [1])
        )
        for index, group in enumerate(groups):
            input_name = self._emit_switched_rounding(graph, group, index)
            for layer in group.weights:
                layer.emit_float(graph, input_name)
        observed_names = _select_observed_tensors(float_graph, layers)
        self._model = compile_proto(graph.to_proto(observed_names), threads)
        self._noise = np.zeros((len(groups), len(self._model.outputs)))
        self._signal = np.zeros(len(self._model.outputs))

    def update(self, feed: Mapping[str, Array]) -> None:
        expected = self._run(feed, -1)
        self._signal += [np.square(x).sum() for x in expected]
        for index in range(len(self._groups)):
            pairs = zip(self._run(feed, index), expected, strict=True)
            self._noise[index] += [
                np.square(x - y).sum() if x.shape == y.shape else np.square(y).sum()
                for x, y in pairs
            ]

    def compute_sensitivities(self) -> dict[LayerGroup, float]:
        """Return the squared relative error of the outputs when only one group is quantized.

        The noise of the weights is assumed to propagate like the measured noise of the input.
        """
        errors = (self._noise / np.where(self._signal > 0, self._signal, np.inf)).mean(1)
        sensitivities = {}
        for group, error in zip(self._groups, errors, strict=True):
            weight_noise = sum(x.weight_noise for x in group.weights.values())
            activation_noise = sum(x.activation_noise for x in group.weights.values())
            ratio = weight_noise / activation_noise if activation_noise else 0
            sensitivities[group] = float(error) * (1 + ratio)
        return sensitivities

    def _run(self, feed: Mapping[str, Array], group_index: int) -> list[Array]:
        selector = np.array([group_index], np.float32)
        outputs = self._model.run({**feed, self._selector_name: selector}).values()
        return [np.nan_to_num(x, posinf=0, neginf=0).astype(np.float64) for x in outputs]

    def _emit_switched_rounding(self, graph: OnnxGraph, group: LayerGroup, index: int) -> str:
        name = group.input_name
        quantizer = group.quantizer
        scales = expand_channels(quantizer.channel_scales, group.channel_axis)

        def emit(op_type: str, *operands: str | Array | float) -> str:
            inputs = [
                x if isinstance(x, str) else graph.add_constant(name, np.asarray(x, np.float32))
                for x in operands
            ]
            return graph.add_node(op_type, inputs, f"{name}_{op_type}")

        levels = emit("Round", emit("Mul", name, 1 / scales))
        levels = emit("Clip", levels, -quantizer.zero_point, MAX_ACTIVATION - quantizer.zero_point)
        is_selected = emit("Equal", self._selector_name, index)
        return emit("Where", is_selected, emit("Mul", levels, scales), name)


def _select_observed_tensors(graph: OnnxGraph, layers: Sequence[Layer]) -> list[str]:
    """Return the graph's outputs, or those of its last layers if the former are discrete."""
    nodes = graph.sort_nodes()
    is_float = [x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for x in graph.outputs]
    if all(is_float) and not any(node.op_type in _SELECTING_OP_TYPES for node in nodes):
        return graph.output_names
    upstream_nodes = graph.sort_nodes(layer.input_name for layer in layers)
    upstream_names = {name for node in upstream_nodes for name in node.output}
    return [layer.output_name for layer in layers if layer.output_name not in upstream_names]
