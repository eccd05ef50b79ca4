"""The parts of a support vector machine that are not compositions of other ops."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT64, Array, TensorType
from ulna.ops.elementwise import require_same_dtype

_MAX_BLOCK_ELEMENTS: Final = 1 << 17
"""Maximum number of temporary elements per block of rows."""
MAX_COUPLING_ITERATIONS: Final = 100
COUPLING_TOLERANCE: Final = 0.005
"""LIBSVM stops when the residual is below this, divided by the number of classes."""


@dataclass(frozen=True)
class SquaredDistances(Op):
    """The squared Euclidean distance from each row of `x` to each row of `vectors`.

    It sums squared differences. The expansion `x**2 - 2 * x * v + v**2` would be a matrix product,
    but cancels catastrophically on features that are far from zero.
    """

    def infer(self, x: TensorType, vectors: TensorType) -> TensorType:
        message = f"the input is {x}, but the support vectors are {vectors}"
        if x.rank != 2 or vectors.rank != 2:
            raise ShapeError(message)
        require_equal(x.shape[1], vectors.shape[1], message)
        return TensorType(
            (x.shape[0], vectors.shape[0]), require_same_dtype(x.dtype, vectors.dtype)
        )

    def evaluate(self, x: Array, vectors: Array) -> Array:
        distances = np.empty((len(x), len(vectors)), x.dtype)
        block_rows = max(_MAX_BLOCK_ELEMENTS // max(vectors.size, 1), 1)
        for start in range(0, len(x), block_rows):
            block = slice(start, start + block_rows)
            differences = x[block, np.newaxis] - vectors
            distances[block] = np.einsum("rvf,rvf->rv", differences, differences)
        return distances


@dataclass(frozen=True)
class PairwiseCoupling(Op):
    """Class probabilities from those of the one-versus-one classifiers (0, 1), (0, 2), ... (1, 2).

    This is the second method of Wu, Lin and Weng (2004). It has LIBSVM's iteration order and
    stopping rule, which affect the third decimal. Each row stops independently of the others.
    """

    class_count: int

    def infer(self, pairwise: TensorType) -> TensorType:
        pair_count = self.class_count * (self.class_count - 1) // 2
        if pairwise.shape[1:] != (pair_count,):
            raise ShapeError(f"{self.class_count} classes have {pair_count} pairs, not {pairwise}")
        return pairwise.with_axis(1, self.class_count)

    def evaluate(self, pairwise: Array) -> Array:
        probabilities = np.empty((len(pairwise), self.class_count), pairwise.dtype)
        block_rows = max(_MAX_BLOCK_ELEMENTS // self.class_count**2, 1)
        for start in range(0, len(pairwise), block_rows):
            block = slice(start, start + block_rows)
            probabilities[block] = self._minimize_quadratic_form(
                self._build_quadratic_form(pairwise[block])
            )
        return probabilities

    def _build_quadratic_form(self, pairwise: Array) -> Array:
        first, second = np.triu_indices(self.class_count, 1)
        wins = np.zeros((len(pairwise), self.class_count, self.class_count), FLOAT64)
        wins[:, first, second] = pairwise
        wins[:, second, first] = 1 - wins[:, first, second]
        form = -wins * wins.swapaxes(1, 2)
        diagonal = np.arange(self.class_count)
        form[:, diagonal, diagonal] = np.square(wins).sum(1)
        return form

    def _minimize_quadratic_form(self, form: Array) -> Array:
        """Minimize `p @ form @ p` per row, subject to `p.sum() == 1`, by coordinate descent."""
        probabilities = np.full(form.shape[:2], 1 / self.class_count)
        probabilities[np.isnan(form).any((1, 2))] = np.nan
        for _ in range(MAX_COUPLING_ITERATIONS):
            gradient = np.vecdot(form, probabilities[:, np.newaxis])
            objective = np.vecdot(probabilities, gradient, keepdims=True)
            is_active = np.abs(gradient - objective).max(1) >= COUPLING_TOLERANCE / self.class_count
            if not is_active.any():
                break
            probabilities[is_active] = _sweep_coordinates(form[is_active], probabilities[is_active])
        return probabilities


def _sweep_coordinates(form: Array, probabilities: Array) -> Array:
    """Update each class's probability once, in order."""
    gradient = np.vecdot(form, probabilities[:, np.newaxis])
    for index in range(form.shape[1]):
        step = (np.vecdot(probabilities, gradient) - gradient[:, index]) / form[:, index, index]
        probabilities[:, index] += step
        step = step[:, np.newaxis]
        probabilities /= 1 + step
        gradient = (gradient + step * form[:, index]) / (1 + step)
    return probabilities
