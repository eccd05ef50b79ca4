"""Float32 weights that are stored as float16, and widened as they are loaded."""

import numpy as np

from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights, is_memory_bound
from ulna.ir.types import FLOAT16, FLOAT32, Array


class Float16Format:
    """Rounds the weights only under `use_float16_storage`. Otherwise they must convert exactly."""

    allows_k_split = True

    def is_applicable(self, problem: GemmProblem) -> bool:
        kernel = problem.kernel
        weights = problem.constant_weights
        if weights is None or problem.arithmetic.instruction.rhs_dtype != FLOAT32:
            return False
        if not kernel.target.has_float16_conversion:
            return False
        if kernel.allocator.use_float16_storage:
            return bool(np.abs(weights).max() <= np.finfo(FLOAT16).max)
        # Testing a prefix first rejects most float32 weights without a full pass.
        return is_memory_bound(problem) and _is_exact(weights.flat[:16]) and _is_exact(weights)

    def pack(self, problem: GemmProblem, config: GemmConfig) -> PackedWeights:
        return PackedWeights.from_problem(problem, config, FLOAT16)


def _is_exact(weights: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(weights.astype(FLOAT16), weights)
