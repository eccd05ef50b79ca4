"""The op that all tree ensemble operators are imported as."""

from dataclasses import dataclass
from enum import IntFlag
from typing import Final, Literal, NamedTuple

import numpy as np

from ulna.errors import ModelError, ShapeError
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Constant, Node, Op
from ulna.ir.types import FLOAT64, INT32, INT64, UINT8, Array, TensorType
from ulna.ops.elementwise import require_same_dtype

type Aggregate = Literal["sum", "min", "max"]

_MAX_BLOCK_WEIGHTS: Final = 1 << 16
"""Maximum number of leaf weights that one block of rows reaches. It bounds the working memory."""


class Outcome(IntFlag):
    """The result of testing a feature at a branch. A condition is a set of outcomes."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8
    """The feature is NaN."""
    MEMBER = 16
    """The feature is in the branch's set."""


class Forest(NamedTuple):
    """Flat node arrays. A node reference is a branch's index, or `~index` of a leaf."""

    roots: Array
    """One node reference per tree."""
    features: Array
    """Per branch: the input column that it tests."""
    thresholds: Array
    """Per branch, in the input's dtype."""
    conditions: Array
    """Per branch: the `Outcome` bits that select the true child."""
    children: Array
    """`[branches, 2]` node references: the false child, then the true child."""
    member_values: Array
    """The sorted union of all branches' sets."""
    member_keys: Array
    """`branch * len(member_values) + index in member_values` for each member of a set, sorted."""
    leaf_offsets: Array
    """Leaf `i` owns the targets and weights from `leaf_offsets[i]` to `leaf_offsets[i + 1]`."""
    targets: Array
    weights: Array


@dataclass(frozen=True)
class TreeEnsemble(Op):
    """Aggregate, per row and target, the weights of the leaves that the row reaches.

    The operands are a `[rows, features]` matrix and the arrays of a `Forest`, as constants that
    `apply_forest` has validated. Sums accumulate in float64. A target without a weight is 0.
    """

    aggregate: Aggregate
    target_count: int
    feature_count: int
    """The minimum number of input columns."""

    def infer(self, x: TensorType, *forest: TensorType) -> TensorType:
        message = f"the trees read {self.feature_count} features per row, but the input is {x}"
        if x.rank != 2:
            raise ShapeError(message)
        require_at_least(x.shape[1], self.feature_count, message)
        return TensorType(
            (x.shape[0], self.target_count), require_same_dtype(x.dtype, forest[-1].dtype)
        )

    def evaluate(self, x: Array, *arrays: Array) -> Array:
        forest = Forest(*arrays)
        weights_per_leaf = -(-len(forest.weights) // (len(forest.leaf_offsets) - 1))
        row_cost = max(len(forest.roots) * max(weights_per_leaf, 1), self.target_count)
        block_rows = max(_MAX_BLOCK_WEIGHTS // row_cost, 1)
        scores = np.empty((len(x), self.target_count), x.dtype)
        for start in range(0, len(x), block_rows):
            block = slice(start, start + block_rows)
            scores[block] = self._aggregate_leaves(forest, _find_leaves(forest, x[block]))
        return scores

    def _aggregate_leaves(self, forest: Forest, leaves: Array) -> Array:
        row_count, tree_count = leaves.shape
        starts = forest.leaf_offsets[leaves.ravel()]
        counts = forest.leaf_offsets[leaves.ravel() + 1] - starts
        entries = np.repeat(starts - (counts.cumsum() - counts), counts)
        entries += np.arange(len(entries))
        rows = np.arange(row_count).repeat(tree_count).repeat(counts)
        cells = rows * self.target_count + forest.targets[entries]
        weights = forest.weights[entries].astype(FLOAT64)
        cell_count = row_count * self.target_count
        if self.aggregate == "sum":
            return np.bincount(cells, weights, cell_count).reshape(row_count, -1)
        scores = np.zeros(cell_count)
        scores[cells] = weights
        (np.minimum if self.aggregate == "min" else np.maximum).at(scores, cells, weights)
        return scores.reshape(row_count, -1)


def _find_leaves(forest: Forest, x: Array) -> Array:
    """Return `[rows, trees]` leaf indices. All pairs of a row and a tree descend together."""
    row_count, column_count = x.shape
    tree_count = len(forest.roots)
    flat_input = x.ravel()
    flat_children = forest.children.ravel()
    references = np.tile(forest.roots.astype(np.intp), row_count)
    row_offsets = np.repeat(np.arange(row_count) * column_count, tree_count)
    active = np.flatnonzero(references >= 0)
    while active.size:
        branches = references[active]
        values = flat_input[row_offsets[active] + forest.features[branches]]
        children = flat_children[2 * branches + _test_branches(forest, branches, values)]
        references[active] = children
        active = active[children >= 0]
    return ~references.reshape(row_count, tree_count)


def _test_branches(forest: Forest, branches: Array, values: Array) -> Array:
    """Return whether each of `values` selects the true child of its branch."""
    thresholds = forest.thresholds[branches]
    outcomes = (values < thresholds) * np.uint8(Outcome.LESS)
    outcomes |= (values == thresholds) * np.uint8(Outcome.EQUAL)
    outcomes |= (values > thresholds) * np.uint8(Outcome.GREATER)
    outcomes |= np.isnan(values) * np.uint8(Outcome.MISSING)
    if forest.member_keys.size:
        ranks = forest.member_values.searchsorted(values)
        keys = branches * len(forest.member_values) + ranks
        is_member = forest.member_values.take(ranks, mode="clip") == values
        is_member &= (
            forest.member_keys.take(forest.member_keys.searchsorted(keys), mode="clip") == keys
        )
        outcomes |= is_member * np.uint8(Outcome.MEMBER)
    return np.asarray(outcomes & forest.conditions[branches] != 0)


def apply_forest(x: Node, forest: Forest, aggregate: Aggregate, target_count: int) -> Node:
    """Validate `forest`, so that no traversal can loop or leave an array, and apply it to `x`."""
    branch_count = len(forest.features)
    leaf_count = len(forest.leaf_offsets) - 1
    if not forest.roots.size or target_count < 1:
        raise ModelError(
            f"the ensemble has {forest.roots.size} trees and {target_count} targets,"
            " but needs at least 1 of each"
        )
    validate_range("a root", forest.roots, -leaf_count, branch_count)
    validate_range("a child", forest.children, -leaf_count, branch_count)
    validate_range("a feature id", forest.features, 0, 1 << 31)
    validate_range("a target or class id", forest.targets, 0, target_count)
    _validate_acyclic(forest.children)
    operands = _replace_nan_thresholds(forest)._asdict()
    dtypes = dict.fromkeys(("thresholds", "member_values", "weights"), x.dtype)
    dtypes |= {"conditions": UINT8, "member_keys": INT64}
    constants = (Constant(array, dtypes.get(name, INT32)) for name, array in operands.items())
    feature_count = int(forest.features.max(initial=-1)) + 1
    return TreeEnsemble(aggregate, target_count, feature_count)(x, *constants)


def validate_range(description: str, values: Array, start: int, stop: int) -> None:
    invalid = values[(values < start) | (values >= stop)]
    if invalid.size:
        raise ModelError(f"{description} is {invalid[0]}, but must be from {start} to {stop - 1}")


def _replace_nan_thresholds(forest: Forest) -> Forest:
    """Make each comparison with a NaN threshold constant: true for "not equal", otherwise false."""
    is_nan = np.isnan(forest.thresholds)
    unequal = int(Outcome.LESS | Outcome.GREATER)
    ordered = unequal | int(Outcome.EQUAL)
    is_inequality = forest.conditions & ordered == unequal
    constant = np.where(is_inequality, forest.conditions | ordered, forest.conditions & ~ordered)
    return forest._replace(
        thresholds=np.where(is_nan, 0, forest.thresholds),
        conditions=np.where(is_nan, constant, forest.conditions),
    )


def _validate_acyclic(children: Array) -> None:
    """Run Kahn's algorithm, one level at a time. Branches may share a child."""
    parent_counts = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parent_counts == 0)
    while level.size:
        successors = children[level]
        successors, counts = np.unique(successors[successors >= 0], return_counts=True)
        parent_counts[successors] -= counts
        level = successors[parent_counts[successors] == 0]
    if parent_counts.any():
        raise ModelError("the trees contain a cycle: a node is its own descendant")
