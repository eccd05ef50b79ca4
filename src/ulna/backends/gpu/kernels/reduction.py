"""Reductions and softmax. Several invocations share each long axis."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final, NamedTuple

from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel
from ulna.backends.gpu.kernels.rows import Row, emit_lane_mask
from ulna.backends.gpu.kernels.shader import ShaderBuilder, combine_values, reduce_lanes
from ulna.backends.gpu.kernels.views import View
from ulna.backends.gpu.target import DEFAULT_WORKGROUP_SIZE, MAX_WORKGROUP_SIZE, Target
from ulna.codegen.wgsl.builder import Variable
from ulna.codegen.wgsl.math import convert_value
from ulna.codegen.wgsl.values import Index, Value, get_compute_dtype
from ulna.ir.dims import Dim, get_size_hint, multiply_dims
from ulna.ir.types import FLOAT32, INT32, INT64, DType
from ulna.ops.linear import get_max_magnitude
from ulna.ops.reduction import Reduce, get_highest_value, get_lowest_value

_MAX_INT32: Final = (1 << 31) - 1
_MIN_VEC4S_PER_SPLIT: Final = 4
_MAX_VEC4S_PER_SPLIT: Final = 256
"""Longer sequential float sums lose precision, so they are split if the workgroup allows it."""
_TUNED_SPLITS: Final = (32, 16, DEFAULT_WORKGROUP_SIZE, MAX_WORKGROUP_SIZE, 8, 4, 2, 1)
_SUBGROUP_SPLITS: Final = (32, DEFAULT_WORKGROUP_SIZE, MAX_WORKGROUP_SIZE)


class ReductionConfig(NamedTuple):
    split_k: int
    use_subgroups: bool = False
    """If true, each work item has its own workgroup of `split_k` invocations."""


class Reducer:
    """A running `reduction`, such as "sum" or "max", of at most `max_count` values of `dtype`."""

    def __init__(
        self, builder: ShaderBuilder, reduction: str, dtype: DType, max_count: Dim
    ) -> None:
        self._builder = builder
        self._reduction = reduction
        self._dtype = dtype
        self._compute_dtype = get_compute_dtype(dtype)
        identities = {"max": get_lowest_value(dtype), "min": get_highest_value(dtype), "prod": 1}
        self._identity = identities.get(reduction, 0)
        self._accumulator = Variable(builder.make_constant(self._identity, self._compute_dtype))
        if reduction == "mean" and self._compute_dtype == INT32:
            max_sum = max_count * get_max_magnitude(dtype, 0)
            builder.require_at_most("the bound of an integer sum", max_sum, _MAX_INT32)

    def accumulate(self, value: Value, mask: Value | None = None) -> None:
        """Include the lanes of `value` in which `mask` is true, or by default all of them."""
        value = convert_value(value.require_numeric(), self._compute_dtype)
        if mask is not None:
            value = mask.select(value, self._identity)
        self._accumulator.store(combine_values(self._reduction, self._accumulator.load(), value))

    def compute_result(self, count: Index = 1, *, across_lanes: bool = False) -> Value:
        """Reduce over the work item's invocations. A mean is divided by `count`."""
        builder = self._builder
        (result,) = builder.reduce_splits([self._accumulator.load()], self._reduction)
        if across_lanes:
            result = reduce_lanes(self._reduction, result)
        if self._reduction != "mean":
            return convert_value(result, self._dtype)
        with builder.use_exact_arithmetic(self._compute_dtype != FLOAT32):
            return convert_value(result, FLOAT32) / convert_value(
                builder.make_index(count), FLOAT32
            )


def emit_reduction(context: KernelContext) -> KernelLabel:
    op = context.node.op
    assert isinstance(op, Reduce)
    operand = context.get_operand(0)
    output = context.output
    channel_axis = len(operand.shape) - 1
    reduces_channels = channel_axis in op.axes
    row_axes = sorted(range(channel_axis), key=op.axes.__contains__)
    source = operand.transpose([*row_axes, channel_axis]) if operand.shape else operand
    element_count = multiply_dims(operand.shape[axis] for axis in op.axes)
    row_count = multiply_dims(operand.shape[axis] for axis in op.axes if axis != channel_axis)
    vec4_count = row_count * source.vec4_count if reduces_channels else row_count
    item_shape = output.row_count, output.vec4_count
    with emit_reduction_shader(
        context, item_shape, vec4_count, are_splits_adjacent=reduces_channels
    ) as (builder, (row_index, vec4_index)):
        reducer = Reducer(builder, op.kind, source.dtype, element_count)
        first_row = row_index * builder.load_dim(row_count)
        if reduces_channels:
            for _, value, mask in emit_row_loop(builder, source, first_row, row_count):
                reducer.accumulate(value, mask)
        else:
            for row_offset in builder.emit_for(row_count, builder.split_index, builder.split_k):
                row = Row.from_index(builder, source, first_row + row_offset)
                reducer.accumulate(row.load_vec4(vec4_index))
        count = builder.load_dim(element_count)
        result = reducer.compute_result(count, across_lanes=reduces_channels)
        context.store_result(builder, row_index, vec4_index, result, builder.is_leader)
    return KernelLabel("reduction")


def emit_softmax(context: KernelContext) -> KernelLabel:
    """Emit a softmax along the last axis, as three passes over each row."""
    source = context.get_operand(0)
    with emit_reduction_shader(context, (source.row_count,), source.vec4_count) as (builder, item):
        (row_index,) = item
        max_reducer = Reducer(builder, "max", source.dtype, source.channel_count)
        sum_reducer = Reducer(builder, "sum", source.dtype, source.channel_count)
        for _, value, mask in emit_row_loop(builder, source, row_index):
            max_reducer.accumulate(value, mask)
        maximum = max_reducer.compute_result(across_lanes=True)
        for _, value, mask in emit_row_loop(builder, source, row_index):
            sum_reducer.accumulate((value - maximum).call("exp"), mask)
        scale = 1 / sum_reducer.compute_result(across_lanes=True)
        for vec4_index, value, _ in emit_row_loop(builder, source, row_index):
            result = (value - maximum).call("exp") * scale
            context.store_result(builder, row_index, vec4_index, result, builder.is_active)
    return KernelLabel("softmax")


@contextmanager
def emit_reduction_shader(
    context: KernelContext,
    item_shape: tuple[Dim, ...],
    vec4_count: Dim,
    *,
    are_splits_adjacent: bool = True,
) -> Iterator[tuple[ShaderBuilder, list[Index]]]:
    """Append a shader in which each work item of `item_shape` reduces `vec4_count` vectors.

    Yield its builder and the coordinates of the invocation's work item.
    """
    default_split = _select_split(multiply_dims(item_shape), vec4_count, context.target)
    has_subgroups = context.target.has_subgroups and context.node.inputs[0].dtype != INT64
    config = context.select_parameter(
        "reduction",
        default=ReductionConfig(default_split),
        list_candidates=lambda _: _list_candidates(vec4_count, has_subgroups=has_subgroups),
    )
    min_workgroup_size = 1 if config.use_subgroups else DEFAULT_WORKGROUP_SIZE
    with context.emit_shader(max(config.split_k, min_workgroup_size)) as builder:
        builder.use_subgroups = config.use_subgroups
        item = builder.emit_launch(
            *item_shape, split_k=config.split_k, are_splits_adjacent=are_splits_adjacent
        )
        yield builder, item


def emit_row_loop(
    builder: ShaderBuilder, source: View, first_row: Index, row_count: Dim = 1
) -> Iterator[tuple[Index, Value, Value | None]]:
    """Loop over this split's share of the rows. Yield each `vec4`'s index, value and lane mask."""
    vec4_count = row_count * source.vec4_count
    for index in builder.emit_for(vec4_count, builder.split_index, builder.split_k):
        row_offset, vec4_index = builder.unravel_index(index, row_count, source.vec4_count)
        mask = emit_lane_mask(builder, vec4_index, source.channel_count)
        row = Row.from_index(builder, source, first_row + row_offset)
        yield vec4_index, row.load_vec4(vec4_index), mask


def _select_split(item_count: Dim, vec4_count: Dim, target: Target) -> int:
    """Select the fewest invocations per work item that occupy the device and keep sums short."""
    if not isinstance(vec4_count, int):
        return DEFAULT_WORKGROUP_SIZE
    split_k = 1
    while split_k < DEFAULT_WORKGROUP_SIZE and vec4_count >= 2 * split_k * _MIN_VEC4S_PER_SPLIT:
        is_occupied = get_size_hint(item_count) * split_k >= target.min_invocation_count
        if is_occupied and vec4_count <= split_k * _MAX_VEC4S_PER_SPLIT:
            break
        split_k *= 2
    return split_k


def _list_candidates(vec4_count: Dim, *, has_subgroups: bool) -> list[ReductionConfig]:
    """List the splits that keep the precision and the iteration limit of the default."""
    min_split = DEFAULT_WORKGROUP_SIZE
    if isinstance(vec4_count, int):
        min_split = min(min_split, vec4_count // _MAX_VEC4S_PER_SPLIT)
    configs = [ReductionConfig(split_k) for split_k in _TUNED_SPLITS]
    if has_subgroups:
        configs[:0] = [ReductionConfig(split_k, use_subgroups=True) for split_k in _SUBGROUP_SPLITS]
    return [config for config in configs if config.split_k >= min_split]
