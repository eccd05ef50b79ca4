"""Constant weights, packed in the operand dtype of the dot instruction."""

from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights


class NativeFormat:
    """The default for constant weights. A load needs no conversion."""

    allows_k_split = True

    def is_applicable(self, problem: GemmProblem) -> bool:
        return problem.constant_weights is not None

    def pack(self, problem: GemmProblem, config: GemmConfig) -> PackedWeights:
        return PackedWeights.from_problem(problem, config, config.instruction.rhs_dtype)
