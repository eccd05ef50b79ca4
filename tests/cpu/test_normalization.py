"""Layer and RMS normalization: the patterns that are fused, and the kernel's precision."""

import numpy as np
import pytest

import ulna
from tests import harness
from tests.onnx.make import make_constant, make_model, make_node, make_random_array
from tests.onnx.oracle import assert_matches_onnxruntime
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add, Div, Function, Max, Mul, Neg, Sub
from ulna.ops.movement import Broadcast
from ulna.ops.reduction import Reduce

EPSILON = Constant(1e-5, np.float32)


def make_float(value):
    return Constant(value, np.float32)


def make_parameter(x, seed):
    return Constant(make_random_array(x.shape[-1], seed=seed))


def build_mean(x):
    return Reduce("mean", (x.rank - 1,))(x)


def build_square(x):
    return Function("power")(x, make_float(2))


def build_deviation(moment):
    return Function("sqrt")(Add()(moment, EPSILON))


def build_inverse_deviation(moment):
    return Function("reciprocal")(build_deviation(moment))


def build_variance(x):
    return build_mean(build_square(Sub()(x, build_mean(x))))


def build_pytorch_layer_norm(x):
    normalized = Div()(Sub()(x, build_mean(x)), build_deviation(build_variance(x)))
    return RELU(Add()(Mul()(normalized, make_parameter(x, 1)), make_parameter(x, 2)))


def build_tensorflow_layer_norm(x):
    factor = Mul()(build_inverse_deviation(build_variance(x)), make_parameter(x, 1))
    return Add()(Mul()(x, factor), Sub()(make_parameter(x, 2), Mul()(build_mean(x), factor)))


def build_tensorflow_layer_norm_without_parameters(x):
    factor = build_inverse_deviation(build_variance(x))
    return Add()(Mul()(x, factor), Mul()(Neg()(build_mean(x)), factor))


def build_flax_layer_norm(x):
    def build_squeezed_mean(values):
        squeezed_sum = build.squeeze(Reduce("sum", (x.rank - 1,))(values), [-1])
        return Mul()(squeezed_sum, make_float(1 / x.shape[-1]))

    mean = build_squeezed_mean(x)
    difference = Sub()(build_squeezed_mean(build_square(x)), build_square(mean))
    variance = build.unsqueeze(Max()(make_float(0), difference), [-1])
    factor = Mul()(build_inverse_deviation(variance), make_parameter(x, 1))
    return Mul()(Sub()(x, Broadcast(x.shape)(build.unsqueeze(mean, [-1]))), factor)


def build_llama_rms_norm(x):
    inverse = Div()(make_float(1), build_deviation(build_mean(build_square(x))))
    return Mul()(make_parameter(x, 1), Mul()(x, inverse))


def build_power_rms_norm(x):
    radicand = Add()(EPSILON, build_mean(build_square(x)))
    return Mul()(Function("power")(radicand, make_float(-0.5)), x)


def list_kernels(build_graph, x, **options):
    steps = harness.compare_with_reference(build_graph, [x], tolerance=2e-6, **options)
    return [step.kernel for step in steps]


@pytest.mark.parametrize(
    ("build_graph", "expected_kernel"),
    [
        (build_pytorch_layer_norm, "layer norm"),
        (build_tensorflow_layer_norm, "layer norm"),
        (build_tensorflow_layer_norm_without_parameters, "layer norm"),
        (build_flax_layer_norm, "layer norm"),
        (lambda x: build.standardize(x, [1, 2], 0.1), "layer norm"),
        (build_llama_rms_norm, "rms norm"),
        (build_power_rms_norm, "rms norm"),
    ],
)
def test_exported_pattern_is_one_kernel(build_graph, expected_kernel):
    x = make_random_array(2, 5, 24)
    assert list_kernels(build_graph, x, dynamic_axes=((0, 1),)) == [expected_kernel]


@pytest.mark.parametrize(
    "build_graph",
    [
        lambda x: Div()(x, build_deviation(build_variance(x))),
        lambda x: Div()(RELU(x), build_deviation(build_mean(build_square(x)))),
        lambda x: Div()(x, build.squeeze(build_deviation(build_mean(build_square(x))), [-1])),
        lambda x: Div()(x, build_deviation(Reduce("sum", (1,))(build_square(x)))),
        lambda x: build.standardize(x, [0], 0.1),
    ],
    ids=["uncentered", "other dividend", "broadcast along rows", "sum", "leading axis"],
)
def test_similar_pattern_is_not_fused(build_graph):
    kernels = list_kernels(build_graph, make_random_array(9, 9))
    assert {"layer norm", "rms norm"}.isdisjoint(kernels)


@pytest.mark.parametrize("target", harness.TARGETS.values(), ids=harness.TARGETS)
@pytest.mark.parametrize("dynamic_axes", [(), (0, 1)])
def test_kernel_matches_reference_at_vector_edges(target, dynamic_axes):
    def build_graph(x):
        return [build.standardize(x, [1], 0.1), build_power_rms_norm(x)]

    engine = None
    for channel_count in (3, target.lane_count, 9 * target.lane_count + 1):
        x = make_random_array(3, channel_count)
        source = harness.FunctionSource(build_graph, [x], (dynamic_axes,))
        if engine is None or not dynamic_axes:
            engine = harness.make_engine(source, target)
        actual = harness.run_with_guard_pages(engine, [x])
        harness.assert_same(actual, harness.make_engine(source).run(x), 2e-6)


def test_large_mean_and_constant_rows_lose_no_precision():
    x = make_random_array(4, 777) + np.float32([[0], [1e3], [-3e5], [0]])
    x[3] = 1234.567
    source = harness.FunctionSource(lambda x: build.standardize(x, [1], 1e-12), [x])
    (actual,) = harness.make_engine(source, harness.HOST_TARGET).run(x)
    centered = x - x.mean(1, np.float64, keepdims=True)
    expected = centered / np.sqrt(np.square(centered).mean(1, keepdims=True) + 1e-12)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("op", "expected_kernel"),
    [("SkipLayerNormalization", "layer norm"), ("SkipSimplifiedLayerNormalization", "rms norm")],
)
def test_residual_addition_is_the_epilogue_of_its_producer(op, expected_kernel):
    nodes = [
        make_node("MatMul", "x weights", "product"),
        make_node(f"com.microsoft::{op}", "product x scale", "y _ _ sum", epsilon=1e-5),
    ]
    operands = {
        "x": make_random_array(2, 5, 24),
        "weights": make_constant(make_random_array(24, 24)),
        "scale": make_constant(make_random_array(24)),
    }
    case = make_model(nodes, operands, ["y", "sum"])
    assert_matches_onnxruntime(case)
    _, norm_step = ulna.load(case.content, backend="cpu").steps
    assert norm_step.kernel == expected_kernel


def test_simplified_layer_norm_returns_the_inverse_rms():
    node = make_node("SimplifiedLayerNormalization", "x scale", "y inverse", epsilon=0.1)
    x = make_random_array(2, 5, 24)
    case = make_model([node], {"x": x, "scale": make_random_array(24)}, ["y", "inverse"])
    assert_matches_onnxruntime(case)
