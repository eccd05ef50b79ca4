"""WGSL values, whose Python operators append statements to a shader.

A value is a scalar or a `vec4`. Integers of up to 32 bits are computed as `i32`. An int64 value
always has four lanes, and is the struct `Int64` of `int64.wgsl`.
"""

import itertools
import math
from typing import Final

import numpy as np

from ulna.errors import UnsupportedError
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64, DType

LANE_COUNT: Final = 4
MAGNITUDE_MASK: Final = 0x7FFFFFFF
"""Clears a float32's sign. The result orders magnitudes as an integer, with NaN the largest."""
_INFINITY_BITS: Final = 0x7F800000
_EXACT_FUNCTIONS: Final = {
    "+": "add_exact",
    "-": "subtract_exact",
    "*": "multiply_exact",
    "/": "divide_exact",
}
_INT64_FUNCTIONS: Final = {
    "+": "add_int64",
    "-": "subtract_int64",
    "*": "multiply_int64",
    "min": "select_int64_minimum",
    "max": "select_int64_maximum",
}

type Operand = Value | float
type Index = Value | int
"""A count or an offset: an `int` if it is a compile-time constant, otherwise an int32 `Value`."""


def get_type_name(dtype: DType, lane_count: int) -> str:
    """Return the WGSL type in which values of `dtype` are computed."""
    if dtype == INT64:
        return "Int64"
    scalar_name = {"b": "bool", "f": "f32"}.get(dtype.kind, "i32")
    return scalar_name if lane_count == 1 else f"vec{lane_count}<{scalar_name}>"


def get_compute_dtype(dtype: DType) -> DType:
    """Return the type to which `dtype` is widened for arithmetic."""
    if dtype.kind == "f":
        return FLOAT32
    return INT64 if dtype == INT64 else INT32


class StatementBuilder:
    """Appends straight-line statements to a shader's `main`. `WgslBuilder` adds control flow."""

    def __init__(self) -> None:
        self.is_exact = False
        """Whether float arithmetic is emulated in integers, so that it rounds as in IEEE 754."""
        self._lines: list[str] = []
        self._library_names: set[str] = set()
        self._cse_scopes: list[dict[str, str]] = [{}]
        """For each enclosing block, the names of its pure expressions."""
        self._name_counter = itertools.count()

    def make_name(self) -> str:
        return f"v{next(self._name_counter)}"

    def emit_statement(self, text: str) -> None:
        self._lines.append("    " * len(self._cse_scopes) + text)

    def include_libraries(self, *names: str) -> None:
        """Make the functions of the `.wgsl` files `names` of this package available."""
        self._library_names.update(names)

    def emit_pure(self, expression: str, dtype: DType, lane_count: int = LANE_COUNT) -> Value:
        """Bind an expression that reads no mutable state. Equal expressions share one name."""
        for scope in self._cse_scopes:
            if expression in scope:
                return Value(self, scope[expression], dtype, lane_count)
        value = self.emit_read(expression, dtype, lane_count)
        self._cse_scopes[-1][expression] = value.text
        self._cse_scopes[-1][value.text] = value.text
        return value

    def emit_read(self, expression: str, dtype: DType, lane_count: int = LANE_COUNT) -> Value:
        """Bind the current value of an expression that may read mutable state."""
        if dtype == INT64:
            self.include_libraries("int64", "exact")
        name = self.make_name()
        self.emit_statement(f"let {name} = {expression};")
        return Value(self, name, dtype, lane_count)

    def get_runtime_zero(self) -> Value:
        """Return a 0 that is unknown at compile time. Every dispatch is one workgroup deep."""
        return self.emit_pure("i32(workgroups.z) - 1", INT32, 1)

    def format_literal(self, constant: float, dtype: DType, lane_count: int) -> str:
        if dtype == INT64:
            high_word, low_word = divmod(int(constant) % (1 << 64), 1 << 32)
            return f"Int64(vec4({low_word}u), vec4({high_word}u))"
        return f"{get_type_name(dtype, lane_count)}({self._format_scalar(constant, dtype)})"

    def _format_scalar(self, constant: float, dtype: DType) -> str:
        if dtype == BOOL:
            return "true" if constant else "false"
        if dtype.kind != "f":
            if constant != math.floor(constant):
                raise UnsupportedError(f"{dtype} cannot represent the constant {constant}")
            return str(min(max(int(constant), -(1 << 31)), (1 << 31) - 1))
        with np.errstate(over="ignore"):
            rounded = np.float32(constant)
        if np.isfinite(rounded):
            return f"{float(rounded)!r}f"
        # WGSL has no literal for infinity or NaN, and a compiler may assume finite constants.
        return f"bitcast<f32>({self.get_runtime_zero() | int(rounded.view(INT32))})"


class Value:
    """An immutable WGSL expression. `text` is a name or a literal."""

    def __init__(
        self, builder: StatementBuilder, text: str, dtype: DType, lane_count: int = LANE_COUNT
    ) -> None:
        self.builder = builder
        self.text = text
        self.dtype = dtype
        self.lane_count = lane_count

    def __str__(self) -> str:
        return self.text

    def coerce_operand(self, other: Operand) -> Value:
        """Splat `other` to this value's lanes. A Python number also takes this value's type."""
        if isinstance(other, Value):
            return other.splat() if other.lane_count < self.lane_count else other
        literal = self.builder.format_literal(other, self.dtype, self.lane_count)
        return Value(self.builder, literal, self.dtype, self.lane_count)

    def splat(self) -> Value:
        if self.lane_count != 1:
            return self
        return self.builder.emit_pure(f"vec4({self})", self.dtype)

    def extract_lane(self, lane: Index) -> Value:
        if self.dtype == INT64:
            return self.builder.emit_pure(f"splat_int64_lane({self}, {lane})", INT64)
        return self.builder.emit_pure(f"{self}[{lane}]", self.dtype, 1)

    def call(self, function: str, *others: Operand) -> Value:
        """Call a WGSL `function` whose operands and result all have this value's type."""
        if self.dtype == INT64 and function in _INT64_FUNCTIONS:
            return self._emit_call(_INT64_FUNCTIONS[function], *others)
        self._reject_int64(function)
        return self._emit_call(function, *others)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Select by this boolean value. At least one of the operands must be a `Value`."""
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        typed = self.coerce_operand(typed)
        false_value = typed.coerce_operand(if_false)
        if typed.dtype == INT64:
            return false_value._emit_call("select_int64", if_true, self)
        expression = f"select({false_value}, {typed.coerce_operand(if_true)}, {self})"
        return self.builder.emit_pure(expression, typed.dtype, typed.lane_count)

    def bitcast(self, dtype: DType) -> Value:
        expression = f"bitcast<{get_type_name(dtype, self.lane_count)}>({self})"
        return self.builder.emit_pure(expression, dtype, self.lane_count)

    def is_nan(self) -> Value:
        """Test the bits, since a shader compiler may assume that `x == x`."""
        return (self.bitcast(INT32) & MAGNITUDE_MASK) > _INFINITY_BITS

    def make_opaque(self) -> Value:
        """Return the same float32 as a value that the shader compiler cannot fold."""
        return (self.bitcast(INT32) | self.builder.get_runtime_zero()).bitcast(FLOAT32)

    def wrap_to_dtype(self, dtype: DType) -> Value:
        """Reduce an integer to the range of `dtype`, as two's complement overflow does."""
        expression = self.text
        unused_bits = 32 - 8 * min(dtype.itemsize, INT32.itemsize)
        if unused_bits and dtype.kind == "u":
            expression = f"{self} & {self.coerce_operand(np.iinfo(dtype).max)}"
        elif unused_bits:
            expression = f"({self} << vec4({unused_bits}u)) >> vec4({unused_bits}u)"
        return self.builder.emit_pure(expression, dtype, self.lane_count)

    def require_numeric(self) -> Value:
        """Return this value, or raise `UnsupportedError` if it is boolean."""
        if self.dtype == BOOL:
            raise UnsupportedError("shaders have no arithmetic on booleans")
        return self

    def __add__(self, other: Operand) -> Value:
        if _is_constant(other, 0) and self.dtype.kind != "f":
            return self
        return self._emit_arithmetic("+", other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is_constant(other, 0) else self._emit_arithmetic("-", other)

    def __mul__(self, other: Operand) -> Value:
        return self if _is_constant(other, 1) else self._emit_arithmetic("*", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.coerce_operand(other) - self

    def __truediv__(self, other: Operand) -> Value:
        return self._emit_arithmetic("/", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.coerce_operand(other) / self

    def __neg__(self) -> Value:
        return self.call("-") if self.dtype.kind == "f" else 0 - self

    def __and__(self, other: Operand) -> Value:
        return self._emit_infix("&", other, self.dtype)

    def __or__(self, other: Operand) -> Value:
        return self._emit_infix("|", other, self.dtype)

    def __xor__(self, other: Operand) -> Value:
        return self._emit_infix("!=" if self.dtype == BOOL else "^", other, self.dtype)

    def __invert__(self) -> Value:
        if self.dtype == BOOL:
            return self.call("!")
        return self.call("~").wrap_to_dtype(self.dtype)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._emit_comparison("==", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._emit_comparison("!=", other)

    def __lt__(self, other: Operand) -> Value:
        return self.require_numeric()._emit_comparison("<", other)

    def __le__(self, other: Operand) -> Value:
        return self.require_numeric()._emit_comparison("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self.require_numeric()._emit_comparison(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self.require_numeric()._emit_comparison(">=", other)

    def _reject_int64(self, operation: str) -> None:
        if self.dtype == INT64:
            raise UnsupportedError(f"shaders have no {operation!r} for int64")

    def _emit_call(self, function: str, *others: Operand) -> Value:
        arguments = ", ".join(map(str, [self, *map(self.coerce_operand, others)]))
        return self.builder.emit_pure(f"{function}({arguments})", self.dtype, self.lane_count)

    def _emit_comparison(self, symbol: str, other: Operand) -> Value:
        """WGSL leaves a comparison with NaN undefined, so NaN operands are tested separately."""
        if self.dtype == INT64:
            order = f"compare_int64({self}, {self.coerce_operand(other)})"
            return self.builder.emit_pure(order, INT32)._emit_infix(symbol, 0, BOOL)
        result = self._emit_infix(symbol, other, BOOL)
        if self.dtype.kind != "f":
            return result
        is_unordered = self.is_nan()
        if isinstance(other, Value):
            is_unordered |= other.is_nan()
        return result | is_unordered if symbol == "!=" else result & ~is_unordered

    def _emit_arithmetic(self, symbol: str, other: Operand) -> Value:
        if self.dtype.kind == "f" and symbol in "-/" and str(other) == self.text:
            other = self.make_opaque()  # Compilers fold x - x and x / x, which may be NaN.
        if self.dtype == INT64 and symbol in _INT64_FUNCTIONS:
            return self._emit_call(_INT64_FUNCTIONS[symbol], other)
        if self.dtype.kind == "f" and self.builder.is_exact:
            self.builder.include_libraries("exact")
            return self.splat().call(_EXACT_FUNCTIONS[symbol], other)
        result = self.require_numeric()._emit_infix(symbol, other, self.dtype)
        if self.dtype.itemsize < INT32.itemsize:
            return result.wrap_to_dtype(self.dtype)
        return result

    def _emit_infix(self, symbol: str, other: Operand, result_dtype: DType) -> Value:
        self._reject_int64(symbol)
        right = self.coerce_operand(other)
        left = right.coerce_operand(self)
        return self.builder.emit_pure(f"{left} {symbol} {right}", result_dtype, right.lane_count)


def _is_constant(operand: Operand, constant: int) -> bool:
    return not isinstance(operand, Value) and operand == constant
