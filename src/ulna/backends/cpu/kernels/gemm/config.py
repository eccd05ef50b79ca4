"""The dimensions of a GEMM, and the register tile of its microkernel.

A GEMM multiplies M pixels by N filters over K input elements. As in BLIS and XNNPACK, the
microkernel computes a tile of `mr` pixels by `nr` filters, and consumes `kr` elements per step.
"""

from dataclasses import dataclass

from ulna.codegen.llvm.cost_table import CostTable
from ulna.codegen.llvm.target import DotInstruction


@dataclass(frozen=True, kw_only=True)
class GemmShape:
    """The properties of a GEMM that determine its fastest `GemmConfig`."""

    instruction: DotInstruction
    pixel_count: int | None
    """M, the pixels that one pass over a panel of weights computes, or `None` if it is dynamic."""
    filter_count: int
    """N, the output channels of one group."""
    run_length: int
    run_count: int = 1
    """K consists of `run_count` contiguous runs of `run_length` input elements."""
    has_variable_pixel_count: bool = False
    """Whether M is known only at run time. It is then a multiple of `pixel_count`, if any."""
    allows_k_split: bool = False
    """Whether the weights can be packed for a `k_split` above 1."""
    allows_overread: bool = False
    """Whether a step may read past the end of a run that is shorter than `kr`."""
    allows_reloads: bool = False
    """Whether a weight vector needs no decoding, so that each pixel may load it again."""
    sliding_column_count: int = 1
    """The columns of a window that share each load of a pixel, if `nr_vectors` is 1."""
    skips_zeros: bool = False
    """Whether the kernel skips the steps at which all pixels of a tile are zero."""


@dataclass(frozen=True)
class GemmConfig:
    """The register tile of a microkernel, which also determines the layout of packed weights."""

    instruction: DotInstruction
    lane_count: int
    mr: int
    """Pixels per tile."""
    nr_vectors: int
    """Accumulator vectors per pixel."""
    k_split: int = 1
    """Lanes per filter. Each lane holds a partial sum, so that few filters still fill a vector."""
    reloaded_vectors: int = 0
    """The last weight vectors of a step, which are memory operands and so take no registers."""

    @property
    def resident_vectors(self) -> int:
        """The weight vectors of a step that are loaded once for all pixels."""
        return self.nr_vectors - self.reloaded_vectors

    @property
    def kr(self) -> int:
        """Input elements per step."""
        return self.k_split * self.instruction.group_size

    @property
    def filters_per_vector(self) -> int:
        return self.lane_count // self.k_split

    @property
    def nr(self) -> int:
        """Filters per tile, and per panel of packed weights."""
        return self.nr_vectors * self.filters_per_vector

    def compute_remainder_mr(self, costs: CostTable) -> int:
        """Compute the `mr` of remainder tiles: the smallest that hides the multiply latency."""
        min_accumulator_count = costs.multiplies_per_cycle * costs.multiply_latency
        min_row_count = -(-min_accumulator_count // self.nr_vectors)
        return min(self.mr, min_row_count * self.instruction.row_count)

    def count_vectors(self, filter_count: int) -> int:
        """Count the vectors that hold `filter_count` filters."""
        return -(-filter_count // self.filters_per_vector)

    def pad_filter_count(self, filter_count: int) -> int:
        """Round `filter_count` up to full vectors."""
        return self.count_vectors(filter_count) * self.filters_per_vector

    def __str__(self) -> str:
        tile = f"{self.mr}x{self.nr}"
        return f"{tile}, k_split {self.k_split}" if self.k_split > 1 else tile
