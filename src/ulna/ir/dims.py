"""Dimensions: integers, or polynomials over dynamic dimensions that are bound at each call.

Polynomials are kept in a canonical form, so equivalent expressions compare equal.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Final, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ulna.errors import ShapeError

type DimBindings = Mapping[str, int]
"""The value of each symbol, by name."""

_FUNCTIONS: Final[Mapping[str, Callable[[int, int], int]]] = {
    # A guard rejects a zero divisor; evaluating the guard itself must not raise.
    "div": lambda left, right: left // right if right else 0,
    "min": min,
    "max": max,
}
_DATA_DEPENDENT_SIZE_HINT: Final = 64
_data_dependent_ids: Final = itertools.count()


class SymbolOrigin(Enum):
    """Where the value of a symbol comes from."""

    INPUT_SHAPE = auto()
    """A dynamic dimension of an input."""
    INPUT_VALUE = auto()
    """The value of a one-element integer or boolean input, which may be negative."""
    OP_RESULT = auto()
    """A dimension of an op's result, which is available only after that op has run."""


@dataclass(unsafe_hash=True)
class Symbol:
    """An integer that is bound at run time. Kernels are tuned for `size_hint`, but accept any."""

    name: str
    size_hint: int = field(compare=False)
    """The only mutable field: `calibrate_size_hints` may raise it once the graph is imported."""
    origin: SymbolOrigin = field(default=SymbolOrigin.INPUT_SHAPE, compare=False)
    input_index: int | None = field(default=None, compare=False)
    """The input that holds the value, if `origin` is `INPUT_VALUE`."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """A floor division, minimum or maximum, which a polynomial cannot express."""

    function: Literal["div", "min", "max"]
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


class ScalarOp(Protocol):
    """The interface of an elementwise op that `OpCall` uses."""

    def result_dtype(self, *dtypes: np.dtype[Any]) -> np.dtype[Any]: ...

    def evaluate(self, *operands: NDArray[Any]) -> NDArray[Any]: ...


@dataclass(frozen=True, repr=False)
class OpCall:
    """An elementwise op on scalars of types `dtypes`, evaluated when the dimensions are bound."""

    op: ScalarOp
    operands: tuple[Scalar, ...]
    dtypes: tuple[np.dtype[Any], ...]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        dynamic_operands = (x for x in self.operands if isinstance(x, Expr | OpCall))
        return frozenset().union(*(operand.symbols for operand in dynamic_operands))

    @cached_property
    def text(self) -> str:
        typed_operands = zip(self.operands, self.dtypes, strict=True)
        return f"{self.op}({', '.join(f'{x}: {dtype}' for x, dtype in typed_operands)})"

    def __repr__(self) -> str:
        return self.text

    def to_dim(self) -> Expr:
        """Return the result, which must have an integer or boolean type, as a dimension."""
        return _make_atom_expr(self)

    def evaluate(self, evaluate_dim: Callable[[Dim], int]) -> int | float:
        arrays = []
        with np.errstate(all="ignore"):
            for operand, dtype in zip(self.operands, self.dtypes, strict=True):
                if isinstance(operand, OpCall):
                    value = operand.evaluate(evaluate_dim)
                else:
                    value = evaluate_dim(operand) if isinstance(operand, Expr) else operand
                arrays.append(np.asarray(value).astype(dtype))
            result: int | float = self.op.evaluate(*arrays).item()
        return result

    def evaluate_constant(self) -> int | float:
        """Evaluate a call that has no dynamic dimension left."""
        return self.evaluate(DimEvaluator({}))


type _Atom = Symbol | Call | OpCall
type _Monomial = tuple[_Atom, ...]
type _Term = tuple[_Monomial, int]


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A sum of monomials with integer coefficients, of which at least one is not constant."""

    terms: tuple[_Term, ...]
    text: str = field(init=False)
    symbols: frozenset[Symbol] = field(init=False)

    def __post_init__(self) -> None:
        text = " + ".join(map(_format_term, self.terms)).replace("+ -", "- ")
        symbols: set[Symbol] = set()
        for atoms, _ in self.terms:
            for atom in atoms:
                if isinstance(atom, Symbol):
                    symbols.add(atom)
                elif isinstance(atom, Call):
                    symbols |= collect_symbols((atom.left, atom.right))
                else:
                    symbols |= atom.symbols
        vars(self).update(text=text, symbols=frozenset(symbols))

    @property
    def name(self) -> str | None:
        """The symbol's name if the expression is a single symbol, and otherwise `None`."""
        match self.terms:
            case [([Symbol(name, _)], 1)]:
                return name
        return None

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        if (key := str(other)) not in self._sums:
            self._sums[key] = _collect_terms((*self.terms, *_get_terms(other)))
        return self._sums[key]

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if (key := str(other)) not in self._products:
            self._products[key] = _collect_terms(
                (left_atoms + right_atoms, left_coefficient * right_coefficient)
                for left_atoms, left_coefficient in self.terms
                for right_atoms, right_coefficient in _get_terms(other)
            )
        return self._products[key]

    # Every layer repeats the same arithmetic, so each expression memoizes its results. A global
    # cache would confuse the equally named symbols of different models.
    @cached_property
    def _sums(self) -> dict[str, Dim]:
        return {}

    @cached_property
    def _products(self) -> dict[str, Dim]:
        return {}

    @cached_property
    def _quotients(self) -> dict[str, Dim]:
        return {}

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if (key := str(other)) not in self._quotients:
            self._quotients[key] = _floor_divide(self, other)
        return self._quotients[key]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


type Dim = int | Expr
type Shape = tuple[Dim, ...]
type Scalar = int | float | Expr | OpCall
"""A tensor element that depends only on constants and dynamic dimensions."""


def make_symbol(name: str, size_hint: int) -> Expr:
    """Return a dynamic dimension of an input."""
    return _make_atom_expr(Symbol(name, size_hint))


def make_data_dependent_dim() -> Expr:
    """Return a new dimension for an op's result, which is bound after that op has run."""
    name = f"#{next(_data_dependent_ids)}"
    return _make_atom_expr(Symbol(name, _DATA_DEPENDENT_SIZE_HINT, SymbolOrigin.OP_RESULT))


def make_input_value_symbol(input_index: int) -> Expr:
    """Return the value of a one-element input as a symbol, so that a guard can test it."""
    name = format_input_value_name(input_index)
    return _make_atom_expr(Symbol(name, 1, SymbolOrigin.INPUT_VALUE, input_index))


def format_input_value_name(input_index: int) -> str:
    """Return the key in `DimBindings` for the value of input `input_index`."""
    return f"${input_index}"


def depends_on_data(dims: Iterable[Dim]) -> bool:
    """Return whether any of `dims` is available only after some op has run."""
    return any(symbol.origin is SymbolOrigin.OP_RESULT for symbol in collect_symbols(dims))


def collect_symbols(dims: Iterable[Dim]) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    product: Dim = 1
    for dim in dims:
        product = product * dim
    return product


def ceil_div(dim: Dim, divisor: int) -> Dim:
    return (dim + (divisor - 1)) // divisor


def minimum(left: Dim, right: Dim) -> Dim:
    if is_nonnegative(right - left):
        return left
    return right if is_nonnegative(left - right) else _make_atom_expr(Call("min", left, right))


def maximum(left: Dim, right: Dim) -> Dim:
    if is_nonnegative(left - right):
        return left
    return right if is_nonnegative(right - left) else _make_atom_expr(Call("max", left, right))


def is_clamp_of(dim: Dim, other: Dim) -> bool:
    """Return whether `dim` is the minimum or the maximum of `other` and some bound."""
    match _get_terms(dim):
        case [((Call("min" | "max", left, right),), 1)]:
            return other in (left, right)
    return False


def is_nonnegative(dim: Dim) -> bool:
    """Return whether `dim >= 0` is provable, given that dynamic dimensions are not negative."""
    return all(
        coefficient >= 0 and all(map(_is_atom_nonnegative, atoms))
        for atoms, coefficient in _get_terms(dim)
    )


def _is_atom_nonnegative(atom: _Atom) -> bool:
    if isinstance(atom, OpCall):
        return False
    if isinstance(atom, Symbol):
        return atom.origin is not SymbolOrigin.INPUT_VALUE
    combine = any if atom.function == "max" else all
    return combine(map(is_nonnegative, (atom.left, atom.right)))


class DimEvaluator:
    """Evaluates dimensions under one set of bindings, and caches the value of each expression."""

    def __init__(self, bindings: DimBindings) -> None:
        self.bindings = bindings
        self._cache: dict[str, int] = {}

    def __call__(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return dim
        value = self._cache.get(dim.text)
        if value is None:
            value = self._cache[dim.text] = sum(
                coefficient * math.prod(map(self._evaluate_atom, atoms))
                for atoms, coefficient in dim.terms
            )
        return value

    def evaluate_shape(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self, dims))

    def _evaluate_atom(self, atom: _Atom) -> int:
        if isinstance(atom, OpCall):
            return int(atom.evaluate(self))
        if isinstance(atom, Symbol):
            return self.bindings[atom.name]
        return _FUNCTIONS[atom.function](self(atom.left), self(atom.right))


def get_size_hint(dim: Dim) -> int:
    """Return the value of `dim` that kernels are tuned for."""
    if isinstance(dim, int):
        return dim
    return max(DimEvaluator({symbol.name: symbol.size_hint for symbol in dim.symbols})(dim), 1)


def require_static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """Return `dims` as integers. Raise `ShapeError` if one of them is dynamic."""
    sizes = []
    for dim in dims:
        if isinstance(dim, Expr):
            raise ShapeError(f"the dimension {dim} is dynamic, but a static size is required")
        sizes.append(dim)
    return tuple(sizes)


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for dim in dims)


def _make_atom_expr(atom: _Atom) -> Expr:
    return Expr((((atom,), 1),))


def _get_terms(dim: Dim) -> tuple[_Term, ...]:
    return dim.terms if isinstance(dim, Expr) else (((), operator.index(dim)),)


def _format_term(term: _Term) -> str:
    atoms, coefficient = term
    if coefficient == 1 and atoms:
        return "*".join(map(str, atoms))
    return "*".join(map(str, (coefficient, *atoms)))


def _collect_terms(terms: Iterable[_Term]) -> Dim:
    """Combine like terms, and sort them into the canonical order."""
    coefficients: dict[_Monomial, int] = {}
    for atoms, coefficient in terms:
        key = tuple(sorted(atoms, key=str)) if len(atoms) > 1 else atoms
        coefficients[key] = coefficients.get(key, 0) + coefficient
    nonzero_terms = [
        (atoms, coefficient) for atoms, coefficient in coefficients.items() if coefficient
    ]
    if not any(atoms for atoms, _ in nonzero_terms):
        return coefficients.get((), 0)
    return Expr(tuple(sorted(nonzero_terms, key=lambda term: (not term[0], [*map(str, term[0])]))))


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Return the floor of the quotient, with as few terms inside a `Call` as possible."""
    if divisor == 0:
        raise ShapeError("a size is divided by zero")
    if (exact_quotient := _divide_exactly(dividend, divisor)) is not None:
        return exact_quotient
    if isinstance(divisor, Expr) or divisor < 0:
        return _make_atom_expr(Call("div", dividend, divisor))
    quotient = _collect_terms(
        (atoms, coefficient // divisor) for atoms, coefficient in _get_terms(dividend)
    )
    remainder = dividend - quotient * divisor
    match _get_terms(remainder):
        case [((), _)]:
            return quotient
        case [((Call("div", inner, int(inner_divisor)),), 1), *other_terms] if inner_divisor > 0:
            # Merge nested divisions. Otherwise each strided layer would add a nesting level.
            offset = _collect_terms(other_terms)
            if isinstance(offset, int):
                return quotient + (inner + offset * inner_divisor) // (inner_divisor * divisor)
    common_factor = math.gcd(
        divisor, *(coefficient for atoms, coefficient in _get_terms(remainder) if atoms)
    )
    reduced = _collect_terms(
        (atoms, coefficient // common_factor) for atoms, coefficient in _get_terms(remainder)
    )
    return quotient + _make_atom_expr(Call("div", reduced, divisor // common_factor))


def _divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the quotient of polynomial long division, or `None` if there is a remainder."""

    def get_leading_term(dim: Dim) -> _Term:
        return max(_get_terms(dim), key=lambda term: (len(term[0]), [*map(str, term[0])]))

    quotient: Dim = 0
    divisor_atoms, divisor_coefficient = get_leading_term(divisor)
    for _ in range(len(_get_terms(dividend)) + 1):
        if dividend == 0:
            return quotient
        atoms, coefficient = get_leading_term(dividend)
        quotient_atoms = list(atoms)
        for atom in divisor_atoms:
            if atom not in quotient_atoms:
                return None
            quotient_atoms.remove(atom)
        if coefficient % divisor_coefficient:
            return None
        quotient_term = _collect_terms(
            [(tuple(quotient_atoms), coefficient // divisor_coefficient)]
        )
        quotient += quotient_term
        dividend -= quotient_term * divisor
    return None
