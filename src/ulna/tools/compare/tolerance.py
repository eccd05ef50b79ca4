"""Measures the difference between two tensors, and defines the allowed difference."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna.ir.types import Array

FLOAT_TOLERANCE: Final = 1e-4
"""Relative to the expected tensor's maximum magnitude, or to 1 if that is smaller."""
FLOAT16_TOLERANCE: Final = 1e-2


def compute_max_difference(actual: Array, expected: Array) -> float:
    """Return the maximum absolute difference: infinity if the shapes or the NaNs do not match."""
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype.kind in "OSU":
        return 0 if np.array_equal(actual, expected) else math.inf
    are_both_nan = (actual != actual) & (expected != expected)
    mismatches = (actual != expected) & ~are_both_nan
    wide_type = complex if actual.dtype.kind == "c" else float
    errors = actual[mismatches].astype(wide_type) - expected[mismatches].astype(wide_type)
    difference = float(np.abs(errors).max(initial=0))
    if actual.dtype.kind in "iu" and mismatches.any():
        return max(difference, 1)  # Distinct 64-bit integers can round to the same float.
    return math.inf if math.isnan(difference) else difference


def compute_relative_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """Return the maximum, over all numeric outputs, of the error's L2 norm over the output's."""
    errors = [0.0]
    for actual_output, expected_output in zip(actual, expected, strict=True):
        if not isinstance(actual_output, np.ndarray) or actual_output.dtype.kind not in "fiu":
            continue
        if actual_output.shape != expected_output.shape:
            return math.inf
        reference = expected_output.astype(float).ravel()
        error_norm = float(np.linalg.norm(actual_output.ravel() - reference))
        errors.append(error_norm / (float(np.linalg.norm(reference)) or 1))
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def compute_allowed_difference(expected: Array, tolerance: float, level_count: int = 0) -> float:
    """Scale `tolerance` for a float tensor. A quantized one may differ by `level_count` levels."""
    if expected.dtype.kind not in "fc":
        return level_count if is_quantized_dtype(expected.dtype) else 0
    max_magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    return max(tolerance, 2 * float(np.finfo(expected.dtype).eps)) * max_magnitude


def is_within_tolerance(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: float = FLOAT_TOLERANCE
) -> bool:
    """Return whether all tensors match. Sequence and map outputs are ignored."""
    return len(actual) == len(expected) and all(
        compute_max_difference(actual_output, expected_output)
        <= compute_allowed_difference(expected_output, tolerance)
        for actual_output, expected_output in zip(actual, expected, strict=True)
        if isinstance(actual_output, np.ndarray)
    )


def is_quantized_dtype(dtype: np.dtype[np.generic]) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 2
