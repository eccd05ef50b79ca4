"""The types of tensors, in the IR and in the public API."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ulna.errors import ModelError
from ulna.ir.dims import Dim, Shape, multiply_dims

type Array = NDArray[Any]
type DType = np.dtype[Any]

BOOL: Final[DType] = np.dtype(np.bool_)
INT8: Final[DType] = np.dtype(np.int8)
UINT8: Final[DType] = np.dtype(np.uint8)
INT16: Final[DType] = np.dtype(np.int16)
UINT16: Final[DType] = np.dtype(np.uint16)
INT32: Final[DType] = np.dtype(np.int32)
INT64: Final[DType] = np.dtype(np.int64)
FLOAT16: Final[DType] = np.dtype(np.float16)
FLOAT32: Final[DType] = np.dtype(np.float32)
FLOAT64: Final[DType] = np.dtype(np.float64)


@dataclass(frozen=True)
class TensorType:
    """A shape, whose dimensions may be dynamic, and an element type."""

    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return multiply_dims(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def with_shape(self, *shape: Dim) -> TensorType:
        return TensorType(shape, self.dtype)

    def with_axis(self, axis: int, size: Dim) -> TensorType:
        return self.with_shape(*self.shape[:axis], size, *self.shape[axis + 1 :])

    def with_dtype(self, dtype: DType) -> TensorType:
        return TensorType(self.shape, dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class TupleType(TensorType):
    """The type of a node with several results, which `TupleGetItem` nodes select from."""

    members: tuple[TensorType, ...] = ()

    @staticmethod
    def from_members(*members: TensorType) -> TupleType:
        return TupleType((), np.dtype(object), members)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.members))})"


@dataclass(frozen=True)
class OpaqueType(TensorType):
    """A tensor of unknown rank, or a non-tensor value. Only the reference backend accepts it."""

    def __str__(self) -> str:
        return "opaque"


@dataclass(frozen=True, init=False)
class Quantization:
    """`dequantized = (quantized - zero_point) * scale`, per tensor or per index along `axis`."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None

    def __init__(
        self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None
    ) -> None:
        with np.errstate(over="ignore"):
            scales = np.asarray(scale, np.float32).ravel()
        zero_points = np.asarray(zero_point).ravel()
        validate_scales(scales)
        if zero_points.size not in (1, scales.size) or not scales.size:
            raise ModelError(f"there are {scales.size} scales but {zero_points.size} zero points")
        if np.any(zero_points != np.rint(zero_points)):
            raise ModelError(f"a zero point must be an integer, not {zero_point!r}")
        zero_points = np.broadcast_to(zero_points, scales.shape).astype(np.int64)
        is_per_tensor = scales.size == 1
        if axis is None and not is_per_tensor:
            raise ModelError(f"{scales.size} scales require an axis, but axis is None")
        vars(self).update(
            scale=scales.item() if is_per_tensor else tuple(scales.tolist()),
            zero_point=zero_points.item() if is_per_tensor else tuple(zero_points.tolist()),
            axis=None if is_per_tensor else axis,
        )

    def to_arrays(self, tensor_type: TensorType) -> tuple[Array, Array]:
        """Return the scale and the zero point, shaped to broadcast against `tensor_type`."""
        scale = np.asarray(self.scale, np.float32)
        zero_point = np.asarray(self.zero_point)
        if tensor_type.dtype.kind not in "iu":
            raise ModelError(
                f"a quantized tensor must have an integer type, not {tensor_type.dtype}"
            )
        if np.any(zero_point.astype(tensor_type.dtype) != zero_point):
            raise ModelError(f"the zero point {self.zero_point} is outside {tensor_type.dtype}")
        if self.axis is None:
            return scale, zero_point.astype(tensor_type.dtype)
        if (
            not -tensor_type.rank <= self.axis < tensor_type.rank
            or tensor_type.shape[self.axis] != scale.size
        ):
            raise ModelError(f"{scale.size} scales do not fit axis {self.axis} of {tensor_type}")
        shape = (-1,) + (1,) * (tensor_type.rank - 1 - self.axis % tensor_type.rank)
        return scale.reshape(shape), zero_point.astype(tensor_type.dtype).reshape(shape)


def validate_scales(scales: Array) -> None:
    invalid_scales = scales[~(np.isfinite(scales) & (scales > 0))]
    if invalid_scales.size:
        raise ModelError(
            f"a quantization scale must be positive and finite, not {invalid_scales[0]}"
        )


@dataclass(frozen=True)
class TensorSpec:
    """A model's input or output. A dynamic dimension is its name, or `None` if unnamed."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: DType
    quantization: Quantization | None = None
    opaque: bool = False
    """Whether the rank is unknown, or the value is a sequence or an optional and not a tensor."""
