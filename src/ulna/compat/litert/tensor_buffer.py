"""LiteRT's `TensorBuffer`, in host memory."""

from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ulna.compat.errors import CompatRuntimeError, CompatValueError
from ulna.ir.types import FLOAT64, UINT8, Array, DType


class TensorBuffer:
    """The memory of one input or output of a `CompiledModel`, which is that of `array`.

    As in LiteRT, `read` and `write` copy bytes from the start of the buffer, without conversion.
    """

    def __init__(self, array: Array) -> None:
        _validate_dtype(array.dtype)
        self._array: Array | None = array

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> Self:
        """Return a buffer that shares the memory of `data_array`."""
        _validate_array(data_array)
        if not data_array.flags.c_contiguous:
            raise CompatValueError("data_array must be C-contiguous, so that it can be shared")
        return cls(data_array)

    @property
    def array(self) -> Array:
        if self._array is None:
            raise CompatValueError("the TensorBuffer has been destroyed")
        return self._array

    def write(self, data_array: Array) -> None:
        _validate_array(data_array)
        self.get_prefix(data_array.size, data_array.dtype)[:] = data_array.ravel()

    def read(self, num_elements: int, output_dtype: DTypeLike) -> Array:
        dtype = np.dtype(output_dtype)
        _validate_dtype(dtype)
        return self.get_prefix(num_elements, dtype).copy()

    def get_prefix(self, element_count: int, dtype: DType) -> Array:
        """Return a view of the start of the buffer, as `element_count` elements of `dtype`."""
        byte_count = element_count * dtype.itemsize
        if not 0 <= byte_count <= self.array.nbytes:
            raise CompatRuntimeError(
                f"{element_count} elements of {dtype} need {byte_count} bytes,"
                f" but the tensor buffer has {self.array.nbytes}"
            )
        return self.array.reshape(-1).view(UINT8)[:byte_count].view(dtype)

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self.array.dtype.name, "shape": list(self.array.shape)}

    def destroy(self) -> None:
        self._array = None


def _validate_array(data_array: Array) -> None:
    if not isinstance(data_array, np.ndarray):
        raise CompatValueError(f"data_array must be a NumPy array, not {type(data_array).__name__}")
    _validate_dtype(data_array.dtype)


def _validate_dtype(dtype: DType) -> None:
    """LiteRT rejects float64, NumPy's default, whose bytes would be misread as float32."""
    if dtype.kind not in "biuf" or dtype == FLOAT64 or not dtype.isnative:
        raise CompatValueError(f"a TensorBuffer does not support the dtype {dtype}")
