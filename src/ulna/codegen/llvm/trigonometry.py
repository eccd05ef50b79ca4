"""The sine, the cosine and their inverses, on float32 vectors."""

import math
from typing import Final

import numpy as np

from ulna.codegen.approximations import evaluate_polynomial
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.lazy_values import TableAllocator
from ulna.codegen.llvm.power import FLOAT64_ROUNDING_BIAS
from ulna.codegen.llvm.target import ROUNDING_BIAS
from ulna.codegen.llvm.values import Value
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64
from ulna.ops.math import Math

_SINE_COEFFICIENTS: Final = (3.14159264, -5.16770968, 2.55006957, -0.59824113, 0.0775584221)
"""Minimax fit of `sin(pi * x) / x` in powers of `x**2`, for `abs(x) <= 0.5`."""
_ARCTAN_COEFFICIENTS: Final = (
    1,
    -0.333323915,
    0.199742128,
    -0.140413183,
    0.0996844211,
    -0.0602026195,
    0.0247336524,
    -0.00482240571,
)
"""Minimax fit of `arctan(x) / x` in powers of `x**2`, for `abs(x) <= 1`."""
_INVERSE_PI_HIGH: Final = float(np.float32(1 / math.pi))
_MAX_SMALL_ANGLE: Final = 2.0**14
"""Up to this magnitude, 1 / pi as the sum of two float32 values suffices to reduce an angle."""
_INVERSE_PI_BITS: Final = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC
"""The first 160 fractional bits of 1 / pi."""
_REDUCED_INVERSE_PI: Final = np.array(
    [_INVERSE_PI_BITS % 2 ** (311 - exponent) / 2**160 for exponent in range(256)]
)
"""By biased float32 exponent: 1 / pi, less the bits that contribute only multiples of 2 pi."""


def emit_sine(functions: Math, allocate_table: TableAllocator, x: Value, phase: float) -> Value:
    """Compute `sin(x + pi * phase)`. The absolute error is below 3e-7 for any finite `x`."""
    builder = x.builder
    assert isinstance(builder, IRBuilder)
    if builder.target.has_fma:
        is_large: Value = functions.call("abs", x) > _MAX_SMALL_ANGLE
        reduced = builder.make_variable(_reduce_small_angle(functions, x, phase))
        with builder.emit_if(builder.emit_any(is_large)):
            reduced.value = is_large.select(_reduce_angle(allocate_table, x, phase), reduced.value)
        remainder = reduced.value
    else:
        remainder = _reduce_angle(allocate_table, x, phase)
    series: Value = evaluate_polynomial(functions, remainder * remainder, _SINE_COEFFICIENTS)
    return remainder * series


def _reduce_small_angle(functions: Math, x: Value, phase: float) -> Value:
    """Compute `_reduce_angle` for a small `x`, with fused multiply-adds."""
    if phase:
        biased_multiple = functions.multiply_add(x, _INVERSE_PI_HIGH, phase) + ROUNDING_BIAS
    else:
        biased_multiple = functions.multiply_add(x, _INVERSE_PI_HIGH, ROUNDING_BIAS)
    offset = phase - (biased_multiple - ROUNDING_BIAS)
    remainder = functions.multiply_add(x, _INVERSE_PI_HIGH, offset)
    remainder = functions.multiply_add(x, 1 / math.pi - _INVERSE_PI_HIGH, remainder)
    return _negate_if_odd(remainder, biased_multiple.bitcast(INT32))


def _reduce_angle(allocate_table: TableAllocator, x: Value, phase: float) -> Value:
    """Return the `r` in `-0.5..0.5` for which `sin(pi * r)` equals `sin(x + pi * phase)`."""
    exponent = (x.bitcast(INT32) >> 23) & 255
    angle = x.convert(FLOAT64) * allocate_table(_REDUCED_INVERSE_PI).gather(FLOAT64, exponent)
    if phase:
        angle += phase
    biased_multiple = angle + FLOAT64_ROUNDING_BIAS
    remainder = (angle - (biased_multiple - FLOAT64_ROUNDING_BIAS)).convert(FLOAT32)
    return _negate_if_odd(remainder, biased_multiple.bitcast(INT64).convert(INT32))


def _negate_if_odd(x: Value, integer: Value) -> Value:
    return (x.bitcast(INT32) ^ (integer << 31)).bitcast(FLOAT32)


def emit_arctan2(functions: Math, y: Value, x: Value) -> Value:
    """Compute C's `atan2f`, with its special cases. The relative error is below 5e-7."""
    height: Value = functions.call("abs", y)
    width: Value = functions.call("abs", x)
    is_steep = height > width
    ratio = is_steep.select(width, height) / is_steep.select(height, width)
    diagonal_ratio = (height == 0).select(height, 1)  # The quotient of zeros or infinities is NaN.
    ratio = (height == width).select(diagonal_ratio, ratio)
    angle = ratio * evaluate_polynomial(functions, ratio * ratio, _ARCTAN_COEFFICIENTS)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    angle = (x.bitcast(INT32) < 0).select(math.pi - angle, angle)
    return _negate_if_odd(angle, y.bitcast(INT32) >> 31)


def emit_arctan(functions: Math, x: Value) -> Value:
    return emit_arctan2(functions, x, x.coerce(1))


def emit_arcsin(functions: Math, x: Value) -> Value:
    return emit_arctan2(functions, x, functions.call("sqrt", (1 - x) * (1 + x)))


def emit_arccos(functions: Math, x: Value) -> Value:
    return emit_arctan2(functions, functions.call("sqrt", (1 - x) * (1 + x)), x)
