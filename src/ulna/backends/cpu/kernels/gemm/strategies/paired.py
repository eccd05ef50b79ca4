"""A pointwise strategy for cores whose floating-point adders are separate from the multipliers.

Winograd's inner product computes two terms with one multiplication and two additions:

    x0 w0 + x1 w1  =  (x0 + w1) (x1 + w0)  -  x0 x1  -  w0 w1

The last two products are summed once per pixel and once per filter. Of every three channels, two
are paired and one is multiplied directly, which saturates two multipliers and two adders.

`x + w` is precise only if both have similar magnitudes. Channels, pixels and filters are therefore
each scaled by a power of two, which is exact. Signs alternate, so that the corrections are small.

The rounding error is proportional to `x0 x1` and `w0 w1`, not to the terms `x w`. A pixel is
therefore paired only if its magnitude is spread over many channels that every filter uses. A pixel
with outliers, few nonzero channels or a non-finite value falls back to the direct sum.
"""

from collections.abc import Sequence
from typing import Final

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.cost_model import select_config
from ulna.backends.cpu.kernels.gemm.loop_nest import GemmLoopNest
from ulna.backends.cpu.kernels.gemm.microkernel import Panel
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.strategies.packed_lhs import (
    PixelBlock,
    allocate_vector,
    compute_block_size,
    emit_block_loop,
    emit_scaled_store,
    get_pointwise_weights,
    load_broadcast,
    load_per_filter,
)
from ulna.backends.cpu.kernels.gemm.strategies.paired_lhs import (
    FALLBACK_FLAG_OFFSET,
    PAIR_SUM_OFFSET,
    SCALE_OFFSET,
    PairedLhsPacker,
)
from ulna.backends.cpu.kernels.gemm.strategies.paired_weights import NormalizedWeights
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock, GemmWeights
from ulna.codegen.llvm.builder import Variable
from ulna.codegen.llvm.target import F32
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.types import FLOAT32, INT32

_MIN_REGISTER_COUNT: Final = 32
_MIN_PIXEL_COUNT: Final = 8
_MR_CANDIDATES: Final = range(6, 11)
_NR_VECTORS: Final = 2
"""The weights of three steps stay in registers, so `nr` is small and `mr` is large."""
_TRIPLES_PER_PARTIAL_SUM: Final = 32

type _Accumulators = list[list[Variable[Value]]]
"""Indexed by pixel, and then by vector of filters."""


class PairedStrategy:
    """Computes all pixels by pairing, and then recomputes the flagged ones by the direct sum."""

    label = "paired"

    @staticmethod
    def is_applicable(problem: GemmProblem) -> bool:
        target = problem.kernel.target
        if not target.has_separate_add_pipes or target.register_count < _MIN_REGISTER_COUNT:
            return False
        weights = get_pointwise_weights(problem.node)
        if weights is None or get_size_hint(problem.pixel_count) < _MIN_PIXEL_COUNT:
            return False
        costs = target.costs
        filter_count, channel_count = weights.shape
        saved_cycles = costs.paired_savings_per_multiply * weights.size / target.lane_count
        input_cycles = costs.paired_cycles_per_input_vector * channel_count / target.lane_count
        output_cycles = costs.paired_cycles_per_output_vector * filter_count / target.lane_count
        if saved_cycles <= costs.paired_cycles_per_pixel + input_cycles + output_cycles:
            return False
        return NormalizedWeights.from_weights(weights).can_pair()

    def __init__(self, problem: GemmProblem) -> None:
        target = problem.kernel.target
        allocator = problem.kernel.allocator
        candidates = [GemmConfig(F32, target.lane_count, mr, _NR_VECTORS) for mr in _MR_CANDIDATES]
        shape = problem.make_shape(allows_k_split=False)
        config, dense_cycles = select_config(shape, target, candidates)
        self.cycles_per_pixel = target.costs.paired_cycle_ratio * dense_cycles
        self.loops = GemmLoopNest.from_config(problem, config)

        weights = problem.constant_weights
        assert weights is not None
        normalized = NormalizedWeights.from_weights(weights[0, :, 0])
        self.triple_count = normalized.triple_count
        self.block_size = compute_block_size(self.loops, weights[0, 0].nbytes)
        self.packer = PairedLhsPacker(allocator, normalized, self.block_size)
        self.workspace_bytes = self.packer.workspace_bytes
        self.filter_scales = allocate_vector(allocator, normalized.filter_scales)
        self.filter_corrections = allocate_vector(allocator, -normalized.compute_pair_sums())
        interleaved = normalized.interleave_triples().reshape(weights.shape)
        self.weights: GemmWeights = PackedWeights(
            allocator, config, weights.shape, FLOAT32, lambda: interleaved, problem.pixel_count
        )

    def emit(self, builder: KernelBuilder) -> None:
        for block in emit_block_loop(builder, self.loops, self.block_size):
            self.packer.emit_pack_lhs(builder, block)
            for filters in self.loops.emit_panel_loop(builder):
                self._emit_panel(builder, block, filters)

    def _emit_panel(self, builder: KernelBuilder, block: PixelBlock, filters: FilterBlock) -> None:
        panel = self.weights.get_panel(builder, filters, pixel_count=block.pixel_count)
        record_bytes = self.packer.record_bytes

        def emit_tile(pixel: Index, mr: int, *, is_paired: bool) -> None:
            records = [
                builder.scratch + pixel * record_bytes + row * record_bytes for row in range(mr)
            ]
            emit_k_loop = self._emit_paired_k_loop if is_paired else self._emit_direct_k_loop
            accumulators = emit_k_loop(builder, records, panel, filters)
            self._emit_remainder(builder, records, panel, accumulators)
            epilogue = block.epilogue.advance(pixel, filters.first)
            products = [[accumulator.value for accumulator in row] for row in accumulators]
            scales = [record + self.packer.trailer_offset + SCALE_OFFSET for record in records]
            emit_scaled_store(
                builder, self.loops, products, scales, self.filter_scales, filters, epilogue
            )

        for pixel, mr in self.loops.emit_tile_loop(builder, block.pixel_count):
            emit_tile(pixel, mr, is_paired=True)
        # Flagged pixels are overwritten one by one, so that no result depends on its neighbors.
        with builder.emit_if((builder.scratch + self.packer.block_flag_offset).load(INT32) != 0):
            for pixel in builder.emit_for(0, block.pixel_count):
                trailer = builder.scratch + pixel * record_bytes + self.packer.trailer_offset
                with builder.emit_if((trailer + FALLBACK_FLAG_OFFSET).load(INT32) != 0):
                    emit_tile(pixel, 1, is_paired=False)

    def _load_triple(self, record: Pointer, index: Index) -> list[Value]:
        """Broadcast the three channels of triple `index`: its pair, and its single channel."""
        itemsize = FLOAT32.itemsize
        pair = record + index * (2 * itemsize)
        single = record + index * itemsize + 2 * self.triple_count * itemsize
        return [load_broadcast(pointer) for pointer in (pair, pair + itemsize, single)]

    def _emit_paired_k_loop(
        self, builder: KernelBuilder, records: Sequence[Pointer], panel: Panel, filters: FilterBlock
    ) -> _Accumulators:
        """Accumulate all triples onto the corrections `-sum(w0 w1) - sum(x0 x1)`."""
        multiply_add = builder.target.multiply_add
        corrections = load_per_filter(builder, self.filter_corrections, filters)
        accumulators = []
        for record in records:
            pair_sum = load_broadcast(record + self.packer.trailer_offset + PAIR_SUM_OFFSET)
            accumulators.append([builder.make_variable(value - pair_sum) for value in corrections])
        for triple in builder.emit_for(0, self.triple_count):
            load_weights = panel(3 * triple)
            weights = [
                [load_weights(step, index) for step in range(3)]
                for index in range(len(corrections))
            ]
            for record, row in zip(records, accumulators, strict=True):
                x0, x1, x2 = self._load_triple(record, triple)
                for accumulator, (w0, w1, w2) in zip(row, weights, strict=True):
                    partial_sum = multiply_add(x0 + w1, x1 + w0, accumulator.value)
                    accumulator.value = multiply_add(x2, w2, partial_sum)
        return accumulators

    def _emit_direct_k_loop(
        self, builder: KernelBuilder, records: Sequence[Pointer], panel: Panel, filters: FilterBlock
    ) -> _Accumulators:
        """Accumulate all triples of one pixel by the direct sum.

        Each channel of a triple has separate partial sums, which hides the latency. They restart
        periodically, so that an outlier coarsens the rounding of only a few additions.
        """
        (record,) = records
        multiply_add = builder.target.multiply_add
        zero = builder.make_constant(0, FLOAT32, builder.lane_count)
        row = [builder.make_variable(zero) for _ in range(0, filters.size, builder.lane_count)]
        for start in builder.emit_for(0, self.triple_count, _TRIPLES_PER_PARTIAL_SUM):
            partial_sums = [[builder.make_variable(zero) for _ in range(3)] for _ in row]
            stop = builder.emit_min(start + _TRIPLES_PER_PARTIAL_SUM, self.triple_count)
            for triple in builder.emit_for(start, stop):
                load_weights = panel(3 * triple)
                for step, x in enumerate(self._load_triple(record, triple)):
                    for index, step_sums in enumerate(partial_sums):
                        weights = load_weights(step, index)
                        step_sums[step].value = multiply_add(x, weights, step_sums[step].value)
            for accumulator, (first, second, third) in zip(row, partial_sums, strict=True):
                accumulator.value += first.value + second.value + third.value
        return [row]

    def _emit_remainder(
        self,
        builder: KernelBuilder,
        records: Sequence[Pointer],
        panel: Panel,
        accumulators: _Accumulators,
    ) -> None:
        """Accumulate the one or two channels that are in no triple."""
        for channel in range(3 * self.triple_count, self.packer.channel_count):
            vectors = [panel(channel)(0, index) for index in range(len(accumulators[0]))]
            for record, row in zip(records, accumulators, strict=True):
                x = load_broadcast(record + channel * FLOAT32.itemsize)
                for accumulator, weights in zip(row, vectors, strict=True):
                    accumulator.value = builder.target.multiply_add(x, weights, accumulator.value)
