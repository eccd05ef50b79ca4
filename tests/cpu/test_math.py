"""Vector math: the error bounds of docs/numerics.md, special values and rounding."""

import dataclasses
import math

import numpy as np
import pytest

from tests.harness import NATIVE_TARGETS, FunctionSource, compare_with_reference, make_engine
from ulna.ir.nodes import Constant
from ulna.ops import elementwise
from ulna.ops.activation import RELU, RELU6, Elu, Gelu, HardSwish, Sigmoid, Softplus
from ulna.ops.movement import Slice
from ulna.ops.quantization import Lookup, Quantize

pytestmark = pytest.mark.parametrize("target", NATIVE_TARGETS.values(), ids=list(NATIVE_TARGETS))
SPECIAL_VALUES = np.array(
    [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 2.5, -1.5, 1e30, -1e30, 200, -200], np.float32
)


@pytest.mark.parametrize(
    ("name", "exact_function", "x", "rtol", "atol"),
    [
        ("exp", np.exp, np.linspace(-86, 88.7, 100_001), 3e-7, 0),
        ("log", np.log, np.geomspace(1e-37, 1e38, 100_001), 3e-7, 0),
        ("log", np.log, np.linspace(0.5, 2, 100_001), 3e-7, 0),
        ("exp2", np.exp2, np.linspace(-125, 127.4, 100_001), 3e-7, 0),
        ("tanh", np.tanh, np.linspace(-12, 12, 100_001), 0, 3e-7),
        ("tanh", np.tanh, np.geomspace(1e-20, 12, 100_001), 2e-6, 0),
        ("sin", np.sin, np.linspace(-40, 40, 100_001), 0, 3e-7),
        ("sin", np.sin, np.geomspace(1e-30, 1, 100_001), 3e-7, 0),
        ("sin", np.sin, np.geomspace(1, 3e38, 100_001), 0, 3e-7),
        ("cos", np.cos, -np.geomspace(1e-3, 3e38, 100_001), 0, 3e-7),
        ("sin", np.sin, np.linspace(16_000, 17_000, 100_001), 0, 3e-7),
        ("cos", np.cos, np.linspace(-17_000, 40, 100_001), 0, 3e-7),
        ("arctan", np.arctan, np.linspace(-9, 9, 100_001), 5e-7, 0),
        ("arctan", np.arctan, np.geomspace(1e-30, 1e38, 100_001), 5e-7, 0),
        ("arcsin", np.arcsin, np.linspace(-1, 1, 100_001), 5e-7, 0),
        ("arccos", np.arccos, np.linspace(-1, 1, 100_001), 5e-7, 0),
        ("erf", np.vectorize(math.erf), np.linspace(-6, 6, 100_001), 0, 5e-7),
        ("erf", np.vectorize(math.erf), np.geomspace(1e-30, 6, 100_001), 1e-5, 0),
        ("log", np.log, np.geomspace(2e-45, 1e-37, 1_001), 3e-7, 0),
        ("expm1", np.expm1, np.geomspace(1e-37, 88, 100_001), 1e-6, 0),
        ("expm1", np.expm1, -np.geomspace(1e-37, 1e3, 100_001), 1e-6, 0),
        ("log1p", np.log1p, np.geomspace(1e-37, 1e38, 100_001), 1e-6, 0),
        ("log1p", np.log1p, -np.geomspace(1e-37, 0.9999, 100_001), 1e-6, 0),
    ],
)
def test_approximations_keep_their_bounds(target, name, exact_function, x, rtol, atol):
    x = x.astype(np.float32)
    (actual,) = make_engine(FunctionSource(elementwise.Function(name), [x]), target).run(x)
    np.testing.assert_allclose(actual, exact_function(x.astype(np.float64)), rtol=rtol, atol=atol)


def test_gelu_keeps_its_bound(target):
    x = np.linspace(-20, 20, 100_000, dtype=np.float32)
    (actual,) = make_engine(FunctionSource(Gelu(), [x]), target).run(x)
    expected_factor = np.vectorize(math.erfc)(x.astype(np.float64) * -math.sqrt(0.5)) / 2
    np.testing.assert_allclose(actual / x.astype(np.float64), expected_factor, rtol=0, atol=4e-7)


@pytest.mark.parametrize(("name", "rtol"), [("power", 1e-7), ("arctan2", 5e-7)])
def test_binary_functions_keep_their_bounds_and_special_cases(target, name, rtol):
    x = np.float32([*SPECIAL_VALUES, -2, -3, 2**24 - 1, *np.geomspace(1e-4, 1e4, 500)])[:, None]
    y = np.float32([*SPECIAL_VALUES, -2, -3, 1 - 2**24, *np.linspace(-9, 9, 200)])
    source = FunctionSource(elementwise.Function(name), [x, y])
    (actual,) = make_engine(source, target).run(x, y)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.float64), y.astype(np.float64))
        expected = np.where(np.isinf(exact.astype(np.float32)), exact * np.inf, exact)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=2e-38)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


def test_representable_powers_are_exact(target):
    bases = np.arange(-27, 28, dtype=np.float32)[:, None]
    exponents = np.arange(6, dtype=np.float32)
    source = FunctionSource(elementwise.Function("power"), [bases, exponents])
    (actual,) = make_engine(source, target).run(bases, exponents)
    np.testing.assert_array_equal(actual, bases.astype(np.int64) ** exponents.astype(np.int64))


def test_special_values(target):
    names = [
        "abs",
        "arccos",
        "arcsin",
        "arctan",
        "ceil",
        "cos",
        "erf",
        "exp",
        "expm1",
        "floor",
        "isnan",
        "log",
        "log1p",
        "reciprocal",
        "rint",
        "sign",
        "sin",
        "sqrt",
        "tanh",
    ]
    ops = [
        *map(elementwise.Function, names),
        RELU,
        RELU6,
        Sigmoid(),
        HardSwish(),
        Gelu(),
        Elu(),
        Softplus(),
    ]
    source = FunctionSource(lambda x: [op(x) for op in ops], [SPECIAL_VALUES])
    outputs = make_engine(source, target).run(SPECIAL_VALUES)
    reference_outputs = make_engine(source).run(SPECIAL_VALUES)
    for op, actual, expected in zip(ops, outputs, reference_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6, err_msg=str(op))


def test_max_and_min_propagate_nan_from_either_operand(target):
    ops = elementwise.Max(), elementwise.Min()
    compare_with_reference(
        lambda x, y: [op(x, y) for op in ops], [SPECIAL_VALUES[:, None], SPECIAL_VALUES], target
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division_never_traps(target, dtype):
    x = np.array([np.iinfo(dtype).min, -7, -1, 0, 1, 7], dtype)
    compare_with_reference(
        lambda x, y: [elementwise.Div()(x, y), elementwise.FloorDiv()(x, y)],
        [x[:, None], x],
        target,
    )


@pytest.mark.parametrize("length", [6, 16, 67])
def test_quantize_rounds_half_to_even_in_vector_tails(target, length):
    x = np.resize(np.array([0.5, 1.5, 2.5, -0.5, -1.5, 300], np.float32), length)
    source = FunctionSource(
        lambda x: Quantize(-128, 127)(x, Constant(1, np.float32), Constant(0, np.int8)), [x]
    )
    assert (
        make_engine(source, target).run(x)[0].tolist()
        == np.resize([0, 2, 2, 0, -2, 127], length).tolist()
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_quantize_special_values(target, dtype):
    op = Quantize.for_dtype(np.dtype(dtype))
    compare_with_reference(
        lambda x: op(x, Constant(0.5, np.float32), Constant(3, dtype)), [SPECIAL_VALUES], target
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_lookup_reads_every_table_entry(target, dtype):
    table = np.random.default_rng(0).permutation(256).astype(dtype)
    compare_with_reference(Lookup.from_table(table, table.dtype), [table[::-1].copy()], target)


def test_quantize_matches_true_division_near_every_tie(target):
    generator = np.random.default_rng(0)
    scales = np.float32(
        [*np.exp(generator.uniform(-20, 5, 40)), np.nextafter(np.float32(2), 0), 1 / 255]
    )
    ties = (np.arange(-4096, 4096, dtype=np.float32) + 0.5) * scales[:, None]
    x = np.hstack([(ties.view(np.int32) + ulps).view(np.float32) for ulps in range(-2, 3)])
    target = dataclasses.replace(target, has_fast_division=False)
    op = Quantize.for_dtype(np.dtype(np.int16))
    zero_point = Constant(0, np.int16)
    compare_with_reference(
        lambda x: [
            op(Slice(0, row, 1)(x), Constant(scale), zero_point) for row, scale in enumerate(scales)
        ],
        [x],
        target,
    )
