"""Implements `ulna.ops.math.Math` on `vec4` values in a shader."""

from collections.abc import Callable, Mapping
from typing import Final

import numpy as np

from ulna.codegen import approximations
from ulna.codegen.wgsl.values import Operand, Value, get_compute_dtype, get_type_name
from ulna.errors import UnsupportedError
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64, Array, DType

_BUILT_IN_FUNCTIONS: Final[Mapping[str, str]] = {
    **{name: name for name in ("abs", "ceil", "exp", "exp2", "floor", "trunc")},
    "rint": "round",
}
"""WGSL also has `sin` and `cos`, but guarantees only 11 bits of their results."""
_LIBRARY_FUNCTIONS: Final[Mapping[str, str]] = {
    "erf": "compute_erf",
    "log": "compute_log",
    "power": "compute_power",
    "sign": "compute_sign",
    "sqrt": "compute_sqrt",
    "tanh": "compute_tanh",
}
_SATURATION_BOUND: Final = float(1 << 20)
"""Exceeds the distance from any zero point to either end of a quantized type's range."""


class ShaderMath:
    """`emit_lookup` loads the elements of a constant table at a `vec4` of indices."""

    def __init__(self, emit_lookup: Callable[[Array, Value], Value]) -> None:
        self._emit_lookup = emit_lookup

    def call(self, name: str, *operands: Value) -> Value:
        x, *others = operands
        if x.dtype.kind in "iu" and name in ("abs", "sign"):
            return x.call(name).wrap_to_dtype(x.dtype)
        if x.dtype == FLOAT32:
            if name in _BUILT_IN_FUNCTIONS:
                return x.call(_BUILT_IN_FUNCTIONS[name])
            if name in approximations.FUNCTIONS:
                result: Value = approximations.FUNCTIONS[name](self, x)
                return result
            if name in _LIBRARY_FUNCTIONS:
                x.builder.include_libraries("functions")
                return x.call(_LIBRARY_FUNCTIONS[name], *others)
            if name == "isnan":
                return x.is_nan()
            if name == "reciprocal":
                return 1 / x
        raise UnsupportedError(f"shaders have no {name!r} for {x.dtype}")

    def multiply_add(self, x: Value, y: Operand, z: Operand) -> Value:
        return x * y + z

    def divide(self, x: Value, y: Value) -> Value:
        if x.dtype.kind == "f":
            return x / y
        # WGSL differs from the reference for a divisor of 0, and for the minimum integer over -1.
        is_special_divisor = (y == 0) | (y == -1)
        return is_special_divisor.select(x * y, x / is_special_divisor.select(1, y))

    def maximum(self, x: Value, y: Operand) -> Value:
        """The device decides whether a NaN propagates, here and in `minimum`."""
        return x.require_numeric().call("max", y)

    def minimum(self, x: Value, y: Operand) -> Value:
        return x.require_numeric().call("min", y)

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        return condition.select(x, y)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == FLOAT32 and dtype.kind in "iu" and dtype != INT64:
            return _convert_saturating(x, dtype)
        return convert_value(x, dtype)

    def saturate(self, x: Value, zero_point: Value, low: int, high: int, bounded: bool) -> Value:
        if zero_point.dtype.itemsize > 2:
            raise UnsupportedError(f"shaders cannot quantize to {zero_point.dtype}")
        if not bounded:
            x = x.is_nan().select(-_SATURATION_BOUND, x)
        rounded = x.call("clamp", -_SATURATION_BOUND, _SATURATION_BOUND).call("round")
        shifted = convert_value(rounded, INT32) + convert_value(zero_point, INT32)
        return Value(x.builder, shifted.call("clamp", low, high).text, zero_point.dtype)

    def lookup(self, table: Array, index: Value) -> Value:
        return self._emit_lookup(table, index)


def convert_value(x: Value, dtype: DType) -> Value:
    """Convert as NumPy's `astype` does. A float must be within the range of an integer `dtype`."""
    builder = x.builder
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x != 0
    if x.dtype == INT64:
        if dtype == FLOAT32:
            return builder.emit_pure(f"convert_int64_to_float({x})", FLOAT32)
        return convert_value(builder.emit_pure(f"bitcast<vec4i>({x}.low)", INT32), dtype)
    if dtype == INT64:
        if x.dtype == FLOAT32:
            raise UnsupportedError("shaders cannot convert float32 to int64")
        return builder.emit_pure(f"extend_to_int64({convert_value(x, INT32).splat()})", INT64)
    if x.dtype == INT32 and dtype == FLOAT32 and builder.is_exact:
        builder.include_libraries("exact")
        return builder.emit_pure(f"convert_to_float_exact({x.splat()})", dtype)
    compute_dtype = get_compute_dtype(dtype)
    type_name = get_type_name(compute_dtype, x.lane_count)
    has_same_type = type_name == get_type_name(x.dtype, x.lane_count)
    expression = x.text if has_same_type else f"{type_name}({x})"
    converted = builder.emit_pure(expression, compute_dtype, x.lane_count)
    return converted if dtype == compute_dtype else converted.wrap_to_dtype(dtype)


def _convert_saturating(x: Value, dtype: DType) -> Value:
    """Truncate float32 `x` and clamp it to the range of the integer `dtype`. NaN gives 0."""
    limits = np.iinfo(dtype)
    overflow_threshold = np.float32(limits.max + 1)
    largest_float = float(np.nextafter(overflow_threshold, np.float32(0)))
    clamped = x.is_nan().select(0, x).call("clamp", limits.min, largest_float)
    return (x >= float(overflow_threshold)).select(limits.max, convert_value(clamped, dtype))
