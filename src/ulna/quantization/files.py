"""Reading the float model, and writing models."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner, shape_inference, version_converter

from ulna.errors import InputError, ModelError, UnsupportedError
from ulna.formats.file import ExternalRange, ModelFile
from ulna.quantization.graph import OnnxGraph, iterate_graphs
from ulna.runtime.model import Model, load

_MIN_OPSET: Final = 13
"""The first opset in which DequantizeLinear takes a scale for each channel."""
MAX_INLINE_BYTES: Final = 2**31 - 2**26
"""Protobuf messages are limited to 2 GiB. Larger weights go into an external data file."""
_QUANTIZED_OP_TYPES: Final = (
    "ConvInteger",
    "DequantizeLinear",
    "DynamicQuantize",
    "MatMulBnb4",
    "MatMulInteger",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinear",
    "QuantizeLinear",
)


def is_tflite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


def read_structure(path: Path) -> onnx.ModelProto:
    """Parse an ONNX file without its external data."""
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ModelError(f"cannot load {path.name}: it is not an ONNX model") from error


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    return inliner.inline_local_functions(model) if model.functions else model


def list_model_files(path: Path) -> list[Path]:
    """Return `path` and the external data files that it refers to."""
    if is_tflite(path):
        return [path]
    locations = {
        external_data_helper.ExternalDataInfo(tensor).location
        for tensor in _iterate_external_tensors(read_structure(path))
    }
    return [path, *(path.parent / location for location in sorted(locations))]


def measure_model_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in list_model_files(path))


def find_quantized_op_type(graph: onnx.GraphProto) -> str | None:
    op_types = (node.op_type for scope in iterate_graphs(graph) for node in scope.node)
    return next((x for x in op_types if x.startswith(_QUANTIZED_OP_TYPES)), None)


def read_float_graph(path: Path) -> OnnxGraph:
    """Read a model that `ulna.load` has accepted, with functions inlined, at opset 13 or later."""
    if is_tflite(path):
        raise UnsupportedError(
            f"cannot quantize {path.name}: it is a TFLite file, and only ONNX files are supported\n"
            "  help: quantize it with the LiteRT converter, or export the model to ONNX"
        )
    model = inline_functions(read_structure(path))
    if op_type := find_quantized_op_type(model.graph):
        raise InputError(
            f"cannot quantize {path.name}: it is already quantized (it has a {op_type} node)\n"
            "  help: pass the float model"
        )
    model = shape_inference.infer_shapes(_upgrade_opset(model, path))
    _load_external_data(model, path)
    return OnnxGraph(model)


def validate_destination(source: Path, destination: Path) -> None:
    if destination.is_dir():
        raise InputError(f"cannot write {destination}: it is a directory")
    if not destination.parent.is_dir():
        raise InputError(f"cannot write {destination}: {destination.parent} is not a directory")
    if destination.exists() and any(map(destination.samefile, list_model_files(source))):
        raise InputError(f"cannot write {destination}: it would overwrite the model {source.name}")


@contextmanager
def stage_model(model: onnx.ModelProto, destination: Path) -> Iterator[Path]:
    """Yield a temporary file that holds `model`. It replaces `destination` if nothing raises."""
    try:
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".ulna-") as directory:
            staged_path = Path(directory, destination.name)
            _write_model(model, staged_path)
            yield staged_path
            for path in reversed(list_model_files(staged_path)):
                _move_durably(path, destination.with_name(path.name))
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error.strerror}") from error


def compile_proto(model: onnx.ModelProto, threads: int | None) -> Model:
    """Load an intermediate model through a file, since it may need external data."""
    with tempfile.TemporaryDirectory(prefix="ulna-") as directory:
        path = Path(directory, "intermediate.onnx")
        _write_model(model, path)
        return load(path, threads=threads, cache=False)


def _write_model(model: onnx.ModelProto, path: Path) -> None:
    weight_bytes = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    onnx.save(
        model,
        path,
        format="protobuf",
        save_as_external_data=weight_bytes > MAX_INLINE_BYTES,
        location=f"{path.name}.{uuid.uuid4().hex[:8]}.data",  # Never that of an earlier model.
    )


def _move_durably(source: Path, destination: Path) -> None:
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    source.replace(destination)


def _upgrade_opset(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    versions = [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]
    if min(versions, default=_MIN_OPSET) >= _MIN_OPSET:
        return model
    try:
        return version_converter.convert_version(model, _MIN_OPSET)
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"cannot quantize {path.name}: converting it from opset {min(versions)} to "
            f"{_MIN_OPSET} failed: {error}\n  help: export it with opset {_MIN_OPSET} or later"
        ) from error


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    """Read the data as `ulna.load` does. onnx's reader refuses a Hugging Face cache's links."""
    file = ModelFile.open(path, cache=False)
    for tensor in _iterate_external_tensors(model):
        info = external_data_helper.ExternalDataInfo(tensor)
        data_range = ExternalRange(info.location, info.offset or 0, info.length)
        tensor.raw_data = file.read_external(data_range)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _iterate_external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in iterate_graphs(model.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        tensors = [*graph.initializer, *(attribute.t for attribute in attributes)]
        yield from filter(external_data_helper.uses_external_data, tensors)
