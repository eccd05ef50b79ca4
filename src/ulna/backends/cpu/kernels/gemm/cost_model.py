"""Enumerates the register tiles of a GEMM, and selects one by an analytical model of the core."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Final

from ulna.backends.cpu.kernels.gemm.config import GemmConfig, GemmShape
from ulna.codegen.llvm.target import DotInstruction, Target

_MAX_ACCUMULATOR_ROWS: Final = 14
_MAX_NR_VECTORS: Final = 8
_RELOADING_TILE: Final = 3, 4, 3
"""The `mr`, `nr_vectors` and `reloaded_vectors` that fit 16 registers without a spill."""
_LOOP_INSTRUCTIONS_PER_STEP: Final = 2
_EXTRA_TILE_PENALTY: Final = 1.01
_EXTRA_PANEL_PENALTY: Final = 1.03
"""A remainder tile or panel is a second copy of the microkernel, which takes time to compile."""
_MIN_VARIABLE_PIXEL_COUNT: Final = 64
"""A variable M is assumed to amortize its remainder tile over at least this many pixels."""
_DYNAMIC_PIXEL_COUNT_HINT: Final = 1009
"""The size hint of a dynamic M. It is prime, so every `mr` above 1 pays for a remainder tile."""


def select_config(
    shape: GemmShape, target: Target, candidates: Iterable[GemmConfig] | None = None
) -> tuple[GemmConfig, float]:
    """Return the fastest of `candidates` (by default, all configs), and its cycles per pixel."""
    cycles = {
        config: _CycleModel.from_config(config, shape, target).estimate_cycles_per_pixel()
        for config in candidates or enumerate_configs(shape, target)
    }
    fastest = min(cycles, key=cycles.__getitem__)
    return fastest, cycles[fastest]


def enumerate_configs(shape: GemmShape, target: Target) -> Iterator[GemmConfig]:
    """Yield every config whose accumulators and operands fit in the target's registers."""
    instruction = shape.instruction
    for k_split in _enumerate_k_splits(shape, target.lane_count):
        vector_count = -(-shape.filter_count * k_split // target.lane_count)
        for nr_vectors in range(1, min(vector_count, _MAX_NR_VECTORS * instruction.row_count) + 1):
            if nr_vectors != vector_count and nr_vectors % k_split:
                continue
            max_row_count = _count_accumulator_rows(instruction, nr_vectors, target)
            if shape.pixel_count is not None and not shape.has_variable_pixel_count:
                max_row_count = min(max_row_count, shape.pixel_count)
            for row_count in range(1, max(max_row_count, 1) + 1):
                mr = row_count * instruction.row_count
                yield GemmConfig(instruction, target.lane_count, mr, nr_vectors, k_split)
    if shape.allows_reloads and target.has_memory_operands and not target.is_fused(instruction):
        mr, nr_vectors, reloaded_vectors = _RELOADING_TILE
        if shape.filter_count >= nr_vectors * target.lane_count:
            yield GemmConfig(instruction, target.lane_count, mr, nr_vectors, 1, reloaded_vectors)


def _enumerate_k_splits(shape: GemmShape, lane_count: int) -> Iterator[int]:
    instruction = shape.instruction
    yield instruction.row_count
    fills_several_vectors = shape.filter_count > lane_count and shape.filter_count % lane_count == 0
    if not shape.allows_k_split or instruction.row_count != 1 or fills_several_vectors:
        return
    for exponent in range(1, lane_count.bit_length()):
        k_split = 1 << exponent
        if k_split * instruction.group_size <= shape.run_length or shape.allows_overread:
            yield k_split


def _count_accumulator_rows(instruction: DotInstruction, nr_vectors: int, target: Target) -> int:
    """Count the rows of `nr_vectors` accumulators that fit in registers beside the operands."""
    register_count = target.register_count * 4 // instruction.accumulator_dtype.itemsize
    if not target.is_fused(instruction):
        register_count -= 1  # Holds the product until its addition.
    if not target.has_fma:
        register_count -= 1  # Two-operand SSE instructions overwrite a copy of their operand.
    if target.has_indexed_multiply:  # Each row holds its pixels; three registers stream weights.
        row_count = (register_count - 3) // (nr_vectors + instruction.row_count)
    else:  # One step's weights and one broadcast pixel are live.
        row_count = (register_count - nr_vectors - 1) // nr_vectors
    return min(row_count, _MAX_ACCUMULATOR_ROWS)


@dataclass(slots=True)
class _CycleModel:
    """Estimates the cycles of one GEMM with one config."""

    config: GemmConfig
    shape: GemmShape
    target: Target
    step_count: int
    cycles_per_weight_vector: float
    """Depends on the cache level that holds a panel."""

    @staticmethod
    def from_config(config: GemmConfig, shape: GemmShape, target: Target) -> _CycleModel:
        costs = target.costs
        step_count = shape.run_count * -(-shape.run_length // config.kr)
        panel_bytes = step_count * config.nr_vectors * target.vector_bytes
        if panel_bytes > target.l2_bytes // 2:
            load_cycles = target.vector_bytes / costs.l3_bytes_per_cycle
        elif panel_bytes <= target.l1_bytes * 3 // 4:
            load_cycles = 1 / costs.loads_per_cycle
        elif shape.skips_zeros:
            load_cycles = target.vector_bytes / costs.l2_sparse_bytes_per_cycle
        else:
            load_cycles = target.vector_bytes / costs.l2_bytes_per_cycle
        return _CycleModel(config, shape, target, step_count, load_cycles)

    def estimate_cycles_per_pixel(self) -> float:
        nr_vectors = self.config.nr_vectors
        vector_count = self.config.count_vectors(self.shape.filter_count)
        panel_count, remainder = divmod(vector_count, nr_vectors)
        cycles = panel_count * self._estimate_panel_cycles(nr_vectors)
        if remainder:
            cycles += _EXTRA_PANEL_PENALTY * self._estimate_panel_cycles(remainder)
        return cycles

    def _estimate_panel_cycles(self, nr_vectors: int) -> float:
        """Estimate the cycles per pixel of one panel, including its remainder tile."""
        mr = self.config.mr
        tile_cycles = self._estimate_tile_cycles(mr, nr_vectors)
        pixel_count = self.shape.pixel_count
        if pixel_count is None:
            pixel_count = _DYNAMIC_PIXEL_COUNT_HINT
        if not self.shape.has_variable_pixel_count or pixel_count % mr == 0:
            tile_count, remainder = divmod(pixel_count, mr)
            remainder_cycles = self._estimate_tile_cycles(remainder, nr_vectors) if remainder else 0
            return (tile_count * tile_cycles + remainder_cycles) / pixel_count
        # On average, half of the last remainder tile recomputes pixels of the previous tile.
        remainder_mr = self.config.compute_remainder_mr(self.target.costs)
        overlap_cycles = self._estimate_tile_cycles(remainder_mr, nr_vectors) / 2
        overlap_cycles /= max(pixel_count, _MIN_VARIABLE_PIXEL_COUNT)
        return _EXTRA_TILE_PENALTY * tile_cycles / mr + overlap_cycles

    def _estimate_tile_cycles(self, mr: int, nr_vectors: int) -> float:
        config = self.config
        costs = self.target.costs
        accumulator_count = -(-mr // config.instruction.row_count) * nr_vectors
        shuffle_count = mr / 2 if config.instruction.row_count == 2 else 0
        steps_per_load = config.lane_count if self.target.has_indexed_multiply else 1
        load_cycles = (mr / steps_per_load + nr_vectors) / costs.loads_per_cycle
        step_cycles = max(
            (accumulator_count + shuffle_count) / costs.multiplies_per_cycle,
            load_cycles,
            costs.multiply_latency + costs.stall_cycles_per_step,
            nr_vectors * self.cycles_per_weight_vector,
            self._estimate_issue_cycles(mr, nr_vectors),
        )
        step_cycles += load_cycles / 16  # Breaks ties in favor of fewer loads.
        step_count: float = self.step_count
        if self.shape.skips_zeros:
            # Half of one pixel's channels are nonzero. The union over a tile grows with `mr`.
            step_count *= min(0.5 + 0.08 * math.log2(mr), 1)
            step_cycles += 1  # Finds the next set bit.
        cycles = step_count * step_cycles + costs.cycles_per_tile
        if config.k_split > 1:  # The horizontal reduction of the partial sums.
            cycles += accumulator_count * (1.5 if config.k_split > 2 else 1)
        return cycles

    def _estimate_issue_cycles(self, mr: int, nr_vectors: int) -> float:
        """Estimate the cycles that a step's broadcasts and additions compete for vector pipes."""
        costs = self.target.costs
        multiply_count = mr * nr_vectors
        broadcast_count: float = mr
        column_count = self.shape.sliding_column_count
        fits_registers = self.config.mr + column_count + 2 <= self.target.register_count
        if self.config.nr_vectors == 1 and fits_registers:
            broadcast_count = (mr + column_count - 1) / column_count
        if self.target.is_fused(self.config.instruction):
            return (multiply_count + broadcast_count) / costs.multiplies_and_broadcasts_per_cycle
        load_count = broadcast_count + min(nr_vectors, self.config.resident_vectors)
        instruction_count = 2 * multiply_count + load_count + _LOOP_INSTRUCTIONS_PER_STEP
        return instruction_count / costs.vector_instructions_per_cycle
