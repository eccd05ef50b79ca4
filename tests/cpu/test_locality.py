"""The rounding error of an output depends only on its terms, whatever the other inputs hold."""

import dataclasses

import numpy as np
import pytest

from tests.harness import TARGETS, FunctionSource, make_engine, run_with_guard_pages
from ulna.backends.common.winograd import compute_guard
from ulna.backends.cpu.kernels.conv.winograd import WinogradConv
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.linear import Conv, ConvTranspose, Dense
from ulna.ops.window import Window

TOLERANCE = 2e-5
"""Relative to the sum of the magnitudes of an output's terms."""
SENTINELS = [60, -9999, 1e30, -3.4e38, np.inf, np.nan]
PADDED_3X3 = Window.create((3, 3), pads=[(1, 1), (1, 1)])
PAIRING_TARGET = dataclasses.replace(TARGETS["avx512"], has_separate_add_pipes=True)

parametrize_targets = pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))


def draw_weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 32


def generate_inputs(shape):
    """Yield `(name, array)` for ordinary and adversarial channels-last inputs."""
    rng = np.random.default_rng(1)
    normal = rng.standard_normal(shape, np.float32)
    pixel_shape = (*shape[:-1], 1)
    yield "normal", normal
    yield "rectified", np.maximum(normal, 0)
    yield "zero", np.zeros_like(normal)
    for density in 0.002, 0.03, 0.3:
        yield f"sparse {density}", normal * (rng.random(shape) < density)
        yield f"mask {density}", normal * (rng.random(pixel_shape) < density)
    for name, scale_shape in ("pixel", pixel_shape), ("channel", shape[-1:]), ("element", shape):
        for decades in 1, 8:
            scales = 10 ** rng.uniform(-decades, decades, scale_shape).astype(np.float32)
            yield f"{name} scales 1e{decades}", normal * scales
        for value in SENTINELS:
            is_sentinel = np.zeros(scale_shape, bool)
            is_sentinel.flat[rng.integers(is_sentinel.size, size=3)] = True
            yield f"{name} sentinel {value}", np.where(is_sentinel, np.float32(value), normal)


def compile_layer(op, weights, shape, target, threads=1, dynamic_axes=()):
    def build_layer(x):
        return op(x, Constant(weights), build.make_zeros(x, len(weights)))

    source = FunctionSource(build_layer, [np.zeros(shape, np.float32)], [dynamic_axes])
    return make_engine(source, target, threads)


def get_kernel_labels(engine):
    return [step.kernel for step in engine.get_generic_specialization().steps]


def assert_local(engine, op, weights, shape):
    """Compare each output with the float64 sum, relative to that output's terms."""
    weights = weights.astype(np.float64)
    bias = np.zeros(len(weights))
    for name, x in generate_inputs(shape):
        (actual,) = engine.run(x)
        is_finite = np.isfinite(x)
        finite_x = np.where(is_finite, x, 0).astype(np.float64)
        expected = op.evaluate(finite_x, weights, bias)
        term_sum = op.evaluate(np.abs(finite_x), np.abs(weights), bias)
        has_nonfinite_term = op.evaluate(1.0 - is_finite, np.ones_like(weights), bias) > 0
        assert not np.isfinite(actual[has_nonfinite_term]).any(), name
        is_compared = ~has_nonfinite_term & (term_sum < np.finfo(np.float32).max)
        error = np.abs(actual - expected)[is_compared]
        assert np.all(error <= TOLERANCE * term_sum[is_compared]), name


@parametrize_targets
@pytest.mark.parametrize(
    ("window", "block", "channels", "filters"),
    [
        (PADDED_3X3, (4, 4), 32, 24),
        (Window.create((3, 3), (2, 2), pads=[(0, 1), (3, 1)]), (2, 2), 21, 9),
        (Window.create((1, 5), pads=[(0, 0), (4, 0)]), (1, 2), 40, 33),
    ],
    ids=["3x3", "strided", "causal"],
)
def test_winograd_outputs_depend_only_on_their_terms(target, window, block, channels, filters):
    weights = draw_weights(filters, *window.kernel, channels)
    shape = (2, 11, 14, channels)
    weights[:, :, :, 3] = 0
    weights[2] = 0
    weights[1, 0, 0, 5] = weights[4, :, :, 6] = 0
    weights *= np.geomspace(1e-6, 1, filters, dtype=np.float32)[:, None, None, None]
    engine = compile_layer(WinogradConv(window, block=block), weights, shape, target)

    assert "winograd" in get_kernel_labels(engine)
    assert_local(engine, Conv(window), weights, shape)


def test_winograd_selects_the_algorithm_for_each_block():
    """The two algorithms round differently, so the bits show which one computed a block."""
    weights = draw_weights(32, 3, 3, 32)
    shape = (1, 14, 13, 32)
    op = WinogradConv(PADDED_3X3, block=(4, 4))
    engine = compile_layer(op, weights, shape, TARGETS["avx2"])
    x = np.random.default_rng(2).standard_normal(shape, np.float32)
    corrupted = x.copy()
    corrupted[0, 5, 5] = -9999

    (clean_output,) = engine.run(x)
    (corrupted_output,) = engine.run(corrupted)

    expected = np.zeros(shape[1:3], bool)
    expected[4:8, 4:8] = True
    np.testing.assert_array_equal((clean_output != corrupted_output).any((0, 3)), expected)


@pytest.mark.parametrize("factor", [0, 1e-9, 1e-3])
@pytest.mark.parametrize(
    "index",
    [np.s_[:, 2], np.s_[:, 1, 1], np.s_[7, :, 0], np.s_[:32, :, :, 16:]],
    ids=["causal", "center", "one filter's column", "block"],
)
def test_structured_weights_have_no_winograd_guard(index, factor):
    weights = draw_weights(64, 3, 3, 64)
    assert compute_guard(weights) is not None
    weights[index] *= factor * (factor if index[0] == 7 else 1)
    assert compute_guard(weights) is None


@pytest.mark.parametrize(("channels", "filters"), [(96, 128), (197, 100), (40, 777)])
def test_paired_outputs_depend_only_on_their_terms(channels, filters):
    weights = draw_weights(filters, channels)
    shape = (2, 37, channels)
    weights[:, 3] = 0
    weights[2] = 0
    weights[: filters // 2, 6:8] = 0
    weights *= np.geomspace(1e-6, 1, filters, dtype=np.float32)[:, None]
    engine = compile_layer(Dense(), weights, shape, PAIRING_TARGET)

    assert get_kernel_labels(engine) == ["paired"]
    assert_local(engine, Dense(), weights, shape)


@pytest.mark.parametrize(("channel", "factor"), [(6, 1000), (2000, 50), (2000, 1000)])
def test_paired_outlier_channels_that_cancel_leave_a_precise_result(channel, factor):
    weights = draw_weights(128, 3072) / 2
    x = np.random.default_rng(1).standard_normal((64, 3072), np.float32)
    x[:, channel : channel + 2] *= factor
    engine = compile_layer(Dense(), weights, x.shape, PAIRING_TARGET)

    (actual,) = engine.run(x)

    assert get_kernel_labels(engine) == ["paired"]
    expected = x.astype(np.float64) @ weights.T
    np.testing.assert_allclose(np.tanh(actual), np.tanh(expected), rtol=0, atol=1e-4)


@parametrize_targets
@pytest.mark.parametrize(
    ("op", "weight_shape"),
    [
        (Conv(PADDED_3X3), (5, 3, 3, 3)),
        (Conv(PADDED_3X3, groups=2), (6, 3, 3, 5)),
        (Conv(PADDED_3X3, groups=3), (6, 3, 3, 1)),
        (Conv(Window.create((3, 3), None, (2, 2), [(2, 2), (2, 2)])), (64, 3, 3, 64)),
        (Dense(), (3, 19)),
    ],
    ids=["few channels", "grouped", "depthwise", "dilated", "dense"],
)
def test_selected_kernel_outputs_depend_only_on_their_terms(target, op, weight_shape):
    weights = draw_weights(*weight_shape)
    group_count = op.groups if isinstance(op, Conv) else 1
    shape = (1, 15, 16, weight_shape[-1] * group_count)
    assert_local(compile_layer(op, weights, shape, target), op, weights, shape)


@pytest.mark.parametrize(
    ("window", "groups"),
    [
        (Window.create((3, 3), (2, 2), pads=[(1, 0), (1, 1)]), 1),
        (Window.create((1, 5), (2, 3)), 2),
        (Window.create((3, 2), (1, 2), (2, 3)), 1),
        (Window.create((3, 4), (4, 2), (2, 1)), 6),
    ],
)
def test_transposed_outputs_depend_only_on_their_terms(window, groups):
    op = ConvTranspose(window, (1, 0), groups)
    shape = (2, 5, 6, 6)
    weights = draw_weights(12, *window.kernel, 6 // groups)
    assert_local(compile_layer(op, weights, shape, TARGETS["avx2"]), op, weights, shape)


def test_sparse_strategy_gives_exact_zeros_beside_sentinels():
    weights = draw_weights(32, 64)
    x = np.zeros((12, 64), np.float32)
    x[::2, 5] = SENTINELS

    def build_layer(x):
        return Dense()(RELU(x), Constant(weights), build.make_zeros(x, 32))

    engine = make_engine(FunctionSource(build_layer, [x]), TARGETS["avx2"])

    assert "sparse" in get_kernel_labels(engine)
    np.testing.assert_array_equal(engine.run(x)[0][1::2], 0)


def test_integer_weights_on_a_binary_mask_give_exact_counts():
    weights = np.ones((32, 3, 3, 32), np.float32)
    shape = (1, 32, 32, 32)
    mask = (np.random.default_rng(0).random(shape) < 0.9).astype(np.float32)
    (actual,) = compile_layer(Conv(PADDED_3X3), weights, shape, TARGETS["avx2"]).run(mask)
    np.testing.assert_array_equal(actual, Conv(PADDED_3X3).evaluate(mask, weights, np.zeros(32)))


@pytest.mark.parametrize(
    ("op", "weight_shape", "target"),
    [
        (WinogradConv(PADDED_3X3, block=(4, 4)), (40, 3, 3, 32), TARGETS["avx2"]),
        (Dense(), (128, 128), PAIRING_TARGET),
    ],
    ids=["winograd", "paired"],
)
def test_results_do_not_depend_on_threads_or_other_batch_items(op, weight_shape, target):
    weights = draw_weights(*weight_shape)
    shape = (1, 13, 10, weight_shape[-1])
    batch = np.concatenate([x for _, x in generate_inputs(shape)])
    serial = compile_layer(op, weights, shape, target, threads=1, dynamic_axes=(0,))
    parallel = compile_layer(op, weights, shape, target, threads=3, dynamic_axes=(0,))

    expected = np.concatenate([serial.run(x[None])[0] for x in batch])

    np.testing.assert_array_equal(run_with_guard_pages(parallel, [batch])[0], expected)
