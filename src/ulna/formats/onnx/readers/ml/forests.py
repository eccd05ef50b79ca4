"""Converts the two ONNX encodings of decision trees to a `Forest`."""

from typing import Final

import numpy as np

from ulna.errors import ModelError
from ulna.formats.onnx.node_context import NodeContext
from ulna.formats.onnx.readers.ml.common import check_length, read_array
from ulna.ir.types import INT64, Array
from ulna.ops.ml.trees import Forest, Outcome, validate_range

_CONDITIONS: Final[dict[str, int]] = {
    "BRANCH_LEQ": Outcome.LESS | Outcome.EQUAL,
    "BRANCH_LT": Outcome.LESS,
    "BRANCH_GTE": Outcome.GREATER | Outcome.EQUAL,
    "BRANCH_GT": Outcome.GREATER,
    "BRANCH_EQ": Outcome.EQUAL,
    "BRANCH_NEQ": Outcome.LESS | Outcome.GREATER | Outcome.MISSING,
}
_CONDITIONS_BY_CODE: Final = np.array([*_CONDITIONS.values(), Outcome.MEMBER], INT64)
_LEAF: Final = 0


def read_floats(context: NodeContext, name: str) -> Array:
    """Return the attribute `name`, or its alternative `name_as_tensor`, which may be float64."""
    values = read_array(context, name)
    tensor = _read_float_tensor(context, f"{name}_as_tensor")
    if values.size and tensor.size:
        raise ModelError(f"the node has both {name} and {name}_as_tensor")
    return tensor if tensor.size else values


def read_forest_by_ids(context: NodeContext, prefix: str) -> Forest:
    """Read nodes that have a tree id and a node id. `prefix` is "class" or "target"."""
    context.ignore_attributes("nodes_hitrates", "nodes_hitrates_as_tensor")
    conditions = _read_named_conditions(context)
    thresholds = read_floats(context, "nodes_values")
    check_length("nodes_values", thresholds, len(conditions))
    tree_ids, node_ids, features, false_ids, true_ids = _read_columns(
        context, "nodes", "treeids nodeids featureids falsenodeids truenodeids", len(conditions)
    )
    weights = read_floats(context, f"{prefix}_weights")
    weight_tree_ids, weight_node_ids, targets = _read_columns(
        context, prefix, "treeids nodeids ids", len(weights)
    )
    is_branch = conditions != _LEAF
    references = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    index = _NodeIndex(tree_ids, node_ids)
    children = [
        references[index.find_nodes(tree_ids[is_branch], child_ids[is_branch], name)]
        for name, child_ids in (("nodes_falsenodeids", false_ids), ("nodes_truenodeids", true_ids))
    ]
    leaves = ~references[index.find_nodes(weight_tree_ids, weight_node_ids, f"{prefix}_nodeids")]
    # Old exporters also give weights to branches. They have no effect.
    entries = np.flatnonzero(leaves >= 0)
    entries = entries[leaves[entries].argsort(kind="stable")]
    _, first_nodes = np.unique(tree_ids, return_index=True)
    return Forest(
        roots=references[np.sort(first_nodes)],
        features=features[is_branch],
        thresholds=thresholds[is_branch],
        conditions=_add_missing_outcome(context, conditions)[is_branch],
        children=np.stack(children, axis=1),
        member_values=thresholds[:0],
        member_keys=np.zeros(0, INT64),
        leaf_offsets=leaves[entries].searchsorted(np.arange((~is_branch).sum() + 1)),
        targets=targets[entries],
        weights=weights[entries],
    )


def read_forest_by_indices(context: NodeContext) -> Forest:
    """Read the separate branch and leaf arrays of `TreeEnsemble`."""
    context.ignore_attributes("nodes_hitrates")
    codes = context.get_tensor("nodes_modes").ravel()
    validate_range("a value of nodes_modes", codes, 0, len(_CONDITIONS_BY_CODE))
    conditions = _CONDITIONS_BY_CODE[codes]
    thresholds = _read_float_tensor(context, "nodes_splits")
    check_length("nodes_splits", thresholds, len(codes))
    weights = _read_float_tensor(context, "leaf_weights")
    (features,) = _read_columns(context, "nodes", "featureids", len(codes))
    (targets,) = _read_columns(context, "leaf", "targetids", len(weights))
    children = []
    for side in "false", "true":
        indices, is_leaf = _read_columns(context, "nodes", f"{side}nodeids {side}leafs", len(codes))
        validate_range(f"a branch in nodes_{side}nodeids", indices[is_leaf == 0], 0, len(codes))
        validate_range(f"a leaf in nodes_{side}nodeids", indices[is_leaf != 0], 0, len(weights))
        children.append(np.where(is_leaf, ~indices, indices))
    roots = read_array(context, "tree_roots", INT64)
    validate_range("a value of tree_roots", roots, 0, len(codes))
    member_values, member_keys = _read_sets(context, np.flatnonzero(conditions == Outcome.MEMBER))
    return Forest(
        roots=roots,
        features=features,
        thresholds=thresholds,
        conditions=_add_missing_outcome(context, conditions),
        children=np.stack(children, axis=1),
        member_values=member_values,
        member_keys=member_keys,
        leaf_offsets=np.arange(len(weights) + 1),
        targets=targets,
        weights=weights,
    )


class _NodeIndex:
    """Finds the index of a node from its tree id and node id, which may be any integers."""

    def __init__(self, tree_ids: Array, node_ids: Array) -> None:
        self._tree_ids = tree_ids
        self._node_ids = node_ids
        self._distinct_tree_ids = np.unique(tree_ids)
        self._distinct_node_ids = np.unique(node_ids)
        keys = self._compute_keys(tree_ids, node_ids)
        self._order = keys.argsort(kind="stable")
        self._sorted_keys = keys[self._order]
        duplicates = self._order[1:][np.diff(self._sorted_keys) == 0]
        if duplicates.size:
            tree_id = tree_ids[duplicates[0]]
            node_id = node_ids[duplicates[0]]
            raise ModelError(f"tree {tree_id} defines node {node_id} more than once")

    def find_nodes(self, tree_ids: Array, node_ids: Array, attribute: str) -> Array:
        ranks = self._sorted_keys.searchsorted(self._compute_keys(tree_ids, node_ids))
        indices: Array = self._order.take(ranks, mode="clip")
        is_missing = (self._tree_ids[indices] != tree_ids) | (self._node_ids[indices] != node_ids)
        if is_missing.any():
            tree_id = tree_ids[is_missing][0]
            node_id = node_ids[is_missing][0]
            raise ModelError(
                f"{attribute} names node {node_id} of tree {tree_id}, which is undefined"
            )
        return indices

    def _compute_keys(self, tree_ids: Array, node_ids: Array) -> Array:
        tree_ranks = self._distinct_tree_ids.searchsorted(tree_ids)
        node_ranks = self._distinct_node_ids.searchsorted(node_ids)
        return tree_ranks * len(self._distinct_node_ids) + node_ranks


def _read_float_tensor(context: NodeContext, name: str) -> Array:
    values = context.get_tensor(name, np.zeros(0, np.float32)).ravel()
    if values.dtype.kind != "f":
        raise ModelError(f"{name} must hold floats, but holds {values.dtype}")
    return values


def _read_columns(context: NodeContext, prefix: str, suffixes: str, length: int) -> list[Array]:
    """Return the integer attributes `prefix_suffix`, which must each have `length` values."""
    columns = []
    for suffix in suffixes.split():
        columns.append(read_array(context, f"{prefix}_{suffix}", INT64))
        check_length(f"{prefix}_{suffix}", columns[-1], length)
    return columns


def _read_named_conditions(context: NodeContext) -> Array:
    modes = context.get_strings("nodes_modes")
    conditions = _CONDITIONS | {"LEAF": _LEAF}
    if not modes:
        raise ModelError("nodes_modes is empty, so the ensemble has no trees")
    if unknown_modes := set(modes) - conditions.keys():
        raise ModelError(
            f"nodes_modes has {min(unknown_modes)!r}, which is not in {list(conditions)}"
        )
    return np.fromiter(map(conditions.__getitem__, modes), INT64, len(modes))


def _add_missing_outcome(context: NodeContext, conditions: Array) -> Array:
    tracks_true = read_array(context, "nodes_missing_value_tracks_true", INT64)
    check_length("nodes_missing_value_tracks_true", tracks_true, 0, len(conditions))
    if not tracks_true.size:
        return conditions
    return np.where(tracks_true, conditions | int(Outcome.MISSING), conditions)


def _read_sets(context: NodeContext, branches: Array) -> tuple[Array, Array]:
    """Return `member_values` and `member_keys`. In the file, NaN ends the set of each branch."""
    values = _read_float_tensor(context, "membership_values")
    is_terminator = np.isnan(values)
    set_count = np.count_nonzero(is_terminator)
    if values.size and not is_terminator[-1]:
        set_count += 1
    if set_count != len(branches):
        raise ModelError(
            f"membership_values has {set_count} sets, but {len(branches)} nodes test membership"
        )
    owners = branches[is_terminator.cumsum()[~is_terminator]]
    member_values, ranks = np.unique(values[~is_terminator], return_inverse=True)
    return member_values, np.sort(owners * len(member_values) + ranks)
