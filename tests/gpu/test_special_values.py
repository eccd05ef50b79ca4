"""Zeros, infinities, NaN and denormals, for which WGSL leaves most results undefined."""

import numpy as np
import pytest

from tests import harness
from tests.gpu.harness import (
    get_steps,
    make_engine,
    run_poisoned,
)
from ulna.ir.nodes import Constant
from ulna.ir.types import BOOL, FLOAT32, INT8, INT16, INT32, UINT8, UINT16
from ulna.ops import activation
from ulna.ops.elementwise import Add, Cast, Compare, Div, Function, Max, Mul, Not, Sub
from ulna.ops.linear import Dense
from ulna.ops.reduction import Reduce

SPECIAL_VALUES = np.array([0, 1, -1, 0.5, -0.5, 2, -3, 1e30, np.inf, -np.inf, np.nan], FLOAT32)
EPSILON = Constant(1e-42, FLOAT32)
ARITHMETIC = [(Add(), np.add), (Sub(), np.subtract), (Mul(), np.multiply), (Div(), np.divide)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run_on_gpu(build, *arrays):
    source = harness.FunctionSource(build, list(arrays))
    engine = make_engine(source)
    assert {step.backend for step in get_steps(engine, arrays)} == {"gpu"}
    return run_poisoned(engine, arrays)


def assert_all_close(actual_arrays, expected_arrays, rtol=2e-6, atol=0):
    for index, (actual, expected) in enumerate(zip(actual_arrays, expected_arrays, strict=True)):
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=f"output {index}")


@pytest.fixture(params=["exact", "native"])
def run_elementwise(request):
    """Run with emulated IEEE arithmetic, or with the device's, which follows a float sum."""

    def run_after_sum(build, *arrays):
        pairs = [np.stack([array, np.zeros_like(array)]) for array in arrays]
        outputs = run_on_gpu(lambda *inputs: build(*map(Reduce("sum", (0,)), inputs)), *pairs)
        return [output[0] for output in outputs]

    return run_on_gpu if request.param == "exact" else run_after_sum


@pytest.mark.parametrize("constant", [0.0, -0.0, np.inf, -np.inf, np.nan], ids=str)
def test_arithmetic_with_a_special_constant(run_elementwise, constant):
    def build(x):
        scalar = Constant(constant, FLOAT32)
        return [*(op(x, scalar) for op, _ in ARITHMETIC), Div()(scalar, x)]

    scalar = np.float32(constant)
    expected = [
        *(ufunc(SPECIAL_VALUES, scalar) for _, ufunc in ARITHMETIC),
        scalar / SPECIAL_VALUES,
    ]
    assert_all_close(run_elementwise(build, SPECIAL_VALUES), expected)


def test_arithmetic_of_a_tensor_with_itself(run_elementwise):
    x = SPECIAL_VALUES
    actual = run_elementwise(lambda x: [Sub()(x, x), Div()(x, x), Div()(x, Sub()(x, x))], x)
    assert_all_close(actual, [x - x, x / x, x / (x - x)])


def test_comparisons_with_nan():
    def build(x, y):
        ordered = [Compare(relation)(x, y) for relation in ("==", "!=", "<", ">=")]
        return [*ordered, Not()(Compare(">")(x, y)), Compare("==")(x, x), Cast(BOOL)(x)]

    x, y = np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)
    expected = [x == y, x != y, x < y, x >= y, ~(x > y), ~np.isnan(x), x != 0]
    harness.assert_same(run_on_gpu(build, x, y), expected)


def test_functions_of_special_values(run_elementwise):
    names = ["abs", "ceil", "exp", "floor", "log", "log1p", "rint", "sign", "sqrt", "tanh", "trunc"]
    actual = run_elementwise(lambda x: [Function(name)(x) for name in names], SPECIAL_VALUES)
    assert_all_close(actual, [getattr(np, name)(SPECIAL_VALUES) for name in names], rtol=2e-5)


def test_activations_of_non_finite_values(run_elementwise):
    ops = [activation.Sigmoid(), activation.Elu(), activation.Softplus(), Function("erf")]
    x = np.array([np.inf, -np.inf, np.nan], FLOAT32)
    limits = [[1, 0], [np.inf, -1], [np.inf, 0], [1, -1]]
    actual = run_elementwise(lambda x: [op(x) for op in ops], x)
    assert_all_close(actual, [[*pair, np.nan] for pair in limits], atol=1e-30)


def test_powers_of_special_values():
    x, y = np.meshgrid(*[np.append(SPECIAL_VALUES, np.float32(-0.0))] * 2)
    assert_all_close(run_on_gpu(Function("power"), x, y), [np.power(x, y)], rtol=2e-5, atol=1e-37)


def test_logarithms_keep_relative_precision(run_elementwise):
    offsets = np.geomspace(1e-7, 0.9, 200)
    x = np.concatenate([1 + offsets, 1 - offsets, np.geomspace(1e-37, 1e37, 200)]).astype(FLOAT32)
    assert_all_close(run_elementwise(lambda x: [Function("log")(x)], x), [np.log(x)])
    x = np.concatenate([-offsets, np.geomspace(1e-37, 1e37, 400)]).astype(FLOAT32)
    assert_all_close(run_elementwise(lambda x: [Function("log1p")(x)], x), [np.log1p(x)])


@pytest.mark.parametrize("dtype", [INT8, UINT8, INT16, UINT16, INT32], ids=str)
def test_cast_to_integer_saturates(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, limits.max + 1], FLOAT32)
    neighbors = [np.nextafter(edges, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([SPECIAL_VALUES, -SPECIAL_VALUES, edges, *neighbors])
    expected = np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)
    harness.assert_same(run_on_gpu(Cast(dtype), x), [expected])


def test_softplus_does_not_underflow(run_elementwise):
    x = np.linspace(-80, 20, 401, dtype=FLOAT32)
    actual = run_elementwise(lambda x: [activation.Softplus()(x)], x)
    assert_all_close(actual, [np.logaddexp(0, x.astype(np.float64))], rtol=2e-5)


@pytest.mark.parametrize(
    "add_epsilon",
    [
        lambda x: Add()(x, EPSILON),
        lambda x: Mul()(Max()(x, EPSILON), Function("exp")(Sub()(x, x))),
        activation.Clip(EPSILON.value.item()),
        lambda x: Dense()(x, Constant([[1]], FLOAT32), Constant(EPSILON.value[None])),
    ],
    ids=["add", "maximum", "clip", "bias"],
)
def test_a_denormal_epsilon_is_not_flushed(add_epsilon):
    def build(x):
        return [Function("log")(add_epsilon(x)), Div()(x, add_epsilon(x))]

    x = np.array([[0], [2]], FLOAT32)
    actual = make_engine(harness.FunctionSource(build, [x])).run(x)
    assert_all_close(actual, [np.log([[EPSILON.value], [2]]), [[0], [1]]])


def test_layers_after_the_logarithm_of_an_epsilon_stay_on_the_gpu():
    def build(x):
        return Function("exp")(Function("log")(Add()(x, EPSILON)))

    x = np.ones(3, FLOAT32)
    steps = get_steps(make_engine(harness.FunctionSource(build, [x])), [x])
    assert [step.backend for step in steps] == ["reference", "reference", "gpu"]
    assert steps[0].reason == "gpu: the device may flush a denormal epsilon to zero"
