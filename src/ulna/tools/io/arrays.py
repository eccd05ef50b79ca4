"""Reads and writes .npy and .npz files, and converts arrays to and from a tensor's dtype."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Final

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import FLOAT32, Array, TensorSpec, TensorType

SUFFIXES: Final = frozenset({".npy", ".npz"})


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """Return the array in a .npy file, or the arrays in a .npz file by name."""
    try:
        with path.open("rb") as stream:
            content = np.load(stream)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
    except Exception as error:  # NumPy parses the header as Python, which can raise any error.
        raise InputError("the file is corrupt, or holds pickles instead of NumPy arrays") from error


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write one array if the suffix of `path` is .npy, and otherwise a .npz archive."""
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"only tensors can be saved, and {name!r} is not one")
    if path.suffix.lower() == ".npy":
        (array,) = arrays.values()
        with path.open("wb") as stream:
            np.save(stream, _convert_object_strings(array), allow_pickle=False)
        return
    # `np.savez` takes the names as keywords, so it cannot store an output named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, _convert_object_strings(array), allow_pickle=False)


def adapt_array(array: Array, spec: TensorSpec) -> Array:
    """Add a missing batch axis, and convert to `spec.dtype` if that preserves the values.

    Floats for a quantized input are quantized. Other mismatches are left to input validation.
    """
    if array.ndim + 1 == len(spec.shape) and not spec.opaque:
        array = array[None]
    if array.dtype.kind == "f" and (spec.dtype.kind == "f" or spec.quantization):
        return encode_input(array, spec)
    if array.dtype.kind in "iub" and spec.dtype.kind in "iub":
        converted = array.astype(spec.dtype)
        return converted if np.array_equal(converted, array) else array
    return array


def encode_input(values: Array, spec: TensorSpec) -> Array:
    """Convert real `values` to `spec.dtype`, with quantization, rounding and saturation."""
    if spec.dtype.kind not in "iu":
        return values.astype(spec.dtype, copy=False)
    if spec.quantization:
        scale, zero_point = spec.quantization.to_arrays(TensorType(values.shape, spec.dtype))
        values = np.rint(values / scale) + zero_point
    bounds = np.iinfo(spec.dtype)
    return np.asarray(np.rint(values).clip(bounds.min, bounds.max), spec.dtype)


def decode_output(array: Array, spec: TensorSpec) -> Array:
    """Dequantize `array` if `spec` is quantized."""
    if not spec.quantization:
        return array
    scale, zero_point = spec.quantization.to_arrays(TensorType(array.shape, array.dtype))
    return np.asarray((array.astype(FLOAT32) - zero_point) * scale)


def _convert_object_strings(array: Array) -> Array:
    """Convert a string tensor from the object dtype, which NumPy can save only as a pickle."""
    return array.astype(str) if array.dtype.hasobject else array
