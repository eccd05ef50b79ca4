"""Elementwise ops, and the emulation of float32 in integers where quantized bytes must match."""

import numpy as np
import pytest

from tests.gpu.harness import (
    collect_fallback_reasons,
    compare_with_reference,
)
from tests.harness import make_integer_sampler
from ulna.backends.gpu.compiler.exactness import find_exact_nodes
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Input
from ulna.ir.types import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT16, TensorType
from ulna.ops import activation, elementwise
from ulna.ops.elementwise import Add, Cast, Compare, Div, Function, Mul, Sub, Where
from ulna.ops.linear import MatMul
from ulna.ops.quantization import Lookup, Quantize
from ulna.ops.reduction import Reduce

RNG = np.random.default_rng(0)
SAMPLE_COUNT = 200_000


def draw_tie_prone_floats():
    """Draw floats of similar magnitude with sparse or dense significands, so that ties occur."""
    words = RNG.integers(0, 1 << 32, (4, SAMPLE_COUNT), np.uint32)
    fraction = np.choose(
        words[0] % 3, [words[1], words[1] & words[2] & words[3], words[1] | words[2]]
    )
    trailing_zero_count = (words[0] >> 8) % 20
    fraction = fraction >> trailing_zero_count << trailing_zero_count
    exponent = RNG.integers(110, 145, SAMPLE_COUNT, np.uint32)
    return (fraction & 0x807FFFFF | exponent << 23).view(FLOAT32)


def test_emulated_float_arithmetic_rounds_as_ieee_754():
    edges = np.array([0, 1, -1, 3e38, -3e38, 2e-19, 1 - 2**-24, np.inf, -np.inf, np.nan], FLOAT32)
    left, right = (values.ravel() for values in np.meshgrid(edges, edges))
    has_denormal_quotient = (np.abs(left) <= 1) & (left != 0) & (np.abs(right) == np.float32(3e38))
    x = np.concatenate([draw_tie_prone_floats(), left[~has_denormal_quotient]])
    y = np.concatenate([draw_tie_prone_floats(), right[~has_denormal_quotient]])
    compare_with_reference(lambda x, y: [op(x, y) for op in (Add(), Sub(), Mul(), Div())], [x, y])


@pytest.mark.parametrize("dtype", [INT32, INT64], ids=str)
def test_integers_round_to_the_nearest_even_float(dtype):
    limits = np.iinfo(dtype)
    odd_values = RNG.integers(-(1 << 25), 1 << 25, SAMPLE_COUNT, dtype) | 1
    ties = odd_values << RNG.integers(0, limits.bits - 26, SAMPLE_COUNT, dtype)
    full_range = RNG.integers(limits.min, limits.max, SAMPLE_COUNT, dtype)
    scaled_values = full_range >> RNG.integers(0, limits.bits, SAMPLE_COUNT, dtype)
    values = np.concatenate(
        [ties, ties + 1, scaled_values, np.array([limits.min, limits.max], dtype)]
    )
    compare_with_reference(Cast(FLOAT32), [values])


def test_only_arithmetic_that_can_decide_a_quantized_value_is_exact():
    x = Input("x", TensorType((4, 4), FLOAT32))
    sum_producer = Mul()(x, x)
    sum_consumer = Add()(MatMul()(sum_producer, x), x)
    quotient = Div()(x, x)
    assert find_exact_nodes(Graph([x], [sum_consumer, quotient])) == {quotient}


def test_quantize_rounds_ties_to_even_and_saturates():
    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 300, -1e30, np.inf, np.nan], FLOAT32)
    scale = Constant(1, FLOAT32)
    compare_with_reference(
        lambda x: [
            Quantize.for_dtype(dtype)(x, scale, Constant(3, dtype))
            for dtype in (INT8, UINT8, INT16, UINT16)
        ],
        [values],
    )


@pytest.mark.parametrize("dtype", [INT8, UINT16, INT32], ids=str)
def test_integer_arithmetic_wraps_as_numpy_does(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 7, limits.min // 3, limits.max // 2], dtype)
    x, y = np.meshgrid(*[np.concatenate([edges, ~edges])] * 2)
    ops = [Mul(), Sub(), Div(), elementwise.FloorDiv(), elementwise.Xor(), Compare("<=")]
    unary_ops = [elementwise.Neg(), elementwise.Not(), Function("abs"), Cast(UINT8)]
    compare_with_reference(
        lambda x, y: [op(x, y) for op in ops] + [op(x) for op in unary_ops], [x, y]
    )


def test_int64_is_added_moved_and_converted():
    x, y = RNG.integers(-(1 << 62), 1 << 62, (2, 9, 7))
    compare_with_reference(
        lambda x, y: [Sub()(Add()(x, Constant(-5)), y), Cast(INT16)(x)], [x, y[:, :1].copy()]
    )
    assert collect_fallback_reasons(Div(), [x, y]) == {"gpu: shaders have no '/' for int64"}


def test_int64_products_and_comparisons_match_the_reference():
    edges = np.array([0, 1, 7, 2**16 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**63 - 1])
    x, y = np.meshgrid(*[np.concatenate([edges, ~edges, RNG.integers(-(2**62), 2**62, 9)])] * 2)
    relations = ["==", "!=", "<", "<=", ">", ">="]
    ops = [Mul(), elementwise.Min(), elementwise.Max(), *map(Compare, relations)]
    compare_with_reference(
        lambda x, y: [*(op(x, y) for op in ops), Cast(BOOL)(x), Reduce("max", (1,))(x)], [x, y]
    )


def test_functions_are_within_the_float_bound():
    x = np.concatenate([np.linspace(-12, 12, 999), [-100, 100, 0]]).astype(FLOAT32)
    ops = [activation.Sigmoid(), activation.Silu(), activation.Gelu(), activation.Gelu(True)]
    ops += [
        activation.Elu(),
        activation.Softplus(),
        *map(Function, ["tanh", "erf", "rint", "sign"]),
    ]
    compare_with_reference(lambda x: [op(x) for op in ops], [x], tolerance=1e-6)


def test_power_accepts_negative_and_zero_bases():
    x, y = np.meshgrid(*np.array([[-2.5, -1, 0, 0.3, 4], [-3, 0, 0.5, 2, 3]], FLOAT32))
    compare_with_reference(Function("power"), [x, y], tolerance=1e-6)


def test_an_epilogue_with_many_tensors_is_split_at_the_binding_limit():
    draw_array = make_integer_sampler()

    def build(mask, x, rows, columns, scalar):
        scaled = Mul()(Add()(Add()(x, rows), columns), Constant(draw_array(5) * 0 + 2))
        return Where()(elementwise.And()(mask, Compare(">")(x, scalar)), scaled, x)

    compare_with_reference(
        build,
        [
            draw_array(3, 5).astype(BOOL),
            draw_array(2, 3, 5),
            draw_array(3, 1),
            draw_array(5),
            draw_array(),
        ],
    )


@pytest.mark.parametrize(("input_dtype", "output_dtype"), [(INT8, UINT8), (UINT16, INT16)], ids=str)
def test_lookup_covers_every_input_value(input_dtype, output_dtype):
    limits = np.iinfo(input_dtype)
    table = RNG.integers(-9999, 9999, limits.max - limits.min + 1).astype(output_dtype)
    compare_with_reference(
        Lookup.from_table(table, input_dtype),
        [np.arange(limits.min, limits.max + 1).astype(input_dtype)],
    )


def test_unsupported_functions_and_dtypes_fall_back_with_a_reason():
    x = np.ones(3, FLOAT32)
    assert collect_fallback_reasons(Function("sin"), [x]) == {
        "gpu: shaders have no 'sin' for float32"
    }
    assert collect_fallback_reasons(Add(), [x.astype(float)] * 2) == {
        "gpu: shaders have no float64"
    }
