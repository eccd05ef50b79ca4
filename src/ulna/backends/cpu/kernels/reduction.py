"""Sums, products, means, variances, extrema and their indices, along any set of axes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import View
from ulna.codegen.llvm.math import get_register_dtype
from ulna.codegen.llvm.shuffles import reduce_lanes
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import Dim, Shape, ceil_div, get_size_hint, multiply_dims
from ulna.ir.nodes import Node, Op
from ulna.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, TensorType
from ulna.ops.reduction import ArgExtreme, Reduce, get_highest_value, get_lowest_value

_BLOCK_LENGTH: Final = 256
"""Terms per partial sum. Summing in blocks bounds the rounding error of a long float sum."""
_ACCUMULATOR_COUNT: Final = 4
"""Independent accumulator vectors, which hide the latency of an addition."""

type Combiner = Callable[[Value, Value], Value]
type TermEmitter = Callable[[Value, Index, int], Value]
"""Maps a vector, the index of its first channel and its number of valid lanes to a term."""


@dataclass(frozen=True)
class Variance(Op):
    """The mean of `(x - center)**2` over `axes`. `center` is constant along those axes."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType, center: TensorType) -> TensorType:
        return Reduce("mean", self.axes).infer(x)

    def evaluate(self, x: Array, center: Array) -> Array:
        return Reduce("mean", self.axes).evaluate(np.square(x - center))


@dataclass(frozen=True)
class WideSum(Reduce):
    """A sum of 8- or 16-bit integers, with an int32 result."""

    def infer(self, x: TensorType) -> TensorType:
        return super().infer(x).with_dtype(INT32)

    def evaluate(self, x: Array) -> Array:
        return super().evaluate(x.astype(INT32))


class ReductionKernel(Kernel):
    """Iterates the reduced axes as the channels if they are innermost, otherwise as the pixels."""

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        is_boolean = node.inputs[0].dtype == BOOL
        return "reductions of bool have no cpu kernel" if is_boolean else None

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        node = group.nodes[0]
        x, *centers = node.inputs
        self.name, self.operation, axes = _describe_reduction(node.op)
        self.returns_index = isinstance(node.op, ArgExtreme)
        self.term_count = multiply_dims(x.shape[axis] for axis in axes)
        kept_axes = [axis for axis in range(x.rank) if axis not in axes]
        kept_sizes = [x.shape[axis] for axis in kept_axes]
        first_reduced_axis = min(axes, default=0)
        self.reduces_channels = all(
            x.shape[axis] == 1 for axis in kept_axes if axis > first_reduced_axis
        )
        if self.reduces_channels:
            order = [*kept_axes, *axes]
        else:
            order = [*kept_axes[:-1], *axes, kept_axes[-1]]

        def get_iteration_shape(reduced_size: Dim) -> Shape:
            if self.reduces_channels:
                return (*kept_sizes, reduced_size)
            return (1, 1, *kept_sizes[:-1], reduced_size, kept_sizes[-1])

        def arrange_result(view: View) -> View:
            return view.transpose(order).with_unit_axes(get_iteration_shape(1))

        super().__init__(group, allocator, arrange_result)
        self.centers = [
            self.add_read(arrange_result(allocator.get_view(center).broadcast(node.shape)))
            for center in centers
        ]
        source = self.get_operand(0).transpose(order)
        source = allocator.reshape_view(source, get_iteration_shape(self.term_count))
        self.source = self.add_read(source)
        self.accumulator_dtype = get_register_dtype(x.dtype)
        if self.operation == "mean" and x.dtype.kind != "f":
            self.accumulator_dtype = _select_integer_dtype(self.term_count * 256**x.dtype.itemsize)
        self.index_dtype = _select_integer_dtype(self.term_count)
        if not self.reduces_channels:
            block_size = _ACCUMULATOR_COUNT * self.target.lane_count
            self.channel_block_count = ceil_div(self.output.channels, block_size)

    def estimate_cycles(self) -> float:
        input_vector_count = get_size_hint(self.source.view.type.size) / self.target.lane_count
        return (
            input_vector_count + 10 * self.estimate_vector_count() + 10 * get_size_hint(self.rows)
        )

    def emit(self, builder: KernelBuilder) -> None:
        if self.reduces_channels:
            self._emit_channel_reductions(builder)
        else:
            self._emit_pixel_reductions(builder)

    def _emit_channel_reductions(self, builder: KernelBuilder) -> None:
        views = [self.source, *self.centers]
        for row, pixel_count in builder.emit_row_run_loop([*views, *self.epilogue_views]):
            pointers = [builder.get_row_pointer(view, row) for view in views]
            epilogue = self.make_epilogue(builder, row)
            for pixel in builder.emit_for(0, pixel_count):
                operands = [pointer.advance(pixel) for pointer in pointers]
                if self.returns_index:
                    result = self._find_channel_index(builder, operands[0])
                else:
                    result = self._reduce_channels(builder, *operands)
                epilogue.advance(pixel).store(map_lanes_per_pixel(1, 1, 1), [result])

    def _emit_pixel_reductions(self, builder: KernelBuilder) -> None:
        block_sizes = [_ACCUMULATOR_COUNT * builder.lane_count, builder.lane_count]
        for row in builder.emit_row_loop():
            pointers = [builder.get_row_pointer(view, row) for view in (self.source, *self.centers)]
            epilogue = self.make_epilogue(builder, row)
            blocks = builder.emit_channel_block_loop(self, self.output.channels, block_sizes)
            for channel, channel_count in blocks:
                operands = [pointer.advance(0, channel) for pointer in pointers]
                if self.returns_index:
                    results = self._find_pixel_indices(builder, channel_count, operands[0])
                else:
                    results = self._reduce_pixels(builder, channel_count, *operands)
                lanes = map_lanes_per_pixel(1, channel_count, builder.lane_count)
                epilogue.advance(0, channel).store(lanes, results)

    def _reduce_channels(
        self, builder: KernelBuilder, source: StridedPointer, center: StridedPointer | None = None
    ) -> Value:
        count = builder.load_dim(self.term_count)
        centers = center.load(map_lanes_per_pixel(1, 1, builder.lane_count))[0] if center else None

        def emit_term(x: Value, *_: Index) -> Value:
            return self._emit_term(x, centers)

        dtype = self.accumulator_dtype
        result = emit_channel_reduction(builder, source, count, self.operation, emit_term, dtype)
        return self._finalize(builder, result)

    def _find_channel_index(self, builder: KernelBuilder, source: StridedPointer) -> Value:
        """Find the extremum, and then the lowest index that holds it or a NaN."""
        count = builder.load_dim(self.term_count)
        extremum = emit_channel_reduction(
            builder, source, count, self.operation, lambda x, *_: x, self.accumulator_dtype
        )
        dtype = self.index_dtype

        def select_index(x: Value, start: Index, _: int) -> Value:
            lane_indices = builder.make_vector(np.arange(builder.lane_count, dtype=dtype))
            starts = builder.make_index(start).convert(dtype).splat(builder.lane_count)
            indices = lane_indices + starts
            return ((x == extremum) | (x != x)).select(indices, get_highest_value(dtype))

        index = emit_channel_reduction(builder, source, count, "min", select_index, dtype)
        return index.convert(INT64)

    def _find_pixel_indices(
        self, builder: KernelBuilder, channel_count: int, source: StridedPointer
    ) -> list[Value]:
        lanes = map_lanes_per_pixel(1, channel_count, builder.lane_count)
        pixel_count = builder.load_dim(self.term_count)
        combine = _get_combiner(builder, self.operation)
        identity = _make_identity(builder, self.operation, self.accumulator_dtype)
        extrema = [builder.make_variable(identity) for _ in lanes]
        zeros = builder.make_constant(0, self.index_dtype, builder.lane_count)
        indices = [builder.make_variable(zeros) for _ in lanes]
        for pixel in builder.emit_for(0, pixel_count):
            pixels = builder.make_index(pixel).convert(self.index_dtype).splat(builder.lane_count)
            vectors = source.advance(pixel).load(lanes)
            for x, extremum, index in zip(vectors, extrema, indices, strict=True):
                updated = combine(extremum.value, x)
                # The first NaN keeps its index.
                has_changed = (updated != extremum.value) & (extremum.value == extremum.value)
                updated_index = has_changed.select(pixels, index.value)
                extremum.value = updated
                index.value = updated_index
        return [index.value.convert(INT64) for index in indices]

    def _reduce_pixels(
        self,
        builder: KernelBuilder,
        channel_count: int,
        source: StridedPointer,
        center: StridedPointer | None = None,
    ) -> list[Value]:
        lanes = map_lanes_per_pixel(1, channel_count, builder.lane_count)
        pixel_count = builder.load_dim(self.term_count)
        combine = _get_combiner(builder, self.operation)
        identity = _make_identity(builder, self.operation, self.accumulator_dtype)
        unroll_factor = _ACCUMULATOR_COUNT // len(lanes)
        centers: Sequence[Value | None] = center.load(lanes) if center else [None] * len(lanes)
        outer_dtype = self._select_outer_dtype()
        accumulators = [builder.make_variable(identity.convert(outer_dtype)) for _ in lanes]
        for start in builder.emit_for(0, pixel_count, _BLOCK_LENGTH):
            partials = [
                [builder.make_variable(identity) for _ in lanes] for _ in range(unroll_factor)
            ]
            stop = builder.emit_min(start + _BLOCK_LENGTH, pixel_count)
            for pixel, count in builder.emit_exact_blocked_loop(start, stop, unroll_factor):
                for offset in range(count):
                    vectors = source.advance(pixel + offset).load(lanes)
                    for partial, x, mean in zip(partials[offset], vectors, centers, strict=True):
                        term = self._emit_term(x, mean)
                        partial.value = combine(partial.value, term)
            for index, accumulator in enumerate(accumulators):
                block_result = functools.reduce(combine, (row[index].value for row in partials))
                accumulator.value = combine(accumulator.value, block_result.convert(outer_dtype))
        return [
            self._finalize(builder, accumulator.value.convert(self.accumulator_dtype))
            for accumulator in accumulators
        ]

    def _select_outer_dtype(self) -> DType:
        """Return the type that combines blocks: float64 for a float sum that may have many."""
        is_float_sum = self.operation in ("sum", "mean") and self.accumulator_dtype == FLOAT32
        is_short = isinstance(self.term_count, int) and self.term_count <= _BLOCK_LENGTH**2
        return FLOAT64 if is_float_sum and not is_short else self.accumulator_dtype

    def _emit_term(self, x: Value, center: Value | None) -> Value:
        if center is None:
            return x.convert(self.accumulator_dtype)
        deviation = x - center
        return deviation * deviation

    def _finalize(self, builder: KernelBuilder, accumulator: Value) -> Value:
        if self.operation != "mean":
            return accumulator
        dividend = accumulator.convert(FLOAT32)
        term_count = builder.make_index(builder.load_dim(self.term_count))
        return dividend / term_count.convert(FLOAT32).splat(builder.lane_count)


def emit_channel_reduction(
    builder: KernelBuilder,
    source: StridedPointer,
    channel_count: Index,
    operation: str,
    emit_term: TermEmitter,
    dtype: DType,
) -> Value:
    """Reduce the terms of one pixel's channels by `operation`, into every lane of the result."""
    (result,) = emit_channel_reductions(
        builder, source, channel_count, [(operation, dtype)], lambda *args: [emit_term(*args)]
    )
    return result


def emit_channel_reductions(
    builder: KernelBuilder,
    source: StridedPointer,
    channel_count: Index,
    reductions: Sequence[tuple[str, DType]],
    emit_terms: Callable[[Value, Index, int], Sequence[Value]],
) -> list[Value]:
    """Compute several reductions, each an operation and a dtype, in one pass over the channels."""
    lane_count = builder.lane_count
    accumulators = _Accumulators(builder, reductions)
    lane_indices = builder.make_vector(np.arange(lane_count, dtype=INT32))

    def load_terms(channel: Index, count: int = lane_count) -> Sequence[Value]:
        (x,) = source.advance(0, channel).load(map_lanes_per_pixel(1, count, lane_count))
        return emit_terms(x, channel, count)

    vectorized_count = channel_count - channel_count % lane_count
    max_unrolled_count = 2 * _ACCUMULATOR_COUNT * lane_count
    if isinstance(vectorized_count, int) and vectorized_count <= max_unrolled_count:
        accumulators.assign([load_terms(start) for start in range(0, vectorized_count, lane_count)])
    else:
        for start in builder.emit_for(0, vectorized_count, _BLOCK_LENGTH * lane_count):
            partials = _Accumulators(builder, reductions)
            stop = builder.emit_min(start + _BLOCK_LENGTH * lane_count, vectorized_count)
            for vector_index, vector_count in builder.emit_exact_blocked_loop(
                start // lane_count, stop // lane_count, _ACCUMULATOR_COUNT
            ):
                channels = ((vector_index + offset) * lane_count for offset in range(vector_count))
                partials.accumulate([load_terms(channel) for channel in channels])
            accumulators.accumulate([partials.values])
    if isinstance(channel_count, int):
        if tail_count := channel_count % lane_count:
            is_valid = lane_indices < tail_count
            accumulators.accumulate_masked(is_valid, load_terms(vectorized_count, tail_count))
        return accumulators.reduce_across_lanes()
    vectorized_count = builder.make_index(vectorized_count)
    # A dynamic tail overlaps the last full vector. Without one, channels are loaded singly.
    with builder.emit_if((vectorized_count > 0) & (vectorized_count < channel_count)):
        overlap = (lane_count - channel_count % lane_count).convert(INT32).splat(lane_count)
        is_new = lane_indices >= overlap
        accumulators.accumulate_masked(is_new, load_terms(channel_count - lane_count))
    for channel in builder.emit_for(0, (vectorized_count == 0).select(channel_count, 0)):
        accumulators.accumulate_masked(lane_indices < 1, load_terms(channel, 1))
    return accumulators.reduce_across_lanes()


class _Accumulators:
    """One vector variable per reduction. A list of terms has one vector for each of them."""

    def __init__(self, builder: KernelBuilder, reductions: Sequence[tuple[str, DType]]) -> None:
        self._combiners = [_get_combiner(builder, operation) for operation, _ in reductions]
        self._identities = [_make_identity(builder, *reduction) for reduction in reductions]
        self._variables = [builder.make_variable(identity) for identity in self._identities]

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._variables]

    def assign(self, term_lists: Sequence[Sequence[Value]]) -> None:
        for index, variable in enumerate(self._variables):
            variable.value = self._combine_terms(term_lists or [self._identities], index)

    def accumulate(self, term_lists: Sequence[Sequence[Value]]) -> None:
        for index, variable in enumerate(self._variables):
            combine = self._combiners[index]
            variable.value = combine(variable.value, self._combine_terms(term_lists, index))

    def accumulate_masked(self, mask: Value, terms: Sequence[Value]) -> None:
        self.accumulate([list(map(mask.select, terms, self._identities, strict=True))])

    def reduce_across_lanes(self) -> list[Value]:
        return list(map(reduce_lanes, self.values, self._combiners, strict=True))

    def _combine_terms(self, term_lists: Sequence[Sequence[Value]], index: int) -> Value:
        return _reduce_pairwise(self._combiners[index], [terms[index] for terms in term_lists])


def _describe_reduction(op: Op) -> tuple[str, str, tuple[int, ...]]:
    """Return the kernel's label, the operation that combines its terms, and the reduced axes."""
    if isinstance(op, Variance):
        return "variance", "mean", op.axes
    if isinstance(op, ArgExtreme):
        operation = "max" if op.largest else "min"
        return f"arg{operation}", operation, (op.axis,)
    assert isinstance(op, Reduce)
    return op.kind, op.kind, op.axes


def _select_integer_dtype(max_value: Dim) -> DType:
    fits_int32 = isinstance(max_value, int) and max_value <= get_highest_value(INT32)
    return INT32 if fits_int32 else INT64


def _reduce_pairwise(combine: Combiner, values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    return combine(_reduce_pairwise(combine, values[::2]), _reduce_pairwise(combine, values[1::2]))


def _get_combiner(builder: KernelBuilder, operation: str) -> Combiner:
    combiners: dict[str, Combiner] = {
        "sum": Value.__add__,
        "mean": Value.__add__,
        "prod": Value.__mul__,
        "max": builder.math.maximum,
        "min": builder.math.minimum,
    }
    return combiners[operation]


def _make_identity(builder: KernelBuilder, operation: str, dtype: DType) -> Value:
    identities = {
        "sum": 0,
        "mean": 0,
        "prod": 1,
        "max": get_lowest_value(dtype),
        "min": get_highest_value(dtype),
    }
    return builder.make_constant(identities[operation], dtype, builder.lane_count)
