"""Random tree ensembles against ONNX Runtime. Values are multiples of 1/8, so sums are exact."""

from collections import defaultdict

import numpy as np
import pytest

import ulna
from tests.ml.support import (
    TRANSFORMS,
    assert_matches_onnxruntime,
    assert_same_output,
    draw_item,
    draw_labels,
    make_case,
    run_ulna,
    select_backends,
)
from tests.onnx.oracle import run_onnxruntime

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
FEATURE_COUNT = 4
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
REGRESSION_STUMP = STUMP | {
    "n_targets": 1,
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.5, -2.0],
}
ONE_ROW_PER_LEAF = np.float32([[-1], [1]])


def draw_features(generator, dtype=np.float32):
    features = generator.integers(-3, 4, (40, FEATURE_COUNT)).astype(dtype)
    if features.dtype.kind == "f":
        is_special = generator.random(features.shape) < 0.25
        features[is_special] = generator.choice([np.nan, np.inf, -np.inf, 0.5], is_special.sum())
    return features


def draw_forest(generator, prefix, draw_leaf):
    """Return the attributes of a few trees. `draw_leaf` returns a weight by target id."""
    attributes = defaultdict(list)

    def append_row(prefix, **values):
        for name, value in values.items():
            attributes[f"{prefix}_{name}"].append(value)

    for tree_id in range(generator.integers(1, 6)):
        branch_count = generator.integers(8)
        node_ids = generator.permutation(2 * branch_count + 1).tolist()
        for index, node_id in enumerate(node_ids):
            is_branch = index < branch_count
            append_row(
                "nodes",
                treeids=2 * tree_id,
                nodeids=node_id,
                modes=draw_item(generator, MODES) if is_branch else "LEAF",
                featureids=int(generator.integers(FEATURE_COUNT)),
                values=draw_item(generator, [-2.0, -1.0, 0.0, 0.5, 1.0, 2.0, np.inf, np.nan]),
                missing_value_tracks_true=int(generator.integers(2)),
                truenodeids=node_ids[2 * index + 1] if is_branch else 0,
                falsenodeids=node_ids[2 * index + 2] if is_branch else 0,
            )
            for target, weight in ({} if is_branch else draw_leaf()).items():
                append_row(prefix, treeids=2 * tree_id, nodeids=node_id, ids=target, weights=weight)
    return dict(attributes)


def draw_sparse_leaf(generator, target_count, minimum=1):
    targets = generator.permutation(target_count)[: generator.integers(minimum, target_count + 1)]
    return {int(target): draw_item(generator, [-7, -3, -2, 1, 4, 6]) / 8 for target in targets}


@pytest.mark.parametrize("seed", range(48))
def test_regressor_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    target_count = draw_item(generator, [1, 2, 5])
    has_base_values = generator.integers(2)
    # ONNX Runtime omits the base value of a target that no reached leaf names.
    minimum = target_count if has_base_values else 1
    attributes = draw_forest(
        generator, "target", lambda: draw_sparse_leaf(generator, target_count, minimum)
    )
    if has_base_values:
        attributes["base_values"] = generator.integers(1, 9, target_count) / 64
    dtype = draw_item(generator, [np.float32, np.float64])
    if dtype == np.float64:
        for name in attributes.keys() & {"nodes_values", "target_weights", "base_values"}:
            attributes[f"{name}_as_tensor"] = np.float64(attributes.pop(name)) * (1 - 1e-12)
    case = make_case(
        "TreeEnsembleRegressor",
        draw_features(generator, dtype),
        n_targets=target_count,
        aggregate_function=draw_item(generator, ["SUM", "AVERAGE", "MIN", "MAX"]),
        post_transform=draw_item(generator, TRANSFORMS[:3]),
        **attributes,
    )
    assert_matches_onnxruntime(case, select_backends(seed))


@pytest.mark.parametrize("seed", range(48))
def test_multiclass_classifier_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    class_count = draw_item(generator, [3, 6])
    case = make_case(
        "TreeEnsembleClassifier",
        draw_features(generator, draw_item(generator, [np.float32, np.float64, np.int64])),
        version=draw_item(generator, [1, 3]),
        output_count=2,
        base_values=draw_item(generator, [None, generator.integers(1, 9, class_count) / 64]),
        post_transform=draw_item(generator, TRANSFORMS),
        **draw_labels(generator, class_count, "classlabels_int64s"),
        **draw_forest(generator, "class", lambda: draw_sparse_leaf(generator, class_count)),
    )
    assert_matches_onnxruntime(case, select_backends(seed))


@pytest.mark.parametrize("class_id", [0, 1])
@pytest.mark.parametrize("first_weight", [-0.25, 0.25])
@pytest.mark.parametrize("base_values", [None, [0.125], [0.125, 0.0625]])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_binary_classifier_matches_onnxruntime(class_id, first_weight, base_values, transform):
    case = make_binary_stump([class_id], [first_weight, 0.75], base_values, transform)
    actual = run_ulna(case, "reference")
    expected = run_onnxruntime(case)
    if class_id == 1 and base_values == [0.125, 0.0625]:  # ONNX Runtime ignores the trees.
        shifted_weights = [first_weight + 0.0625, 0.75 + 0.0625]
        expected = run_onnxruntime(make_binary_stump([1], shifted_weights, None, transform))
    if transform == "LOGISTIC" and first_weight > 0:  # Its label contradicts its probability.
        expected[0] = np.int64([7, 7])
    assert_same_output(actual[0], expected[0])
    assert_same_output(actual[1], expected[1])


def make_binary_stump(class_ids, weights, base_values=None, transform="NONE"):
    return make_case(
        "TreeEnsembleClassifier",
        ONE_ROW_PER_LEAF,
        output_count=2,
        class_ids=np.repeat(class_ids, 2),
        class_treeids=[0, 0] * len(class_ids),
        class_nodeids=[1, 2] * len(class_ids),
        class_weights=weights,
        classlabels_int64s=[5, 7],
        base_values=base_values,
        post_transform=transform,
        **STUMP,
    )


def test_two_weighted_classes_give_the_label_of_the_higher_score():
    case = make_binary_stump([0, 1], [0.75, 0.125, 0.25, 0.875])
    labels, scores = run_ulna(case)
    assert labels.tolist() == [5, 7]
    assert_same_output(scores, run_onnxruntime(case)[1])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_probit_matches_onnxruntime(backend):
    for weights in [0.001, 0.3], [0.75, 0.9999], [0.0, 1.0], [0.5, 2.0]:
        attributes = REGRESSION_STUMP | {"target_weights": weights, "post_transform": "PROBIT"}
        case = make_case("TreeEnsembleRegressor", ONE_ROW_PER_LEAF, **attributes)
        assert_matches_onnxruntime(case, [backend], tolerance=1e-4)


def draw_indexed_forest(generator, dtype):
    """Return the attributes of `TreeEnsemble`, for three trees of seven branches."""
    local_indices = np.tile(np.arange(7), 3)
    tree_indices = np.repeat(np.arange(3), 7)
    is_leaf = local_indices >= 3
    true_indices = 2 * local_indices + np.where(is_leaf, 8 * tree_indices - 6, 7 * tree_indices + 1)
    modes = generator.integers(7, size=21, dtype=np.uint8)
    modes[generator.integers(21)] = 6
    sets = [[*generator.permutation(7)[:3] - 3, np.nan] for _ in range((modes == 6).sum())]
    return {
        "tree_roots": [0, 7, 14],
        "nodes_modes": modes,
        "nodes_featureids": generator.integers(FEATURE_COUNT, size=21),
        "nodes_splits": generator.integers(-2, 3, 21).astype(dtype),
        "nodes_missing_value_tracks_true": generator.integers(2, size=21),
        "nodes_truenodeids": true_indices,
        "nodes_falsenodeids": true_indices + 1,
        "nodes_trueleafs": is_leaf.astype(int),
        "nodes_falseleafs": is_leaf.astype(int),
        "membership_values": np.array(sets, dtype).ravel(),
        "n_targets": 2,
        "leaf_targetids": generator.integers(2, size=24),
        "leaf_weights": (generator.permutation(24) / 8 - 1.0625).astype(dtype),
    }


@pytest.mark.parametrize("seed", range(32))
def test_tree_ensemble_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    dtype = draw_item(generator, [np.float32, np.float64])
    case = make_case(
        "TreeEnsemble",
        np.floor(draw_features(generator, dtype)),  # ONNX Runtime takes 0.5 for a member of {0}.
        version=5,
        aggregate_function=int(generator.integers(4)),
        **draw_indexed_forest(generator, dtype),
    )
    assert_matches_onnxruntime(case, select_backends(seed))


@pytest.mark.parametrize(("code", "onnxruntime_code"), [(1, 2), (2, 1), (4, 4)])
def test_tree_ensemble_has_the_post_transform_codes_of_the_standard(code, onnxruntime_code):
    """ONNX Runtime swaps SOFTMAX, which is 1, with LOGISTIC, which is 2."""
    generator = np.random.default_rng(0)
    features = np.floor(draw_features(generator))
    attributes = draw_indexed_forest(generator, np.float32) | {"version": 5}
    case = make_case("TreeEnsemble", features, post_transform=code, **attributes)
    oracle_case = make_case("TreeEnsemble", features, post_transform=onnxruntime_code, **attributes)
    assert_same_output(run_ulna(case)[0], run_onnxruntime(oracle_case)[0], tolerance=1e-3)


@pytest.mark.parametrize("shape", [(0, 1), (1,), (70_000, 2)])
def test_empty_batch_vector_and_several_blocks(shape):
    features = np.random.default_rng(0).standard_normal(shape, np.float32)
    (actual,) = run_ulna(make_case("TreeEnsembleRegressor", features, **REGRESSION_STUMP))
    expected = np.where(np.atleast_2d(features)[:, :1] <= 0, 1.5, -2).astype(np.float32)
    assert_same_output(actual, expected)


def test_target_without_a_weight_has_its_base_value():
    attributes = REGRESSION_STUMP | {"n_targets": 2, "base_values": [1.0, 3.0]}
    (actual,) = run_ulna(make_case("TreeEnsembleRegressor", ONE_ROW_PER_LEAF, **attributes))
    assert actual.tolist() == [[2.5, 3], [-1, 3]]


def test_deep_chain_of_shared_children_is_not_expanded():
    depth = 2000
    children = [*range(1, depth + 1), 0]
    attributes = REGRESSION_STUMP | {
        "nodes_treeids": [0] * (depth + 1),
        "nodes_nodeids": list(range(depth + 1)),
        "nodes_featureids": [0] * (depth + 1),
        "nodes_values": [0.0] * (depth + 1),
        "nodes_modes": ["BRANCH_LT"] * depth + ["LEAF"],
        "nodes_truenodeids": children,
        "nodes_falsenodeids": children,
        "target_nodeids": [depth, depth],
    }
    (actual,) = run_ulna(make_case("TreeEnsembleRegressor", ONE_ROW_PER_LEAF, **attributes))
    assert actual.tolist() == [[-0.5], [-0.5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "cycle"),
        ({"nodes_falsenodeids": [9, 0, 0]}, "nodes_falsenodeids names node 9 of tree 0"),
        ({"nodes_treeids": [0, 0, 1]}, "names node 2 of tree 0"),
        ({"nodes_nodeids": [0, 1, 1]}, "defines node 1 more than once"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 values, but must have 3"),
        ({"nodes_values_as_tensor": np.zeros(3)}, "both nodes_values and"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes has 'BRANCH'"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature id is -1"),
        ({"nodes_featureids": [1, 0, 0]}, "read 2 features per row"),
        ({"target_nodeids": [1, -4]}, "target_nodeids names node -4"),
        ({"target_ids": [0, 1]}, "target or class id is 1"),
        ({"target_ids": [0]}, "target_ids has 1 values, but must have 2"),
        ({"base_values": [1.0, 2.0]}, "base_values has 2 values"),
        ({"n_targets": 0}, "0 targets"),
    ],
)
def test_malformed_regressor_is_rejected_at_load(change, message):
    case = make_case("TreeEnsembleRegressor", ONE_ROW_PER_LEAF, **REGRESSION_STUMP | change)
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(case.content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tree_roots": [21]}, "tree_roots is 21"),
        ({"nodes_trueleafs": [0] * 21, "nodes_truenodeids": [0] * 21}, "cycle"),
        ({"nodes_trueleafs": [1] * 21, "nodes_truenodeids": [24] * 21}, "leaf in nodes_true"),
        ({"nodes_modes": np.full(21, 7, np.uint8)}, "nodes_modes is 7"),
        ({"membership_values": None}, "membership_values has 0 sets"),
        ({"aggregate_function": -1}, "aggregate_function is -1"),
    ],
)
def test_malformed_tree_ensemble_is_rejected_at_load(change, message):
    generator = np.random.default_rng(0)
    attributes = draw_indexed_forest(generator, np.float32) | change
    case = make_case("TreeEnsemble", draw_features(generator), version=5, **attributes)
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(case.content)
