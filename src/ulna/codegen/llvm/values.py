"""SSA values and pointers, whose operators append LLVM instructions to a function."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ulna.codegen.llvm.types import SCALAR, format_literal, get_overload_suffix, get_type_name
from ulna.ir.types import BOOL, INT64, Array, DType

__all__ = ["SCALAR", "Argument", "Index", "InstructionBuilder", "Operand", "Pointer", "Value"]

type Index = int | Value
"""A count or an offset: an `int` if it is a compile-time constant, otherwise an int64 `Value`."""
type Operand = float | Value


class ValueTarget(Protocol):
    """The members of `Target` that operations on values use. `Target` documents them."""

    @property
    def has_masks(self) -> bool: ...

    @property
    def lane_count(self) -> int: ...

    def multiply_add(self, x: Value, y: Value, z: Value) -> Value: ...

    def narrow(
        self, vectors: Sequence[Value], zero_point: int, low: int, high: int, dtype: DType
    ) -> Value: ...

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value: ...


class InstructionBuilder:
    """Appends straight-line instructions to a function body. `IRBuilder` adds control flow."""

    def __init__(self, target: ValueTarget) -> None:
        self.target = target
        self.lane_count = target.lane_count
        self.declarations: dict[str, None] = {}
        """The `declare` lines of the called intrinsics, as an ordered set."""
        self._lines: list[str] = []
        self._name_counter = itertools.count()

    def emit_statement(self, text: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(text)

    def emit_instruction(self, text: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = f"%v{next(self._name_counter)}"
        self._lines.append(f"{name} = {text}")
        return name

    def emit_interleaved(self, emitters: Sequence[Callable[[], Value]]) -> list[Value]:
        """Emit independent computations with their instructions in round-robin order.

        Their latencies then overlap, even if each is longer than the processor's scheduling
        window. Computations that branch are emitted one after the other.
        """
        body_lines = self._lines
        results = []
        sequences = []
        for emit in emitters:
            self._lines = []
            results.append(emit())
            sequences.append(self._lines)
        self._lines = body_lines
        lines = list(itertools.chain.from_iterable(sequences))
        if not any(line.startswith("br ") for line in lines):
            lines = [line for step in itertools.zip_longest(*sequences) for line in step if line]
        self._lines += lines
        return results

    def emit_value(self, dtype: DType, lane_count: int, text: str) -> Value:
        return Value(self, self.emit_instruction(text), dtype, lane_count)

    def emit_call(self, function: str, *arguments: Argument, return_type: str = "void") -> str:
        """Call `function`, which is `@name` or a pointer's name, and return the result's name."""
        operands = [_emit_operand(argument) for argument in arguments]
        if function.startswith("@"):
            parameter_types = ", ".join(map(_get_argument_type, arguments))
            self.declarations[f"declare {return_type} {function}({parameter_types})"] = None
        text = f"call {return_type} {function}({', '.join(operands)})"
        if return_type == "void":
            self.emit_statement(text)
            return ""
        return self.emit_instruction(text)

    def emit_intrinsic(self, name: str, prototype: Value, *arguments: Argument) -> Value:
        """Call the overload of `llvm.<name>` that returns the type of `prototype`."""
        suffix = get_overload_suffix(prototype.dtype, prototype.lane_count)
        return self.emit_typed_intrinsic(
            f"{name}.{suffix}", prototype.dtype, prototype.lane_count, *arguments
        )

    def emit_typed_intrinsic(
        self, name: str, dtype: DType, lane_count: int, *arguments: Argument
    ) -> Value:
        """Call `llvm.<name>`, which returns `lane_count` lanes of `dtype`."""
        return_type = get_type_name(dtype, lane_count)
        result = self.emit_call(f"@llvm.{name}", *arguments, return_type=return_type)
        return Value(self, result, dtype, lane_count)

    def emit_any(self, mask: Value) -> Value:
        """Return a scalar condition that holds if any lane of `mask` does."""
        suffix = get_overload_suffix(mask.dtype, mask.lane_count)
        return self.emit_typed_intrinsic(f"vector.reduce.or.{suffix}", BOOL, SCALAR, mask)

    def make_constant(self, value: float, dtype: DType, lane_count: int = SCALAR) -> Value:
        literal = format_literal(value, dtype)
        name = f"splat ({get_type_name(dtype)} {literal})" if lane_count else literal
        return Value(self, name, dtype, lane_count, value)

    def make_vector(self, elements: Array) -> Value:
        """Return a constant vector with one lane for each of `elements`."""
        dtype = elements.dtype
        element_type = get_type_name(dtype)
        lanes = ", ".join(f"{element_type} {format_literal(x, dtype)}" for x in elements.tolist())
        return Value(self, f"<{lanes}>", dtype, len(elements))

    def make_index(self, index: Index) -> Value:
        return self.make_constant(index, INT64) if isinstance(index, int) else index

    def emit_mul(self, left: Index, right: Index) -> Index:
        """Multiply two indices, folding a constant zero factor."""
        if any(isinstance(factor, int) and factor == 0 for factor in (left, right)):
            return 0
        return left * right

    def emit_min(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return (self.make_index(left) < right).select(self.make_index(left), right)

    def emit_max(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return (self.make_index(left) > right).select(self.make_index(left), right)


class Value:
    """A scalar or vector SSA value. `constant_value` is set if every lane is that constant."""

    __slots__ = ("builder", "constant_value", "dtype", "lane_count", "name")

    def __init__(
        self,
        builder: InstructionBuilder,
        name: str,
        dtype: DType,
        lane_count: int = SCALAR,
        constant_value: float | None = None,
    ) -> None:
        self.builder = builder
        self.name = name
        self.dtype = dtype
        self.lane_count = lane_count
        self.constant_value = constant_value

    @property
    def type(self) -> str:
        return get_type_name(self.dtype, self.lane_count)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def coerce(self, other: Operand) -> Value:
        """Return `other` as a `Value`. A Python number takes this value's type."""
        if isinstance(other, Value):
            return other
        return self.builder.make_constant(other, self.dtype, self.lane_count)

    def _emit_binary(self, float_opcode: str, integer_opcode: str, other: Operand) -> Value:
        opcode = float_opcode if self.dtype.kind == "f" else integer_opcode
        text = f"{opcode} {self}, {self.coerce(other).name}"
        return self.builder.emit_value(self.dtype, self.lane_count, text)

    def _is_identity(self, other: Operand, identity: int) -> bool:
        """Return whether an integer operation with the constant `other` can be folded away."""
        constant = other.constant_value if isinstance(other, Value) else other
        return self.dtype.kind != "f" and constant == identity

    def __add__(self, other: Operand) -> Value:
        return self if self._is_identity(other, 0) else self._emit_binary("fadd", "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self if self._is_identity(other, 0) else self._emit_binary("fsub", "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self if self._is_identity(other, 1) else self._emit_binary("fmul", "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._emit_binary("fdiv", "sdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        """Divide as unsigned. This and `%` are for indices, which are never negative."""
        return self if self._is_identity(other, 1) else self._emit_binary("", "udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._emit_binary("", "urem", other)

    def __and__(self, other: Operand) -> Value:
        return self._emit_binary("", "and", other)

    def __or__(self, other: Operand) -> Value:
        return self._emit_binary("", "or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._emit_binary("", "xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._emit_binary("", "shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._emit_binary("", "lshr" if self.dtype.kind == "u" else "ashr", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.coerce(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.coerce(other) / self

    def __rfloordiv__(self, other: int) -> Value:
        return self.coerce(other) // self

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.builder.emit_value(self.dtype, self.lane_count, f"fneg {self}")
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def _emit_compare(self, float_predicate: str, integer_predicate: str, other: Operand) -> Value:
        if self.dtype.kind == "f":
            opcode = f"fcmp {float_predicate}"
        elif integer_predicate in ("eq", "ne"):
            opcode = f"icmp {integer_predicate}"
        else:
            signedness = "s" if self.dtype.kind == "i" else "u"
            opcode = f"icmp {signedness}{integer_predicate}"
        text = f"{opcode} {self}, {self.coerce(other).name}"
        return self.builder.emit_value(BOOL, self.lane_count, text)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._emit_compare("oeq", "eq", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._emit_compare("une", "ne", other)

    def __lt__(self, other: Operand) -> Value:
        return self._emit_compare("olt", "lt", other)

    def __le__(self, other: Operand) -> Value:
        return self._emit_compare("ole", "le", other)

    def __gt__(self, other: Operand) -> Value:
        return self._emit_compare("ogt", "gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._emit_compare("oge", "ge", other)

    def __bool__(self) -> bool:
        raise TypeError(f"{self.type} has no truth value at compile time: use emit_if or select")

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose each lane by this condition. Two Python numbers give an int64."""
        prototype = if_true if isinstance(if_true, Value) else if_false
        if not isinstance(prototype, Value):
            prototype = self.builder.make_index(int(prototype))
        choices = f"{prototype.coerce(if_true)}, {prototype.coerce(if_false)}"
        text = f"select {self}, {choices}"
        return self.builder.emit_value(prototype.dtype, prototype.lane_count, text)

    def convert(self, dtype: DType) -> Value:
        """Convert numerically. Floats truncate to integers, and narrowed integers wrap."""
        if self.dtype == dtype:
            return self
        if get_type_name(self.dtype) == get_type_name(dtype):
            return Value(self.builder, self.name, dtype, self.lane_count, self.constant_value)
        if dtype == BOOL:
            return self != 0
        opcode = _select_conversion_opcode(self.dtype, dtype)
        text = f"{opcode} {self} to {get_type_name(dtype, self.lane_count)}"
        result = self.builder.emit_value(dtype, self.lane_count, text)
        return result.freeze() if opcode == "fptosi" else result  # Overflow would give poison.

    def bitcast(self, dtype: DType) -> Value:
        """Reinterpret the bits as `dtype`, with the lane count that keeps the size."""
        lane_count = self.lane_count * self.dtype.itemsize // dtype.itemsize
        if get_type_name(dtype) == get_type_name(self.dtype):
            return Value(self.builder, self.name, dtype, lane_count)
        text = f"bitcast {self} to {get_type_name(dtype, lane_count)}"
        return self.builder.emit_value(dtype, lane_count, text)

    def shuffle(self, mask: Sequence[int | None], other: Value | None = None) -> Value:
        """Select lanes of this value followed by `other`, or by zeros. `None` gives poison."""
        if len(mask) == self.lane_count:
            if all(source in (lane, None) for lane, source in enumerate(mask)):
                return self
        second = f"{self.type} zeroinitializer" if other is None else other
        indices = ", ".join("i32 poison" if lane is None else f"i32 {lane}" for lane in mask)
        text = f"shufflevector {self}, {second}, <{len(mask)} x i32> <{indices}>"
        return self.builder.emit_value(self.dtype, len(mask), text)

    def resize(self, lane_count: int) -> Value:
        """Truncate to `lane_count` lanes, or pad to it with zeros."""
        return self.shuffle([min(lane, self.lane_count) for lane in range(lane_count)])

    def splat(self, lane_count: int) -> Value:
        """Broadcast this scalar to a vector."""
        text = f"insertelement {get_type_name(self.dtype, 1)} poison, {self}, i32 0"
        return self.builder.emit_value(self.dtype, 1, text).shuffle([0] * lane_count)

    def freeze(self) -> Value:
        """Replace each poison lane by an arbitrary but stable value."""
        return self.builder.emit_value(self.dtype, self.lane_count, f"freeze {self}")

    def to_bitmask(self) -> Value:
        """Pack a vector of conditions into the low bits of an int64."""
        packed = self.builder.emit_instruction(f"bitcast {self} to i{self.lane_count}")
        return self.builder.emit_value(INT64, SCALAR, f"zext i{self.lane_count} {packed} to i64")

    def extract_lane(self, lane: int) -> Value:
        return self.builder.emit_value(self.dtype, SCALAR, f"extractelement {self}, i32 {lane}")


class Pointer:
    """An address: an SSA value plus a constant byte offset, which is applied at each use."""

    __slots__ = ("builder", "name", "offset")

    def __init__(self, builder: InstructionBuilder, name: str, offset: int = 0) -> None:
        self.builder = builder
        self.name = name
        self.offset = offset

    def __add__(self, byte_count: Index) -> Pointer:
        if isinstance(byte_count, int):
            return Pointer(self.builder, self.name, self.offset + byte_count)
        name = self.builder.emit_instruction(f"getelementptr i8, ptr {self.name}, {byte_count}")
        return Pointer(self.builder, name, self.offset)

    def emit_operand(self) -> str:
        """Apply the constant offset, and return the address as a typed instruction operand."""
        if not self.offset:
            return f"ptr {self.name}"
        text = f"getelementptr i8, ptr {self.name}, i64 {self.offset}"
        return f"ptr {self.builder.emit_instruction(text)}"

    def convert_to_integer(self) -> Value:
        return self.builder.emit_value(INT64, SCALAR, f"ptrtoint {self.emit_operand()} to i64")

    def select_or(self, condition: Value, other: Pointer) -> Pointer:
        """Return this address if `condition` holds, and otherwise `other`."""
        text = f"select {condition}, {self.emit_operand()}, {other.emit_operand()}"
        return Pointer(self.builder, self.builder.emit_instruction(text))

    def load(
        self, dtype: DType = INT64, lane_count: int = SCALAR, count: int | None = None
    ) -> Value:
        """Read exactly `count` elements, by default `lane_count`. The other lanes are zero."""
        if count is None or count == lane_count:
            text = f"load {get_type_name(dtype, lane_count)}, {self.emit_operand()}, align 1"
            return self.builder.emit_value(dtype, lane_count, text)
        if self._should_mask(count):
            zeros = self.builder.make_constant(0, dtype, lane_count)
            mask = self.builder.make_vector(np.arange(lane_count) < count)
            return self.builder.emit_intrinsic("masked.load", zeros, self, "i32 1", mask, zeros)
        return self.load(dtype, count).resize(lane_count)

    def store(self, value: Value | Pointer, count: int | None = None) -> None:
        """Write exactly the first `count` lanes of `value`, by default all of them."""
        if isinstance(value, Value) and count is not None and count != value.lane_count:
            if self._should_mask(count):
                mask = self.builder.make_vector(np.arange(value.lane_count) < count)
                suffix = get_overload_suffix(value.dtype, value.lane_count)
                self.builder.emit_call(f"@llvm.masked.store.{suffix}", value, self, "i32 1", mask)
                return
            value = value.resize(count)
        self.builder.emit_statement(f"store {_emit_operand(value)}, {self.emit_operand()}, align 1")

    def load_volatile(self, prototype: Value) -> Value:
        """Load a value of the type of `prototype`, even if a register already holds it."""
        text = f"load volatile {prototype.type}, {self.emit_operand()}, align 1"
        return self.builder.emit_value(prototype.dtype, prototype.lane_count, text)

    def load_pointer(self) -> Pointer:
        name = self.builder.emit_instruction(f"load ptr, {self.emit_operand()}, align 8")
        return Pointer(self.builder, name)

    def gather(self, dtype: DType, indices: Value) -> Value:
        """Read the element of `dtype` at each of `indices`."""
        lane_count = indices.lane_count
        text = f"getelementptr {get_type_name(dtype)}, {self.emit_operand()}, {indices}"
        addresses = f"<{lane_count} x ptr> {self.builder.emit_instruction(text)}"
        zeros = self.builder.make_constant(0, dtype, lane_count)
        mask = self.builder.make_constant(True, BOOL, lane_count)
        return self.builder.emit_intrinsic("masked.gather", zeros, addresses, "i32 1", mask, zeros)

    def prefetch(self, level: int) -> None:
        """Prefetch this address into the cache of `level`. An invalid address does not fault."""
        self.builder.emit_call("@llvm.prefetch.p0", self, "i32 0", f"i32 {4 - level}", "i32 1")

    def _should_mask(self, count: int) -> bool:
        """A power-of-two count needs no mask, since a narrower access covers it."""
        return self.builder.target.has_masks and count.bit_count() > 1


type Argument = Value | Pointer | str
"""A call's argument. A string is a typed operand, such as `i32 1`."""


def _emit_operand(argument: Argument) -> str:
    return argument.emit_operand() if isinstance(argument, Pointer) else str(argument)


def _get_argument_type(argument: Argument) -> str:
    if isinstance(argument, Value):
        return argument.type
    return "ptr" if isinstance(argument, Pointer) else argument.rpartition(" ")[0]


def _select_conversion_opcode(source: DType, destination: DType) -> str:
    is_signed = source.kind == "i"
    if source.kind == "f" and destination.kind == "f":
        return "fpext" if destination.itemsize > source.itemsize else "fptrunc"
    if source.kind == "f":
        return "fptosi"
    if destination.kind == "f":
        return "sitofp" if is_signed else "uitofp"
    if destination.itemsize < source.itemsize:
        return "trunc"
    return "sext" if is_signed else "zext"
