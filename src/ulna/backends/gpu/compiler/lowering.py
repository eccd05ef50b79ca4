"""Rewrites the ops that the GPU backend accepts into those that it has kernels for."""

from typing import Final

import numpy as np

from ulna.backends.common import lowering, normalization
from ulna.backends.common.transposed_conv import lower_transposed_conv
from ulna.codegen.wgsl.values import LANE_COUNT
from ulna.ir.dims import multiply_dims, require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import Rule, UseCounts
from ulna.ir.types import FLOAT32, INT32, INT64
from ulna.ops import build
from ulna.ops.elementwise import Add, Cast, Compare, Where
from ulna.ops.folding import ConstantFolder
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, Dense, MatMul, is_depthwise, select_accumulator_dtype
from ulna.ops.reduction import ArgExtreme, Reduce, get_highest_value

_MAX_MULTI_AXIS_REDUCTION_ELEMENTS: Final = 4096
_MAX_NORMALIZED_WIDTH: Final = 1 << 16


def pad_conv_groups_to_vec4(node: Node, uses: UseCounts) -> Node | None:
    """Repeat each group's last filter up to a multiple of four, and drop the extra channels."""
    match node:
        case Node(Conv(groups=group_count), [x, Constant() as weights, Constant() as bias]):
            if group_count == 1 or is_depthwise(node):
                return None
        case _:
            return None
    (filters_per_group,) = require_static([node.shape[-1] // group_count])
    padding = -filters_per_group % LANE_COUNT
    if padding == 0:
        return None
    filter_indices = np.arange(group_count * filters_per_group).reshape(group_count, -1)
    padded_indices = np.pad(filter_indices, ((0, 0), (0, padding)), "edge")
    padded_operands = [
        Constant(
            ConstantFolder().fold_to_array(Gather(0)(operand, Constant(padded_indices.ravel())))
        )
        for operand in (weights, bias)
    ]
    channel_indices = np.arange(padded_indices.size).reshape(padded_indices.shape)
    kept_channels = Constant(channel_indices[:, :filters_per_group].ravel())
    return Gather(node.rank - 1)(node.op(x, *padded_operands), kept_channels)


def fuse_short_normalization(node: Node, uses: UseCounts) -> Node | None:
    """Fuse a normalization if its rows are short enough for one workgroup each."""
    fused = normalization.fuse_normalization(node, uses)
    fused = fused or normalization.fuse_distributed_normalization(node, uses)
    if fused is None:
        return None
    normalized = fused
    while not isinstance(normalized.op, normalization.Normalize):
        normalized = normalized.inputs[0]
    width = normalized.shape[-1]
    return fused if isinstance(width, int) and width <= _MAX_NORMALIZED_WIDTH else None


def split_off_int64_bias(node: Node, uses: UseCounts) -> Node | None:
    """Accumulate in int32, and add the bias afterward, if only the bias needs int64."""
    match node:
        case Node(Conv() | Dense() as op, [x, Constant() as weights, bias]) if node.dtype == INT64:
            zero_bias = np.zeros(len(weights.value), INT32)
            if select_accumulator_dtype(x.dtype, op.zero_point, weights.value, zero_bias) == INT32:
                return Add()(Cast(INT64)(op(x, weights, Constant(zero_bias))), bias)
    return None


def lower_arg_extreme(node: Node, uses: UseCounts) -> Node | None:
    """argmax(x)  ->  the minimum of the indices whose elements are not less than max(x)."""
    match node:
        case Node(ArgExtreme(axis, is_maximum), [x]):
            extreme = Reduce("max" if is_maximum else "min", (axis,))(x)
            is_excluded = Compare("<" if is_maximum else ">")(x, extreme)
            indices = Cast(INT32)(build.make_axis_indices(x.shape, axis))
            candidates = Where()(is_excluded, Constant(get_highest_value(INT32), INT32), indices)
            return Cast(INT64)(Reduce("min", (axis,))(candidates))
    return None


def lower_dense_to_matmul(node: Node, uses: UseCounts) -> Node | None:
    """Use a matrix product if the weights are not constant, since those cannot be packed."""
    match node:
        case Node(Dense(), [x, weights, bias]) if node.dtype == FLOAT32:
            if not isinstance(weights, Constant):
                matrix = build.expand_to_rank(x, max(x.rank, 2))
                product = MatMul()(matrix, build.transpose(weights, 1, 0))
                return build.reshape(Add()(product, bias), *node.shape)
    return None


def split_multi_axis_reduction(node: Node, uses: UseCounts) -> Node | None:
    """Reduce a large tensor one axis at a time, since each result gets at most one workgroup.

    An integer mean, whose dtype differs from its operand's, must round once and is not split.
    """
    match node:
        case Node(Reduce(reduction, [first_axis, *other_axes]), [x]) if other_axes:
            count = multiply_dims(x.shape[axis] for axis in (first_axis, *other_axes))
            is_small = isinstance(count, int) and count <= _MAX_MULTI_AXIS_REDUCTION_ELEMENTS
            if node.dtype == x.dtype and not is_small:
                return Reduce(reduction, tuple(other_axes))(Reduce(reduction, (first_axis,))(x))
    return None


RULES: Final[tuple[Rule, ...]] = (
    lowering.lower_window_to_2d,
    lower_transposed_conv,
    lowering.lower_pad,
    lowering.flatten_gather_indices,
    lowering.move_softmax_axis_last,
    fuse_short_normalization,
    split_off_int64_bias,
    pad_conv_groups_to_vec4,
    lower_arg_extreme,
    lower_dense_to_matmul,
    split_multi_axis_reduction,
)
