"""The weight formats, and the selection among them."""

from typing import Final

from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.weights.float16 import Float16Format
from ulna.backends.cpu.kernels.gemm.weights.int8 import WidenedInt8Format
from ulna.backends.cpu.kernels.gemm.weights.native import NativeFormat
from ulna.backends.cpu.kernels.gemm.weights.protocol import WeightFormat
from ulna.backends.cpu.kernels.gemm.weights.unpacked import UnpackedFormat
from ulna.ir.switches import is_disabled

WEIGHT_FORMATS: Final[list[WeightFormat]] = [Float16Format(), WidenedInt8Format()]
"""In order of preference. `ULNA_DISABLE` skips a format by its class name."""


def select_weight_format(problem: GemmProblem) -> WeightFormat:
    """Return the first registered format that applies to `problem`, or else a default one."""
    enabled = [
        candidate for candidate in WEIGHT_FORMATS if not is_disabled(type(candidate).__name__)
    ]
    candidates: list[WeightFormat] = [*enabled, NativeFormat(), UnpackedFormat()]
    return next(candidate for candidate in candidates if candidate.is_applicable(problem))
