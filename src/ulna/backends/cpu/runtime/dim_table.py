"""Evaluates all the dimensions of a program at once, so that binding can index one array."""

import operator
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from ulna.ir.dims import Dim, DimEvaluator, Expr
from ulna.ir.types import INT64, Array


class DimTable:
    """Numbers distinct dimensions. The dynamic ones are sums over few distinct monomials."""

    def __init__(self) -> None:
        self._indices: dict[Dim, int] = {}
        self._static_values: list[int] = []
        self._monomial_indices: dict[Dim, int] = {}
        self._term_monomials: list[int] = []
        self._term_coefficients: list[int] = []
        self._term_ranges: list[tuple[int, int, int]] = []
        """The index, the first term and the end term of each dynamic dimension."""

    def add_dim(self, dim: Dim) -> int:
        """Return the index of `dim` in the result of `evaluate_dims`."""
        index = self._indices.setdefault(dim, len(self._static_values))
        if index == len(self._static_values):
            self._static_values.append(0 if isinstance(dim, Expr) else dim)
            if isinstance(dim, Expr):
                self._add_terms(index, dim)
        return index

    def add_dims(self, dims: Iterable[Dim]) -> Array:
        return make_int_array(map(self.add_dim, dims))

    def evaluate_dims(self, evaluator: DimEvaluator) -> list[int]:
        """Return Python integers, which cannot overflow before the limits are checked."""
        values = self._static_values.copy()
        monomial_values = [*map(evaluator, self._monomial_indices)]
        factors = map(monomial_values.__getitem__, self._term_monomials)
        terms = map(operator.mul, self._term_coefficients, factors, strict=True)
        sums = [0, *accumulate(terms)]
        for index, first_term, end_term in self._term_ranges:
            values[index] = sums[end_term] - sums[first_term]
        return values

    def _add_terms(self, index: int, dim: Expr) -> None:
        first_term = len(self._term_monomials)
        for atoms, coefficient in dim.terms:
            monomial = Expr(((atoms, 1),)) if atoms else 1
            indices = self._monomial_indices
            self._term_monomials.append(indices.setdefault(monomial, len(indices)))
            self._term_coefficients.append(coefficient)
        self._term_ranges.append((index, first_term, len(self._term_monomials)))


def make_int_array(values: Iterable[int]) -> Array:
    return np.fromiter(values, INT64)


def enumerate_segments(lengths: Array) -> tuple[Array, Array, Array]:
    """Lay out consecutive segments of `lengths`.

    Return each segment's start, and each element's segment and index within that segment.
    """
    starts: Array = lengths.cumsum() - lengths
    segments: Array = np.arange(len(lengths)).repeat(lengths)
    indices: Array = np.arange(len(segments)) - starts[segments]
    return starts, segments, indices


def divide_up(dividend: Array, divisor: Array | int) -> Array:
    quotient: Array = (dividend + (divisor - 1)) // divisor
    return quotient
