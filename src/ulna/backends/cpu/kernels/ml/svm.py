"""The kernels of support vector machines: squared distances, and pairwise coupling."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_per_pixel
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import ceil_div, get_size_hint, require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, FLOAT64, Array, TensorType
from ulna.ops.ml.svm import COUPLING_TOLERANCE, MAX_COUPLING_ITERATIONS, PairwiseCoupling

_PANEL_VECTORS: Final = 8
"""Accumulator vectors per tile, which cover the latency of a multiply-add."""


class SquaredDistancesKernel(Kernel):
    """A panel of support vectors, packed as `[feature, vector]`, stays in cache for all rows."""

    name = "distances"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        is_constant = isinstance(node.inputs[1], Constant)
        return None if is_constant else "the support vectors are not constants"

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        _, vectors = group.nodes[0].inputs
        assert isinstance(vectors, Constant)
        self.source = self.add_read(self.get_operand(0))
        vector_count, self.feature_count = require_static(vectors.shape)
        self.panel_width = _PANEL_VECTORS * self.target.lane_count
        self.channel_block_count = ceil_div(vector_count, self.panel_width)

        def pack_vectors() -> Array:
            padded = np.pad(vectors.value, [(0, -vector_count % self.panel_width), (0, 0)])
            return padded.reshape(-1, self.panel_width, self.feature_count).swapaxes(1, 2)

        shape = self.channel_block_count, self.feature_count, self.panel_width
        self.panels = allocator.allocate_weights(TensorType(shape, FLOAT32), pack_vectors)
        self.weight_bytes = get_size_hint(self.panels.type.nbytes)

    def estimate_cycles(self) -> float:
        return super().estimate_cycles() + self.estimate_vector_count() * self.feature_count

    def emit(self, builder: KernelBuilder) -> None:
        panels = builder.get_pointer(self.panels)
        blocks = builder.emit_channel_block_loop(self, self.output.channels, [self.panel_width])
        for first_vector, vector_count in blocks:
            panel = panels + first_vector * (self.feature_count * FLOAT32.itemsize)
            lanes = map_lanes_per_pixel(1, vector_count, builder.lane_count)
            for row in builder.emit_row_loop():
                distances = self._emit_distances(builder, row, panel, len(lanes))
                self.make_epilogue(builder, row).advance(0, first_vector).store(lanes, distances)

    def _emit_distances(
        self, builder: KernelBuilder, row: Index, panel: Pointer, accumulator_count: int
    ) -> list[Value]:
        lane_count = builder.lane_count
        source = builder.get_row_pointer(self.source, row)
        zeros = builder.make_constant(0, FLOAT32, lane_count)
        accumulators = [builder.make_variable(zeros) for _ in range(accumulator_count)]
        for feature in builder.emit_for(0, self.feature_count):
            (x,) = source.advance(0, feature).load(map_lanes_per_pixel(1, 1, lane_count))
            coordinates = panel + feature * (self.panel_width * FLOAT32.itemsize)
            for index, accumulator in enumerate(accumulators):
                offset = index * self.target.vector_bytes
                difference = x - (coordinates + offset).load(FLOAT32, lane_count)
                accumulator.value = self.target.multiply_add(
                    difference, difference, accumulator.value
                )
        return [accumulator.value for accumulator in accumulators]


@dataclass(frozen=True)
class _Float64Array:
    """Scalars in the workspace."""

    pointer: Pointer

    def __getitem__(self, index: Index) -> Value:
        return (self.pointer + index * FLOAT64.itemsize).load(FLOAT64)

    def __setitem__(self, index: Index, value: Value) -> None:
        (self.pointer + index * FLOAT64.itemsize).store(value)


class PairwiseCouplingKernel(Kernel):
    """Runs the coordinate descent of `PairwiseCoupling` for one row at a time, in float64."""

    name = "coupling"

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        op = group.nodes[0].op
        assert isinstance(op, PairwiseCoupling)
        self.class_count = op.class_count
        self.source = self.add_read(self.get_operand(0))
        self.workspace_bytes = (2 + op.class_count) * op.class_count * FLOAT64.itemsize

    def estimate_cycles(self) -> float:
        return get_size_hint(self.rows) * 30 * self.class_count**2

    def emit(self, builder: KernelBuilder) -> None:
        solver = _CouplingSolver(builder, self.class_count)
        lanes = map_lanes_per_pixel(1, 1, builder.lane_count)
        for row in builder.emit_row_loop():
            source = builder.get_row_pointer(self.source, row)
            for pair, first, second in solver.emit_pair_loop():
                (probability,) = source.advance(0, pair).load(lanes)
                solver.add_pair(first, second, probability.extract_lane(0).convert(FLOAT64))
            solver.emit_minimization()
            epilogue = self.make_epilogue(builder, row)
            for index in builder.emit_for(0, self.class_count):
                result = solver.probabilities[index].convert(FLOAT32).splat(builder.lane_count)
                epilogue.advance(0, index).store(lanes, [result])


class _CouplingSolver:
    """Emits the minimization of `p @ form @ p` subject to `sum(p) == 1`."""

    def __init__(self, builder: KernelBuilder, class_count: int) -> None:
        self.builder = builder
        self.class_count = class_count
        vector_bytes = class_count * FLOAT64.itemsize
        self.probabilities = _Float64Array(builder.scratch)
        self.gradient = _Float64Array(builder.scratch + vector_bytes)
        self.form = _Float64Array(builder.scratch + 2 * vector_bytes)
        self.zero = builder.make_constant(0, FLOAT64)

    def emit_pair_loop(self) -> Iterator[tuple[Index, Index, Index]]:
        """Reset the solver, and yield each pair's index and its two classes."""
        for index in self._emit_class_loop():
            self.probabilities[index] = self.zero.coerce(1 / self.class_count)
            self.form[index * (self.class_count + 1)] = self.zero
        pair = self.builder.make_variable(self.builder.make_index(0))
        for first in self._emit_class_loop():
            for second in self.builder.emit_for(first + 1, self.class_count):
                yield pair.value, first, second
                pair.value += 1

    def add_pair(self, first: Index, second: Index, first_probability: Value) -> None:
        second_probability = 1 - first_probability
        product = -first_probability * second_probability
        self.form[first * self.class_count + second] = product
        self.form[second * self.class_count + first] = product
        self.form[first * (self.class_count + 1)] += second_probability * second_probability
        self.form[second * (self.class_count + 1)] += first_probability * first_probability

    def emit_minimization(self) -> None:
        iteration = self.builder.make_variable(self.builder.make_index(0))

        def emit_is_active() -> Value:
            residual = self._update_gradient()
            is_unconverged = residual >= COUPLING_TOLERANCE / self.class_count
            # One sweep propagates a NaN to every probability.
            has_new_nan = (residual != residual) & (iteration.value == 0)
            return (is_unconverged & (iteration.value < MAX_COUPLING_ITERATIONS)) | has_new_nan

        with self.builder.emit_while(emit_is_active):
            for index in self._emit_class_loop():
                self._update_coordinate(index)
            iteration.value += 1

    def _update_gradient(self) -> Value:
        """Set `gradient` to `form @ p`, and return its largest deviation from the objective."""
        for index in self._emit_class_loop():
            form_row = self.form.pointer + index * (self.class_count * FLOAT64.itemsize)
            self.gradient[index] = self._emit_dot_product(_Float64Array(form_row))
        objective = self._emit_dot_product(self.gradient)
        residual = self.builder.make_variable(self.zero)
        for index in self._emit_class_loop():
            deviation = self.builder.math.abs(self.gradient[index] - objective)
            residual.value = self.builder.math.maximum(residual.value, deviation)
        return residual.value

    def _update_coordinate(self, index: Index) -> None:
        objective = self._emit_dot_product(self.gradient)
        step = (objective - self.gradient[index]) / self.form[index * (self.class_count + 1)]
        self.probabilities[index] += step
        scale = 1 / (step + 1)
        for other in self._emit_class_loop():
            self.probabilities[other] *= scale
            change = step * self.form[index * self.class_count + other]
            self.gradient[other] = (self.gradient[other] + change) * scale

    def _emit_dot_product(self, vector: _Float64Array) -> Value:
        """Return `vector @ p`."""
        accumulator = self.builder.make_variable(self.zero)
        for index in self._emit_class_loop():
            accumulator.value += vector[index] * self.probabilities[index]
        return accumulator.value

    def _emit_class_loop(self) -> Iterator[Index]:
        return self.builder.emit_for(0, self.class_count)
