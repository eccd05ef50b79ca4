"""Gather, scatter and selection ops."""

import math
from typing import Final

import numpy as np

from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.ir.dims import Dim, is_static, require_static
from ulna.ir.nodes import Constant, Node, unpack_tuple
from ulna.ir.types import FLOAT32
from ulna.ops import build, decompositions
from ulna.ops.elementwise import Add, Mul, Sub
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast, Concat
from ulna.ops.scatter import Reduction, ScatterND, TensorScatter
from ulna.ops.selection import NonMaxSuppression, NonZero, TopK
from ulna.ops.subsets import Compress, Unique


def read_gather(context: NodeContext) -> Node:
    x, indices = context.operands
    return Gather(context.get_axis(x.rank, 0))(x, indices)


def read_gather_elements(context: NodeContext) -> Node:
    x, indices = context.operands
    return build.gather_elements(x, indices, context.get_int("axis", 0))


def read_gather_nd(context: NodeContext) -> Node:
    x, indices = context.operands
    return build.gather_nd(x, indices, context.get_int("batch_dims", 0))


def _make_scatter_op(context: NodeContext) -> ScatterND:
    return ScatterND(context.get_choice("reduction", "none", get_literal_choices(Reduction)))


def read_scatter_nd(context: NodeContext) -> Node:
    """A slice assignment has constant indices, and becomes a `Gather`, which has a kernel."""
    x, indices, updates = context.operands
    scatter = _make_scatter_op(context)
    scattered = scatter(x, indices, updates)  # Also validates the shapes.
    index_values = context.get_constant(indices)
    if index_values is None or scatter.reduction != "none":
        return scattered
    indexed_rank = index_values.shape[-1]
    if not is_static(x.shape[:indexed_rank]):
        return scattered

    indexed_shape = require_static(x.shape[:indexed_rank])
    slice_shape = x.shape[indexed_rank:]
    slice_count = math.prod(indexed_shape)
    update_count = math.prod(index_values.shape[:-1])
    slices = Concat(0)(
        build.reshape(x, slice_count, *slice_shape),
        build.reshape(updates, update_count, *slice_shape),
    )
    source_indices = scatter.evaluate(
        np.arange(slice_count).reshape(indexed_shape),
        index_values,
        np.arange(slice_count, slice_count + update_count).reshape(index_values.shape[:-1]),
    )
    return Gather(0)(slices, Constant(source_indices))


def read_scatter_elements(context: NodeContext) -> Node:
    x, indices, updates = context.operands
    coordinates = build.make_element_coordinates(x, indices, context.get_int("axis", 0))
    columns = [
        build.unsqueeze(Broadcast(indices.shape)(coordinate), [-1]) for coordinate in coordinates
    ]
    return _make_scatter_op(context)(x, Concat(x.rank)(*columns), updates)


def read_reverse_sequence(context: NodeContext) -> Node:
    x, lengths = context.operands
    time_axis = context.get_int("time_axis", 0)
    batch_axis = context.get_int("batch_axis", 1)
    permutation = time_axis, batch_axis, *range(2, x.rank)
    y = decompositions.reverse_sequences(build.transpose(x, *permutation), lengths)
    return build.transpose(y, *permutation)


def read_top_k(context: NodeContext) -> list[Node]:
    x = context.get_input(0)
    selects_largest = context.get_bool("largest", default=True)
    axis = context.get_axis(x.rank, -1)
    context.ignore_attributes("sorted")
    context.expected_shape = [*x.shape[:axis], None, *x.shape[axis + 1 :]]
    counts: list[Dim] = context.get_dims(1) if context.has_input(1) else [context.get_int("k")]
    (count,) = counts
    return unpack_tuple(TopK(axis, count, selects_largest)(x))


def read_non_zero(context: NodeContext) -> Node:
    mask = context.get_input(0)
    indices = context.import_context.non_zero_by_mask.setdefault(mask, NonZero()(mask))
    value = context.get_constant(indices)
    return indices if value is None else Constant(value)


def read_non_max_suppression(context: NodeContext) -> Node:
    boxes = context.get_input(0)
    if context.get_bool("center_point_box"):
        centers, extents = build.split(boxes, -1, [2, 2])
        half_extents = Mul()(extents, build.make_constant_like(extents, 0.5))
        boxes = Concat(boxes.rank - 1)(Sub()(centers, half_extents), Add()(centers, half_extents))

    def get_parameter(index: int, default: Node) -> Node:
        return context.get_scalar_input(index) if context.has_input(index) else default

    scores = context.get_input(1)
    max_boxes_per_class = get_parameter(2, Constant(0))
    iou_threshold = get_parameter(3, Constant(0, FLOAT32))
    score_threshold = get_parameter(4, Constant(-math.inf, FLOAT32))
    return NonMaxSuppression()(boxes, scores, max_boxes_per_class, iou_threshold, score_threshold)


def read_tensor_scatter(context: NodeContext) -> Node:
    cache = context.get_input(0)
    is_circular = context.get_choice("mode", "linear", {"linear": False, "circular": True})
    write_indices = context.get_optional_input(2) or Broadcast(cache.shape[:1])(Constant(0))
    op = TensorScatter(context.get_axis(cache.rank, -2), is_circular)
    return op(cache, context.get_input(1), write_indices)


def _get_operand_and_axis(context: NodeContext) -> tuple[Node, int]:
    """Without the attribute `axis`, the operand is flattened."""
    x = context.get_input(0)
    if context.has_attribute("axis"):
        return x, context.get_axis(x.rank)
    return build.reshape(x, x.type.size), 0


def read_compress(context: NodeContext) -> list[Node]:
    x, axis = _get_operand_and_axis(context)
    return context.fold_results(Compress(axis)(x, context.get_input(1)))


def read_unique(context: NodeContext) -> list[Node]:
    x, axis = _get_operand_and_axis(context)
    return context.fold_results(Unique(axis, context.get_bool("sorted", default=True))(x))


READERS: Final[ReaderTable] = {
    "Compress": read_compress,
    "Gather": read_gather,
    "GatherElements": read_gather_elements,
    "GatherND": read_gather_nd,
    "NonMaxSuppression": read_non_max_suppression,
    "NonZero": read_non_zero,
    "ReverseSequence": read_reverse_sequence,
    "Scatter": read_scatter_elements,
    "ScatterElements": read_scatter_elements,
    "ScatterND": read_scatter_nd,
    "TensorScatter": read_tensor_scatter,
    "TopK": read_top_k,
    "Unique": read_unique,
}
