"""Finding the tensors that hold each layer's output in two versions of an ONNX model."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import onnx

from ulna.ir.types import Array
from ulna.quantization import files
from ulna.quantization.equalization import EQUALIZED_SUFFIX, decode_factors
from ulna.quantization.graph import find_variable_names, get_op_type, list_operands
from ulna.quantization.layers import LAYER_OP_TYPES, get_layer_name

_MAX_SEARCH_DEPTH: Final = 8
"""Quantizers merge a layer with the few nodes after it: a bias, a batch norm, an activation."""


@dataclass(frozen=True, eq=False)
class TensorPair:
    reference_name: str
    candidate_name: str
    scales: Array | float
    """The candidate's tensor times `scales` approximates the reference's."""


@dataclass(frozen=True)
class LayerMatch:
    name: str
    op_type: str
    is_float: bool
    tensors: TensorPair | None


def match_layers(reference_path: Path, candidate_path: Path) -> list[LayerMatch]:
    """Return a match for each layer of the reference. Only ONNX files have matching names."""
    if files.is_tflite(reference_path) or files.is_tflite(candidate_path):
        return []
    reference = _GraphIndex(files.read_structure(reference_path))
    candidate = _GraphIndex(files.read_structure(candidate_path))
    float_names = {get_layer_name(x) for x in candidate.layers if candidate.has_float_weights(x)}
    return [
        LayerMatch(
            get_layer_name(node),
            node.op_type,
            is_float=get_layer_name(node) in float_names or not candidate.is_quantized,
            tensors=_match_tensors(node.output[0], reference, candidate),
        )
        for node in reference.layers
    ]


class _GraphIndex:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.visible_names = {name for node in model.graph.node for name in node.output}
        """The tensors that `Model.run` can return. Those inside functions are not among them."""
        graph = files.inline_functions(model).graph
        self.is_quantized = files.find_quantized_op_type(graph) is not None
        self._producers = {name: node for node in graph.node for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in list_operands(node):
                self.consumers[name].append(node)
        input_names = {x.name for x in graph.input} - {x.name for x in graph.initializer}
        variable_names = find_variable_names(graph.node, input_names)
        self.layers = [
            node
            for node in graph.node
            if get_op_type(node) in LAYER_OP_TYPES
            and node.input[0] in variable_names
            and node.input[1] not in variable_names
        ]

    def has_float_weights(self, node: onnx.NodeProto) -> bool:
        producer = self._producers.get(node.input[1])
        return producer is None or producer.op_type != "DequantizeLinear"

    def skip_rounding(self, name: str) -> str:
        """Return `dequantize(quantize(name))` if that is all that reads `name`, or else `name`.

        The saturation of QuantizeLinear often replaces an activation function.
        """
        match self.consumers[name]:
            case [quantize] if quantize.op_type == "QuantizeLinear":
                for node in self.consumers[quantize.output[0]]:
                    if node.op_type == "DequantizeLinear" and node.output[0] in self.visible_names:
                        return str(node.output[0])
        return name

    def find_counterpart(self, name: str) -> tuple[str, Array | float] | None:
        """Return the tensor that stands for another model's `name`, and the scales to apply."""
        if name in self.visible_names:
            return self.skip_rounding(name), 1.0
        for node in self.consumers[name + EQUALIZED_SUFFIX]:
            if (factors := decode_factors(node.doc_string)) is not None:
                return self.skip_rounding(name + EQUALIZED_SUFFIX), 1 / factors
        return None


def _match_tensors(name: str, reference: _GraphIndex, candidate: _GraphIndex) -> TensorPair | None:
    """Follow `name` through its only consumers, to the first tensor that both models have."""
    for _ in range(_MAX_SEARCH_DEPTH):
        if name in reference.visible_names and (counterpart := candidate.find_counterpart(name)):
            return TensorPair(reference.skip_rounding(name), *counterpart)
        if len(reference.consumers[name]) != 1:
            break
        name = reference.consumers[name][0].output[0]
    return None
