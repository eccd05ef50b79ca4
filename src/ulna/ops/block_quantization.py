"""Ops on block-quantized weights, which stay packed at 2, 4 or 8 bits per element.

The weights are three operands, whose leading axes are equal:

    data         uint8[..., blocks, block_size * bits / 8]   unsigned codes, low-order bits first
    scales       float32[..., blocks]
    zero_points  float32[..., blocks], or a scalar

An element is `(code - zero_point) * scale`.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.composite_op import CompositeOp
from ulna.ir.dims import Dim, is_static, require_static
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT32, UINT8, Array, TensorType
from ulna.ops import build
from ulna.ops.elementwise import And, Div, Function, Max, Mul, Sub
from ulna.ops.linear import Dense
from ulna.ops.movement import Pad
from ulna.ops.reduction import Reduce

BITS_PER_BYTE: Final = 8
MAX_ACTIVATION: Final = 127
"""The largest magnitude in a block of activations is quantized to this value."""
MIN_ACTIVATION_RANGE: Final = 1e-35
"""A lower bound on that magnitude, which keeps the scale and its reciprocal normal numbers."""


class BlockFormat(NamedTuple):
    """Each `block_size` consecutive codes of `bits` bits share a scale and a zero point."""

    bits: int
    block_size: int

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.bits // BITS_PER_BYTE


@dataclass(frozen=True)
class BlockDequantize(CompositeOp):
    """Expand block-quantized weights to float32, and keep `column_count` elements of each row."""

    format: BlockFormat
    column_count: int
    foldable = False  # Its consumer may take the packed operands. If not, the decomposition folds.

    def decompose(self, data: Node, scales: Node, zero_points: Node) -> Node:
        _validate_weights(self.format, data.type, scales.type, zero_points.type)
        codes = unpack_codes(data, self.format.bits)
        blocks = Mul()(Sub()(codes, _append_axis(zero_points)), _append_axis(scales))
        rows = build.reshape(blocks, *data.shape[:-2], data.shape[-2] * self.format.block_size)
        return build.slice_axis(rows, -1, 0, self.column_count)


@dataclass(frozen=True)
class BlockDense(CompositeOp):
    """Multiply the last axis of `x` by `[outputs, inputs]` block-quantized weights."""

    format: BlockFormat
    quantizes_activations: bool = False
    """Whether each block of `x` is first rounded to int8, with a scale of its own."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, data, scales, zero_points = operands
        _validate_weights(self.format, data, scales, zero_points)
        message = f"{x} cannot be multiplied by the quantized blocks {data}"
        if data.rank != 3 or not is_static(data.shape) or not x.rank or x.dtype != FLOAT32:
            raise ShapeError(message)
        require_equal(x.shape[-1], data.shape[1] * self.format.block_size, message)
        return x.with_axis(x.rank - 1, data.shape[0])

    def decompose(self, x: Node, data: Node, scales: Node, zero_points: Node) -> Node:
        (block_count,) = require_static(data.shape[1:2])
        dequantize = BlockDequantize(self.format, block_count * self.format.block_size)
        weights = dequantize.decompose(data, scales, zero_points)
        if self.quantizes_activations:
            blocks = build.reshape(x, *x.shape[:-1], block_count, self.format.block_size)
            x = build.reshape(_round_to_int8(blocks), *x.shape)
        return Dense()(x, weights, build.make_zeros(x, data.shape[0]))

    def count_macs(self, node: Node) -> Dim:
        return node.type.size * node.inputs[0].shape[-1]


def build_block_dense(x: Node, weights: Node, *, quantizes_activations: bool = False) -> Node:
    """Return `x @ weights.T` for a `BlockDequantize` node, as a product of rank 2 or 3."""
    op = weights.op
    assert isinstance(op, BlockDequantize)
    message = f"the input {x.type} does not fit weights with {op.column_count} input features"
    if not x.rank:
        raise ShapeError(message)
    require_equal(x.shape[-1], op.column_count, message)
    row_shape = x.shape[:-1] if x.rank == 3 else (x.type.with_axis(x.rank - 1, 1).size,)
    rows = build.reshape(x, *row_shape, op.column_count)
    if padding := -op.column_count % op.format.block_size:
        pads = (*[(0, 0)] * len(row_shape), (0, padding))
        rows = Pad(pads)(rows, build.make_constant_like(x, 0))
    product = BlockDense(op.format, quantizes_activations)(rows, *weights.inputs)
    return build.reshape(product, *x.shape[:-1], product.shape[-1])


def build_block_weights(
    codes: Array, scales: Array, zero_points: Array, block_format: BlockFormat
) -> Node:
    """Return the `BlockDequantize` of uint8 `codes`, which are blocked along their last axis."""
    *row_shape, column_count = codes.shape
    padding = -column_count % block_format.block_size
    padded_codes = np.pad(codes, [*[(0, 0)] * len(row_shape), (0, padding)])
    data = pack_codes(padded_codes, block_format.bits)
    return BlockDequantize(block_format, column_count)(
        Constant(data.reshape(*row_shape, -1, block_format.block_bytes)),
        Constant(scales, FLOAT32),
        Constant(zero_points, FLOAT32),
    )


def pack_codes(codes: Array, bits: int) -> Array:
    """Pack the last axis of the uint8 `codes` to `bits` bits each, low-order bits first."""
    codes_per_byte = BITS_PER_BYTE // bits
    data = codes[..., ::codes_per_byte].copy()
    for index in range(1, codes_per_byte):
        data |= codes[..., index::codes_per_byte] << (index * bits)
    return data


def unpack_codes(data: Node, bits: int) -> Node:
    """Expand the last axis of the uint8 `data` to its codes of `bits` bits, in float32."""
    if bits == BITS_PER_BYTE:
        return build.cast(data, FLOAT32)
    shifts = np.arange(0, BITS_PER_BYTE, bits)
    masks = Constant(((1 << bits) - 1) << shifts, INT32)
    fields = build.cast(And()(build.cast(_append_axis(data), INT32), masks), FLOAT32)
    codes = Mul()(fields, Constant(0.5**shifts, FLOAT32))
    return build.reshape(codes, *data.shape[:-1], data.shape[-1] * len(shifts))


def _append_axis(x: Node) -> Node:
    return build.reshape(x, *x.shape, 1)


def _round_to_int8(blocks: Node) -> Node:
    """Round the last axis of `blocks` to 255 levels, symmetric about zero."""
    magnitudes = Reduce("max", (blocks.rank - 1,))(Function("abs")(blocks))
    ranges = Max()(magnitudes, Constant(MIN_ACTIVATION_RANGE, FLOAT32))
    levels = Function("rint")(Mul()(blocks, Div()(Constant(MAX_ACTIVATION, FLOAT32), ranges)))
    return Mul()(levels, Mul()(ranges, Constant(1 / MAX_ACTIVATION, FLOAT32)))


def _validate_weights(
    block_format: BlockFormat, data: TensorType, scales: TensorType, zero_points: TensorType
) -> None:
    is_valid = (
        (data.dtype, scales.dtype, zero_points.dtype) == (UINT8, FLOAT32, FLOAT32)
        and scales.rank > 0
        and data.shape == (*scales.shape, block_format.block_bytes)
        and zero_points.shape in ((), scales.shape)
    )
    if not is_valid:
        raise ShapeError(
            f"the data {data}, scales {scales} and zero points {zero_points} do"
            f" not form blocks of {block_format.block_size} codes of {block_format.bits} bits"
        )
