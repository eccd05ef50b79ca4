"""Random linear models and support vector machines against ONNX Runtime."""

import numpy as np
import pytest

import ulna
from tests.ml.support import (
    TRANSFORMS,
    assert_matches_onnxruntime,
    draw_item,
    draw_labels,
    make_case,
    run_ulna,
    select_backends,
)

KERNEL_TYPES = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def draw_features(generator, dtypes=(np.float32,)):
    shape = draw_item(generator, [(3,), (1, 3), (17, 3), (17, 3)])
    return (2 * generator.standard_normal(shape)).astype(draw_item(generator, dtypes))


def draw_kernel(generator, vector_count):
    return {
        "kernel_type": draw_item(generator, KERNEL_TYPES),
        "kernel_params": [0.125, 0.5, draw_item(generator, [1.0, 2.0, 3.0, 4.0])],
        "support_vectors": generator.standard_normal((vector_count, 3)),
    }


@pytest.mark.parametrize("seed", range(16))
def test_linear_regressor_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    target_count = draw_item(generator, [1, 4])
    case = make_case(
        "LinearRegressor",
        draw_features(generator),
        targets=target_count,
        coefficients=generator.standard_normal((target_count, 3)),
        intercepts=draw_item(generator, [None, generator.standard_normal(target_count)]),
        post_transform=draw_item(generator, TRANSFORMS),
    )
    assert_matches_onnxruntime(case, select_backends(seed))


@pytest.mark.parametrize("seed", range(32))
def test_linear_classifier_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    score_count = draw_item(generator, [1, 2, 5])
    case = make_case(
        "LinearClassifier",
        draw_features(generator, [np.float32, np.float64, np.int32, np.int64]),
        output_count=2,
        coefficients=generator.standard_normal((score_count, 3)),
        intercepts=generator.standard_normal(score_count),
        post_transform=draw_item(generator, TRANSFORMS),
        **draw_labels(generator, max(score_count, 2), "classlabels_ints"),
    )
    assert_matches_onnxruntime(case, select_backends(seed))


@pytest.mark.parametrize("seed", range(32))
def test_svm_regressor_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    vector_count = draw_item(generator, [0, 1, 9, 9])
    case = make_case(
        "SVMRegressor",
        draw_features(generator),
        n_supports=vector_count,
        coefficients=generator.standard_normal(vector_count or 3),
        rho=generator.standard_normal(1),
        one_class=draw_item(generator, [0, 0, 1]),
        post_transform=draw_item(generator, TRANSFORMS),
        **draw_kernel(generator, vector_count) if vector_count else {"kernel_params": [0.0] * 3},
    )
    assert_matches_onnxruntime(case, select_backends(seed))


def draw_classifier(generator, class_count, has_probabilities):
    vector_counts = generator.integers(4, size=class_count)
    vector_counts[0] += 1
    pair_count = class_count * (class_count - 1) // 2
    return {
        "output_count": 2,
        "vectors_per_class": vector_counts,
        "coefficients": generator.standard_normal((class_count - 1, vector_counts.sum())),
        "rho": generator.standard_normal(pair_count),
        "prob_a": -generator.random(pair_count) if has_probabilities else None,
        "prob_b": generator.standard_normal(pair_count) if has_probabilities else None,
        **draw_kernel(generator, vector_counts.sum()),
        **draw_labels(generator, class_count, "classlabels_ints"),
    }


@pytest.mark.parametrize("seed", range(64))
def test_svm_classifier_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    case = make_case(
        "SVMClassifier",
        draw_features(generator, [np.float32, np.float64, np.int64]),
        post_transform=draw_item(generator, TRANSFORMS[:3]),
        **draw_classifier(generator, draw_item(generator, [2, 2, 3, 5]), generator.integers(2)),
    )
    assert_matches_onnxruntime(case, select_backends(seed))


@pytest.mark.parametrize("seed", range(16))
def test_svm_classifier_without_support_vectors_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    class_count = draw_item(generator, [2, 2, 4])
    coefficients = generator.standard_normal((class_count, 3))
    case = make_case(
        "SVMClassifier",
        draw_features(generator),
        output_count=2,
        coefficients=draw_item(generator, [coefficients, np.abs(coefficients)]),
        rho=[0.25],
        kernel_params=[0.0] * 3,
        post_transform=draw_item(generator, TRANSFORMS),
        **draw_labels(generator, class_count, "classlabels_ints"),
    )
    assert_matches_onnxruntime(case, select_backends(seed))


def test_rbf_kernel_is_accurate_far_from_the_origin():
    vectors = np.float32([[1e7, -3e6], [0, 0]])
    case = make_case(
        "SVMRegressor",
        vectors + np.float32([1, 0.5]),
        n_supports=2,
        support_vectors=vectors,
        kernel_type="RBF",
        kernel_params=[1.0, 0.0, 0.0],
        coefficients=[1.0, 1.0],
        rho=[0.0],
    )
    np.testing.assert_allclose(run_ulna(case)[0], np.full((2, 1), np.exp(-1.25)), rtol=1e-6)


def test_linear_classifier_runs_on_generated_kernels():
    case = make_case(
        "LinearClassifier",
        np.ones((2, 3), np.float32),
        output_count=2,
        coefficients=np.arange(9.0),
        classlabels_ints=[3, 1, 2],
        post_transform="SOFTMAX",
    )
    assert {step.backend for step in ulna.load(case.content).steps} == {"cpu"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rho": [0.0]}, "rho has 1 values, but must have 3"),
        ({"coefficients": [0.0]}, "coefficients has 1 values"),
        ({"prob_b": None}, "prob_b has 0 values, but must have 3"),
        ({"kernel_params": [1.0]}, "kernel_params has 1 values"),
        ({"vectors_per_class": [1, 1]}, "vectors_per_class has 2 values"),
        ({"vectors_per_class": [5, -1, 1]}, "counts of 0 or more"),
        ({"support_vectors": None}, "support_vectors has 0 values"),
        ({"classlabels_ints": None, "classlabels_strings": None}, "exactly one of classlabels"),
    ],
)
def test_malformed_svm_is_rejected_at_load(change, message):
    attributes = draw_classifier(np.random.default_rng(0), 3, has_probabilities=True) | change
    case = make_case("SVMClassifier", np.ones((2, 3), np.float32), **attributes)
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(case.content)
