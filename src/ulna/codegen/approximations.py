"""Float32 approximations that the generated backends share, written in terms of `Math`."""

from collections.abc import Callable, Mapping, Sequence
from math import factorial
from typing import Final

from ulna.ops.math import Math, Number

_SERIES_RADIUS: Final = 0.5
"""Below this magnitude a power series replaces the closed form, which cancels near zero."""
_EXPM1_COEFFICIENTS: Final = tuple(1 / factorial(n) for n in range(1, 9))
_DOUBLE_ATANH_COEFFICIENTS: Final = tuple(2 / n for n in range(1, 15, 2))
_LOG2_NORMAL_TAIL_COEFFICIENTS: Final = (
    -1,
    -1.15112184,
    -0.459041521,
    -0.0530276581,
    0.00782349948,
    -0.000689340017,
    2.38614695e-05,
)
"""Minimax fit of `log2(erfc(x / sqrt(2)) / 2)` for `x >= 0`, weighted by its effect on GELU."""
_MAX_NORMAL_TAIL_ARGUMENT: Final = 14
"""Here the fit's power of two has underflowed. Further on, the polynomial rises again."""


def evaluate_polynomial(math: Math, x: Number, coefficients: Sequence[float]) -> Number:
    """Apply Horner's rule to two or more `coefficients`, given from the lowest degree."""
    *lower, second_highest, highest = coefficients
    accumulator = math.multiply_add(x, highest, second_highest)
    for coefficient in reversed(lower):
        accumulator = math.multiply_add(x, accumulator, coefficient)
    return accumulator


def approximate_expm1(math: Math, x: Number) -> Number:
    """Compute `exp(x) - 1`. On `cpu` the relative error is below 1e-6."""
    series = x * evaluate_polynomial(math, x, _EXPM1_COEFFICIENTS)
    return math.where(math.call("abs", x) < _SERIES_RADIUS, series, math.call("exp", x) - 1)


def approximate_log1p(math: Math, x: Number) -> Number:
    """Compute `log(1 + x)`. On `cpu` the relative error is below 1e-6."""
    # log(1 + x) = 2 atanh(x / (2 + x)). `x` is factored out so that a tiny one cannot underflow.
    reciprocal = 1 / (x + 2)
    ratio = x * reciprocal
    series = x * (reciprocal * evaluate_polynomial(math, ratio * ratio, _DOUBLE_ATANH_COEFFICIENTS))
    return math.where(math.call("abs", x) < _SERIES_RADIUS, series, math.call("log", x + 1))


def approximate_gelu(math: Math, x: Number) -> Number:
    """Compute `x * (1 + erf(x / sqrt(2))) / 2`. On `cpu` the error is below `4e-7 * abs(x)`."""
    magnitude = math.minimum(math.call("abs", x), _MAX_NORMAL_TAIL_ARGUMENT)
    tail = math.call("exp2", evaluate_polynomial(math, magnitude, _LOG2_NORMAL_TAIL_COEFFICIENTS))
    return x * math.where(x < 0, tail, 1 - tail)


FUNCTIONS: Final[Mapping[str, Callable[[Math, Number], Number]]] = {
    "expm1": approximate_expm1,
    "gelu": approximate_gelu,
    "log1p": approximate_log1p,
}
