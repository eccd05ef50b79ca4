"""Rules that bound, for each element, how far two correct engines may differ.

A rule takes the operator, its operands' values and error bounds, and its results. It returns a
bound for each result. The error of a parameter is `None`. An element's bound follows only from
its own terms, so data that leaks in from any other element is detected.
"""

import itertools

import numpy as np

from tests.fuzz.onnx_graphs.builder import require

RELATIVE_ERROR = 2e-5
"""Allowed on each operand of an op that rounds. It covers reordered sums and folded constants."""
UNDERFLOW_ERROR = 1e-36
APPROXIMATION_ERROR = 1e-6
"""The absolute error of either engine's polynomial approximations."""


def bound_metadata(operator, values, errors, results):
    """The results do not depend on the operands' values."""
    return [0.0] * len(results)


def bound_exact(operator, values, errors, results):
    """The op is discontinuous or has integer operands, so these must be exact."""
    require(not any(np.any(error) for error in errors))
    return [0.0] * len(results)


def bound_monotonic(operator, values, errors, results):
    """The op does not round, and is monotonic in the same direction in all operands."""
    directions = [[sign] * len(values) for sign in (-1, 1)]
    return _measure_deviation(operator, values, errors, results, directions)


def bound_corners(operator, values, errors, results):
    """The op does not round, and is monotonic in each operand, in either direction."""
    directions = itertools.product(*([-1, 1] if np.any(error) else [0] for error in errors))
    return _measure_deviation(operator, values, errors, results, directions)


def bound_rounded(operator, values, errors, results):
    """The op rounds, and is monotonic in each operand."""
    (deviation,) = bound_corners(operator, values, _add_rounding(values, errors), results)
    return [deviation + RELATIVE_ERROR * np.abs(results[0]) + UNDERFLOW_ERROR]


def bound_approximated(operator, values, errors, results):
    return [bound_rounded(operator, values, errors, results)[0] + APPROXIMATION_ERROR]


def bound_quotient(operator, values, errors, results):
    """The last operand is a divisor, whose interval must not come near zero."""
    require(np.all(errors[-1] < np.abs(values[-1]) / 2))
    return bound_rounded(operator, values, errors, results)


def bound_lipschitz(operator, values, errors, results):
    """The op is unary, and the magnitude of its slope is at most 2."""
    return [2 * _add_rounding(values, errors)[0] + APPROXIMATION_ERROR]


def bound_absolute_value(operator, values, errors, results):
    return errors


def bound_quantized(operator, values, errors, results):
    """A value within a thousandth of a quantization level of a tie may round either way."""
    error = _add_rounding(values, errors)[0] + 1e-3 * values[1].max()
    return bound_monotonic(operator, values, [error, None, None], results)


def bound_sum_of_products(operator, values, errors, results):
    """The op sums products of its operands' elements with coefficients that are not negative."""
    magnitudes = [
        x if error is None else np.abs(x) for x, error in zip(values, errors, strict=True)
    ]
    widened = _add_rounding(values, errors)
    (upper,) = operator(*map(_shift, magnitudes, widened, itertools.repeat(1)))
    return [np.abs(upper.astype(np.float64) - operator(*magnitudes)[0]) + UNDERFLOW_ERROR]


def bound_interpolation(operator, values, errors, results):
    """Rounding a coordinate can give weight to a neighbor, so the bound is for the whole tensor."""
    return [4 * _add_rounding(values, errors)[0].max(initial=0) + UNDERFLOW_ERROR]


def bound_softmax(operator, values, errors, results):
    x = values[0].astype(np.float64)
    error = _add_rounding(values, errors)[0] + RELATIVE_ERROR
    axis = operator.attributes["axis"]
    lower, upper = (
        np.minimum(x + shift - np.logaddexp.reduce(x - shift, axis, keepdims=True), 0)
        for shift in (-error, error)
    )
    if operator.op_type == "LogSoftmax":
        return [upper - lower]
    return [np.exp(upper) - np.exp(lower) + UNDERFLOW_ERROR]


def bound_batch_normalization(operator, values, errors, results):
    _, scale, bias, mean, variance = values
    error = _add_rounding(values, errors)[0].astype(scale.dtype)
    bias_error, mean_error = (RELATIVE_ERROR * np.abs(x) for x in (bias, mean))
    return [operator(error, np.abs(scale), bias_error, -mean_error, variance)[0] + UNDERFLOW_ERROR]


def bound_standardization(operator, values, errors, results):
    """The op is LayerNormalization or InstanceNormalization."""
    x, scale, bias = (value.astype(np.float64) for value in values)
    if not x.size:
        return [0.0]
    if operator.op_type == "LayerNormalization":
        axes = tuple(range(operator.attributes["axis"] % x.ndim, x.ndim))
    else:
        axes = tuple(range(2, x.ndim))
        scale, bias = (value.reshape(-1, *[1] * len(axes)) for value in (scale, bias))

    def compute_mean(array):
        return array.mean(axes, keepdims=True)

    error = _add_rounding(values, errors)[0]
    centered_error = error + compute_mean(error)
    deviation = np.sqrt(x.var(axes, keepdims=True) + operator.attributes["epsilon"])
    # ONNX Runtime may compute the variance as mean(x * x) - mean(x) ** 2, which cancels.
    deviation_error = np.sqrt(compute_mean(centered_error**2))
    deviation_error += APPROXIMATION_ERROR * compute_mean(x * x) / deviation
    require(np.all(deviation_error < deviation / 2))
    standardized = np.abs(x - compute_mean(x)) / deviation
    bound = 2 * (centered_error + standardized * deviation_error) / deviation
    return [bound * np.abs(scale) + RELATIVE_ERROR * np.abs(bias) + UNDERFLOW_ERROR]


def _add_rounding(values, errors):
    return [
        error + RELATIVE_ERROR * np.abs(x) if error is not None and x.dtype.kind == "f" else error
        for x, error in zip(values, errors, strict=True)
    ]


def _shift(value, error, direction):
    if not np.any(error):
        return value
    shifted = value + direction * error
    if value.dtype.kind in "iu":
        shifted = np.clip(shifted, np.iinfo(value.dtype).min, np.iinfo(value.dtype).max)
    return shifted.astype(value.dtype)


def _measure_deviation(operator, values, errors, results, directions):
    """Return how far each result moves when the operands move by their errors in `directions`."""
    deviations = [0.0] * len(results)
    if not any(np.any(error) for error in errors):
        return deviations
    for signs in directions:
        shifted = map(_shift, values, errors, signs, strict=True)
        for index, moved in enumerate(operator(*shifted)):
            distance = np.abs(moved.astype(np.float64) - results[index])
            deviations[index] = np.maximum(deviations[index], distance)
    return deviations
