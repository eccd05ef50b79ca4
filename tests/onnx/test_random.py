"""Random ops: a new draw at each call, from a stream that the seed determines."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_dynamic, make_node, make_single_node_model
from ulna.ops.random import set_random_seed

SIZE = 20_000
ONES = np.ones(SIZE, np.float32)
LOGITS = np.float32([[0, 1, -np.inf, 2, np.nan], [1000, 1000, 0, 0, 0]])
CASE_FACTORIES = {
    "normal": partial(make_single_node_model, "RandomNormal", shape=[SIZE], mean=3.0, scale=2.0),
    "uniform": partial(
        make_single_node_model, "RandomUniform", shape=[SIZE], low=-1.0, high=3.0, dtype=11
    ),
    "normal_like_constant": partial(
        make_single_node_model, "RandomNormalLike", make_constant(ONES)
    ),
    "uniform_like_dynamic": partial(
        make_single_node_model, "RandomUniformLike", make_dynamic(ONES)
    ),
    "uniform_like_any_rank": partial(
        make_single_node_model, "RandomUniformLike", make.DynamicInput(ONES, None)
    ),
    "bernoulli": partial(make_single_node_model, "Bernoulli", make_constant(ONES / 2)),
    "multinomial": partial(
        make_single_node_model, "Multinomial", make_constant(LOGITS), sample_size=SIZE
    ),
    "dropout": partial(
        make_single_node_model,
        "Dropout",
        make_constant(ONES),
        make_constant(0.25, "f"),
        make_constant(True),
    ),
    "dropout_by_input": partial(
        make_single_node_model, "Dropout", make_dynamic(ONES), None, np.array(True)
    ),
}


def create_seeded_case(name, seed):
    return CASE_FACTORIES[name](seed=seed if name.startswith("dropout") else float(seed))


def draw_samples(case, call_count=3, **options):
    model = ulna.load(case.content, threads=1, **options)
    return np.stack([model.run(case.feed)["y0"] for _ in range(call_count)])


@pytest.mark.parametrize("name", CASE_FACTORIES)
def test_seed_determines_a_stream_of_different_draws(name):
    case = create_seeded_case(name, 5)

    samples = draw_samples(case, cache=True)

    assert len(np.unique(samples, axis=0)) == len(samples)
    np.testing.assert_array_equal(draw_samples(case, cache=True), samples)
    assert not np.array_equal(draw_samples(create_seeded_case(name, 6)), samples)


@pytest.mark.parametrize("name", CASE_FACTORIES)
def test_distribution_matches_onnxruntime(name):
    case = create_seeded_case(name, 1)
    (expected,) = oracle.run_onnxruntime(case)

    (actual,) = draw_samples(case, 1)

    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    thresholds = np.quantile(expected, np.linspace(0, 1, 21))
    actual_cdf, expected_cdf = ((x[..., None] <= thresholds).mean(-2) for x in (actual, expected))
    np.testing.assert_allclose(actual_cdf, expected_cdf, atol=0.02)


def test_bernoulli_yields_one_with_the_given_probability():
    probabilities = np.float32([[0], [0.2], [1]]) * ONES
    case = make_single_node_model("Bernoulli", probabilities, dtype=TensorProto.BOOL, seed=0.0)
    (samples,) = oracle.run_ulna(case)
    np.testing.assert_allclose(samples.mean(axis=1), [0, 0.2, 1], rtol=0.05)


def test_uniform_excludes_its_upper_bound_after_rounding():
    case = make_single_node_model("RandomUniformLike", ONES.astype(np.float16), seed=0.0)
    (samples,) = oracle.run_ulna(case)
    assert (samples.dtype, samples.max()) == (np.float16, 1 - 2**-11)


@pytest.mark.parametrize("op", ["RandomNormalLike", "Bernoulli"])
def test_identical_nodes_are_not_merged(op, backend):
    nodes = [make_node(op, "x", "a"), make_node(op, "x", "b"), make_node("Sub", "a b", "y")]
    assert oracle.run_ulna(make.make_model(nodes, {"x": make_constant(ONES / 2)}, ["y"]), backend)[
        0
    ].any()


def test_each_loop_iteration_draws_again():
    nodes = [
        make_node("Identity", "keep", "again"),
        make_node("RandomNormal", "", "r", shape=[3], seed=1.0),
    ]
    body = make.make_graph(nodes, {"index": np.array(0), "keep": np.array(True)}, ["again", "r"])
    case = make.make_model(
        [make_node("Loop", "count _", "y0", body=body)], {"count": np.array(4)}, ["y0"]
    )
    assert len(np.unique(draw_samples(case))) == 3 * 4 * 3


def test_process_seed_applies_to_unseeded_ops_only():
    unseeded = CASE_FACTORIES["normal"]()
    seeded = create_seeded_case("normal", 5)
    expected_seeded = draw_samples(seeded)
    try:
        set_random_seed(7)
        first = draw_samples(unseeded)
        np.testing.assert_array_equal(draw_samples(seeded), expected_seeded)
        set_random_seed(7)
        np.testing.assert_array_equal(draw_samples(unseeded), first)
    finally:
        set_random_seed(None)
    assert len(np.unique([*first, *draw_samples(unseeded), *draw_samples(unseeded)], axis=0)) == 9


def test_dropout_follows_its_training_mode_input():
    x = make.make_random_array(50, 4)
    case = make_single_node_model(
        "Dropout", x, np.array(0.75, np.float32), np.array(True), outputs=2
    )
    model = ulna.load(case.content)

    y, mask = model.run(case.feed).values()

    np.testing.assert_array_equal(y, np.where(mask, 4 * x, 0), strict=True)
    oracle.assert_matches_onnxruntime(make.Case(case.content, case.feed | {"x2": np.array(False)}))
    with pytest.raises(ulna.InputError, match="ratio"):
        model.run(case.feed | {"x1": np.array(1, np.float32)})
