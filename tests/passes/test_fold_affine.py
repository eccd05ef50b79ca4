"""Constant scales and shifts are folded into adjacent weights, unless that loses precision."""

import numpy as np
import pytest

from tests import harness
from tests.passes.support import PADDED_3X3, build_conv, make_float, optimize_and_compare
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.elementwise import Add, Div, Mul, Sub
from ulna.ops.linear import Conv, Dense
from ulna.ops.window import Window

CHANNEL_COUNT = 4
CHANNEL_FACTORS = make_float([1, -2, 0.5, 4])
LAYERS = {
    "dense": (Dense(), (6, CHANNEL_COUNT)),
    "conv": (Conv(Window.create((3, 3))), (6, 3, 3, CHANNEL_COUNT)),
    "padded": (Conv(PADDED_3X3), (6, 3, 3, CHANNEL_COUNT)),
    "depthwise": (Conv(PADDED_3X3, CHANNEL_COUNT), (CHANNEL_COUNT, 3, 3, 1)),
}


def build_batch_norm(x):
    normalized = Div()(Sub()(build_conv(x), CHANNEL_FACTORS), CHANNEL_FACTORS)
    return Add()(normalized, make_float(1))


def build_conv_between_scalar_factors(x):
    conv = build_conv(Mul()(x, make_float(0.3)))
    return Add()(Mul()(conv, make_float(7)), make_float(1))


def build_shared_conv(x):
    conv = build_conv(x)
    return [conv, Mul()(conv, make_float(2))]


@pytest.mark.parametrize(
    ("build_graph", "expected_ops"),
    [
        (build_batch_norm, "Conv"),
        (lambda x: build_conv(Mul()(x, CHANNEL_FACTORS)), "Conv"),
        (lambda x: Mul()(build_conv(x), make_float(0.25)), "Conv"),
        (lambda x: Mul()(Mul()(build_conv(x), make_float(0.3)), CHANNEL_FACTORS), "Conv"),
        (build_conv_between_scalar_factors, "Conv Mul"),
    ],
)
def test_scale_and_shift_are_folded(build_graph, expected_ops):
    assert optimize_and_compare(build_graph) == (expected_ops, [])


@pytest.mark.parametrize(
    ("build_graph", "reason"),
    [
        (build_shared_conv, "the unscaled result is used elsewhere"),
        (
            lambda x: build_conv(Add()(x, make_float(1)), PADDED_3X3),
            "adding the shift after the sum would lose precision",
        ),
        (
            lambda x: Mul()(build_conv(x), make_float(2.0**-120)),
            "the scaled weights would overflow or underflow",
        ),
    ],
)
def test_match_failure_is_reported_with_its_reason(build_graph, reason):
    assert reason in optimize_and_compare(build_graph).failure_reasons


def standardize(form, x, mean, deviation):
    match form:
        case "divide":
            return Div()(Sub()(x, Constant(mean)), Constant(deviation))
        case "multiply":
            return Mul()(Add()(x, Constant(-mean)), Constant(1 / deviation))
        case "center only":
            return Sub()(x, Constant(mean))
        case "identity layer":
            identity = Constant(np.eye(CHANNEL_COUNT, dtype=np.float32))
            return Div()(Dense()(x, identity, Constant(-mean)), Constant(deviation))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("form", ["divide", "multiply", "center only", "identity layer"])
@pytest.mark.parametrize(
    ("mean", "deviation"),
    [(13.405, 1e-4), (1e6, 3), ([12, 0, 0, 0], [1e-4, 1, 1, 1]), ([0, 0, 0, 900], [100, 1, 1, 1])],
)
def test_standardization_before_a_layer_keeps_its_precision(layer, form, mean, deviation):
    generator = np.random.default_rng(0)
    mean = np.full(CHANNEL_COUNT, mean, np.float32)
    deviation = np.full(CHANNEL_COUNT, deviation, np.float32)
    x = mean + deviation * generator.standard_normal((1, 5, 6, CHANNEL_COUNT), np.float32)
    op, weight_shape = LAYERS[layer]
    weights = generator.standard_normal(weight_shape, np.float32)

    def build_graph(x):
        standardized = standardize(form, x, mean, deviation)
        return op(standardized, Constant(weights), build.make_zeros(x, len(weights)))

    (actual,) = harness.make_engine(harness.FunctionSource(build_graph, [x])).run(x)

    terms = (x.astype(np.float64) - mean) / (1 if form == "center only" else deviation)
    expected = op.evaluate(terms, weights, np.zeros(len(weights)))
    term_sum = op.evaluate(np.abs(terms), np.abs(weights), np.zeros(len(weights)))
    assert np.all(np.abs(actual - expected) <= 1e-6 * term_sum)


@pytest.mark.parametrize("magnitude", [1e-25, 1e25])
def test_a_scale_is_not_folded_out_of_the_float32_range(magnitude):
    x = np.full((2, CHANNEL_COUNT), 1 / magnitude, np.float32)
    weights = np.full((3, CHANNEL_COUNT), magnitude, np.float32)
    scale = np.arange(1, CHANNEL_COUNT + 1, dtype=np.float32) * magnitude

    def build_graph(x):
        return Dense()(Mul()(x, Constant(scale)), Constant(weights), build.make_zeros(x, 3))

    (actual,) = harness.make_engine(harness.FunctionSource(build_graph, [x])).run(x)
    np.testing.assert_allclose(actual, 10 * magnitude, rtol=1e-6)
