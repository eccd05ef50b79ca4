"""The GEMM microkernel: one tile of `lhs @ weights`, accumulated in registers.

It depends on no kernel, buffer or weight format. The caller supplies a pointer per pixel and a
loader of weight vectors, and the target supplies the dot instruction.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Final

from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.strided_pointer import LaneMap
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.shuffles import permute_lanes
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import FLOAT32, INT32, INT64, DType

_MIN_MULTIPLIES_PER_ITERATION: Final = 20
"""The K loop is unrolled to this many instructions, which amortizes its overhead."""

type WeightLoader = Callable[[int, int], Value]
"""`load(step_offset, vector_index)` emits the load of one weight vector in the `rhs_dtype`."""

type Panel = Callable[[Index], WeightLoader]
"""The weights of up to `nr` filters. `panel(step)` returns the loader that starts at `step`."""


class GemmMicrokernel:
    """The accumulators of `mr` pixels by `filter_count` filters."""

    def __init__(
        self,
        builder: IRBuilder,
        config: GemmConfig,
        mr: int,
        filter_count: int,
        initial_values: Sequence[Value] = (),
    ) -> None:
        """Initialize every row to `initial_values`, which requires `k_split == 1`, or to zero."""
        self.builder = builder
        self.config = config
        self.instruction = config.instruction
        self.mr = mr
        self.nr_vectors = config.count_vectors(filter_count)
        if not initial_values:
            zero = builder.make_constant(0, self.instruction.accumulator_dtype, builder.lane_count)
            initial_values = [zero] * self.nr_vectors
        self.accumulators = [
            [builder.make_variable(value) for value in initial_values]
            for _ in range(0, mr, self.instruction.row_count)
        ]

    @property
    def multiplies_per_step(self) -> int:
        return len(self.accumulators) * self.nr_vectors

    @property
    def step_bytes(self) -> int:
        """The bytes of one pixel that a step consumes."""
        return self.config.kr * self.instruction.lhs_dtype.itemsize

    @property
    def steps_per_load(self) -> int:
        """The steps that one load of a pixel supplies: several with an indexed multiply."""
        target = self.builder.target
        if target.has_indexed_multiply and self.config.k_split == self.instruction.row_count:
            return target.vector_bytes // self.step_bytes
        return 1

    @property
    def k_unroll(self) -> int:
        """The unroll factor of the K loop, in steps."""
        multiplies_per_load = self.multiplies_per_step * self.steps_per_load
        return self.steps_per_load * -(-_MIN_MULTIPLIES_PER_ITERATION // multiplies_per_load)

    def emit_steps(
        self, pixels: Sequence[Pointer], step_count: int, load_weights: WeightLoader
    ) -> None:
        """Emit `step_count` unrolled steps, which start at the pointers `pixels`."""
        rows = [[accumulator.value for accumulator in row] for row in self.accumulators]
        for first_step in range(0, step_count, self.steps_per_load):
            loaded_step_count = min(self.steps_per_load, step_count - first_step)
            lhs_values = self._emit_lhs_values(pixels, first_step, loaded_step_count)
            for step in range(first_step, first_step + loaded_step_count):
                self._emit_step(rows, lhs_values, load_weights, step)
        for accumulators, row in zip(self.accumulators, rows, strict=True):
            for accumulator, value in zip(accumulators, row, strict=True):
                accumulator.value = value

    def _emit_step(
        self,
        rows: list[list[Value]],
        lhs_values: Iterator[Value],
        load_weights: WeightLoader,
        step: int,
    ) -> None:
        """Add one step's outer product to `rows`. One operand is resident; the other streams."""
        target = self.builder.target
        if target.has_indexed_multiply:
            resident_lhs = [next(lhs_values) for _ in rows]
            for index in range(self.nr_vectors):
                weights = load_weights(step, index)
                for row, lhs in zip(rows, resident_lhs, strict=True):
                    row[index] = target.accumulate(self.instruction, row[index], lhs, weights)
        else:
            resident_count = min(self.nr_vectors, self.config.resident_vectors)
            resident_weights = [load_weights(step, index) for index in range(resident_count)]
            for row in rows:
                lhs = next(lhs_values)
                for index in range(self.nr_vectors):
                    is_resident = index < resident_count
                    weights = resident_weights[index] if is_resident else load_weights(step, index)
                    row[index] = target.accumulate(self.instruction, row[index], lhs, weights)

    def emit_sliding_step(
        self, first_pixel: Pointer, stride_bytes: Index, column_weights: Sequence[Sequence[Value]]
    ) -> None:
        """Emit one step for each column of a window with stride 1, loading each pixel once."""
        builder = self.builder
        for pixel in range(self.mr + len(column_weights) - 1):
            pointer = first_pixel + builder.emit_mul(pixel, stride_bytes)
            (lhs,) = self._emit_lhs_values([pointer], 0, 1)
            for column, vectors in enumerate(column_weights):
                if not 0 <= pixel - column < self.mr:
                    continue
                row = self.accumulators[pixel - column]
                for accumulator, weights in zip(row, vectors, strict=True):
                    accumulator.value = builder.target.accumulate(
                        self.instruction, accumulator.value, lhs, weights
                    )

    def emit_results(self, lane_maps: Sequence[LaneMap]) -> list[Value]:
        """Return one vector per lane map, with the partial sums of each filter reduced."""
        vectors = [accumulator.value for row in self.accumulators for accumulator in row]
        lane_count = self.builder.lane_count
        if self.instruction.row_count == 2:  # Each vector is a 2x2 block of pixels by filters.
            selections = [
                [
                    (pixel // 2 * self.nr_vectors + channel // 2, pixel % 2 * 2 + channel % 2)
                    for pixel, channel in lane_map
                ]
                for lane_map in lane_maps
            ]
            return permute_lanes(vectors, selections, lane_count)

        k_split = self.config.k_split
        while k_split > 2:
            even_lanes = range(0, 2 * lane_count, 2)
            odd_lanes = range(1, 2 * lane_count, 2)
            vectors = [
                left.shuffle(even_lanes, right) + left.shuffle(odd_lanes, right)
                for left, right in _pair_adjacent(vectors)
            ]
            k_split //= 2
        row_length = self.nr_vectors * self.config.filters_per_vector

        def gather_partial_sums(split_index: int) -> list[Value]:
            selections = [
                [
                    divmod((pixel * row_length + channel) * k_split + split_index, lane_count)
                    for pixel, channel in lane_map
                ]
                for lane_map in lane_maps
            ]
            return permute_lanes(vectors, selections, lane_count)

        if k_split == 1:
            return gather_partial_sums(0)
        pairs = zip(gather_partial_sums(0), gather_partial_sums(1), strict=True)
        return [left + right for left, right in pairs]

    def _emit_lhs_values(
        self, pixels: Sequence[Pointer], first_step: int, step_count: int
    ) -> Iterator[Value]:
        """Lazily emit the left operand of each step, for each row of accumulators."""
        lhs_dtype = self.instruction.lhs_dtype
        lane_count = self.builder.lane_count
        # One word is the group of input elements that a lane multiplies.
        word_dtype = lhs_dtype if self.instruction.group_size == 1 else INT32
        pixels = [pixel + first_step * self.step_bytes for pixel in pixels]
        if self.steps_per_load == 1:
            for pixel in pixels:
                words = _load_repeated(pixel, word_dtype, self.config.k_split, lane_count)
                yield words.bitcast(lhs_dtype)
            return
        word_count = step_count * self.step_bytes // word_dtype.itemsize
        capacity = self.builder.target.vector_bytes // word_dtype.itemsize
        vectors = [pixel.load(word_dtype, capacity, word_count) for pixel in pixels]
        for step in range(step_count):
            if self.instruction.row_count == 1:
                for vector in vectors:
                    yield vector.shuffle([step] * lane_count).bitcast(lhs_dtype)
            else:
                lanes = [2 * step, 2 * step + 1, capacity + 2 * step, capacity + 2 * step + 1]
                for upper, lower in _pair_adjacent(vectors):
                    yield upper.shuffle(lanes, lower).bitcast(lhs_dtype)


def _pair_adjacent(vectors: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    """Pair each even vector with the next. An unpaired last vector is paired with itself."""
    return zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)


def _load_repeated(pointer: Pointer, dtype: DType, count: int, lane_count: int) -> Value:
    """Load `count` elements, and repeat them to fill a vector of `lane_count` lanes."""
    if count == 1:
        return pointer.load(dtype).splat(lane_count)
    if count == 2 and dtype in (INT32, FLOAT32):
        return pointer.load(INT64).splat(lane_count // 2)
    return pointer.load(dtype, count).shuffle([lane % count for lane in range(lane_count)])
