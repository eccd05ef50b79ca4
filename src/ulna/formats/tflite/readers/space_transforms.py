"""Readers of the operators that move blocks of pixels to or from the channel or batch axis."""

from collections.abc import Mapping
from typing import Final

import tflite

from ulna.errors import ShapeError
from ulna.formats.tflite.context import NodeContext, Reader
from ulna.formats.tflite.readers.movement import get_paddings
from ulna.ir.nodes import Constant, Node
from ulna.ops import decompositions
from ulna.ops.movement import Pad, Slice


def read_depth_to_space(context: NodeContext) -> Node:
    block_size = context.get_options(tflite.DepthToSpaceOptions).BlockSize()
    return decompositions.depth_to_space(context.get_operand(0), block_size)


def read_space_to_depth(context: NodeContext) -> Node:
    block_size = context.get_options(tflite.SpaceToDepthOptions).BlockSize()
    return decompositions.space_to_depth(context.get_operand(0), block_size)


def read_space_to_batch_nd(context: NodeContext) -> Node:
    x = context.get_operand(0)
    block_shape = _get_block_shape(context)
    spatial_pads = get_paddings(context, 2, axis_count=len(block_shape))
    trailing_pads = [(0, 0)] * (x.rank - 1 - len(block_shape))
    pad = Pad(((0, 0), *spatial_pads, *trailing_pads))
    return decompositions.space_to_batch(
        pad(x, Constant(context.output.quantized_zero)), block_shape
    )


def read_batch_to_space_nd(context: NodeContext) -> Node:
    block_shape = _get_block_shape(context)
    x = decompositions.batch_to_space(context.get_operand(0), block_shape)
    crops = get_paddings(context, 2, axis_count=len(block_shape))
    for axis, (before, after) in enumerate(crops, start=1):
        x = Slice(axis, before, x.shape[axis] - before - after)(x)
    return x


def _get_block_shape(context: NodeContext) -> list[int]:
    x = context.get_operand(0)
    block_shape = context.get_integers(1)
    if len(block_shape) >= x.rank or min(block_shape, default=0) < 1:
        raise ShapeError(
            f"block_shape is {block_shape}, but must have 1 to {x.rank - 1} positive sizes"
            f" for the input {x.type}"
        )
    return block_shape


READERS: Final[Mapping[str, Reader]] = {
    "BATCH_TO_SPACE_ND": read_batch_to_space_nd,
    "DEPTH_TO_SPACE": read_depth_to_space,
    "SPACE_TO_BATCH_ND": read_space_to_batch_nd,
    "SPACE_TO_DEPTH": read_space_to_depth,
}
