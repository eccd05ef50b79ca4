"""The interface of a GEMM strategy, and the selection among the strategies."""

from typing import Final, Protocol

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.loop_nest import GemmLoopNest
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.strategies.acc16 import Acc16Strategy
from ulna.backends.cpu.kernels.gemm.strategies.dense import DenseStrategy
from ulna.backends.cpu.kernels.gemm.strategies.paired import PairedStrategy
from ulna.backends.cpu.kernels.gemm.strategies.scaled_int16 import ScaledInt16Strategy
from ulna.backends.cpu.kernels.gemm.strategies.sparse import SparseStrategy
from ulna.backends.cpu.kernels.gemm.weights.protocol import GemmWeights
from ulna.ir.dims import Dim
from ulna.ir.switches import is_disabled


class GemmStrategy(Protocol):
    """An algorithm for one GEMM. It selects the tile, packs the weights and emits the loops."""

    label: str
    """The value of `step.kernel`. It is for display only."""
    loops: GemmLoopNest
    weights: GemmWeights
    cycles_per_pixel: float
    """The estimated cost of one pixel of one group."""

    @property
    def workspace_bytes(self) -> Dim: ...

    @staticmethod
    def is_applicable(problem: GemmProblem) -> bool:
        """Return whether the strategy can compute `problem`, and is profitable."""

    def __init__(self, problem: GemmProblem) -> None: ...

    def emit(self, builder: KernelBuilder) -> None:
        """Emit the code of one work item."""


STRATEGIES: Final[list[type[GemmStrategy]]] = [
    Acc16Strategy,
    ScaledInt16Strategy,
    SparseStrategy,
    PairedStrategy,
]
"""In order of preference. `ULNA_DISABLE` skips a strategy by its class name."""


def select_strategy(problem: GemmProblem) -> GemmStrategy:
    """Instantiate the first registered strategy that applies, or else `DenseStrategy`."""
    for strategy_type in STRATEGIES:
        if not is_disabled(strategy_type.__name__) and strategy_type.is_applicable(problem):
            return strategy_type(problem)
    return DenseStrategy(problem)
