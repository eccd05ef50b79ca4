"""Finds the first tensor at which a compiled model diverges from another backend or engine."""

from ulna.tools.compare.report import Comparison, TensorCheck
from ulna.tools.compare.stepwise import compare_steps
from ulna.tools.compare.tolerance import FLOAT_TOLERANCE, is_within_tolerance

__all__ = ["FLOAT_TOLERANCE", "Comparison", "TensorCheck", "compare_steps", "is_within_tolerance"]
