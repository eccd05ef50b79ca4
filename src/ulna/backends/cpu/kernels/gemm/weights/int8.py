"""Weights of an int16 dot instruction that are stored as int8, and widened as they are loaded."""

from ulna.backends.cpu.kernels.gemm.arithmetic import fits_dtype
from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights, is_memory_bound
from ulna.ir.types import INT8, INT16


class WidenedInt8Format:
    """Halves the memory traffic on a target that has no int8 dot instruction."""

    allows_k_split = True

    def is_applicable(self, problem: GemmProblem) -> bool:
        return (
            problem.arithmetic.instruction.rhs_dtype == INT16
            and problem.constant_weights is not None
            and is_memory_bound(problem)
            and fits_dtype(problem.node.inputs[1], INT8)
        )

    def pack(self, problem: GemmProblem, config: GemmConfig) -> PackedWeights:
        return PackedWeights.from_problem(problem, config, INT8)
