"""Blockwise quantization, whose scales and zero points are other tensors of the subgraph."""

from collections.abc import Sequence

import numpy as np

from ulna.errors import ModelError
from ulna.formats.tflite.flatbuffer import get_checked_item
from ulna.formats.tflite.tensor import Tensor
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32, UINT8, Array
from ulna.ops.block_quantization import BITS_PER_BYTE, BlockFormat, build_block_weights


def read_blockwise_weights(tensor: Tensor, tensors: Sequence[Tensor]) -> Node:
    """Return the float value of the constant `tensor`, one of a subgraph's `tensors`."""
    assert tensor.blockwise is not None
    scales_index, zero_points_index, block_size = tensor.blockwise
    bits = 4 if tensor.type == "INT4" else BITS_PER_BYTE
    is_valid = tensor.shape and block_size > 0 and block_size * bits % BITS_PER_BYTE == 0
    if not is_valid or 0 in tensor.shape or tensor.shape[-1] % block_size:
        raise ModelError(
            f"blocks of {block_size} do not divide {tensor.name!r} of shape {list(tensor.shape)}"
        )
    values = tensor.read_value()
    parameter_shape = *tensor.shape[:-1], tensor.shape[-1] // block_size

    def read_parameter(index: int) -> Array:
        parameter = get_checked_item(tensors, index, "tensor").read_value()
        if parameter.size != values.size // block_size or parameter.dtype.kind not in "fiu":
            raise ModelError(
                f"{tensor.name!r} needs real quantization parameters of shape"
                f" {list(parameter_shape)}, not {parameter.dtype}{list(parameter.shape)}"
            )
        return parameter.reshape(parameter_shape).astype(FLOAT32)

    offset = 1 << (bits - 1)  # Adding it makes the codes unsigned.
    zero_points = np.zeros(()) if zero_points_index < 0 else read_parameter(zero_points_index)
    return build_block_weights(
        values.view(UINT8) + offset,
        read_parameter(scales_index),
        zero_points + offset,
        BlockFormat(bits, block_size),
    )
