"""Values whose last instructions are emitted only when their consumer is known.

Clamping and table lookup are cheapest on packed bytes, four int32 vectors at a time, which only a
store can arrange (`pack_vectors`). Any other consumer materializes the value as an int32 vector.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ulna.codegen.llvm.shuffles import concatenate
from ulna.codegen.llvm.target import clamp
from ulna.codegen.llvm.values import Operand, Pointer, Value
from ulna.ir.types import FLOAT32, INT32, UINT8, Array, DType

type TableAllocator = Callable[[Array], Pointer]
"""Adds a constant table to the program, and returns its address."""


class _LazyValue(Value):
    """A value that is materialized when an instruction first uses its name."""

    def __init__(self, prototype: Value, dtype: DType = INT32) -> None:
        self.builder = prototype.builder
        self.dtype = dtype
        self.lane_count = prototype.lane_count
        self.constant_value = None

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return self.materialize().name

    @abstractmethod
    def materialize(self) -> Value: ...


class Quotient(_LazyValue):
    """A float32 divided by a constant."""

    def __init__(self, dividend: Value, divisor: float) -> None:
        super().__init__(dividend, FLOAT32)
        self.dividend = dividend
        self.divisor = divisor

    def materialize(self) -> Value:
        return self.dividend / self.divisor

    def divide_finite(self, dividend: Value) -> Value:
        """Multiply by the reciprocal and correct by the exact remainder, for the same bits."""
        multiply_add = dividend.builder.target.multiply_add
        reciprocal = dividend.coerce(float(1 / np.float32(self.divisor)))
        estimate = dividend * reciprocal
        remainder = multiply_add(estimate, dividend.coerce(-self.divisor), dividend)
        return multiply_add(remainder, reciprocal, estimate)


class IntegerAsFloat(_LazyValue):
    """An int32 that was accumulated in float32. Converting it back to float32 is free."""

    def __init__(self, float_value: Value) -> None:
        super().__init__(float_value)
        self.float_value = float_value

    def materialize(self) -> Value:
        return self.float_value.convert(INT32)

    def convert(self, dtype: DType) -> Value:
        return self.float_value if dtype == FLOAT32 else super().convert(dtype)


class Saturated(_LazyValue):
    """`rounded + zero_point`, clamped to `low..high`."""

    def __init__(self, rounded: Value, zero_point: int, low: int, high: int) -> None:
        super().__init__(rounded)
        self.rounded = rounded
        self.zero_point = zero_point
        self.low = low
        self.high = high

    def materialize(self) -> Value:
        zero_point = self.zero_point
        return clamp(self.rounded, self.low - zero_point, self.high - zero_point) + zero_point

    def __sub__(self, other: Operand) -> Value:
        offset = _get_constant_integer(other)
        if offset is None:
            return super().__sub__(other)
        zero_point = self.zero_point - offset
        return Saturated(self.rounded, zero_point, self.low - offset, self.high - offset)


class TableLookup(_LazyValue):
    """`table[indices]`, for a table of 256 entries whose range is at most 256."""

    def __init__(self, indices: Value, table: Array, allocate_table: TableAllocator) -> None:
        super().__init__(indices)
        self.indices = indices
        self.table = table.astype(INT32)
        self.allocate_table = allocate_table

    def materialize(self) -> Value:
        return pack_vectors([self], INT32).resize(self.lane_count)

    def __sub__(self, other: Operand) -> Value:
        offset = _get_constant_integer(other)
        if offset is None:
            return super().__sub__(other)
        return TableLookup(self.indices, self.table - offset, self.allocate_table)


def pack_vectors(values: Sequence[Value], dtype: DType) -> Value:
    """Narrow up to four vectors of one class, all in the range of `dtype`, into one vector."""
    first = values[0]
    if isinstance(first, TableLookup):
        return _pack_lookups([x for x in values if isinstance(x, TableLookup)], dtype)
    if isinstance(first, Saturated):
        bounds = first.zero_point, first.low, first.high
    else:
        bounds = 0, np.iinfo(dtype).min, np.iinfo(dtype).max
    vectors = [x.rounded if isinstance(x, Saturated) else x.convert(INT32) for x in values]
    vectors_per_register = INT32.itemsize // dtype.itemsize
    vectors += vectors[-1:] * (-len(vectors) % vectors_per_register)
    registers = [
        first.builder.target.narrow(vectors[start : start + vectors_per_register], *bounds, dtype)
        for start in range(0, len(vectors), vectors_per_register)
    ]
    return concatenate(registers)


def _pack_lookups(lookups: Sequence[TableLookup], dtype: DType) -> Value:
    """Narrow the indices first, so that one byte lookup serves all the vectors."""
    first = lookups[0]
    indices = pack_vectors([lookup.indices for lookup in lookups], UINT8)
    bias = 0 if dtype.itemsize == 1 else int(first.table.min())
    table = first.allocate_table((first.table - bias).astype(UINT8))
    entries = first.builder.target.lookup_bytes(table, indices).convert(dtype)
    return entries + bias if bias else entries


def _get_constant_integer(operand: Operand) -> int | None:
    constant = operand.constant_value if isinstance(operand, Value) else operand
    return None if constant is None else int(constant)
