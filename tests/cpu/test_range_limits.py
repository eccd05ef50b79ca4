"""Results at the limits of a type's range: casts, denormals, tails and 64-bit indices."""

import math

import numpy as np
import pytest

from tests.harness import HOST_TARGET, NATIVE_TARGETS, FunctionSource, make_engine
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_node
from ulna.backends.common.denormals import find_denormal_sensitive_nodes
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Input
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops import elementwise
from ulna.ops.activation import Elu, Softplus
from ulna.ops.linear import Dense
from ulna.ops.reduction import ArgExtreme

on_all_targets = pytest.mark.parametrize(
    "target", [None, *NATIVE_TARGETS.values()], ids=["reference", *NATIVE_TARGETS]
)


def convert_saturating(value, dtype):
    limits = np.iinfo(dtype)
    return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))


@on_all_targets
@pytest.mark.parametrize("source_dtype", [np.float16, np.float32, np.float64])
def test_float_to_integer_cast_saturates(target, source_dtype):
    dtypes = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
    with np.errstate(over="ignore"):
        bounds = np.array([2.0**bits for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)], source_dtype)
    magnitudes = np.hstack([bounds, np.nextafter(bounds, 0), [0, 7.9, 300, np.inf, np.nan]])
    x = np.hstack([magnitudes, -magnitudes]).astype(source_dtype)
    source = FunctionSource(lambda x: [elementwise.Cast(dtype)(x) for dtype in dtypes], [x])
    for dtype, actual in zip(dtypes, make_engine(source, target).run(x), strict=True):
        assert actual.tolist() == [convert_saturating(value, dtype) for value in x.tolist()]


@on_all_targets
def test_activation_tails_keep_relative_accuracy(target):
    x = -np.geomspace(1e-20, 80, 1001, dtype=np.float32)
    source = FunctionSource(lambda x: [Softplus()(x), Elu()(x)], [x])
    softplus, elu = make_engine(source, target).run(x)
    np.testing.assert_allclose(softplus, np.logaddexp(x.astype(np.float64), 0), rtol=2e-6)
    np.testing.assert_allclose(elu, np.expm1(x.astype(np.float64)), rtol=2e-6)


@pytest.mark.parametrize("backend", oracle.BACKENDS)
def test_mish_tail_keeps_relative_accuracy(backend):
    x = np.linspace(-80, 20, 101)
    (actual,) = oracle.run_ulna(make.make_single_node_model("Mish", x.astype(np.float32)), backend)
    np.testing.assert_allclose(actual, x * np.tanh(np.logaddexp(x, 0)), rtol=1e-5)


@pytest.mark.parametrize("backend", oracle.BACKENDS)
@pytest.mark.parametrize(
    ("op_type", "attributes", "slope"),
    [("Celu", {"alpha": 2.0}, 1), ("Selu", {"alpha": 2.0, "gamma": 3.0}, 6)],
)
def test_exponential_linear_unit_of_a_scalar_near_zero(op_type, attributes, slope, backend):
    case = make.make_single_node_model(op_type, np.array(-1e-10, np.float32), **attributes)
    (actual,) = oracle.run_ulna(case, backend)
    np.testing.assert_allclose(actual, np.float32(-1e-10 * slope), rtol=1e-6, strict=True)


EPSILON_GRAPHS = {
    "add": [make_node("Add", "x epsilon", "a"), make_node("Log", "a", "y")],
    "max": [make_node("Max", "x epsilon", "a"), make_node("Log", "a", "y")],
    "clip": [make_node("Clip", "x epsilon", "a"), make_node("Log", "a", "y")],
    "divide": [make_node("Add", "x epsilon", "a"), make_node("Div", "x a", "y")],
    "sqrt": [
        make_node("Add", "x epsilon", "a"),
        make_node("Sqrt", "a", "b"),
        make_node("Reciprocal", "b", "y"),
    ],
    "bias": [
        make_node("MatMul", "x w", "a"),
        make_node("Add", "a epsilon", "b"),
        make_node("Log", "b", "y"),
    ],
    "reduce": [
        make_node("Add", "x epsilon", "a"),
        make_node("ReduceMin", "a", "b"),
        make_node("Log", "b", "y"),
    ],
    "two partitions": [
        make_node("Add", "x epsilon", "a"),
        make_node("Tan", "a", "b"),
        make_node("Log", "b", "y"),
    ],
}


@pytest.mark.parametrize("epsilon", [1e-38, 1e-42])
@pytest.mark.parametrize("name", EPSILON_GRAPHS)
def test_denormal_epsilon_is_not_flushed(name, epsilon):
    operands = {
        "x": np.float32([[0, 0, 0], [0, 1, 0.5]]),
        "epsilon": make_constant(epsilon, np.float32),
        "w": make_constant(np.ones((3, 5)), np.float32),
        "axis": make_constant(1),
    }
    case = make.make_model(EPSILON_GRAPHS[name], operands, ["y"])
    (expected,) = oracle.create_session(case.content).run(None, case.feed)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(oracle.run_ulna(case, "cpu")[0], expected, rtol=1e-5)


def test_denormal_parameters_of_a_hidden_layer_are_flushed():
    x = Input("x", TensorType((1, 4), FLOAT32))
    weights = Constant(np.full((4, 4), 1e-40), FLOAT32)
    hidden = Dense()(x, weights, Constant(np.full(4, 1e-40), FLOAT32))
    output = elementwise.Function("log")(Dense()(hidden, weights, Constant(np.ones(4), FLOAT32)))
    assert find_denormal_sensitive_nodes(Graph([x], [output])) == set()


def test_argmax_index_exceeds_int32():
    x = np.zeros(2**31 + 99, np.uint8)  # Pages that are never written take no memory.
    x[-2] = 9
    (index,) = make_engine(FunctionSource(ArgExtreme(0), [x], [(0,)]), HOST_TARGET).run(x)
    assert index.tolist() == [x.size - 2]
