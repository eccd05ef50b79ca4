"""GEMM tile configurations: the cost model that selects one, and the candidates for tuning."""

import dataclasses
import itertools
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Final, NamedTuple

from ulna.backends.gpu.target import Target
from ulna.codegen.wgsl.values import LANE_COUNT
from ulna.ir.dims import Dim, ceil_div, get_size_hint

LOAD_COST: Final = 4
"""The cost of loading or storing a `vec4`. The unit of cost is one `vec4` multiply-add."""
SHARED_TILE_SIDE: Final = 8
"""A `SHARED` workgroup is a square of invocations with this side."""
_FETCH_COST: Final = 16
"""The additional cost of the one load that brings a `vec4` of weights from main memory."""
_PROLOGUE_COST: Final = 32
"""The cost of an invocation's index arithmetic."""
_ACCESSES_PER_REDUCTION_LEVEL: Final = 3
_MAX_MR: Final = 8
_MAX_NR_VECTORS: Final = 4
_DEFAULT_SPLITS: Final = (1, 4, 16)
_TUNED_SPLITS: Final = (1, 2, 4, 8, 16, 32)
_PANEL_WIDTHS: Final = (8, 7, 6, 9, 10, 5, 11, 12, 4, 13, 3)
"""In order of preference. A width of 8 makes the default workgroup square."""
_SHARED_TILES: Final = ((4, 2), (4, 1), (8, 2), (2, 1), (8, 1), (2, 2))
"""`(mr, nr_vectors)`. The largest fills 16 KiB of workgroup memory."""
_OCCUPANCY_FACTORS: Final = (1, 4, 0.25, 16)
"""`Target.min_invocation_count` is an estimate, so tuning ranks tiles at these multiples of it."""
_CANDIDATES_PER_OCCUPANCY: Final = 8


class Microkernel(Enum):
    """The inner loop of a GEMM. The values are the suffixes of `Step.tile`."""

    DIRECT = ""
    """Loads both operands from storage buffers."""
    SHARED = " shared"
    """The workgroup first copies blocks of both operands to workgroup memory."""
    I8_DOT4 = " dot4"
    """Multiplies words of four 8-bit values with `dot4I8Packed`."""


class GemmShape(NamedTuple):
    """`batch_count` products of `[row_count, taps * depth]` by `[taps * depth, column_count]`."""

    batch_count: Dim
    row_count: Dim
    column_count: Dim
    depth: Dim
    tap_count: int = 1

    @property
    def column_vec4_count(self) -> Dim:
        return ceil_div(self.column_count, LANE_COUNT)


@dataclass(frozen=True)
class GemmConfig:
    """Each invocation accumulates `mr` rows by `nr_vectors` `vec4` columns."""

    mr: int
    nr_vectors: int
    panel_width: int
    """The consecutive invocations that share their rows, and take consecutive `vec4` columns."""
    split_k: int
    """The invocations that share each sum."""
    microkernel: Microkernel = Microkernel.DIRECT

    @property
    def row_granularity(self) -> int:
        """The rows are rounded up to a multiple of this."""
        return self.mr * SHARED_TILE_SIDE if self.microkernel is Microkernel.SHARED else self.mr

    def count_row_blocks(self, shape: GemmShape) -> Dim:
        return ceil_div(shape.row_count, self.row_granularity) * (self.row_granularity // self.mr)

    def count_panels(self, shape: GemmShape) -> Dim:
        return ceil_div(shape.column_vec4_count, self.nr_vectors * self.panel_width)

    def __str__(self) -> str:
        split_suffix = f"/{self.split_k}" if self.split_k > 1 else ""
        return f"{self.mr}x{self.nr_vectors * LANE_COUNT}{split_suffix}{self.microkernel.value}"


def select_gemm_config(shape: GemmShape, target: Target) -> GemmConfig:
    """Return the configuration with the lowest estimated cost."""
    return _rank_configs(_get_shape_hint(shape), target, _DEFAULT_SPLITS)[0]


def list_gemm_candidates(shape: GemmShape, target: Target, *, is_int8: bool) -> list[GemmConfig]:
    """List the configurations to time for a static `shape`. `is_int8` adds `I8_DOT4` ones."""
    rankings = []
    for factor in _OCCUPANCY_FACTORS:
        invocation_count = int(target.min_invocation_count * factor)
        scaled_target = dataclasses.replace(target, min_invocation_count=invocation_count)
        ranking = _rank_configs(shape, scaled_target, _TUNED_SPLITS)[:_CANDIDATES_PER_OCCUPANCY]
        if is_int8:
            rankings.append(
                [dataclasses.replace(config, microkernel=Microkernel.I8_DOT4) for config in ranking]
            )
        rankings.append(ranking)
    rankings.append(
        [
            GemmConfig(mr, nr_vectors, SHARED_TILE_SIDE, 1, Microkernel.SHARED)
            for mr, nr_vectors in _SHARED_TILES
            if mr * SHARED_TILE_SIDE <= 2 * get_size_hint(shape.row_count)
        ]
    )
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*rankings))
    return list(dict.fromkeys(config for config in interleaved if config is not None))


def estimate_gemm_cost(config: GemmConfig, shape: GemmShape, target: Target) -> int:
    """Estimate the work of all invocations, including those that a small GEMM leaves idle."""
    shape = _get_shape_hint(shape)
    accumulator_count = config.mr * config.nr_vectors
    load_count = config.mr + LANE_COUNT * config.nr_vectors
    iteration_cost = LOAD_COST * load_count + LANE_COUNT * accumulator_count
    iteration_count = shape.tap_count * ceil_div(shape.depth, LANE_COUNT * config.split_k)
    reduction_accesses = _ACCESSES_PER_REDUCTION_LEVEL * (config.split_k.bit_length() - 1)
    epilogue_cost = LOAD_COST * accumulator_count * (1 + reduction_accesses)
    invocation_cost = _PROLOGUE_COST + iteration_count * iteration_cost + epilogue_cost
    block_count = shape.batch_count * config.count_panels(shape) * config.count_row_blocks(shape)
    invocation_count = get_size_hint(block_count * config.panel_width * config.split_k)
    occupied_count = max(invocation_count, target.min_invocation_count)
    weight_vec4_count = shape.batch_count * shape.tap_count * shape.depth * shape.column_vec4_count
    return get_size_hint(invocation_cost * occupied_count + _FETCH_COST * weight_vec4_count)


def _get_shape_hint(shape: GemmShape) -> GemmShape:
    return GemmShape(*map(get_size_hint, shape))


@cache
def _rank_configs(shape: GemmShape, target: Target, splits: tuple[int, ...]) -> list[GemmConfig]:
    """Return the `DIRECT` configurations for a static `shape`, by increasing estimated cost."""
    max_split = max(get_size_hint(shape.depth) // LANE_COUNT, 1)
    configs = [
        GemmConfig(mr, nr_vectors, _select_panel_width(shape, nr_vectors), split_k)
        for split_k in splits
        for mr in range(1, _MAX_MR + 1)
        for nr_vectors in range(1, _MAX_NR_VECTORS + 1)
        if mr * nr_vectors <= target.accumulator_count and split_k <= max_split
    ]
    return sorted(configs, key=lambda config: estimate_gemm_cost(config, shape, target))


def _select_panel_width(shape: GemmShape, nr_vectors: int) -> int:
    """Select the width that leaves the fewest idle invocations in the last panel."""
    column_tile_count = get_size_hint(ceil_div(shape.column_vec4_count, nr_vectors))
    if column_tile_count <= _PANEL_WIDTHS[0]:
        return column_tile_count
    return min(_PANEL_WIDTHS, key=lambda width: -column_tile_count % width)
