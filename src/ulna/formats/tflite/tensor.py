"""The type, quantization parameters and data of one tensor in a .tflite file."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Final, NamedTuple, Self

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from ulna._limits import limits
from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite.flatbuffer import (
    EMPTY_VECTOR,
    BoundedReader,
    Table,
    convert_to_vector,
    get_enum_names,
)
from ulna.formats.tflite.sparse import Sparsity
from ulna.ir.dims import Shape, make_data_dependent_dim
from ulna.ir.types import (
    INT8,
    INT32,
    Array,
    DType,
    OpaqueType,
    Quantization,
    TensorSpec,
    TensorType,
)

DYNAMIC_SIZE: Final = -1
"""The entry of `shape_signature` for a dynamic dimension."""

_NEWER_TYPE_NAMES: Final = ("INT2", "UINT4", "FLOAT8_E4M3FN", "FLOAT8_E5M2")
"""The types that follow the last one in the `tflite` package's schema."""
_TYPE_NAMES: Final = get_enum_names(tflite.TensorType) | dict(
    enumerate(_NEWER_TYPE_NAMES, start=tflite.TensorType.BFLOAT16 + 1)
)
_DTYPES: Final = {"INT4": INT8, "STRING": np.dtype(object)} | {
    name: np.dtype(name.lower())
    for name in (
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
        *("BOOL", "FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128"),
    )
}
_QUANTIZATION_SCHEMES: Final = {1: "custom", 2: "blockwise", 3: "multi-axis"}
_BLOCKWISE_SCHEME: Final = 2
_BLOCK_SHAPE_SLOT: Final = 10


class BlockwiseParameters(NamedTuple):
    """A `BlockwiseQuantization` table, which is newer than the `tflite` package's schema."""

    scales_index: int
    zero_points_index: int
    """Negative if all zero points are 0."""
    block_size: int
    """The number of elements along the last axis that share a scale."""

    @classmethod
    def from_quantization(cls, parameters: Table | None) -> Self | None:
        """Return `None` for another scheme, or for blocks that span several rows."""
        details = parameters.Details() if parameters else None
        if not parameters or details is None or parameters.DetailsType() != _BLOCKWISE_SCHEME:
            return None
        result = cls(*(details.GetSlot(slot, 0, Int32Flags) for slot in (4, 6, 8)))
        offset = details.Offset(_BLOCK_SHAPE_SLOT)
        block_shape = details.GetVectorAsNumpy(Int32Flags, offset) if offset else EMPTY_VECTOR
        if not block_shape.size:
            return result
        is_within_row = block_shape.size <= limits.rank and (block_shape[:-1] == 1).all()
        return result._replace(block_size=int(block_shape[-1])) if is_within_row else None


@dataclass(frozen=True, eq=False)
class Tensor:
    """An entry of a subgraph's `tensors`."""

    index: int
    name: str
    """The name in the file, which may be empty or a duplicate."""
    type: str
    """The schema's name of the element type."""
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    """The shape, with `DYNAMIC_SIZE` for each dynamic dimension."""
    has_rank: bool
    is_variable: bool
    scales: Array
    zero_points: Array
    quantized_dimension: int
    quantization_scheme: int
    """The type id of the `QuantizationDetails` union, which is 0 for affine quantization."""
    blockwise: BlockwiseParameters | None
    sparsity: Sparsity | None
    data: Array
    """A view of the tensor's bytes in the file."""

    @classmethod
    def from_table(cls, index: int, table: Table, data: Array, reader: BoundedReader) -> Self:
        shape = reader.read_numbers(table.ShapeAsNumpy())
        shape_signature = reader.read_numbers(table.ShapeSignatureAsNumpy())
        limits.enforce("rank", len(shape), "a tensor's rank")
        type_id = table.Type()
        sparsity = table.Sparsity()
        parameters = table.Quantization()
        scales = convert_to_vector(parameters.ScaleAsNumpy()) if parameters else EMPTY_VECTOR
        zero_points = parameters.ZeroPointAsNumpy() if scales.size else EMPTY_VECTOR
        return cls(
            index=index,
            name=reader.read_string(table.Name()),
            type=_TYPE_NAMES.get(type_id, f"number {type_id}"),
            shape=shape,
            shape_signature=shape_signature if len(shape_signature) == len(shape) else shape,
            has_rank=bool(shape) or table.HasRank(),
            is_variable=not data.size and table.IsVariable(),
            scales=scales,
            zero_points=convert_to_vector(zero_points),
            quantized_dimension=parameters.QuantizedDimension() if scales.size > 1 else 0,
            quantization_scheme=parameters.DetailsType() if parameters else 0,
            blockwise=BlockwiseParameters.from_quantization(parameters),
            sparsity=Sparsity.from_table(sparsity, reader) if sparsity else None,
            data=data,
        )

    @property
    def unsupported_feature(self) -> str | None:
        """A description of the tensor's type or quantization, if Ulna cannot compute with it."""
        if self.blockwise and self.is_constant and self.type in ("INT4", "INT8"):
            return None
        if scheme := self.quantization_scheme:
            return f"{_QUANTIZATION_SCHEMES.get(scheme, f'type {scheme}')} quantization"
        if self.type == "INT4" and not self.is_constant:
            return "the type INT4, outside of weights"
        if self.type not in _DTYPES and self.type != "RESOURCE":
            return f"the type {self.type}"
        return None

    @property
    def dtype(self) -> DType:
        if self.type not in _DTYPES:
            raise UnsupportedError(f"{self.name!r} has the type {self.type}, which is unsupported")
        return _DTYPES[self.type]

    @property
    def is_constant(self) -> bool:
        return bool(self.data.size or self.sparsity)

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales.size) and self.dtype.kind in "iu"

    @cached_property
    def quantization(self) -> Quantization:
        """The parameters, validated on access: files have invalid ones that no operator uses."""
        if not self.is_quantized:
            raise ModelError(f"the {self.dtype} tensor {self.name!r} has no quantization scale")
        zero_point = self.zero_points if self.zero_points.size else 0
        try:
            return Quantization(self.scales, zero_point, self.quantized_dimension)
        except ModelError as error:
            raise ModelError(f"tensor {self.name!r}: {error}") from None

    @property
    def valid_quantization(self) -> Quantization | None:
        """The parameters, or `None` if they are absent or invalid."""
        try:
            return self.quantization
        except ModelError:
            return None

    @property
    def quantized_zero(self) -> Array:
        """The scalar of the storage type that represents 0."""
        has_zero_point = self.is_quantized and self.zero_points.size > 0
        return np.asarray(self.zero_points[0] if has_zero_point else 0).astype(self.dtype)

    def is_compatible_shape(self, shape: Shape) -> bool:
        """Return whether `shape` matches `shape_signature`."""
        return len(shape) == len(self.shape_signature) and all(
            declared_size in (DYNAMIC_SIZE, dim)
            for declared_size, dim in zip(self.shape_signature, shape, strict=True)
        )

    def make_declared_type(self) -> TensorType:
        """Return the type in the file, with a new data-dependent symbol for each dynamic size."""
        if not self.has_rank:
            return OpaqueType((), self.dtype)
        dims = (size if size >= 0 else make_data_dependent_dim() for size in self.shape_signature)
        return TensorType(tuple(dims), self.dtype)

    def make_conservative_type(self, *, is_stale: bool) -> TensorType:
        """Return a type that is certain to hold for a result whose shape depends on the data.

        The static sizes in the file are reliable only if the converter marked another size as
        dynamic, and no resized input has made the stored shapes stale.
        """
        declared_type = self.make_declared_type()
        if not self.has_rank or (DYNAMIC_SIZE in self.shape_signature and not is_stale):
            return declared_type
        return declared_type.with_shape(*(make_data_dependent_dim() for _ in self.shape))

    def to_spec(self, name: str) -> TensorSpec:
        shape = tuple(size if size >= 0 else None for size in self.shape_signature)
        return TensorSpec(name, shape, self.dtype, self.valid_quantization)

    def compute_element_count(self) -> int:
        """Return the element count of `shape`, which must be valid and within the memory limit."""
        if min(self.shape, default=0) < 0:
            raise ModelError(f"{self.name!r} cannot have the shape {list(self.shape)}")
        nonzero_product = math.prod(size or 1 for size in self.shape)
        limits.enforce("memory", nonzero_product * self.dtype.itemsize, "a tensor's size in bytes")
        return math.prod(self.shape)

    def read_value(self) -> Array:
        """Return a constant's elements, as a view of the file unless they are packed or sparse."""
        element_count = self.compute_element_count()
        if self.sparsity:
            values = self._read_elements(self.sparsity.value_count)
            return self.sparsity.densify(values, self.shape)
        return self._read_elements(element_count).reshape(self.shape)

    def _read_elements(self, count: int) -> Array:
        if self.type == "STRING":
            return self._read_strings(count)
        byte_count = (count + 1) // 2 if self.type == "INT4" else count * self.dtype.itemsize
        if self.data.size < byte_count:
            raise ModelError(
                f"the constant {self.name!r} needs {byte_count} bytes, but has {self.data.size}"
            )
        data = self.data[:byte_count]
        if self.type == "INT4":  # The low nibble comes first. The right shift extends the sign.
            return (np.stack([data << 4, data], -1).view(INT8) >> 4).ravel()[:count]
        return np.asarray(data != 0) if self.type == "BOOL" else data.view(self.dtype)

    def _read_strings(self, count: int) -> Array:
        """The buffer has an int32 count, then `count + 1` int32 offsets, and then the bytes."""
        header_size = (count + 2) * INT32.itemsize
        content = self.data.tobytes()
        if len(content) >= header_size:
            stored_count, *offsets = np.frombuffer(content, INT32, count + 2).tolist()
            bounds = [header_size, *offsets, len(content)]
            if stored_count == count and bounds == sorted(bounds):
                strings = (content[start:stop] for start, stop in itertools.pairwise(offsets))
                return np.fromiter(strings, object, count)
        raise ModelError(f"the buffer of the constant {self.name!r} does not hold {count} strings")
