"""`OrtValue`, and the NumPy views of the memory that programs pass by address or by DLPack."""

import ctypes
import math
from collections.abc import Sequence
from types import CapsuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ulna.compat.errors import CompatRuntimeError
from ulna.compat.onnxruntime.devices import OrtMemoryInfo, require_cpu_device
from ulna.compat.onnxruntime.model_info import format_tensor_type
from ulna.ir.types import Array, DType

type ElementType = DTypeLike | int
"""A NumPy dtype, or a value of ONNX's `TensorProto.DataType`."""


class OrtValue:
    """A tensor that shares the memory of `array`. It also implements the class in `capi`."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        require_cpu_device(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        require_cpu_device(memory_info.name if memory_info else device_type)
        return cls(np.zeros(shape, _convert_to_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Share the memory of `data`, which is a DLPack capsule or has a `__dlpack__` method."""
        is_capsule = isinstance(data, CapsuleType)
        return cls(_wrap_dlpack_capsule(data) if is_capsule else np.from_dlpack(data))

    def __dlpack__(self, **options: Any) -> CapsuleType:
        return self._array.__dlpack__(**options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    @property
    def _ortvalue(self) -> Self:
        """The object of the class in `capi`, on which programs call `to_dlpack`."""
        return self

    def numpy(self) -> Array:
        return self._array

    def update_inplace(self, data: Array | OrtValue) -> None:
        source = np.asarray(data)
        destination = self._array
        if (source.shape, source.dtype) != (destination.shape, destination.dtype):
            raise CompatRuntimeError(
                f"cannot copy {source.dtype}{list(source.shape)}"
                f" into an OrtValue of {destination.dtype}{list(destination.shape)}"
            )
        destination[...] = source

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return format_tensor_type(self._array.dtype)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype  # A warm start does not import `onnx`.

        return np_dtype_to_tensor_dtype(self._array.dtype)

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)


def wrap_address(element_type: ElementType, shape: Sequence[int], address: int) -> Array:
    """Return a view of the memory at `address`, which the caller must keep allocated."""
    dtype = _convert_to_dtype(element_type)
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count and not address:
        raise CompatRuntimeError(f"buffer_ptr is null, but the tensor has {byte_count} bytes")
    memory = (ctypes.c_char * byte_count).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _wrap_dlpack_capsule(capsule: CapsuleType) -> Array:
    """Return a writable view. NumPy's own is read-only, since such a capsule has no flags."""
    producer: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    array = np.from_dlpack(producer)
    is_read_only = False
    interface = array.__array_interface__ | {"data": (array.ctypes.data, is_read_only)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def _convert_to_dtype(element_type: ElementType) -> DType:
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    from ulna.formats.onnx.tensors import to_numpy_dtype

    return to_numpy_dtype(element_type)
