"""Tree ensembles: one `TreeEnsemble` op, then base values, labels and post transforms."""

from typing import Final, get_args

import numpy as np

from ulna.errors import ModelError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.ml import scores
from ulna.formats.onnx.readers.ml.common import (
    check_length,
    convert_to_rows,
    read_array,
    read_labels,
)
from ulna.formats.onnx.readers.ml.forests import (
    read_floats,
    read_forest_by_ids,
    read_forest_by_indices,
)
from ulna.formats.onnx.types import OBJECT
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32, FLOAT64, INT64, Array
from ulna.ops import build
from ulna.ops.elementwise import Add, Compare, Div, Where
from ulna.ops.ml.trees import Aggregate, Forest, apply_forest
from ulna.ops.movement import Slice

_AGGREGATES: Final[dict[str, Aggregate]] = {
    "AVERAGE": "sum",
    "SUM": "sum",
    "MIN": "min",
    "MAX": "max",
}
"""In the order of their codes in `TreeEnsemble`."""


def _compute_scores(
    context: NodeContext, forest: Forest, aggregate: str, target_count: int
) -> Node:
    """Compare in float64 if the input or the thresholds have that type, otherwise in float32."""
    x = context.get_input(0)
    is_double = FLOAT64 in (x.dtype, forest.thresholds.dtype, forest.member_values.dtype)
    x = convert_to_rows(x, FLOAT64 if is_double else FLOAT32)
    raw_scores = apply_forest(x, forest, _AGGREGATES[aggregate], target_count)
    if aggregate == "AVERAGE":
        return Div()(raw_scores, build.make_constant_like(raw_scores, len(forest.roots)))
    return raw_scores


def _add_base_values(raw_scores: Node, base_values: Array) -> Node:
    if not base_values.any():
        return raw_scores
    return Add()(raw_scores, build.make_constant_like(raw_scores, base_values))


def _read_enum[Member](
    context: NodeContext, name: str, default: int, members: tuple[Member, ...]
) -> Member:
    code = context.get_int(name, default)
    if not 0 <= code < len(members):
        raise ModelError(f"{name} is {code}, but must be from 0 to {len(members) - 1}")
    return members[code]


def read_tree_ensemble(context: NodeContext) -> Node:
    aggregate = _read_enum(context, "aggregate_function", 1, tuple(_AGGREGATES))
    transform = _read_enum(context, "post_transform", 0, get_args(scores.PostTransform.__value__))
    forest = read_forest_by_indices(context)
    raw_scores = _compute_scores(context, forest, aggregate, context.get_int("n_targets"))
    return build.cast(scores.transform_scores(raw_scores, transform), context.get_input(0).dtype)


def read_tree_regressor(context: NodeContext) -> Node:
    aggregate = context.get_choice(
        "aggregate_function", "SUM", {name: name for name in _AGGREGATES}
    )
    target_count = context.get_int("n_targets")
    forest = read_forest_by_ids(context, "target")
    raw_scores = _compute_scores(context, forest, aggregate, target_count)
    base_values = read_floats(context, "base_values")
    check_length("base_values", base_values, 0, target_count)
    raw_scores = build.cast(_add_base_values(raw_scores, base_values), FLOAT32)
    return scores.transform_scores(raw_scores, scores.read_post_transform(context))


def read_tree_classifier(context: NodeContext) -> list[Node]:
    labels = read_labels(context, "classlabels_int64s")
    transform = scores.read_post_transform(context)
    forest = read_forest_by_ids(context, "class")
    base_values = read_floats(context, "base_values")
    check_length("base_values", base_values, 0, len(labels), 1 if len(labels) == 2 else 0)
    if len(labels) == 2 and len(np.unique(forest.targets)) == 1:
        return _read_binary_classifier(context, forest, base_values, labels, transform)
    has_base_values = bool(base_values.size)
    base_values = np.pad(base_values, (0, len(labels) - len(base_values)))
    raw_scores = _add_base_values(_compute_scores(context, forest, "SUM", len(labels)), base_values)
    candidates = raw_scores
    if not has_base_values and _can_unscored_class_be_maximum(context, forest, len(labels)):
        unit_forest = forest._replace(weights=np.ones_like(forest.weights))
        weight_counts = _compute_scores(context, unit_forest, "SUM", len(labels))
        is_scored = Compare(">")(weight_counts, build.make_constant_like(weight_counts, 0))
        candidates = Where()(is_scored, raw_scores, build.make_constant_like(raw_scores, -np.inf))
    return [
        scores.select_best_label(candidates, labels),
        scores.transform_scores(build.cast(raw_scores, FLOAT32), transform),
    ]


def _read_binary_classifier(
    context: NodeContext,
    forest: Forest,
    base_values: Array,
    labels: Array,
    transform: scores.PostTransform,
) -> list[Node]:
    """Read two classes of which only one has weights. Its score is that of the second label."""
    class_id = int(forest.targets[0])
    is_margin = transform == "LOGISTIC" or bool((forest.weights < 0).any())
    is_single_column = class_id == 0 and len(base_values) < 2
    raw_scores = _compute_scores(context, forest, "SUM", 1 if is_single_column else 2)
    offsets = np.zeros(1 if is_single_column else 2)
    offsets[class_id] = base_values[class_id] if class_id < len(base_values) else 0
    raw_scores = _add_base_values(raw_scores, offsets)
    score = raw_scores if is_single_column else Slice(1, class_id, 1)(raw_scores)
    label = scores.select_binary_label(score, 0 if is_margin else 0.5, labels)
    raw_scores = build.cast(raw_scores, FLOAT32)
    if is_single_column:
        return [label, scores.expand_binary_score(raw_scores, transform, is_margin)]
    return [label, scores.transform_scores(raw_scores, transform)]


def _can_unscored_class_be_maximum(context: NodeContext, forest: Forest, class_count: int) -> bool:
    """Return whether the 0 of a class that no reached leaf names might be a row's maximum.

    Such a class is never the label. It cannot be the maximum if each class is named by all leaves
    of some tree, or if no weight is negative and every leaf has a positive one.
    """
    is_leaf = read_array(context, "nodes_modes", OBJECT) == "LEAF"
    leaf_tree_ids = read_array(context, "nodes_treeids", INT64)[is_leaf]
    _, leaf_trees, tree_sizes = np.unique(leaf_tree_ids, return_inverse=True, return_counts=True)
    leaves = np.arange(len(leaf_trees)).repeat(np.diff(forest.leaf_offsets))
    named_leaves, classes = np.divmod(np.unique(leaves * class_count + forest.targets), class_count)
    pairs, counts = np.unique(leaf_trees[named_leaves] * class_count + classes, return_counts=True)
    trees, classes = np.divmod(pairs, class_count)
    if len(np.unique(classes[counts == tree_sizes[trees]])) == class_count:
        return False
    has_positive_weight = np.bincount(leaves[forest.weights > 0], minlength=len(leaf_trees)) > 0
    return bool((forest.weights < 0).any() or not has_positive_weight.all())


READERS: Final[ReaderTable] = {
    "ai.onnx.ml::TreeEnsemble": read_tree_ensemble,
    "ai.onnx.ml::TreeEnsembleClassifier": read_tree_classifier,
    "ai.onnx.ml::TreeEnsembleRegressor": read_tree_regressor,
}
