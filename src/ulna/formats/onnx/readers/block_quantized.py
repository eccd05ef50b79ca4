"""ONNX Runtime's ops on block-quantized weights."""

from typing import Final

import numpy as np

from ulna.errors import ModelError, ShapeError, UnsupportedError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.elementwise import add_optional
from ulna.formats.onnx.readers.quantization import decode_blocks, dequantize_blocks
from ulna.ir.dims import ceil_div
from ulna.ir.guards import specialize_dim
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT64, UINT8
from ulna.ops import build
from ulna.ops.block_quantization import (
    BITS_PER_BYTE,
    BlockDequantize,
    BlockFormat,
    build_block_dense,
    unpack_codes,
)
from ulna.ops.elementwise import And, Compare, Mul, Sub, Where
from ulna.ops.indexing import Gather
from ulna.ops.linear import Dense
from ulna.ops.movement import Broadcast, Pad

_INT8_ACCURACY_LEVEL: Final = 4


def _read_format(context: NodeContext, block_size: int) -> BlockFormat:
    bits = context.get_int("bits", 4)
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"{context.op_type} with bits={bits}")
    if block_size < 1 or block_size * bits % BITS_PER_BYTE:
        raise ModelError(f"block_size={block_size} with bits={bits} does not fill whole bytes")
    return BlockFormat(bits, block_size)


def _read_zero_points(context: NodeContext, scales: Node, bits: int) -> Node:
    """Return input 3 in float32 with the shape of `scales`, or else the middle of the range."""
    zero_points = context.get_optional_input(3)
    if zero_points is None:
        return Constant(1 << (bits - 1), FLOAT32)
    if zero_points.dtype != UINT8:
        return build.reshape(build.cast(zero_points, FLOAT32), *scales.shape)
    *row_shape, block_count = scales.shape
    rows = build.reshape(zero_points, *row_shape, ceil_div(block_count * bits, BITS_PER_BYTE))
    return build.slice_axis(unpack_codes(rows, bits), -1, 0, block_count)


def read_matmul_nbits(context: NodeContext) -> Node:
    if context.get_int("weight_prepacked", 0):
        raise UnsupportedError("MatMulNBits with weights that are prepacked for CUDA")
    block_format = _read_format(context, context.get_int("block_size"))
    k_size = context.get_int("K")
    n_size = context.get_int("N")
    quantizes_activations = context.get_int("accuracy_level", 0) == _INT8_ACCURACY_LEVEL
    x = context.get_input(0)
    bias = context.get_optional_input(5)
    if 0 in context.get_input(1).shape:  # Empty weights denote an omitted projection.
        zeros = Broadcast((*x.shape[:-1], n_size))(build.make_constant_like(x, 0))
        return add_optional(zeros, bias)

    block_count = ceil_div(k_size, block_format.block_size)
    data = build.reshape(context.get_input(1), n_size, block_count, block_format.block_bytes)
    scales = build.reshape(context.get_input(2), n_size, block_count)
    zero_points = _read_zero_points(context, scales, block_format.bits)
    weights = BlockDequantize(block_format, k_size)(data, scales, zero_points)
    if _has_reordered_groups(context, k_size, block_format.block_size):
        weights = _dequantize_groups(weights, context.get_input(4), block_format.bits)
        return add_optional(Dense()(x, weights, build.make_zeros(x, n_size)), bias)
    product = build_block_dense(x, weights, quantizes_activations=quantizes_activations)
    return add_optional(product, bias)


def _has_reordered_groups(context: NodeContext, k_size: int, block_size: int) -> bool:
    """Return whether `g_idx` assigns any input feature to another block than its own."""
    if not context.has_input(4):
        return False
    group_indices = context.get_constant(context.get_input(4))
    if group_indices is None:
        return True
    return not np.array_equal(group_indices.ravel()[:k_size], np.arange(k_size) // block_size)


def _dequantize_groups(weights: Node, group_indices: Node, bits: int) -> Node:
    """Expand `weights` with the scale and zero point of block `group_indices[k]` in column `k`."""
    data, scales, zero_points = weights.inputs
    n_size, k_size = weights.shape
    codes = build.slice_axis(unpack_codes(build.reshape(data, n_size, -1), bits), 1, 0, k_size)
    group_indices = build.slice_axis(build.reshape(group_indices, -1), 0, 0, k_size)
    select_groups = Gather(1, allow_negative=False)
    if zero_points.rank:
        zero_points = select_groups(zero_points, group_indices)
    return Mul()(Sub()(codes, zero_points), select_groups(scales, group_indices))


def read_gather_block_quantized(context: NodeContext) -> Node:
    """Unlike in `Gather`, an index that is out of range selects zeros."""
    table = _read_table(context)
    axis = build.normalize_axis(table.rank, context.get_int("gather_axis", 0))
    indices = build.cast(context.get_input(1), INT64)
    is_valid = And()(
        Compare("<")(indices, build.make_dim_value(table.shape[axis])),
        Compare(">=")(indices, build.make_dim_value(-table.shape[axis])),
    )
    rows = Gather(axis)(table, Where()(is_valid, indices, Constant(0, INT64)))
    is_valid_row = build.reshape(is_valid, *indices.shape, *[1] * (table.rank - 1 - axis))
    return Where()(is_valid_row, rows, build.make_constant_like(rows, 0))


def _read_table(context: NodeContext) -> Node:
    """Return the dequantized input `data` of a `GatherBlockQuantized`."""
    data = context.get_input(0)
    scales = context.get_input(2)
    axis = build.normalize_axis(data.rank, context.get_int("quantize_axis", 1))
    block_size = context.get_int("block_size", 128)
    if context.get_stored_dtype(0) != UINT8:
        context.ignore_attributes("bits")
        zero_points = context.get_optional_input(3) or build.make_constant_like(data, 0)
        block_size = block_size or specialize_dim(data.shape[axis])
        return dequantize_blocks(context, scales, zero_points, axis, block_size)

    block_format = _read_format(context, block_size)
    if scales.rank != data.rank:
        raise ShapeError(f"the scales {scales.type} must have the rank of the data {data.type}")
    zero_points = _read_zero_points(context, scales, block_format.bits)
    row_bytes = data.shape[-1]
    if axis < data.rank - 1 or not isinstance(row_bytes, int):
        codes = unpack_codes(data, block_format.bits)
        return decode_blocks(codes, scales, zero_points, axis, block_size)
    if padding := -row_bytes % block_format.block_bytes:
        pads = (*[(0, 0)] * axis, (0, padding))
        data = Pad(pads)(data, build.make_constant_like(data, 0))
    blocks = build.reshape(data, *scales.shape, block_format.block_bytes)
    column_count = row_bytes * BITS_PER_BYTE // block_format.bits
    return BlockDequantize(block_format, column_count)(blocks, scales, zero_points)


READERS: Final[ReaderTable] = {
    "com.microsoft::GatherBlockQuantized": read_gather_block_quantized,
    "com.microsoft::MatMulNBits": read_matmul_nbits,
}
