"""Conversions between ONNX type protos and IR types."""

from collections.abc import Mapping
from typing import Final

import numpy as np
from onnx import TensorShapeProto, TypeProto, ValueInfoProto, helper

from ulna.formats.onnx.tensors import decode_text, to_numpy_dtype
from ulna.ir.dims import Dim, make_data_dependent_dim
from ulna.ir.types import DType, OpaqueType, TensorSpec, TensorType
from ulna.ops.sequences import ListType

OBJECT: Final[DType] = np.dtype(object)
UNKNOWN: Final = OpaqueType((), OBJECT)
"""The type of a value whose rank and element type are both unknown."""


def to_tensor_spec(value: ValueInfoProto) -> TensorSpec:
    name = decode_text(value.name)
    if value.type.HasField("map_type"):
        return TensorSpec(name, (), _get_element_dtype(value.type.map_type.value_type), opaque=True)
    dtype = _get_element_dtype(value.type)
    tensor_type = value.type.tensor_type
    if not tensor_type.HasField("shape"):
        return TensorSpec(name, (), dtype, opaque=True)
    return TensorSpec(name, tuple(map(_read_dim, tensor_type.shape.dim)), dtype)


def from_type_proto(proto: TypeProto, dims_by_name: Mapping[str, Dim]) -> TensorType:
    """A dimension that is neither static nor in `dims_by_name` becomes data-dependent."""
    spec = to_tensor_spec(ValueInfoProto(type=proto))
    if proto.HasField("sequence_type"):
        return ListType((), spec.dtype)
    if spec.opaque:
        return OpaqueType((), spec.dtype)
    dims = (dims_by_name.get(dim) if isinstance(dim, str) else dim for dim in spec.shape)
    shape = tuple(make_data_dependent_dim() if dim is None else dim for dim in dims)
    return TensorType(shape, spec.dtype)


def to_type_proto(type: TensorType) -> TypeProto:
    """A dynamic dimension is named by the text of its expression."""
    shape = [dim if isinstance(dim, int) else str(dim) for dim in type.shape]
    dtype_code = helper.np_dtype_to_tensor_dtype(type.dtype)
    proto = helper.make_tensor_type_proto(
        dtype_code, None if isinstance(type, OpaqueType) else shape
    )
    return helper.make_sequence_type_proto(proto) if isinstance(type, ListType) else proto


def _read_dim(dim: TensorShapeProto.Dimension) -> int | str | None:
    """Return a static size, the name of a dynamic dimension, or `None` for an unnamed one."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    if dim.dim_param in ("", "?", "-1"):
        return None
    return decode_text(dim.dim_param)


def _get_element_dtype(proto: TypeProto) -> DType:
    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            return to_numpy_dtype(proto.tensor_type.elem_type)
        case "sequence_type":
            return _get_element_dtype(proto.sequence_type.elem_type)
        case "optional_type":
            return _get_element_dtype(proto.optional_type.elem_type)
    return OBJECT
