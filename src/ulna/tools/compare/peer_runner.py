"""Runs a model on ONNX Runtime or LiteRT, with intermediate tensors overridden.

Neither engine supports overrides, so each overridden tensor becomes an input of a copy of the file.
"""

import copy
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from ulna.errors import InputError
from ulna.formats.file import ModelFile
from ulna.formats.tflite import TfliteSource
from ulna.ir.source import Source
from ulna.ir.types import UINT8, Array
from ulna.runtime.origin import FileOrigin
from ulna.tools.benchmark import peers
from ulna.tools.io import arrays
from ulna.tools.io.random_inputs import Feed

_SUPPORTED_PEERS: Final = ("onnxruntime", "litert")
_OVERRIDE_SUFFIX: Final = " (override)"


def get_tensor_names(source: Source) -> set[str]:
    """Return the main graph's tensors. Those in branches, loops and functions cannot be outputs."""
    if isinstance(source, TfliteSource):
        return set(source.subgraph.names.values())
    from ulna.formats.onnx import OnnxSource  # The `onnx` package is slow to import.

    assert isinstance(source, OnnxSource)
    return {name for node in source.model.graph.node for name in node.output}


def run_with_overrides(
    peer_name: str,
    origin: FileOrigin,
    source: Source,
    feed: Feed,
    overrides: Feed,
    output_names: Sequence[str],
) -> Sequence[Array]:
    """Compute `output_names`, with every consumer of a tensor in `overrides` reading that value."""
    if peer_name not in _SUPPORTED_PEERS:
        raise InputError(
            f"{peer_name} can be benchmarked but not compared; use {' or '.join(_SUPPORTED_PEERS)}"
        )
    if origin.signature is not None:
        raise InputError(f"{peer_name} can be compared only on a file's first signature")
    overrides = {name: array for name, array in overrides.items() if name not in feed}
    full_feed = feed | {name + _OVERRIDE_SUFFIX: array for name, array in overrides.items()}
    with peers.isolate_peer(peers.get_peer(peer_name), origin.file):
        if isinstance(source, TfliteSource):
            content = _rewrite_tflite_model(origin.file, source, overrides, output_names)
            bind_feed = peers.create_litert_runner(content, full_feed, 1)
        else:
            content = _rewrite_onnx_model(origin.file, feed, overrides, output_names)
            bind_feed = peers.create_onnxruntime_runner(content, full_feed, 1, exact=True)
        return bind_feed(full_feed)()


def _rewrite_onnx_model(
    file: ModelFile, feed: Feed, overrides: Feed, output_names: Sequence[str]
) -> bytes:
    import onnx

    from ulna.formats.onnx.tensors import inline_external_data

    model = onnx.load_model_from_string(file.content)
    inline_external_data(model, file)
    graph = model.graph
    for node in graph.node:
        node.input[:] = [
            name + _OVERRIDE_SUFFIX if name in overrides else name for name in node.input
        ]
    for graph_input in graph.input:  # `--shape` may have replaced the declared shape.
        if graph_input.name in feed and graph_input.type.HasField("tensor_type"):
            graph_input.type.tensor_type.ClearField("shape")
    for name, array in overrides.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(
            onnx.helper.make_tensor_value_info(name + _OVERRIDE_SUFFIX, element_type, array.shape)
        )
    del graph.output[:]
    del graph.value_info[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
    return bytes(model.SerializeToString())


def _rewrite_tflite_model(
    file: ModelFile, source: TfliteSource, overrides: Feed, output_names: Sequence[str]
) -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(file.content)
    model.signatureDefs = None
    graph = model.subgraphs[0]
    indices = {name: tensor.index for tensor, name in source.subgraph.names.items()}
    override_indices = {
        indices[name]: index for index, name in enumerate(overrides, start=len(graph.tensors))
    }
    graph.tensors += [copy.copy(graph.tensors[index]) for index in override_indices]
    for operator in graph.operators:
        operator.inputs = [override_indices.get(index, index) for index in operator.inputs]
    graph.inputs = [*graph.inputs, *override_indices.values()]
    graph.outputs = [indices[name] for name in output_names]
    _dequantize_hybrid_weights(model, source)
    builder = flatbuffers.Builder(len(file.content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _dequantize_hybrid_weights(model: Any, source: TfliteSource) -> None:
    """Dequantize the weights of float layers, as Ulna does. LiteRT would quantize the inputs."""
    from ai_edge_litert import schema_py_generated as schema

    hybrid_weights = {
        weights
        for operator in source.subgraph.operators
        if operator.inputs and operator.inputs[0] and operator.inputs[0].type == "FLOAT32"
        for weights in operator.inputs[1:]
        if weights and weights.is_constant and weights.is_quantized
    }
    for weights in hybrid_weights:
        dequantized = arrays.decode_output(weights.read_value(), weights.to_spec(""))
        tensor = model.subgraphs[0].tensors[weights.index]
        tensor.type = schema.TensorType.FLOAT32
        tensor.quantization = None
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(np.frombuffer(dequantized.tobytes(), UINT8)))
