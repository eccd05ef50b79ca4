"""Elementwise ops on scalars that depend on dynamic dimensions.

The general result is an `OpCall`, which rounds exactly as the op does on a constant. It is
simplified to a polynomial only where guards prove that no intermediate value is rounded.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from ulna.ir.dims import Dim, Expr, OpCall, Scalar, ceil_div
from ulna.ir.guards import NotStaticError, specialize_condition
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, DType
from ulna.ops.elementwise import Add, Cast, Div, Elementwise, Function, Mul, Sub

_MAX_EXACT_NUMERATOR: Final = 1 << 24
"""float32 represents every integer up to this magnitude."""
_MAX_DENOMINATOR: Final = 1024
"""A larger denominator would restrict the exact range to small dimensions."""


class _Fraction(NamedTuple):
    numerator: Dim
    denominator: int
    """A power of two."""


def apply_op(op: Elementwise, operands: Sequence[Scalar], dtypes: Sequence[DType]) -> Scalar:
    """Return `op(*operands)`: a number, an `OpCall` of float type, or an integer `Expr`."""
    call = OpCall(op, tuple(operands), tuple(dtypes))
    if not call.symbols:
        return call.evaluate_constant()
    if op.result_dtype(*dtypes).kind not in "iub":
        return call
    if op in (Cast(INT32), Cast(INT64)):
        with suppress(NotStaticError):
            if (dim := _simplify_truncation(operands[0])) is not None:
                return dim
    return call.to_dim()


def divide_toward_zero(dividend: Dim, divisor: Dim) -> Dim:
    """Return the truncated quotient, with guards on the signs of the operands."""
    if divisor == 1:
        return dividend
    if specialize_condition(dividend, ">=", 0) == specialize_condition(divisor, ">=", 0):
        return dividend // divisor
    return -(-dividend // divisor)


def _simplify_truncation(value: Scalar) -> Dim | None:
    """Return `int(value)` as a polynomial, under guards that keep each step exact in float32."""
    numerators: list[Dim] = []
    fraction = _convert_to_fraction(value, numerators)
    if fraction is None:
        return None
    is_exact = all(
        specialize_condition(_MAX_EXACT_NUMERATOR, ">=", numerator)
        and specialize_condition(numerator, ">=", -_MAX_EXACT_NUMERATOR)
        for numerator in numerators
    )
    return divide_toward_zero(*fraction) if is_exact else None


def _convert_to_fraction(value: Scalar, numerators: list[Dim]) -> _Fraction | None:
    """Return `value` in exact arithmetic, and append each step's numerator to `numerators`."""
    if isinstance(value, int | Expr):
        return _Fraction(value, 1)
    if isinstance(value, float):
        fraction = _Fraction(*value.as_integer_ratio()) if math.isfinite(value) else None
    else:
        operands = [_convert_to_fraction(operand, numerators) for operand in value.operands]
        fraction = _apply_exactly(value, operands)
        if fraction is not None:
            numerators.append(fraction.numerator)
    return fraction if fraction and fraction.denominator <= _MAX_DENOMINATOR else None


def _apply_exactly(call: OpCall, operands: list[_Fraction | None]) -> _Fraction | None:
    if call.op.result_dtype(*call.dtypes) not in (FLOAT32, FLOAT64):
        return None
    match call.op, operands:
        case Cast(), [fraction]:
            return fraction
        case Function("floor"), [_Fraction(a, b)]:
            return _Fraction(a // b, 1)
        case Function("ceil"), [_Fraction(a, b)]:
            return _Fraction(ceil_div(a, b), 1)
        case Mul(), [_Fraction(a, b), _Fraction(c, d)]:
            return _Fraction(a * c, b * d)
        case Div(), [_Fraction(a, b), _Fraction(int(c), d)] if c > 0 and c.bit_count() == 1:
            return _Fraction(a * d, b * c)
        case Add() | Sub(), [_Fraction(a, b), _Fraction(c, d)]:
            denominator = max(b, d)
            addend = c if isinstance(call.op, Add) else -c
            return _Fraction(a * (denominator // b) + addend * (denominator // d), denominator)
    return None
