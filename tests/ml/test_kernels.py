"""The cpu kernels of tree ensembles and support vector machines, against the reference."""

import numpy as np
import pytest

from tests.harness import TARGETS, compare_with_reference, make_integer_sampler
from ulna.ir.nodes import Constant
from ulna.ops.ml.svm import PairwiseCoupling, SquaredDistances
from ulna.ops.ml.trees import Forest, Outcome, apply_forest

SPECIAL_VALUES = np.float32(
    [-np.inf, -3e38, -1.5, -1, -1e-45, -0.0, 0, 1e-45, 1e-39, 1, 2, 3e38, np.inf, np.nan]
)
MEMBER_VALUES = np.float32([-1, 0, 1, 2])
TARGET_LIST = list(TARGETS.values())


def make_forest(generator, tree_count, feature_count, target_count, has_single_targets):
    """Return random trees with every kind of condition, and weights that sum exactly."""
    children = []
    leaf_targets = []

    def add_subtree(depth, tree_target):
        if depth == 0 or generator.random() < 0.2:
            candidates = [tree_target] if has_single_targets else range(target_count)
            leaf_targets.append([target for target in candidates if generator.random() < 0.8])
            return ~(len(leaf_targets) - 1)
        children.append([add_subtree(depth - 1, tree_target) for _ in range(2)])
        return len(children) - 1

    roots = [add_subtree(5, generator.integers(target_count)) for _ in range(tree_count)]
    conditions = generator.integers(2 * Outcome.MEMBER, size=len(children))
    is_member = generator.random((len(children), len(MEMBER_VALUES))) < 0.5
    targets = np.array([target for leaf in leaf_targets for target in leaf], np.int64)
    return Forest(
        roots=np.array(roots),
        features=generator.integers(feature_count, size=len(children)),
        thresholds=generator.choice(SPECIAL_VALUES, len(children)),
        conditions=conditions,
        children=np.array(children, np.int64).reshape(-1, 2),
        member_values=MEMBER_VALUES,
        member_keys=np.flatnonzero(is_member & (conditions[:, None] >= Outcome.MEMBER)),
        leaf_offsets=np.cumsum([0, *map(len, leaf_targets)]),
        targets=targets,
        weights=generator.integers(-99, 99, len(targets)),
    )


@pytest.mark.parametrize("seed", range(48))
def test_trees_match_the_reference_exactly(seed):
    generator = np.random.default_rng(seed)
    tree_count = generator.choice([1, 2, 3, 7, 8, 9, 40])
    feature_count = generator.choice([1, 7, 8, 17, 40])
    target_count = int(generator.choice([1, 2, 3, 8, 9, 17]))
    forest = make_forest(generator, tree_count, feature_count, target_count, seed // 8 % 2)
    aggregate = ("sum", "min", "max")[seed % 3]
    x = generator.choice(SPECIAL_VALUES, (generator.choice([1, 9, 1100]), feature_count))
    compare_with_reference(
        lambda x: apply_forest(x, forest, aggregate, target_count),
        [x],
        TARGET_LIST[seed % len(TARGET_LIST)],
        threads=2,
        dynamic_axes=[(0,) if generator.integers(2) else ()],
    )


@pytest.mark.parametrize("target", TARGET_LIST, ids=list(TARGETS))
@pytest.mark.parametrize(("vector_count", "feature_count"), [(1, 1), (64, 3), (131, 17)])
def test_squared_distances_do_not_cancel_far_from_zero(target, vector_count, feature_count):
    draw_array = make_integer_sampler()
    vectors = Constant(draw_array(vector_count, feature_count) + 1e6)
    compare_with_reference(
        lambda x: SquaredDistances()(x, vectors),
        [draw_array(300, feature_count) + 1e6],
        target,
        threads=2,
        dynamic_axes=[(0,)],
    )


@pytest.mark.parametrize("class_count", [2, 3, 11])
def test_pairwise_coupling_stops_where_the_reference_does(class_count):
    pair_count = class_count * (class_count - 1) // 2
    pairwise = np.random.default_rng(0).uniform(1e-7, 1, (200, pair_count)).astype(np.float32)
    pairwise[3, -1] = np.nan
    compare_with_reference(PairwiseCoupling(class_count), [pairwise], threads=2, tolerance=1e-6)
