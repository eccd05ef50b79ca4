"""How a quantized model records its equalized tensors, so that they can be compared later.

The tensor `NAME_equalized` is the float model's `NAME` times a factor for each channel. If the
factors are folded into weights, the `doc_string` of the tensor's QuantizeLinear holds them.
"""

import base64
import re
from typing import Final

import numpy as np

from ulna.ir.types import Array

EQUALIZED_SUFFIX: Final = "_equalized"
_PATTERN: Final = re.compile(r"factors along axis (-[1-9]), as base64 float32: ([\w+/=]+)")


def expand_channels(values: Array, channel_axis: int) -> Array:
    """Return float32 `values` in a shape that broadcasts along the negative `channel_axis`."""
    return values.astype(np.float32).reshape((-1,) + (1,) * (-1 - channel_axis))


def encode_factors(factors: Array, channel_axis: int) -> str:
    text = base64.b64encode(factors.astype("<f4").tobytes()).decode()
    return f"factors along axis {channel_axis}, as base64 float32: {text}"


def decode_factors(doc_string: str) -> Array | None:
    match = _PATTERN.fullmatch(doc_string)
    if match is None:
        return None
    return expand_channels(np.frombuffer(base64.b64decode(match[2]), "<f4"), int(match[1]))
