"""Ops on string tensors, which are arrays of `object`. They follow ONNX Runtime."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal

import numpy as np
import re2

from ulna._limits import limits
from ulna.errors import InputError, ModelError, ShapeError
from ulna.ir.dims import make_data_dependent_dim
from ulna.ir.nodes import Op
from ulna.ir.types import BOOL, INT64, Array, DType, TensorType, TupleType
from ulna.ops.elementwise import Elementwise
from ulna.ops.math import Math, Number

type CaseChange = Literal["LOWER", "UPPER", "NONE"]

STRING: Final[DType] = np.dtype(object)
_INTEGER_PREFIX: Final = re.compile(r"\s*[+-]?\d+", re.ASCII)
_FLOAT_PREFIX: Final = re.compile(
    r"""\s*[+-]?(?:
        (?P<hexadecimal>0x(?:[\da-f]+\.?[\da-f]*|\.[\da-f]+)(?:p[+-]?\d+)?)
        |(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|nan)""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
_TURKIC_CASES: Final = {"UPPER": str.maketrans("i", "İ"), "LOWER": str.maketrans("I", "\u0131")}


def list_strings(x: Array) -> list[str]:
    """Return the elements in row-major order, with `bytes` decoded as UTF-8."""
    return [item.decode() if isinstance(item, bytes) else str(item) for item in x.flat]


def compile_re2(pattern: str) -> Any:
    """Compile `pattern` with RE2, whose syntax ONNX specifies and whose time is linear."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ModelError(f"the pattern {pattern!r} is not valid RE2: {error}") from error


def _create_string_array(strings: Sequence[str], shape: Sequence[int]) -> Array:
    return np.array(strings, STRING).reshape(shape)


@dataclass(frozen=True)
class FormatNumber(Op):
    """Numbers as decimal strings. Floats have at most 8 significant digits."""

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.kind in "cO":
            raise ShapeError(f"{x} cannot be cast to string")
        return x.with_dtype(STRING)

    def evaluate(self, x: Array) -> Array:
        return _create_string_array([_format_number(n) for n in x.ravel().tolist()], x.shape)


def _format_number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:d}"
    if math.isnan(value):
        return "NaN"
    return f"{value:.8g}".replace("inf", "INF")


@dataclass(frozen=True)
class ParseNumber(Op):
    """The number that each string starts with, as C's `strtod`, `strtoll` or `strtoull` read it."""

    dtype: DType
    """float64, int64 or uint64."""

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def evaluate(self, x: Array) -> Array:
        return np.array([self._parse(text) for text in list_strings(x)], self.dtype).reshape(
            x.shape
        )

    def _parse(self, text: str) -> float:
        is_float = self.dtype.kind == "f"
        prefix = (_FLOAT_PREFIX if is_float else _INTEGER_PREFIX).match(text)
        if prefix is None:
            raise InputError(f"cannot cast the string {text!r} to a number")
        if is_float:
            return float.fromhex(prefix[0]) if prefix["hexadecimal"] else float(prefix[0])
        value = int(prefix[0])
        bounds = np.iinfo(self.dtype)
        if not -(1 << 63) <= value <= bounds.max:
            raise InputError(f"the string {text!r} is outside the range of {self.dtype}")
        return value if bounds.min else value % (1 << 64)


@dataclass(frozen=True)
class StringConcat(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return x + y

    def evaluate(self, *operands: Array) -> Array:
        return super().evaluate(*(_create_string_array(list_strings(x), x.shape) for x in operands))


@dataclass(frozen=True)
class RegexFullMatch(Op):
    pattern: str
    """In RE2 syntax."""

    def infer(self, x: TensorType) -> TensorType:
        compile_re2(self.pattern)
        return x.with_dtype(BOOL)

    def evaluate(self, x: Array) -> Array:
        regex = compile_re2(self.pattern)
        matches = [regex.fullmatch(text) is not None for text in list_strings(x)]
        return np.array(matches, BOOL).reshape(x.shape)


def _create_dynamic_vector_type() -> TensorType:
    return TensorType((make_data_dependent_dim(),), STRING)


@dataclass(frozen=True)
class StringSplit(Op):
    """Each string's substrings along a new last axis, padded with "", and their count."""

    delimiter: str
    """If empty, runs of spaces delimit, and leading and trailing spaces are dropped."""
    max_split_count: int
    """Negative for no limit."""
    row_type: TensorType = field(default_factory=_create_dynamic_vector_type, repr=False)

    def infer(self, x: TensorType) -> TensorType:
        return TupleType.from_members(
            x.with_shape(*x.shape, *self.row_type.shape), x.with_dtype(INT64)
        )

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        rows = [self._split(text) for text in list_strings(x)]
        counts = np.array([len(row) for row in rows], INT64)
        width = int(counts.max(initial=0))
        limits.enforce(
            "memory", len(rows) * width * STRING.itemsize, "StringSplit's output in bytes"
        )
        padded = [text for row in rows for text in row + [""] * (width - len(row))]
        return _create_string_array(padded, (*x.shape, width)), counts.reshape(x.shape)

    def _split(self, text: str) -> list[str]:
        if not self.delimiter:
            text = text.strip(" ")
        if not text:
            return []
        if self.delimiter or self.max_split_count == 0:
            return text.split(self.delimiter or " ", self.max_split_count)
        return re.split(" +", text, maxsplit=max(self.max_split_count, 0))


@dataclass(frozen=True)
class StringNormalizer(Op):
    """Remove `stopwords` and change case. If nothing remains, the result is one empty string."""

    case_change: CaseChange
    stopwords: tuple[str, ...] = field(repr=False)
    is_case_sensitive: bool
    locale: str
    row_type: TensorType = field(default_factory=_create_dynamic_vector_type, repr=False)

    def infer(self, x: TensorType) -> TensorType:
        if x.rank not in (1, 2) or any(isinstance(n, int) and n != 1 for n in x.shape[:-1]):
            raise ShapeError(f"the input must have shape [C] or [1, C], but is {x}")
        return x.with_shape(*x.shape[:-1], *self.row_type.shape) if self.stopwords else x

    def evaluate(self, x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)):
            raise InputError(f"StringNormalizer's input must be [C] or [1, C], not {list(x.shape)}")
        strings = list_strings(x)
        if self.stopwords:
            key_case: CaseChange = "NONE" if self.is_case_sensitive else "LOWER"
            keys = {self._change_case(word, key_case) for word in self.stopwords}
            strings = [s for s in strings if self._change_case(s, key_case) not in keys] or [""]
        strings = [self._change_case(text, self.case_change) for text in strings]
        return _create_string_array(strings, (*x.shape[:-1], len(strings)))

    def _change_case(self, text: str, case: CaseChange) -> str:
        """Map each character to one character, without context, as C's `towlower` does."""
        if case == "NONE":
            return text
        if self.locale in ("C", "POSIX"):
            return (bytes.lower if case == "LOWER" else bytes.upper)(text.encode()).decode()
        if re.match("(tr|az)[_-]", self.locale):
            text = text.translate(_TURKIC_CASES[case])
        if case == "LOWER":
            return "".join(character.lower()[0] for character in text)
        return "".join(map(_convert_to_uppercase, text))


def _convert_to_uppercase(character: str) -> str:
    candidates = character.upper(), character.title(), character
    return next(candidate for candidate in candidates if len(candidate) == 1)
