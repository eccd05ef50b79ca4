"""The implementation of `ulna.ops.math.Math` on vector registers.

A register holds booleans, or numbers of 32 or 64 bits; narrower types are widened when loaded.
Error bounds are relative to the exact function, and `tests/cpu/test_math.py` checks them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import numpy as np

from ulna.codegen import approximations
from ulna.codegen.llvm import trigonometry
from ulna.codegen.llvm.lazy_values import Quotient, Saturated, TableAllocator, TableLookup
from ulna.codegen.llvm.power import emit_power
from ulna.codegen.llvm.target import ROUNDING_BIAS, Target
from ulna.codegen.llvm.values import Operand, Value
from ulna.ir.types import FLOAT16, FLOAT32, INT32, Array, DType
from ulna.ops.math import NUMPY

_SATURATION_LIMIT: Final = 2.0**20
"""A magnitude that exceeds every quantized type, and converts to int32 without overflow."""
_LN2_HIGH: Final = 0.693359375
"""The leading bits of ln 2, few enough that its product with an exponent is exact."""

_EXP_COEFFICIENTS: Final = (0.999999707, 0.499991494, 0.166676369, 0.0418979569, 0.00829026748)
"""Minimax fit of `(exp(x) - 1) / x` for `abs(x) <= ln(2) / 2`."""
_EXP2_COEFFICIENTS: Final = (0.693151313, 0.240164437, 0.0557999578, 0.00901696906, 0.00186715876)
"""Minimax fit of `(2**x - 1) / x` for `0 <= x <= 1`."""
_LOG2_ERFC_COEFFICIENTS: Final = (
    -1.62791711,
    -0.918278663,
    -0.149194916,
    0.0299170974,
    -0.00274990806,
    -0.000259557303,
    6.61972019e-05,
)
"""Minimax fit of `log2(erfc(x)) / x` for `0 <= x <= 4`."""
_ERF_SERIES: Final = (2 / math.sqrt(math.pi), -2 / math.sqrt(math.pi) / 3)


def get_register_dtype(dtype: DType) -> DType:
    """Return the type in which elements of `dtype` are computed."""
    if dtype == FLOAT16:
        return FLOAT32
    return INT32 if dtype.kind in "iu" and dtype.itemsize < 4 else dtype


class VectorMath:
    """Emits the functions that elementwise formulas call. `Math` documents their semantics."""

    def __init__(self, target: Target, allocate_table: TableAllocator) -> None:
        self.target = target
        self._allocate_table = allocate_table

    def call(self, name: str, *operands: Value) -> Value:
        return FUNCTIONS[name](self, *operands)

    def multiply_add(self, x: Value, y: Operand, z: Operand) -> Value:
        return self.target.multiply_add(x, x.coerce(y), x.coerce(z))

    def divide(self, x: Value, y: Value) -> Value:
        constant_divisor = y.constant_value or 0
        prefers_reciprocal = self.target.has_fma and not self.target.has_fast_division
        if prefers_reciprocal and x.dtype == FLOAT32 and 1e-18 < constant_divisor < 1e18:
            return Quotient(x, constant_divisor)
        if x.dtype.kind == "f" or constant_divisor > 0:
            return x / y
        # Integer division traps on a divisor of 0, and on the minimum value divided by -1.
        x = x.freeze()
        y = y.freeze()
        may_trap = (y == 0) | (y == -1)
        return may_trap.select(x * y, x / may_trap.select(1, y))

    def maximum(self, x: Value, y: Operand) -> Value:
        if x.dtype.kind == "f":
            return self.target.maximum(x, x.coerce(y))
        name = "smax" if x.dtype.kind == "i" else "umax"
        return x.builder.emit_intrinsic(name, x, x, x.coerce(y))

    def minimum(self, x: Value, y: Operand) -> Value:
        if x.dtype.kind == "f":
            return self.target.minimum(x, x.coerce(y))
        name = "smin" if x.dtype.kind == "i" else "umin"
        return x.builder.emit_intrinsic(name, x, x, x.coerce(y))

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        return condition.select(x, y)

    def cast(self, x: Value, dtype: DType) -> Value:
        register_dtype = get_register_dtype(dtype)
        if x.constant_value is not None:
            with np.errstate(all="ignore"):
                folded = NUMPY.cast(np.array(x.constant_value, x.dtype), dtype).item()
            return x.builder.make_constant(folded, register_dtype, x.lane_count)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if isinstance(x, Saturated) and limits.min <= x.low <= x.high <= limits.max:
                return x.convert(register_dtype)
            if x.dtype.kind == "f":
                return _convert_saturating(x, dtype)
        return x.convert(register_dtype).convert(dtype).convert(register_dtype)

    def saturate(self, x: Value, zero_point: Value, low: int, high: int, bounded: bool) -> Value:
        if isinstance(x, Quotient):
            x = x.divide_finite(self._clamp_magnitude(x.dividend, _SATURATION_LIMIT * x.divisor))
        elif not bounded:
            x = self._clamp_magnitude(x, _SATURATION_LIMIT)
        rounded = self.target.round(x)
        if zero_point.constant_value is not None:
            return Saturated(rounded, int(zero_point.constant_value), low, high)
        return Saturated(rounded + zero_point, 0, low, high)

    def lookup(self, table: Array, index: Value) -> Value:
        if table.itemsize > 1 or table.size > 256:
            return self._allocate_table(table.astype(INT32)).gather(INT32, index)
        return TableLookup(index, table, self._allocate_table)

    def exp(self, x: Value) -> Value:
        """The relative error is below 3e-7. Results below 2.4e-38 are zero."""
        x = self.minimum(self.maximum(x, -87.5), 89)
        biased_exponent = self.multiply_add(x, 1 / math.log(2), ROUNDING_BIAS + 126)
        exponent = biased_exponent - (ROUNDING_BIAS + 126)
        remainder = self.multiply_add(exponent, -_LN2_HIGH, x)
        remainder = self.multiply_add(exponent, _LN2_HIGH - math.log(2), remainder)
        # Halving the power and doubling the polynomial avoids forming 2**128.
        half_power = (biased_exponent.bitcast(INT32) << 23).bitcast(FLOAT32)
        coefficients = [2 * coefficient for coefficient in (1, *_EXP_COEFFICIENTS)]
        return self._evaluate_polynomial(remainder, coefficients) * half_power

    def exp2(self, x: Value) -> Value:
        """The relative error is below 3e-7. Denormal results are zero."""
        return self.target.compute_exp2(
            x, lambda fraction: self._evaluate_polynomial(fraction, [1, *_EXP2_COEFFICIENTS])
        )

    def log(self, x: Value) -> Value:
        """The relative error is below 3e-7. A denormal is zero only if the thread flushes it."""
        is_denormal = x < 2.0**-126
        bits = is_denormal.select(x * 2.0**24, x).bitcast(INT32)
        exponent = (bits - int(np.float32(math.sqrt(0.5)).view(INT32))) >> 23
        mantissa = (bits - (exponent << 23)).bitcast(FLOAT32)
        exponent = is_denormal.select(exponent - 24, exponent)
        # log(mantissa) = 2 atanh(ratio)
        ratio = (mantissa - 1) / (mantissa + 1)
        series = ratio * self._evaluate_polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
        result = self.multiply_add(exponent.convert(FLOAT32), math.log(2), series)
        special_result = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
        return ((x > 0) & (x < math.inf)).select(result, special_result)

    def tanh(self, x: Value) -> Value:
        """The absolute error is below 3e-7, and the relative error is below 2e-6."""
        series = x * self._evaluate_polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315])
        is_small = self.abs(x) < 0.2
        return is_small.select(series, 1 - 2 / (self.exp2(x * (2 / math.log(2))) + 1))

    def erf(self, x: Value) -> Value:
        """The absolute error is below 5e-7, and the relative error is below 1e-5."""
        magnitude = self.minimum(self.abs(x), 4)
        log2_erfc = magnitude * self._evaluate_polynomial(magnitude, _LOG2_ERFC_COEFFICIENTS)
        closed_form = 1 - self.exp2(log2_erfc)
        series = magnitude * self._evaluate_polynomial(magnitude * magnitude, _ERF_SERIES)
        return _copy_sign((magnitude < 1 / 16).select(series, closed_form), x)

    def sin(self, x: Value) -> Value:
        return trigonometry.emit_sine(self, self._allocate_table, x, phase=0)

    def cos(self, x: Value) -> Value:
        return trigonometry.emit_sine(self, self._allocate_table, x, phase=0.5)

    def abs(self, x: Value) -> Value:
        if x.dtype.kind == "f":
            return x.builder.emit_intrinsic("fabs", x, x)
        return self.maximum(x, -x)

    def sign(self, x: Value) -> Value:
        return (x > 0).select(1, (x < 0).select(-1, x))

    def sqrt(self, x: Value) -> Value:
        return x.builder.emit_intrinsic("sqrt", x, x)

    def rint(self, x: Value) -> Value:
        """Round half to even. A float32 of at least 2**23 is already an integer."""
        magnitude = self.abs(x)
        return (magnitude < 2**23).select(_copy_sign(magnitude + 2**23 - 2**23, x), x)

    def floor(self, x: Value) -> Value:
        nearest = self.rint(x)
        return (nearest > x).select(nearest - 1, nearest)

    def ceil(self, x: Value) -> Value:
        return -self.floor(-x)

    def _clamp_magnitude(self, x: Value, limit: float) -> Value:
        """Clamp to `-limit..limit`. NaN gives `-limit`."""
        return self.minimum((x > -limit).select(x, -limit), limit)

    def _evaluate_polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        result: Value = approximations.evaluate_polynomial(self, x, coefficients)
        return result


def _convert_saturating(x: Value, dtype: DType) -> Value:
    """Truncate the floats `x` to the range of the integer `dtype`. NaN gives 0.

    LLVM's `fptosi.sat` means the same, but on x86 it converts one lane at a time.
    """
    limits = np.iinfo(dtype)
    result = (x < limits.min).select(limits.min, x).convert(get_register_dtype(dtype))
    result = (x >= limits.max + 1).select(limits.max, result)
    return (x != x).select(0, result)


def _copy_sign(magnitude: Value, sign: Value) -> Value:
    return magnitude.builder.emit_intrinsic("copysign", magnitude, magnitude, sign)


FUNCTIONS: Final[Mapping[str, Callable[..., Value]]] = {
    "abs": VectorMath.abs,
    "arccos": trigonometry.emit_arccos,
    "arcsin": trigonometry.emit_arcsin,
    "arctan": trigonometry.emit_arctan,
    "arctan2": trigonometry.emit_arctan2,
    "ceil": VectorMath.ceil,
    "cos": VectorMath.cos,
    "erf": VectorMath.erf,
    "exp": VectorMath.exp,
    "exp2": VectorMath.exp2,
    "floor": VectorMath.floor,
    "isnan": lambda _, x: x != x,
    "log": VectorMath.log,
    "power": emit_power,
    "reciprocal": lambda _, x: 1 / x,
    "rint": VectorMath.rint,
    "sign": VectorMath.sign,
    "sin": VectorMath.sin,
    "sqrt": VectorMath.sqrt,
    "tanh": VectorMath.tanh,
    **approximations.FUNCTIONS,
}
"""The functions that `call` accepts. All take float32; `abs` and `sign` also take integers."""
