"""Readers of the operators that select elements by index or by value."""

from collections.abc import Mapping
from typing import Final

import numpy as np
import tflite

from ulna.errors import ShapeError
from ulna.formats.tflite.context import NodeContext, Reader
from ulna.ir.dims import Shape
from ulna.ir.guards import specialize_dim
from ulna.ir.nodes import Constant, Node, unpack_tuple
from ulna.ir.types import FLOAT32
from ulna.ops import build, decompositions
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concat
from ulna.ops.quantization import Dequantize
from ulna.ops.selection import NonZero, TopK


def gather(x: Node, indices: Node, axis: int = 0) -> Node:
    """Gather along `axis`. As in LiteRT, a negative index is an error."""
    return Gather(axis, allow_negative=False)(x, indices)


def validate_coordinates(coordinates: Node, shape: Shape) -> Node:
    """Return `coordinates`, after a run-time check that each row lies inside `shape`."""
    column_count = specialize_dim(coordinates.shape[-1]) if coordinates.rank else 0
    if not 0 < column_count <= len(shape):
        raise ShapeError(
            f"the indices {coordinates.type} cannot index a tensor of shape {list(shape)}:"
            f" their last dimension must be between 1 and {len(shape)}"
        )
    columns = build.split(coordinates, -1, [1] * column_count)
    validated_columns = [
        gather(Iota(dim)(), column)
        for column, dim in zip(columns, shape[:column_count], strict=True)
    ]
    return Concat(coordinates.rank - 1)(*validated_columns)


def read_gather_nd(context: NodeContext) -> Node:
    x = context.get_operand(0)
    return build.gather_nd(x, validate_coordinates(context.get_operand(1), x.shape))


def read_gather(context: NodeContext) -> Node:
    options = context.get_options(tflite.GatherOptions)
    x = context.get_operand(0)
    indices = context.get_operand(1)
    axis = build.normalize_axis(x.rank, options.Axis())
    batch_rank = options.BatchDims()
    if batch_rank < 0:
        batch_rank += indices.rank
    if not 0 <= batch_rank <= min(axis, indices.rank):
        raise ShapeError(
            f"batch_dims is {batch_rank}, but must be between 0 and {min(axis, indices.rank)}"
            f" for axis={axis} and the indices {indices.type}"
        )
    if batch_rank == 0:
        return gather(x, indices, axis)

    coordinates = validate_coordinates(build.unsqueeze(indices, [-1]), x.shape[axis:])
    gathered = build.gather_nd(build.move_axis(x, axis, batch_rank), coordinates, batch_rank)
    # The outer axes of `x`, between the batch axes and `axis`, now follow the axes of the indices.
    index_axes = range(batch_rank, indices.rank)
    outer_axes = range(indices.rank, indices.rank + axis - batch_rank)
    inner_axes = range(outer_axes.stop, gathered.rank)
    return build.transpose(gathered, *range(batch_rank), *outer_axes, *index_axes, *inner_axes)


def read_embedding_lookup(context: NodeContext) -> Node:
    """Only the selected rows of a quantized table are dequantized, each with its row's scale."""
    row_indices = context.get_operand(0)
    table = context.get_operand(1)
    if table.dtype == context.output.dtype:
        return gather(table, row_indices)
    if table.dtype.kind == "f":
        return build.cast(gather(table, row_indices), FLOAT32)
    dequantize_operands = [
        gather(operand, row_indices) if operand.rank == table.rank else operand
        for operand in context.get_weights(1, rank=table.rank).inputs
    ]
    return Dequantize()(*dequantize_operands)


def read_reverse_sequence(context: NodeContext) -> Node:
    options = context.get_options(tflite.ReverseSequenceOptions)
    x = context.get_operand(0)
    sequence_axis = build.normalize_axis(x.rank, options.SeqDim())
    batch_axis = build.normalize_axis(x.rank, options.BatchDim())
    other_axes = [axis for axis in range(x.rank) if axis not in (sequence_axis, batch_axis)]
    permutation = [sequence_axis, batch_axis, *other_axes]
    result = decompositions.reverse_sequences(
        build.transpose(x, *permutation), context.get_indices(1)
    )
    return build.transpose(result, *map(permutation.index, range(x.rank)))


def read_topk_v2(context: NodeContext) -> list[Node]:
    x = context.get_operand(0)
    (k,) = context.get_dims(1, count=1)
    values, indices = unpack_tuple(TopK(x.rank - 1, k)(x))
    return [values, build.cast(indices, context.operator.outputs[1].dtype)]


def read_where(context: NodeContext) -> Node:
    """Return one row of coordinates for each nonzero element."""
    return build.transpose(NonZero()(context.get_operand(0)), 1, 0)


def read_unique(context: NodeContext) -> list[Node]:
    """Return the distinct values in order of first occurrence, and each element's index in them."""
    sorted_values, first_indices, inverse_indices = np.unique(
        context.get_constant(0), return_index=True, return_inverse=True
    )
    order = first_indices.argsort()
    index_dtype = context.operator.outputs[1].dtype
    return [Constant(sorted_values[order]), Constant(order.argsort()[inverse_indices], index_dtype)]


READERS: Final[Mapping[str, Reader]] = {
    "EMBEDDING_LOOKUP": read_embedding_lookup,
    "GATHER": read_gather,
    "GATHER_ND": read_gather_nd,
    "REVERSE_SEQUENCE": read_reverse_sequence,
    "TOPK_V2": read_topk_v2,
    "UNIQUE": read_unique,
    "WHERE": read_where,
}
