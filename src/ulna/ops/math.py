"""The functions that elementwise formulas are written in, and their NumPy definitions."""

import math
from typing import Any, Final, Protocol

import numpy as np

from ulna.ir.types import FLOAT32, FLOAT64, Array, DType

type Number = Any
"""An array, a vector register or a shader expression: it has `dtype` and Python's operators.

A Python scalar is converted to the dtype of the other operand. `+ - * /` each round once, as in
IEEE 754, and no backend may contract them, because quantized results depend on that rounding.
"""


class Math(Protocol):
    """Implemented by NumPy and by each code generator."""

    def call(self, name: str, *operands: Number) -> Number:
        """Apply `erf`, `gelu` or the NumPy ufunc `name`. A backend rejects one that it lacks."""

    def multiply_add(self, x: Number, y: Number, z: Number) -> Number:
        """Return `x * y + z`, rounded once or twice."""

    def divide(self, x: Number, y: Number) -> Number:
        """Return `x / y`. Integers truncate toward zero, and give 0 where `y` is 0."""

    def maximum(self, x: Number, y: Number) -> Number:
        """Return the larger operand, or NaN if either is NaN."""

    def minimum(self, x: Number, y: Number) -> Number:
        """Return the smaller operand, or NaN if either is NaN."""

    def where(self, condition: Number, x: Number, y: Number) -> Number: ...

    def cast(self, x: Number, dtype: DType) -> Number:
        """Convert `x`. Between integer types it wraps.

        A float converted to an integer truncates and saturates, and NaN gives 0.
        """

    def saturate(self, x: Number, zero_point: Number, low: int, high: int, bounded: bool) -> Number:
        """Return `clamp(round_half_even(x) + zero_point, low, high)` in the dtype of `zero_point`.

        NaN gives `low`. If `bounded`, the caller guarantees that `abs(x) < 2**31`.
        """

    def lookup(self, table: Array, index: Number) -> Number:
        """Return `table[index]`. The index must be in range."""


class NumpyMath:
    """The reference implementation of `Math`."""

    def call(self, name: str, *operands: Array) -> Any:
        if name == "erf":
            (x,) = operands
            values = np.fromiter(map(math.erf, x.ravel().tolist()), FLOAT64, x.size)
            return values.reshape(x.shape).astype(x.dtype)
        if name == "gelu":
            (x,) = operands
            return x * (self.call("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)
        if name == "power" and operands[0].dtype.kind == "i":
            # NumPy rejects a negative exponent. The truncated result is 0 unless abs(base) is 1.
            base, exponent = operands
            is_negative: Array = exponent < 0
            valid_exponent: Array = np.where(is_negative, exponent & 1, exponent)
            power: Array = np.power(base, valid_exponent)
            is_zero: Array = is_negative & (np.abs(base) != 1)
            return np.where(is_zero, 0, power)
        return getattr(np, name)(*operands)

    def multiply_add(self, x: Array, y: Array, z: Array) -> Any:
        return x * y + z

    def divide(self, x: Array, y: Array) -> Any:
        return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y

    def maximum(self, x: Array, y: Array) -> Any:
        return np.maximum(x, y)

    def minimum(self, x: Array, y: Array) -> Any:
        return np.minimum(x, y)

    def where(self, condition: Array, x: Array, y: Array) -> Any:
        return np.where(condition, x, y)

    def cast(self, x: Array, dtype: DType) -> Any:
        if x.dtype.kind != "f" or dtype.kind not in "iu":
            return x.astype(dtype)
        dtype_info = np.iinfo(dtype)
        widened = x.astype(np.promote_types(x.dtype, FLOAT32), copy=False)
        # Both bounds are zero or powers of two, so they are exact as floats.
        is_above = widened >= float(dtype_info.max + 1)
        is_below = widened < float(dtype_info.min)
        result = np.where(is_above | is_below | np.isnan(widened), 0, widened).astype(dtype)
        result[is_above] = dtype_info.max
        result[is_below] = dtype_info.min
        return result

    def saturate(self, x: Array, zero_point: Array, low: int, high: int, bounded: bool) -> Any:
        exact_dtype = FLOAT32 if zero_point.dtype.itemsize < 4 else FLOAT64
        rounded: Array = np.rint(x).astype(exact_dtype)
        shifted: Array = rounded + zero_point.astype(exact_dtype)
        above_low: Array = np.fmax(shifted, low)
        return np.minimum(above_low, high).astype(zero_point.dtype)

    def lookup(self, table: Array, index: Array) -> Any:
        return table[index]


NUMPY: Final[Math] = NumpyMath()
