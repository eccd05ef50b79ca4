"""A float32 power with any exponent. It is computed in float64, so exact results stay exact."""

import math
from typing import Final

import numpy as np

from ulna.codegen.approximations import evaluate_polynomial
from ulna.codegen.llvm.values import Value
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64
from ulna.ops.math import Math

FLOAT64_ROUNDING_BIAS: Final = 1.5 * 2**52
"""Adding this to a small float64 rounds it to an integer, held in the low mantissa bits."""
_MAX_EXPONENT: Final = 200
"""Beyond this magnitude, a power of two overflows or underflows in float32."""
_LOG2_COEFFICIENTS: Final = tuple(2 / n / math.log(2) for n in range(1, 15, 2))
"""The series of `log2((1 + x) / (1 - x)) / x`, in powers of `x**2`."""
_EXP2_COEFFICIENTS: Final = tuple(math.log(2) ** n / math.factorial(n) for n in range(10))


def emit_power(functions: Math, base: Value, exponent: Value) -> Value:
    """Compute C's `powf`, with its special cases. The relative error is below 1e-7."""
    magnitude: Value = functions.call("abs", base)
    is_one = (magnitude == 1) | (exponent == 0)
    log2_result = _emit_log2(functions, magnitude) * exponent.convert(FLOAT64)
    result = is_one.select(1, _emit_exp2(functions, log2_result).convert(FLOAT32))

    is_fraction: Value = functions.call("rint", exponent) != exponent
    half_exponent = exponent * 0.5
    is_odd = ~is_fraction & (functions.call("rint", half_exponent) != half_exponent)
    result = (is_odd & (base.bitcast(INT32) < 0)).select(-result, result)
    return (is_fraction & (base < 0) & (base > -math.inf)).select(math.nan, result)


def _emit_log2(functions: Math, magnitude: Value) -> Value:
    """Return the float64 logarithm of a float32 that is not negative."""
    widened = magnitude.convert(FLOAT64)
    bits = widened.bitcast(INT64)
    shifted_bits = bits - int(np.float64(math.sqrt(0.5)).view(INT64))
    exponent = (shifted_bits >> 32).convert(INT32) >> 20
    mantissa = (bits - (shifted_bits & -(1 << 52))).bitcast(FLOAT64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = evaluate_polynomial(functions, ratio * ratio, _LOG2_COEFFICIENTS)
    result = functions.multiply_add(ratio, series, exponent.convert(FLOAT64))
    return (widened == 0).select(-math.inf, (widened < math.inf).select(result, widened))


def _emit_exp2(functions: Math, x: Value) -> Value:
    """Return `2**x` in float64, for results that are then rounded to float32."""
    x = functions.minimum(functions.maximum(x, -_MAX_EXPONENT), _MAX_EXPONENT)
    bias = FLOAT64_ROUNDING_BIAS + 1023
    biased_exponent = x + bias
    power = (biased_exponent.bitcast(INT64) << 52).bitcast(FLOAT64)
    fraction = x - (biased_exponent - bias)
    mantissa = evaluate_polynomial(functions, fraction, _EXP2_COEFFICIENTS)
    result: Value = power * mantissa
    return result
