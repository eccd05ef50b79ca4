"""Packs a `Forest` into a table that is traversed with one integer comparison per step.

Features are converted to *keys*: int32 values that order as the floats do, with `MISSING_KEY` for
NaN. A row holds each feature's key and its negation, which is also `MISSING_KEY` for NaN. Every
ordered condition, with either direction for NaN, is then `key > threshold` on one of the two.
Equality and set membership expand to a binary search.

A table entry is four int32: the byte offset of its key in the row, its threshold, and the byte
offsets of the entries that follow if the comparison is false or true. Leaves precede the table's
origin, so their offsets are negative. A leaf is its own successor, and its threshold field holds
the byte offset of its weights.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from ulna.ir.types import FLOAT32, INT32, INT64, Array
from ulna.ops.ml.trees import Forest, Outcome

MISSING_KEY: Final = -(1 << 31)
MAGNITUDE_MASK: Final = (1 << 31) - 1
ENTRY_BYTES: Final = 4 * INT32.itemsize

type _Segment = tuple[int, int]
"""The highest key of a range of keys, and the node reference that those keys lead to."""


class ForestStructure(NamedTuple):
    """What the kernel's tile and its cost estimate depend on."""

    tree_targets: Array | None
    """The only target of each tree, or `None` if some tree has weights for several."""
    mean_depth: float


def analyze_forest(forest: Forest) -> ForestStructure:
    """Propagate each tree's index from its root to its leaves, one level at a time."""
    leaf_count = len(forest.leaf_offsets) - 1
    tree_count = len(forest.roots)
    owners = np.full(len(forest.features) + leaf_count, -1)  # Leaves are indexed from the end.
    references = forest.roots
    trees = np.arange(tree_count)
    shares_nodes = False
    leaf_depth_sum = 0
    for depth in itertools.count():
        if not references.size:
            break
        is_new = owners[references] < 0
        owners[references[is_new]] = trees[is_new]
        shares_nodes |= bool(np.any(owners[references] != trees))
        references = np.unique(references[is_new])
        leaf_depth_sum += depth * int(np.count_nonzero(references < 0))
        branches = references[references >= 0]
        references = forest.children[branches].ravel()
        trees = owners[branches].repeat(2)
    weight_counts = np.diff(forest.leaf_offsets)
    weight_trees = owners[~np.arange(leaf_count)].repeat(weight_counts)
    is_reachable = weight_trees >= 0
    tree_targets = np.zeros(tree_count, INT64)
    tree_targets[weight_trees[is_reachable]] = forest.targets[is_reachable]
    is_consistent = tree_targets[weight_trees] == forest.targets
    has_one_target = not shares_nodes and is_consistent[is_reachable].all()
    return ForestStructure(tree_targets if has_one_target else None, leaf_depth_sum / leaf_count)


def pack_entries(forest: Forest, key_count: int, weight_bytes: int) -> Array:
    """Return `[entry, 4]`: a padding leaf, the forest's leaves in reverse, and the branches.

    `key_count` is the index of the first negated key in a row, and `weight_bytes` the size of one
    leaf's weights.
    """
    branches = _convert_branches(forest, key_count)
    leaf_references = np.arange(-len(forest.leaf_offsets), 0)
    leaves = np.zeros((len(leaf_references), 4), INT64)
    leaves[:, 1] = ~leaf_references * weight_bytes
    leaves[:, 2:] = leaf_references[:, None]
    entries = np.concatenate([leaves, branches])
    entries *= [INT32.itemsize, 1, ENTRY_BYTES, ENTRY_BYTES]
    return entries.astype(INT32)


def pack_weights(forest: Forest, width: int, combine: np.ufunc, identity: float) -> Array:
    """Return `[leaf, width]` weights, then the padding leaf's. A `width` of 1 ignores targets."""
    weight_counts = np.diff(forest.leaf_offsets)
    leaves = np.arange(len(weight_counts)).repeat(weight_counts)
    weights = np.full((len(weight_counts) + 1, width), identity, FLOAT32)
    combine.at(weights, (leaves, forest.targets % width), forest.weights)
    return weights


def pack_groups(forest: Forest, tree_targets: Array, group_size: int) -> Array:
    """Return `[group, 1 + group_size]`: a target, and the byte offsets of roots that share it."""
    padding_leaf = -len(forest.leaf_offsets)
    order = np.argsort(tree_targets, kind="stable")
    targets, starts = np.unique(tree_targets[order], return_index=True)
    groups = []
    for target, roots in zip(targets, np.split(forest.roots[order], starts[1:]), strict=True):
        padded = np.pad(roots, (0, -len(roots) % group_size), constant_values=padding_leaf)
        groups.append(np.insert(padded.reshape(-1, group_size) * ENTRY_BYTES, 0, target, axis=1))
    return np.concatenate(groups).astype(INT32)


def _convert_to_keys(values: Array) -> Array:
    bits = values.view(INT32).astype(INT64)
    return np.where(bits < 0, -(bits & MAGNITUDE_MASK), bits)


def _convert_branches(forest: Forest, key_count: int) -> Array:
    """Return `[branch, 4]`: a key index, a threshold and two node references."""
    keys = _convert_to_keys(forest.thresholds)
    less, equal, greater, missing = (
        forest.conditions & int(outcome) != 0
        for outcome in (Outcome.LESS, Outcome.EQUAL, Outcome.GREATER, Outcome.MISSING)
    )
    # A comparison with `MISSING_KEY` is false, so the false side must be the one that NaN takes.
    is_negated = missing == greater
    signed_keys = np.where(is_negated, -keys, keys)
    branches = np.empty((len(keys), 4), INT64)
    branches[:, 0] = forest.features + np.where(is_negated, key_count, 0)
    branches[:, 1] = np.where(equal == missing, signed_keys, signed_keys - 1)
    branches[:, 2:] = np.where(missing[:, None], forest.children[:, ::-1], forest.children)
    needs_search = (less == greater) | (forest.conditions & int(Outcome.MEMBER) != 0)
    members = _group_members(forest)
    extra_branches: list[list[int]] = []
    for branch in np.flatnonzero(needs_search).tolist():
        segments = _split_key_range(forest, branch, int(keys[branch]), members[branch])
        search = _BinarySearch(int(forest.features[branch]), len(keys), extra_branches)
        branches[branch] = search.make_branch(segments)
    return np.concatenate([branches, np.array(extra_branches, INT64).reshape(-1, 4)])


def _group_members(forest: Forest) -> defaultdict[int, set[int]]:
    """Return the keys of each branch's set."""
    member_keys = _convert_to_keys(forest.member_values).tolist()
    members = defaultdict(set)
    for entry in forest.member_keys.tolist():
        branch, index = divmod(entry, len(member_keys))
        if not np.isnan(forest.member_values[index]):
            members[branch].add(member_keys[index])
    return members


def _split_key_range(
    forest: Forest, branch: int, threshold: int, members: set[int]
) -> list[_Segment]:
    """Return the ranges of keys that lead to one child of `branch`, in increasing order."""
    condition = int(forest.conditions[branch])
    false_child, true_child = forest.children[branch].tolist()

    def select_child(key: int) -> int:
        if key == MISSING_KEY:
            outcome = Outcome.MISSING
        elif key == threshold:
            outcome = Outcome.EQUAL
        else:
            outcome = Outcome.LESS if key < threshold else Outcome.GREATER
        if key in members:
            outcome |= Outcome.MEMBER
        child: int = true_child if condition & outcome else false_child
        return child

    points = {threshold, *members}
    bounds = sorted({MISSING_KEY, MAGNITUDE_MASK, *points, *(key - 1 for key in points)})
    return [(max(keys), child) for child, keys in itertools.groupby(bounds, select_child)]


class _BinarySearch(NamedTuple):
    """Builds the branches that search the segments of one feature's keys."""

    feature: int
    first_extra_index: int
    extra_branches: list[list[int]]

    def make_branch(self, segments: Sequence[_Segment]) -> list[int]:
        middle = (len(segments) + 1) // 2
        lower_segments = segments[:middle]
        upper_segments = segments[middle:] or lower_segments
        threshold, _ = lower_segments[-1]
        children = map(self._add_subtree, (lower_segments, upper_segments))
        return [self.feature, threshold, *children]

    def _add_subtree(self, segments: Sequence[_Segment]) -> int:
        if len(segments) == 1:
            return segments[0][1]
        branch = self.make_branch(segments)
        self.extra_branches.append(branch)
        return self.first_extra_index + len(self.extra_branches) - 1
