"""Readers of the operators that write elements at computed indices."""

from collections.abc import Mapping, Sequence
from typing import Final, Literal

import numpy as np
import tflite

from ulna.errors import ShapeError
from ulna.formats.tflite.context import NodeContext, Reader
from ulna.formats.tflite.readers.indexing import validate_coordinates
from ulna.ir.dims import Dim, minimum
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Node
from ulna.ops import build, decompositions
from ulna.ops.elementwise import And, Compare, Max, Min, Sub, Where
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast, Slice
from ulna.ops.scatter import ScatterND

type SegmentReduction = Literal["add", "mul", "max", "min"]


def read_one_hot(context: NodeContext) -> Node:
    axis = context.get_options(tflite.OneHotOptions).Axis()
    (depth,) = context.get_dims(1, count=1)
    on_value = context.get_operand(2)
    off_value = context.get_operand(3)
    return decompositions.one_hot(context.get_indices(0), depth, on_value, off_value, axis)


def read_scatter_nd(context: NodeContext) -> Node:
    updates = context.get_operand(1)
    zeros = _fill_tensor(context.get_dims(2), build.make_constant_like(updates, 0))
    coordinates = validate_coordinates(context.get_operand(0), zeros.shape)
    return ScatterND("add")(zeros, coordinates, updates)


def read_sparse_to_dense(context: NodeContext) -> Node:
    defaults = _fill_tensor(context.get_dims(1), context.get_operand(3))
    indices = context.get_operand(0)
    if indices.rank != 2:
        indices = build.reshape(indices, -1, 1)
    coordinates = validate_coordinates(indices, defaults.shape)
    values = Broadcast(coordinates.shape[:1])(context.get_operand(2))
    return ScatterND()(defaults, coordinates, values)


def read_segment_sum(context: NodeContext) -> Node:
    segment_count = int(context.get_constant(1).max(initial=-1)) + 1
    return _reduce_segments(context, "add", segment_count)


def make_unsorted_segment_reader(reduction: SegmentReduction) -> Reader:
    def read_unsorted_segment(context: NodeContext) -> Node:
        (segment_count,) = context.get_dims(2, count=1)
        return _reduce_segments(context, reduction, segment_count)

    return read_unsorted_segment


def read_dynamic_update_slice(context: NodeContext) -> Node:
    """Overwrite a slice, whose start indices are clamped so that the update is within bounds."""
    x = context.get_operand(0)
    update = context.get_operand(1, rank=x.rank)
    starts = context.get_indices(2, rank=1)
    message = f"start_indices is {starts.type}, but must have one index for each axis of {x.type}"
    require_equal(starts.shape[0], x.rank, message)
    zero = build.make_constant_like(starts, 0)
    mask = None
    for axis, (size, update_size) in enumerate(zip(x.shape, update.shape, strict=True)):
        require_at_least(size, update_size, f"the update {update.type} does not fit into {x.type}")
        if update_size == 0:
            return x
        if update_size == size:
            continue
        start = _clamp_indices(Slice(0, axis, 1)(starts), zero, size - update_size)
        offsets = Sub()(Iota(size)(), start)
        update_indices = _clamp_indices(offsets, zero, update_size - 1)
        if update_size != 1:  # An axis of size 1 broadcasts.
            update = Gather(axis)(update, update_indices)
        axis_mask = build.unsqueeze(Compare("==")(offsets, update_indices), range(1, x.rank - axis))
        mask = And()(mask, axis_mask) if mask else axis_mask
    return Where()(mask, update, x) if mask else update


def read_matrix_diag(context: NodeContext) -> Node:
    diagonal = context.get_operand(0)
    size = diagonal.shape[build.normalize_axis(diagonal.rank, -1)]
    mask = _make_diagonal_mask(size, size)
    return Where()(mask, build.unsqueeze(diagonal, [-1]), build.make_constant_like(diagonal, 0))


def read_matrix_set_diag(context: NodeContext) -> Node:
    x = context.get_operand(0)
    row_count = x.shape[build.normalize_axis(x.rank, -2)]
    column_count = x.shape[-1]
    diagonal_size = minimum(row_count, column_count)
    diagonal = build.reshape(context.get_operand(1), *x.shape[:-2], diagonal_size)
    diagonal_indices = Min()(Iota(column_count)(), build.make_dim_value(diagonal_size - 1))
    column_values = Gather(x.rank - 2)(diagonal, diagonal_indices)
    mask = _make_diagonal_mask(row_count, column_count)
    return Where()(mask, build.unsqueeze(column_values, [-2]), x)


def _reduce_segments(context: NodeContext, reduction: SegmentReduction, segment_count: Dim) -> Node:
    """An element with a negative segment id goes to an extra last segment, which is discarded."""
    x = context.get_operand(0)
    segment_ids = context.get_operand(1)
    if x.dtype.kind not in "iuf":
        raise ShapeError(f"input 0 must be integers or floats, but is {x.type}")
    dtype_range = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    identity = {"add": 0, "mul": 1, "max": dtype_range.min, "min": dtype_range.max}[reduction]
    shape = [segment_count + 1, *x.shape[segment_ids.rank :]]
    accumulators = _fill_tensor(shape, build.make_constant_like(x, identity))
    row_indices = Max()(segment_ids, build.make_constant_like(segment_ids, -1))
    reduced = ScatterND(reduction)(accumulators, build.unsqueeze(row_indices, [-1]), x)
    return Slice(0, 0, segment_count)(reduced)


def _clamp_indices(indices: Node, min_index: Node, max_index: Dim) -> Node:
    return Max()(Min()(indices, build.make_dim_value(max_index)), min_index)


def _fill_tensor(shape: Sequence[Dim], value: Node) -> Node:
    return Broadcast(tuple(shape))(build.reshape(value))


def _make_diagonal_mask(row_count: Dim, column_count: Dim) -> Node:
    shape = (row_count, column_count)
    return Compare("==")(build.make_axis_indices(shape, 0), build.make_axis_indices(shape, 1))


READERS: Final[Mapping[str, Reader]] = {
    "DYNAMIC_UPDATE_SLICE": read_dynamic_update_slice,
    "MATRIX_DIAG": read_matrix_diag,
    "MATRIX_SET_DIAG": read_matrix_set_diag,
    "ONE_HOT": read_one_hot,
    "SCATTER_ND": read_scatter_nd,
    "SEGMENT_SUM": read_segment_sum,
    "SPARSE_TO_DENSE": read_sparse_to_dense,
    "UNSORTED_SEGMENT_MAX": make_unsorted_segment_reader("max"),
    "UNSORTED_SEGMENT_MIN": make_unsorted_segment_reader("min"),
    "UNSORTED_SEGMENT_PROD": make_unsorted_segment_reader("mul"),
    "UNSORTED_SEGMENT_SUM": make_unsorted_segment_reader("add"),
}
