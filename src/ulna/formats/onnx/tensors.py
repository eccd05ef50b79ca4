"""Decoding of constant tensors, including sparse tensors and external data."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Final

import numpy as np
from google.protobuf.message import Message
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from ulna._limits import limits
from ulna.errors import ModelError, UlnaError, UnsupportedError
from ulna.formats.file import ExternalRange, ModelFile
from ulna.ir.types import Array, DType

_DTYPES: Final[dict[int, DType]] = {
    dtype_code: helper.tensor_dtype_to_np_dtype(dtype_code)
    for dtype_code in helper.get_all_tensor_dtypes()
}


def to_numpy_dtype(code: int) -> DType:
    """Return the NumPy type for a value of `TensorProto.DataType`."""
    if code <= TensorProto.UNDEFINED:
        raise ModelError("a tensor has no element type")
    if code not in _DTYPES:
        raise UnsupportedError(f"the element type number {code}\n  help: upgrade the onnx package")
    return _DTYPES[code]


def decode_text(value: str | bytes) -> str:
    """Return `value` as text. Protobuf returns a string field as bytes if it is invalid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def to_array(tensor: TensorProto | SparseTensorProto, file: ModelFile) -> Array:
    name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
    try:
        if isinstance(tensor, TensorProto):
            return _read_dense_tensor(tensor, file)
        return _read_sparse_tensor(tensor, file)
    except UlnaError as error:
        raise type(error)(f"tensor {name!r}: {error}") from error.__cause__
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"tensor {name!r} is damaged: {error}") from error


def inline_external_data(message: Message, file: ModelFile) -> None:
    """Embed the data of every external tensor in `message`, which may be a model or a node.

    Code outside Ulna that is given `message` then has no file location to resolve.
    """
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            message.CopyFrom(numpy_helper.from_array(to_array(message, file), message.name))
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                inline_external_data(child, file)


def _read_dense_tensor(tensor: TensorProto, file: ModelFile) -> Array:
    dtype = to_numpy_dtype(tensor.data_type)
    shape = _read_shape(tensor, dtype)
    if tensor.data_location == TensorProto.EXTERNAL:
        data = file.read_external(_locate_external_data(tensor))
        if _is_native_number(dtype):  # Protobuf would copy it twice, and holds no more than 2 GiB.
            return np.frombuffer(data, dtype).reshape(shape)
        tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data)
    array = numpy_helper.to_array(tensor)
    # Generated code requires each boolean byte to be 0 or 1.
    return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array


def load_external_data(model: ModelProto, file: ModelFile) -> None:
    """Read the data of every tensor now, including those of branches that are not taken yet.

    Errors are left to `to_array`, since the tensor may never be used.
    """
    nodes = [node for function in model.functions for node in function.node]
    for tensor in chain(_walk_graph_tensors(model.graph), _walk_node_tensors(nodes)):
        if tensor.data_location == TensorProto.EXTERNAL:
            with suppress(UlnaError, ValueError):
                file.load_external_range(_locate_external_data(tensor))


def _walk_graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _walk_node_tensors(graph.node)


def _walk_node_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            elif attribute.HasField("g"):
                yield from _walk_graph_tensors(attribute.g)


def _locate_external_data(tensor: TensorProto) -> ExternalRange:
    dtype = to_numpy_dtype(tensor.data_type)
    entries = {entry.key: decode_text(entry.value) for entry in tensor.external_data}
    length = int(entries.get("length", 0)) or None
    if length is None and _is_native_number(dtype):
        length = math.prod(_read_shape(tensor, dtype)) * dtype.itemsize
    return ExternalRange(entries.get("location", ""), int(entries.get("offset", 0)), length)


def _is_native_number(dtype: DType) -> bool:
    return dtype.isbuiltin == 1 and dtype.kind in "iuf"


def _read_sparse_tensor(tensor: SparseTensorProto, file: ModelFile) -> Array:
    values = _read_dense_tensor(tensor.values, file)
    indices = _read_dense_tensor(tensor.indices, file)
    array = np.zeros(_read_shape(tensor, values.dtype), values.dtype)
    if indices.ndim == 1:
        array.reshape(-1)[indices] = values
    else:
        array[tuple(indices.T)] = values
    return array


def _read_shape(tensor: TensorProto | SparseTensorProto, dtype: DType) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    limits.enforce("rank", len(shape), "the rank")
    if min(shape, default=0) < 0:
        raise ModelError(f"the shape {list(shape)} has a negative size")
    limits.enforce("memory", math.prod(shape) * dtype.itemsize, "the size in bytes")
    return shape
