"""The accumulators of one GEMM invocation, and the microkernels that update them."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

from ulna.backends.gpu.kernels.context import KernelContext, OutputVector
from ulna.backends.gpu.kernels.gemm_config import (
    SHARED_TILE_SIDE,
    GemmConfig,
    GemmShape,
    Microkernel,
    list_gemm_candidates,
    select_gemm_config,
)
from ulna.backends.gpu.kernels.images import Pixel
from ulna.backends.gpu.kernels.rows import emit_channels
from ulna.backends.gpu.kernels.shader import ShaderBuilder, WorkgroupArray
from ulna.backends.gpu.kernels.weights import PackedWeights, RhsLoader
from ulna.codegen.wgsl.builder import Variable
from ulna.codegen.wgsl.values import LANE_COUNT, Index, Value
from ulna.ir.dims import Dim, DimEvaluator, ceil_div
from ulna.ir.types import INT32, UINT8, DType

UINT8_OFFSET: Final = 128
"""`I8_DOT4` subtracts this from uint8 inputs, which makes them int8."""


def select_tuned_config(
    context: KernelContext, shape: GemmShape, *, parameter: str = "gemm", is_int8: bool = False
) -> GemmConfig:
    """`is_int8` is whether both operands have 8 bits, which depends on the weights' values."""

    def list_candidates(evaluate: DimEvaluator) -> list[GemmConfig]:
        static_shape = GemmShape(*map(evaluate, shape))
        return list_gemm_candidates(static_shape, context.target, is_int8=is_int8)

    default = select_gemm_config(shape, context.target)
    config = context.select_parameter(parameter, default, list_candidates)
    return default if config.microkernel is Microkernel.I8_DOT4 and not is_int8 else config


@contextmanager
def emit_gemm_shader(
    context: KernelContext, shape: GemmShape, config: GemmConfig
) -> Iterator[tuple[ShaderBuilder, GemmTile]]:
    """Append a shader with one invocation for each tile and split of the GEMM."""
    is_shared = config.microkernel is Microkernel.SHARED
    with context.emit_shader(SHARED_TILE_SIDE**2 if is_shared else None) as builder:
        yield builder, GemmTile(builder, shape, config, context.node.dtype)


class GemmTile:
    """One invocation's tile. Beyond the matrix, it repeats the last row or column."""

    def __init__(
        self, builder: ShaderBuilder, shape: GemmShape, config: GemmConfig, dtype: DType
    ) -> None:
        self._builder = builder
        self._depth = shape.depth
        self._config = config
        self._dtype = dtype
        panel_count = config.count_panels(shape)
        self.batch_index, panel_index, row_block, self._panel_column = builder.emit_launch(
            shape.batch_count,
            panel_count,
            config.count_row_blocks(shape),
            config.panel_width,
            split_k=config.split_k,
        )
        self._panel_index = self.batch_index * builder.load_dim(panel_count) + panel_index
        rows = [row_block * config.mr + row for row in range(config.mr)]
        columns = [
            (panel_index * config.nr_vectors + column) * config.panel_width + self._panel_column
            for column in range(config.nr_vectors)
        ]
        self.row_indices, self._row_masks = self._clamp_indices(
            rows, shape.row_count, config.row_granularity
        )
        self.vec4_indices, self._column_masks = self._clamp_indices(
            columns, shape.column_vec4_count, config.nr_vectors * config.panel_width
        )
        zero = builder.make_constant(0, dtype)
        positions = itertools.product(range(config.mr), range(config.nr_vectors))
        self._accumulators = {position: Variable(zero) for position in positions}

    def accumulate(self, lhs: Sequence[Pixel], load_rhs: RhsLoader) -> None:
        """Add the products over the depth. `lhs` has one pixel for each of `row_indices`."""
        match self._config.microkernel:
            case Microkernel.DIRECT:
                self._accumulate_direct(lhs, load_rhs)
            case Microkernel.SHARED:
                self._accumulate_shared(lhs, load_rhs)
            case Microkernel.I8_DOT4:
                self._accumulate_dot4(lhs, load_rhs)

    def accumulate_packed(
        self, lhs: Sequence[Pixel], weights: PackedWeights, tap: Index = 0
    ) -> None:
        load_rhs = weights.make_loader(self._builder, self._panel_index, self._panel_column, tap)
        self.accumulate(lhs, load_rhs)

    def emit_results(self) -> Iterator[OutputVector]:
        """Sum the accumulators over the splits. The indices are relative to the batch item."""
        partials = [accumulator.load() for accumulator in self._accumulators.values()]
        values = self._builder.reduce_splits(partials, "sum")
        for (row, column), value in zip(self._accumulators, values, strict=True):
            should_store = self._row_masks[row] & self._column_masks[column]
            yield OutputVector(
                self.row_indices[row], self.vec4_indices[column], value, should_store
            )

    def _accumulate_direct(self, lhs: Sequence[Pixel], load_rhs: RhsLoader) -> None:
        builder = self._builder

        def accumulate_lanes(k: Index, k_lanes: Sequence[int]) -> None:
            lhs_vectors = [pixel.load_centered(k) for pixel in lhs]
            for lane in k_lanes:
                for (row, column), accumulator in self._accumulators.items():
                    lhs_value = lhs_vectors[row].extract_lane(lane)
                    accumulator.add_product(lhs_value, load_rhs(k, lane, column))

        for k in builder.emit_for(self._depth // LANE_COUNT, builder.split_index, builder.split_k):
            accumulate_lanes(k, range(LANE_COUNT))
        # The padding of the last vec4 may hold NaN, so it must not even be multiplied by zero.
        last_k = builder.load_dim(self._depth // LANE_COUNT)
        remainder = builder.load_dim(self._depth % LANE_COUNT)
        if isinstance(remainder, int) and builder.split_k == 1:
            if remainder:
                accumulate_lanes(last_k, range(remainder))
            return
        for lane in range(remainder if isinstance(remainder, int) else LANE_COUNT - 1):
            is_in_range = builder.make_index(remainder) > lane
            with builder.emit_if(is_in_range & (builder.make_index(builder.split_index) == 0)):
                accumulate_lanes(last_k, [lane])

    def _accumulate_shared(self, lhs: Sequence[Pixel], load_rhs: RhsLoader) -> None:
        """Copy blocks of `SHARED_TILE_SIDE` depth vectors to workgroup memory, and multiply those.

        The invocation at `(y, x)` of the workgroup copies depth `x` of its rows, and depth `y` of
        its columns. Depths beyond the matrix are zero in both operands.
        """
        builder = self._builder
        side = SHARED_TILE_SIDE
        rhs_planes = list(itertools.product(range(LANE_COUNT), range(self._config.nr_vectors)))
        lhs_block = builder.declare_workgroup_array(self._dtype, len(lhs) * side**2)
        rhs_block = builder.declare_workgroup_array(self._dtype, len(rhs_planes) * side**2)
        local_index = builder.get_local_index()
        y, x = builder.emit_divmod(local_index, side)
        depth = builder.load_dim(self._depth)
        k_vec4_count = ceil_div(self._depth, LANE_COUNT)
        last_k = builder.load_dim(k_vec4_count - 1)
        for first_k in builder.emit_for(k_vec4_count, 0, side):
            k = builder.make_index(first_k + x)
            is_in_range = emit_channels(builder, k) < depth
            for row, pixel in enumerate(lhs):
                value = is_in_range.select(pixel.load_centered(k.call("min", last_k)), 0)
                lhs_block.store(local_index + row * side**2, value)
            k = builder.make_index(first_k + y)
            for plane, (lane, column) in enumerate(rhs_planes):
                value = load_rhs(k.call("min", last_k), lane, column)
                value = (k * LANE_COUNT + lane < depth).select(value, 0)
                rhs_block.store(local_index + plane * side**2, value)
            builder.emit_barrier()
            self._multiply_blocks(lhs_block, rhs_block, y * side, x)
            builder.emit_barrier()

    def _multiply_blocks(
        self, lhs_block: WorkgroupArray, rhs_block: WorkgroupArray, lhs_start: Index, x: Index
    ) -> None:
        side = SHARED_TILE_SIDE
        rhs_planes = itertools.product(range(LANE_COUNT), range(self._config.nr_vectors))
        for k in self._builder.emit_for(side):
            lhs_vectors = [
                lhs_block.load(lhs_start + k + row * side**2) for row in range(self._config.mr)
            ]
            for plane, (lane, column) in enumerate(rhs_planes):
                rhs_vector = rhs_block.load(k * side + x + plane * side**2)
                for row, lhs_vector in enumerate(lhs_vectors):
                    accumulator = self._accumulators[row, column]
                    accumulator.add_product(lhs_vector.extract_lane(lane), rhs_vector)

    def _accumulate_dot4(self, lhs: Sequence[Pixel], load_rhs: RhsLoader) -> None:
        """Sum uncentered inputs; the caller corrects the bias. The weights' padding is zero."""
        builder = self._builder
        k_vec4_count = ceil_div(self._depth, LANE_COUNT)
        for k in builder.emit_for(k_vec4_count, builder.split_index, builder.split_k):
            lhs_words = [_load_int8_word(pixel, k) for pixel in lhs]
            for (row, column), accumulator in self._accumulators.items():
                rhs_words = load_rhs(k, 0, column)
                dots = ", ".join(
                    f"dot4I8Packed(bitcast<u32>({lhs_words[row]}), {rhs_words}[{lane}])"
                    for lane in range(LANE_COUNT)
                )
                accumulator.store(accumulator.load() + builder.emit_pure(f"vec4({dots})", INT32))

    def _clamp_indices(
        self, indices: list[Index], size: Dim, granularity: int
    ) -> tuple[list[Index], list[Value]]:
        """Clamp `indices` to `size`, and return for each whether this invocation stores it."""
        builder = self._builder
        if size % granularity == 0:
            return indices, [builder.is_leader] * len(indices)
        values = [builder.make_index(index) for index in indices]
        last_index = builder.load_dim(size - 1)
        clamped: list[Index] = [value.call("min", last_index) for value in values]
        return clamped, [builder.is_leader & (value <= last_index) for value in values]


def _load_int8_word(pixel: Pixel, vec4_index: Index) -> Value:
    """Load four channels as packed int8. Padding gives the zero point."""
    word = pixel.row.load_packed_bytes(vec4_index)
    word = pixel.mask_padding(word, _repeat_byte(pixel.zero_point))
    return word ^ _repeat_byte(UINT8_OFFSET) if pixel.row.view.dtype == UINT8 else word


def _repeat_byte(byte: int) -> int:
    """Return the int32 whose four bytes each equal the low byte of `byte`."""
    return int.from_bytes(bytes([byte & 0xFF] * LANE_COUNT), signed=True)
