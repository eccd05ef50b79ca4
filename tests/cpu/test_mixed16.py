"""Tests `precision="mixed16"`: its error bound, special values, and where it applies."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import ulna
from tests.harness import (
    HOST_TARGET,
    TARGETS,
    FunctionSource,
    force_threading,
    make_engine,
    run_with_guard_pages,
)
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.linear import Conv, Dense
from ulna.ops.window import Window

INT16_TARGETS = {name: x for name, x in TARGETS.items() if x.apply_precision("mixed16").use_mixed16}


def run_dense(x, weights, target=TARGETS["avx2"]):
    """Return `x @ weights.T` under mixed16, and the label of the kernel that computed it."""

    def build_graph(x):
        return Dense()(x, Constant(weights), build.make_zeros(x, len(weights)))

    engine = make_engine(FunctionSource(build_graph, [x], [(0,)]), target, precision="mixed16")
    (result,) = run_with_guard_pages(engine, [x])
    return result, engine.get_generic_specialization().steps[-1].kernel


def assert_within_bound(actual, x, weights):
    """Assert the bound of docs/numerics.md: `sqrt(K) * norm(x) * norm(w) / 30,000`."""
    x = x.astype(np.float64)
    weights = weights.astype(np.float64)
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=1))
    assert np.all(np.abs(actual - x @ weights.T) <= np.sqrt(x.shape[1]) * norms / 30_000)


@pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
def test_dense_is_within_the_bound_at_any_scale(target):
    channel_count = 161
    filter_count = 257
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((filter_count, channel_count), np.float32)
    weights[0] = 1
    weights[1] = np.arange(channel_count) == 5
    weights[2] = 0
    # A pixel that is parallel to a filter gives the largest possible int32 sum.
    x = np.vstack([weights[:5], -weights[:2], rng.standard_cauchy((10, channel_count))])
    x = (x * np.logspace(-25, 30, len(x))[:, None]).astype(np.float32)
    weights *= np.logspace(-3, 1, filter_count, dtype=np.float32)[:, None]

    actual, kernel = run_dense(x, weights, target)

    assert kernel == ("pointwise" if target.has_indexed_multiply else "int16")
    assert_within_bound(actual, x, weights)


def test_each_pixel_is_independent_of_special_values_in_others():
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((256, 131), np.float32)
    x = rng.standard_normal((7, 131), np.float32)
    x[1, -1] = np.nan
    x[2, 0] = -np.inf
    x[3] = 0
    x[4] = 1e-42
    x[5, 9] = 3e37

    actual, _ = run_dense(x, weights)

    assert np.isnan(actual[1:3]).all()
    assert not actual[3:5].any()
    assert_within_bound(actual[5:], x[5:], weights)
    np.testing.assert_array_equal(actual[:1], run_dense(x[:1], weights)[0])


@pytest.mark.parametrize(("filter_count", "weight"), [(8, 1.5), (256, np.inf)])
def test_narrow_layer_and_infinite_weights_stay_in_float32(filter_count, weight):
    x = np.ones((9, 128), np.float32)

    actual, kernel = run_dense(x, np.full((filter_count, 128), weight, np.float32))

    assert kernel == "pointwise"
    np.testing.assert_array_equal(actual, np.float32(128 * weight))


@settings(max_examples=5)
@given(
    target=st.sampled_from(list(INT16_TARGETS.values())),
    image_size=st.sampled_from([(1, 1), (1, 290), (7, 7), (23, 14), (3, 5)]),
    kernel=st.sampled_from([(1, 1), (1, 3), (3, 2)]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    channel_count=st.sampled_from([129, 144]),
    is_dynamic=st.booleans(),
)
def test_conv_is_accurate_and_independent_of_the_thread_count(
    target, image_size, kernel, stride, dilation, channel_count, is_dynamic
):
    rng = np.random.default_rng(0)
    image = rng.standard_normal((2, *image_size, channel_count), np.float32)
    # Winograd convolution does not apply to integer weights.
    weights = Constant(rng.integers(-99, 99, (259, *kernel, channel_count)), np.float32)
    bias = Constant(100 * rng.standard_normal(259), np.float32)
    pads = [((size - 1) * dilation, size // 2) for size in kernel]
    op = Conv(Window.create(kernel, (stride, stride), (dilation, dilation), pads))
    source = FunctionSource(lambda x: op(x, weights, bias), [image], [(0, 1, 2) * is_dynamic])
    engine = make_engine(source, target, precision="mixed16")

    (actual,) = run_with_guard_pages(engine, [image])
    with force_threading():
        (threaded,) = make_engine(source, target, 3, "mixed16").run(image)

    (expected,) = make_engine(source).run(image)
    assert engine.get_generic_specialization().steps[-1].kernel == "int16"
    assert np.abs(actual - expected).max() < 1e-3 * np.abs(expected).max()
    np.testing.assert_array_equal(threaded, actual)


def test_option_is_part_of_the_cache_key_and_of_a_pickle(tmp_path):
    if HOST_TARGET.name not in INT16_TARGETS:
        pytest.skip("the host has no int16 dot instruction")
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((256, 256), np.float32)
    x = rng.standard_normal((9, 256), np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights, "w")],
    )
    path = tmp_path / "dense.onnx"
    path.write_bytes(helper.make_model(graph).SerializeToString())

    default_result = ulna.load(path, cache=True)(x)
    model = ulna.load(path, precision="mixed16", cache=True)
    result = model(x)

    np.testing.assert_allclose(default_result, x @ weights, atol=1e-4)
    assert 1e-5 < np.linalg.norm(result - default_result) / np.linalg.norm(result) < 1e-3
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), result)
