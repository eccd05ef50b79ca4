"""Tensors of byte strings, which are object arrays of `bytes`. TFLite's strings have this form."""

from dataclasses import dataclass

import numpy as np

from ulna.errors import InputError
from ulna.ir.nodes import Op
from ulna.ir.types import Array, TensorType


@dataclass(frozen=True)
class EncodeStrings(Op):
    """Encode each `str` element as UTF-8, so that it compares equal to a model's constants."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return encode_strings(x)


def encode_strings(strings: Array) -> Array:
    """Return an object array of `bytes`, for an array whose elements are `str` or `bytes`."""
    elements = map(_encode_string, strings.ravel().tolist())
    return np.fromiter(elements, object, strings.size).reshape(strings.shape)


def _encode_string(element: object) -> bytes:
    if isinstance(element, bytes):
        return bytes(element)
    if not isinstance(element, str):
        raise InputError(f"a string tensor holds str or bytes, not {type(element).__name__}")
    try:
        return element.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a string cannot be encoded as UTF-8: {error}") from error
