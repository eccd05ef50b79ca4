"""Emits the product of a Winograd transform matrix and a list of vectors, in few instructions."""

from collections.abc import Iterator, Sequence

import numpy as np

from ulna.codegen.llvm.values import Value
from ulna.ir.types import Array


def emit_input_transform(matrix: Array, pixels: Sequence[Value]) -> list[Value]:
    """Emit `matrix @ pixels`. The rows of points `p` and `-p` share their even and odd terms."""
    results: list[Value] = []
    for point, is_pair in _group_opposite_points(matrix):
        if not is_pair:
            results.append(_emit_linear_combination(matrix[point], pixels))
            continue
        even = (matrix[point] + matrix[point + 1]) / 2
        odd = matrix[point] - even
        scale = odd[np.flatnonzero(odd)[-1]]
        terms = [_emit_linear_combination(row, pixels) for row in (even, odd / scale)]
        results.append(_emit_linear_combination([1, scale], terms))
        results.append(_emit_linear_combination([1, -scale], terms))
    return results


def emit_output_transform(matrix: Array, products: Sequence[Value]) -> list[Value]:
    """Emit `matrix @ products`, from the sum and the difference of the products at `p` and `-p`."""
    coefficients = matrix.copy()
    terms = list(products)
    for point, is_pair in _group_opposite_points(matrix.T):
        if is_pair:
            pair = slice(point, point + 2)
            positive, negative = terms[pair]
            terms[pair] = [positive + negative, positive - negative]
            coefficients[:, pair] = matrix[:, pair] @ [[0.5, 0.5], [0.5, -0.5]]
    return [_emit_linear_combination(row, terms) for row in coefficients]


def _group_opposite_points(rows: Array) -> Iterator[tuple[int, bool]]:
    """Yield the index of each single row or pair of rows. A pair differs in some signs only."""
    index = 0
    while index < len(rows):
        row = rows[index]
        next_row = rows[min(index + 1, len(rows) - 1)]
        has_equal_magnitudes = np.array_equal(np.abs(row), np.abs(next_row))
        is_pair = has_equal_magnitudes and abs(row @ next_row) < row @ row
        yield index, is_pair
        index += 2 if is_pair else 1


def _emit_linear_combination(
    coefficients: Sequence[float] | Array, vectors: Sequence[Value]
) -> Value:
    """Emit the weighted sum of `vectors`, with no multiplication for a coefficient of 0 or ±1."""
    pairs = zip(coefficients, vectors, strict=True)
    terms = [(float(coefficient), vector) for coefficient, vector in pairs if coefficient]
    terms.sort(key=lambda term: term[0] != 1)
    (coefficient, result), *remaining_terms = terms
    if coefficient != 1:
        result *= coefficient
    for coefficient, vector in remaining_terms:
        if coefficient == 1:
            result += vector
        elif coefficient == -1:
            result -= vector
        else:
            result = vector.builder.target.multiply_add(vector, vector.coerce(coefficient), result)
    return result
