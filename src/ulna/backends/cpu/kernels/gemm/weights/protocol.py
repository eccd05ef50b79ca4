"""The interface between the GEMM kernel and a weight format."""

from typing import NamedTuple, Protocol

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.microkernel import Panel
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.codegen.llvm.values import Index


class FilterBlock(NamedTuple):
    """The filters of one panel."""

    first: Index
    """The index of the first filter within its group."""
    size: int
    group: Index = 0


class GemmWeights(Protocol):
    """The stored right operand of one GEMM."""

    nbytes: int
    """The size of the packed data, which the pipeline planner tries to keep in cache."""
    varies_by_row: bool
    """Whether `get_panel` must be called again for each output row."""

    def get_panel(
        self,
        builder: KernelBuilder,
        filters: FilterBlock,
        *,
        row: Index = 0,
        pixel_count: Index = 1,
    ) -> Panel:
        """Emit the setup of the panel of `filters`, for `pixel_count` pixels from `row` on."""


class WeightFormat(Protocol):
    """A way to store weights. To add one, list an instance in `registry.WEIGHT_FORMATS`."""

    allows_k_split: bool
    """Whether `pack` accepts a config whose `k_split` was raised to fill a vector."""

    def is_applicable(self, problem: GemmProblem) -> bool:
        """Return whether the format can hold the weights of `problem`, and is profitable."""

    def pack(self, problem: GemmProblem, config: GemmConfig) -> GemmWeights:
        """Allocate the weights of `problem` in the layout that the tile of `config` reads."""
