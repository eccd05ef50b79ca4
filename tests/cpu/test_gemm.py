"""Tests the GEMM kernel: tile edges, integer overflow, and the selection of each strategy."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import (
    TARGETS,
    FunctionSource,
    assert_same,
    compare_with_reference,
    make_engine,
    make_integer_sampler,
    run_with_guard_pages,
)
from ulna.backends.cpu.kernels.gemm.config import GemmShape
from ulna.backends.cpu.kernels.gemm.cost_model import select_config
from ulna.codegen.llvm.cost_table import CostTable
from ulna.codegen.llvm.target import F32
from ulna.ir.nodes import Constant
from ulna.ir.types import Quantization
from ulna.ops import build
from ulna.ops.activation import RELU, RELU6
from ulna.ops.elementwise import Add
from ulna.ops.linear import Conv, Dense, MatMul
from ulna.ops.movement import Concat
from ulna.ops.quantization import dequantize, quantize
from ulna.ops.window import Window

PAIRING_TARGET = dataclasses.replace(TARGETS["avx512"], has_separate_add_pipes=True)

parametrize_targets = pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))


@parametrize_targets
@pytest.mark.parametrize("filter_count", [1, 15, 16, 17, 65])
def test_dense_matches_reference_around_tile_edges(target, filter_count):
    draw_array = make_integer_sampler()
    weights = Constant(draw_array(filter_count, 24))
    bias = Constant(draw_array(filter_count))
    inputs = [draw_array(pixel_count, 24) for pixel_count in (1, 2, 5, 6, 7, 13, 14, 15, 29)]
    source = FunctionSource(lambda x: Dense()(x, weights, bias), inputs[:1], [(0,)])
    engine = make_engine(source, target)
    reference = make_engine(source)

    for x in inputs:
        assert_same(run_with_guard_pages(engine, [x]), reference.run(x))


@parametrize_targets
@pytest.mark.parametrize("weight", [127, -128])
@pytest.mark.parametrize(
    ("window_size", "channel_count", "group_count"),
    [(1, 64, 1), (4, 4, 1), (8, 2, 2)],
    ids=["pointwise", "conv", "depthwise"],
)
def test_int8_accumulation_does_not_saturate(
    target, window_size, channel_count, group_count, weight
):
    kernel = (window_size, window_size)
    weights = Constant(np.full((2, *kernel, channel_count // group_count), weight, np.int16))
    bias = Constant([0, 0], np.int32)
    image = np.full((1, *kernel, channel_count), 255, np.uint8)
    op = Conv(Window.create(kernel), group_count)
    source = FunctionSource(lambda x: op(x, weights, bias), [image])

    (actual,) = make_engine(source, target).run(image)

    assert actual.ravel().tolist() == [64 * 255 * weight] * 2


@parametrize_targets
def test_accumulator_is_widened_when_int32_would_overflow(target):
    x = np.full((1, 70_000), 255, np.uint8)
    weights = Constant(np.full((3, 70_000), 127, np.int8))
    bias = Constant(np.zeros(3, np.float32))

    def build_graph(x):
        unit_scale = Quantization(1.0)
        y = Dense()(dequantize(x, unit_scale), dequantize(weights, unit_scale), bias)
        return quantize(y, Quantization(2.0**24), x.dtype)

    (actual,) = make_engine(FunctionSource(build_graph, [x]), target).run(x)

    assert actual.tolist() == [[round(70_000 * 255 * 127 / 2**24)] * 3]


@parametrize_targets
@settings(max_examples=12)
@given(
    m=st.integers(1, 20),
    k=st.integers(1, 40),
    n=st.integers(1, 70),
    is_transposed=st.booleans(),
    is_dynamic=st.booleans(),
)
def test_matmul_matches_reference(target, m, k, n, is_transposed, is_dynamic):
    draw_array = make_integer_sampler()
    inputs = [draw_array(2, 1, m, k), draw_array(3, n, k) if is_transposed else draw_array(3, k, n)]
    dynamic_axes = [(2, 3), (1, 2)] if is_dynamic else []

    def build_graph(lhs, rhs):
        return MatMul()(lhs, build.transpose(rhs, 0, 2, 1) if is_transposed else rhs)

    compare_with_reference(build_graph, inputs, target, 2, dynamic_axes)


def test_add_after_concat_is_fused_into_each_producer():
    draw_array = make_integer_sampler()
    layers = [(Constant(draw_array(count, 8)), Constant(draw_array(count))) for count in (3, 20)]
    addend = Constant(draw_array(23))

    def build_graph(x):
        branches = [RELU(Dense()(x, weights, bias)) for weights, bias in layers]
        return RELU6(Add()(Concat(1)(*branches), addend))

    steps = compare_with_reference(build_graph, [draw_array(5, 8)])

    assert [step.kernel for step in steps] == ["pointwise", "pointwise"]


def test_cost_model_reads_the_cost_table_of_the_target():
    shape = GemmShape(instruction=F32, pixel_count=60, filter_count=64, run_length=64)
    target = TARGETS["avx2"]
    single_issue_target = dataclasses.replace(target, costs=CostTable(multiplies_per_cycle=1))
    multiply_count = 64 * 64 / target.lane_count

    _, dual_issue_cycles = select_config(shape, target)
    _, single_issue_cycles = select_config(shape, single_issue_target)

    assert multiply_count / 2 < dual_issue_cycles < multiply_count < single_issue_cycles


@settings(max_examples=12)
@given(
    pixel_count=st.integers(8, 300),
    channel_count=st.integers(90, 200),
    filter_count=st.integers(120, 150),
    exponent=st.integers(-30, 30),
    is_dynamic=st.booleans(),
)
def test_paired_strategy_is_accurate_at_any_scale(
    pixel_count, channel_count, filter_count, exponent, is_dynamic
):
    rng = np.random.default_rng(0)

    def draw_scales(*shape):
        return np.exp2(rng.uniform(-10, 10, shape))

    channel_scales = draw_scales(channel_count)
    x = rng.standard_normal((1, pixel_count, channel_count)) + 1
    x = (x * draw_scales(pixel_count, 1) * channel_scales * 2.0**exponent).astype(np.float32)
    weights = rng.standard_normal((filter_count, channel_count))
    weights = (weights * draw_scales(filter_count, 1) / channel_scales).astype(np.float32)

    def build_graph(x):
        return Dense()(x, Constant(weights), build.make_zeros(x, filter_count))

    source = FunctionSource(build_graph, [x], [(1,) if is_dynamic else ()])
    engine = make_engine(source, PAIRING_TARGET, threads=2)

    (actual,) = run_with_guard_pages(engine, [x])

    assert [step.kernel for step in engine.get_generic_specialization().steps] == ["paired"]
    expected = x.astype(np.float64) @ weights.T.astype(np.float64)
    assert np.all(np.abs(actual - expected) < 1e-6 * (np.abs(x) @ np.abs(weights.T)))


def test_filter_bank_keeps_the_precision_of_small_outputs():
    x = np.tile(np.geomspace(1e6, 1e-6, 256, dtype=np.float32), (9, 1))
    weights = Constant(np.eye(64).repeat(4, 1), np.float32)
    source = FunctionSource(lambda x: Dense()(x, weights, build.make_zeros(x, 64)), [x])

    (actual,) = make_engine(source, PAIRING_TARGET).run(x)

    np.testing.assert_allclose(actual, x @ weights.value.T, rtol=1e-6)


@pytest.mark.parametrize("target_name", ["x86-64", "avx2", "avx512"])
@settings(max_examples=8)
@given(
    image_size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    channel_count=st.integers(64, 200),
    filter_count=st.integers(32, 100),
    is_dynamic=st.booleans(),
)
def test_sparse_strategy_matches_reference(
    target_name, image_size, channel_count, filter_count, is_dynamic
):
    draw_array = make_integer_sampler()
    image = draw_array(1, *image_size, channel_count)
    image[..., ::3] = -1
    image.flat[::997] = np.nan
    weights = Constant(draw_array(filter_count, 1, 1, channel_count))
    bias = Constant(draw_array(filter_count))
    dynamic_axes = [(1, 2) if is_dynamic else ()]

    def build_graph(x):
        return Conv(Window.create((1, 1)))(RELU6(x), weights, bias)

    steps = compare_with_reference(build_graph, [image], TARGETS[target_name], 2, dynamic_axes)

    assert steps[-1].kernel == "sparse"
