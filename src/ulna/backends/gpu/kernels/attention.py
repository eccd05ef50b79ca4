"""Fused attention with an online softmax, which never stores the matrix of scores."""

import functools
import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel, OutputVector
from ulna.backends.gpu.kernels.rows import Row, emit_channels, emit_lane_mask
from ulna.backends.gpu.kernels.shader import ShaderBuilder, combine_values, reduce_lanes
from ulna.backends.gpu.kernels.views import Buffer, ConstantBuffer, View
from ulna.codegen.wgsl.builder import Variable
from ulna.codegen.wgsl.math import convert_value
from ulna.codegen.wgsl.values import LANE_COUNT, Index, Value
from ulna.errors import UnsupportedError
from ulna.ir.dims import Dim, ceil_div, get_size_hint, is_static, require_static
from ulna.ir.types import BOOL, FLOAT32, INT32
from ulna.ops.attention import Attention, get_group_size

_SPLIT_COUNT: Final = 8
"""The invocations that share a block of queries. Each takes four keys of every block of keys."""
_QUERY_BLOCK_SIZES: Final = (4, 2, 1)
_MAX_VALUE_SIZE: Final = 512
_MAX_KEY_COUNT: Final = 1 << 24
"""Key ranges are compared in float32."""
_LOWEST_FLOAT32: Final = float(np.finfo(FLOAT32).min)


def emit_attention(context: KernelContext) -> KernelLabel:
    """Emit one shader, after the copies that align its operands and fit them in its bindings."""
    batch_count, query_count, head_count, value_size = context.output.shape
    if context.node.dtype != FLOAT32:
        raise UnsupportedError(f"attention requires float32, not {context.node.dtype}")
    if not is_static([value_size]) or get_size_hint(value_size) > _MAX_VALUE_SIZE:
        raise UnsupportedError(f"the value size {value_size} is dynamic or over {_MAX_VALUE_SIZE}")
    operands = _fit_operands(context)
    block_sizes = [
        size
        for size in _QUERY_BLOCK_SIZES
        if size == 1 or size * _count_columns(context.output) <= context.target.accumulator_count
    ]
    default_size = _select_block_size(context, block_sizes)
    block_size = context.select_parameter("query block", default_size, lambda _: block_sizes)
    with context.emit_shader() as builder:
        item = builder.emit_launch(
            batch_count,
            head_count,
            ceil_div(query_count, block_size),
            split_k=_SPLIT_COUNT,
            are_splits_adjacent=True,
        )
        tile = _AttentionTile(context, builder, operands, item, block_size)
        tile.emit_key_loop()
        context.store_results(builder, tile.emit_results())
    return KernelLabel("attention", f"{block_size}x{_SPLIT_COUNT * LANE_COUNT}")


def _count_columns(output: View) -> int:
    """Return the `vec4` columns of the output that each invocation accumulates."""
    (column_count,) = require_static([ceil_div(output.vec4_count, _SPLIT_COUNT)])
    return column_count


def _select_block_size(context: KernelContext, block_sizes: Sequence[int]) -> int:
    """Select the most queries per invocation that still occupy the device."""
    batch_count, query_count, head_count, _ = context.output.shape
    for size in block_sizes:
        invocation_count = batch_count * head_count * ceil_div(query_count, size) * _SPLIT_COUNT
        is_occupied = get_size_hint(invocation_count) >= context.target.min_invocation_count
        if is_occupied and size <= get_size_hint(query_count):
            return size
    return 1


def _fit_operands(context: KernelContext) -> list[View]:
    """Return the operands. If they need too many bindings, copy the smallest to one buffer."""
    views = [context.get_operand(index) for index in range(len(context.node.inputs))]
    views[:3] = map(context.ensure_aligned, views[:3])
    buffers = dict.fromkeys(
        view.buffer for view in views if not isinstance(view.buffer, ConstantBuffer)
    )
    available_count = context.target.max_storage_buffers - 2  # The output and the constants.
    if len(buffers) <= available_count:
        return views
    buffers_by_size = sorted(buffers, key=lambda buffer: -get_size_hint(buffer.nbytes))
    copied_buffers = buffers_by_size[available_count - 1 :]
    layouts = {
        index: View.allocate_padded(view.type)
        for index, view in enumerate(views)
        if view.buffer in copied_buffers
    }
    scratch = Buffer(FLOAT32, sum(layout.buffer.vec4_count for layout in layouts.values()))
    offset: Dim = 0
    for index, layout in layouts.items():
        dtype = BOOL if layout.dtype == BOOL else FLOAT32
        copy = View(layout.shape, layout.strides, offset, scratch, dtype)
        context.emit_copy(views[index], copy, FLOAT32)
        views[index] = copy
        offset += layout.buffer.vec4_count * LANE_COUNT
    return views


class _AttentionTile:
    """One invocation's state: a block of queries, and every eighth `vec4` of their outputs."""

    def __init__(
        self,
        context: KernelContext,
        builder: ShaderBuilder,
        operands: Sequence[View],
        item: Sequence[Index],
        block_size: int,
    ) -> None:
        assert isinstance(context.node.op, Attention)
        self._op = context.node.op
        self._builder = builder
        self._output = context.output
        query, key, value, key_start, key_end, *modifiers = operands
        batch_count, head_count, query_count, self._head_size = query.shape
        _, key_head_count, self._key_count, _ = key.shape
        builder.require_at_most("the key count", self._key_count, _MAX_KEY_COUNT)
        self._batch, self._head, block = item
        self._queries = [builder.make_index(block * block_size + row) for row in range(block_size)]
        queries = [index.call("min", builder.load_dim(query_count - 1)) for index in self._queries]
        first_row = self._flatten(self._batch, self._head, head_count) * builder.load_dim(
            query_count
        )
        self._query_rows = [Row.from_index(builder, query, first_row + index) for index in queries]
        score_shape = batch_count, head_count, query_count, self._key_count
        self._modifier_rows = [
            [
                Row.from_index(builder, view.broadcast(score_shape), first_row + index)
                for view in modifiers
            ]
            for index in queries
        ]
        self._key_ranges = [
            [self._load_key_bound(view, index, query_count) for view in (key_start, key_end)]
            for index in queries
        ]
        key_head, _ = builder.emit_divmod(self._head, get_group_size(query.type, key.type))
        first_key = self._flatten(self._batch, key_head, key_head_count)
        first_key *= builder.load_dim(self._key_count)
        self._first_key_row = Row.from_index(builder, key, first_key)
        self._first_value_row = Row.from_index(builder, value, first_key)
        self._columns = [
            builder.make_index(builder.split_index + column * _SPLIT_COUNT)
            for column in range(_count_columns(self._output))
        ]
        zero = builder.make_constant(0, FLOAT32)
        # Starting from a finite maximum avoids `-inf - -inf` where a block is entirely masked.
        self._maxima = [Variable(builder.make_constant(_LOWEST_FLOAT32, FLOAT32)) for _ in queries]
        self._weight_sums = [Variable(zero) for _ in queries]
        self._accumulators = [[Variable(zero) for _ in self._columns] for _ in queries]

    def emit_key_loop(self) -> None:
        """For each block of keys, exchange the scores in workgroup memory, and add the values."""
        builder = self._builder
        plane_size = builder.workgroup_size
        scores = builder.declare_workgroup_array(FLOAT32, plane_size * len(self._queries))
        first_indices = [
            builder.get_local_index() - builder.split_index + row * plane_size
            for row in range(len(self._queries))
        ]
        key_vec4_count = ceil_div(self._key_count, LANE_COUNT)
        for block_start in builder.emit_for(key_vec4_count, 0, _SPLIT_COUNT):
            own_scores = self._compute_scores(builder.make_index(block_start + builder.split_index))
            for first_index, score in zip(first_indices, own_scores, strict=True):
                scores.store(first_index + builder.split_index, score)
            builder.emit_barrier()
            maxima = [
                self._update_maximum(
                    row, [scores.load(index + split) for split in range(_SPLIT_COUNT)]
                )
                for row, index in enumerate(first_indices)
            ]
            for split in builder.emit_for(_SPLIT_COUNT):
                weights = [
                    (scores.load(index + split) - maximum).call("exp")
                    for index, maximum in zip(first_indices, maxima, strict=True)
                ]
                self._accumulate_values(block_start + split, weights)
            builder.emit_barrier()

    def emit_results(self) -> list[OutputVector]:
        builder = self._builder
        _, query_count, head_count, _ = self._output.shape
        results = []
        for query, weight_sum, accumulators in zip(
            self._queries, self._weight_sums, self._accumulators, strict=True
        ):
            scale = self._invert_weight_sum(reduce_lanes("sum", weight_sum.load()))
            last_query = builder.load_dim(query_count - 1)
            token = self._flatten(self._batch, query.call("min", last_query), query_count)
            row_index = self._flatten(token, self._head, head_count)
            last_column = builder.load_dim(self._output.vec4_count - 1)
            for column, accumulator in zip(self._columns, accumulators, strict=True):
                value = accumulator.load() * scale
                if self._op.zero_rows == "undefined":
                    value = scale.is_nan().select(0, value)
                should_store = builder.is_active & (query <= last_query) & (column <= last_column)
                results.append(
                    OutputVector(row_index, column.call("min", last_column), value, should_store)
                )
        return results

    def _invert_weight_sum(self, weight_sum: Value) -> Value:
        """The sum is 0 only if every score is -inf."""
        masked_scale = 0 if self._op.zero_rows == "masked" else math.nan
        return (weight_sum == 0).select(masked_scale, 1 / weight_sum)

    def _compute_scores(self, key_vec4_index: Value) -> list[Value]:
        """Return each query's scores for four keys. Those beyond the last key are -inf."""
        builder = self._builder
        key_rows = self._advance_to_keys(self._first_key_row, key_vec4_index)
        zero = builder.make_constant(0, FLOAT32)
        products = [Variable(zero) for _ in self._queries]
        for vec4_index in builder.emit_for(ceil_div(self._head_size, LANE_COUNT)):
            keys = [self._load_head_vec4(row, vec4_index) for row in key_rows]
            for query_row, product in zip(self._query_rows, products, strict=True):
                query = self._load_head_vec4(query_row, vec4_index)
                dots = [builder.emit_pure(f"dot({query}, {key})", FLOAT32, 1) for key in keys]
                product.store(product.load() + builder.make_vec4(dots))
        return [
            self._modify_scores(row, product.load() * self._op.scale, key_vec4_index)
            for row, product in enumerate(products)
        ]

    def _modify_scores(self, row: int, scores: Value, key_vec4_index: Value) -> Value:
        builder = self._builder
        if softcap := self._op.softcap:
            builder.include_libraries("functions")
            scores = (scores / softcap).call("compute_tanh") * softcap
        last_vec4_index = builder.load_dim(ceil_div(self._key_count, LANE_COUNT) - 1)
        for modifier_row in self._modifier_rows[row]:
            modifier = modifier_row.load_vec4(key_vec4_index.call("min", last_vec4_index))
            if modifier.dtype == BOOL:
                scores = modifier.select(scores, self._op.mask_value)
            else:
                scores += modifier
        keys = emit_channels(builder, key_vec4_index)
        key_start, key_end = self._key_ranges[row]
        return ((keys >= key_start) & (keys < key_end)).select(scores, -math.inf)

    def _update_maximum(self, row: int, scores: Sequence[Value]) -> Value:
        """Include `scores` in the running maximum of `row`, and rescale that row's sums."""
        old_maximum = self._maxima[row].load()
        lane_maxima = functools.reduce(
            functools.partial(combine_values, "max"), scores, old_maximum
        )
        maximum = reduce_lanes("max", lane_maxima)
        self._maxima[row].store(maximum)
        correction = (old_maximum - maximum).call("exp")
        for variable in self._weight_sums[row], *self._accumulators[row]:
            variable.store(variable.load() * correction)
        return maximum

    def _accumulate_values(self, key_vec4_index: Index, weights: Sequence[Value]) -> None:
        for weight_sum, row_weights in zip(self._weight_sums, weights, strict=True):
            weight_sum.store(weight_sum.load() + row_weights)
        last_column = self._builder.load_dim(self._output.vec4_count - 1)
        for lane, row in enumerate(self._advance_to_keys(self._first_value_row, key_vec4_index)):
            values = [row.load_vec4(column.call("min", last_column)) for column in self._columns]
            for accumulators, row_weights in zip(self._accumulators, weights, strict=True):
                for accumulator, value in zip(accumulators, values, strict=True):
                    accumulator.add_product(row_weights.extract_lane(lane), value)

    def _advance_to_keys(self, first_row: Row, key_vec4_index: Index) -> list[Row]:
        """Return the rows of four keys. Those beyond the last key repeat it."""
        last_key = self._builder.load_dim(self._key_count - 1)
        keys = emit_channels(self._builder, key_vec4_index).call("min", last_key)
        return [first_row.advance_rows(keys.extract_lane(lane)) for lane in range(LANE_COUNT)]

    def _load_head_vec4(self, row: Row, vec4_index: Index) -> Value:
        value = row.load_vec4(vec4_index)
        mask = emit_lane_mask(self._builder, vec4_index, self._head_size)
        return value if mask is None else mask.select(value, 0)

    def _load_key_bound(self, view: View, query: Index, query_count: Dim) -> Value:
        """Load the start or the end of a query's key range, clamped to the keys, as int32."""
        builder = self._builder
        bounds = view.broadcast((self._output.shape[0], 1, query_count, 1))
        row = Row.from_index(builder, bounds, self._flatten(self._batch, query, query_count))
        bound = convert_value(row.gather_channels(0), FLOAT32).call("clamp", 0, _MAX_KEY_COUNT)
        return convert_value(bound, INT32).call("min", builder.load_dim(self._key_count))

    def _flatten(self, outer_index: Index, inner_index: Index, inner_size: Dim) -> Index:
        return outer_index * self._builder.load_dim(inner_size) + inner_index
