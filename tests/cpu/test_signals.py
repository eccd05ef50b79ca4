"""Tests 1-D convolutions that run as images of width 1, alone and in pipelines."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import (
    HOST_TARGET,
    TARGETS,
    FunctionSource,
    assert_same,
    compare_with_reference,
    force_threading,
    make_engine,
    make_integer_sampler,
    make_pipelining_target,
    run_with_guard_pages,
)
from ulna.ir.nodes import Constant
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add, Mul
from ulna.ops.linear import Conv
from ulna.ops.window import Window


@settings(max_examples=8)
@given(
    target=st.sampled_from(list(TARGETS.values())),
    length=st.sampled_from([70, 128, 133, 300]),
    window_size=st.integers(1, 5),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 3),
    pads=st.tuples(st.integers(0, 7), st.integers(0, 7)),
    channel_count=st.sampled_from([16, 18, 34]),
    groups=st.integers(1, 2),
    dtype=st.sampled_from([np.float32, np.int8]),
    is_dynamic=st.booleans(),
)
def test_direct_conv_matches_reference(
    target, length, window_size, stride, dilation, pads, channel_count, groups, dtype, is_dynamic
):
    draw_array = make_integer_sampler(dtype=dtype)
    is_float = dtype == np.float32
    weights = Constant(draw_array(38, window_size, channel_count // groups))
    bias = Constant(draw_array(38), np.float32 if is_float else np.int32)
    window = Window.create([window_size], [stride], [dilation], [pads])
    op = Conv(window, groups, zero_point=0 if is_float else 3)

    with force_threading():
        compare_with_reference(
            lambda x: op(x, weights, bias),
            [draw_array(3, length, channel_count)],
            dataclasses.replace(target, l2_bytes=4096),
            threads=2,
            dynamic_axes=[(0, 1) if is_dynamic else ()],
        )


def make_residual_block(draw_array, dilation, channel_count):
    """Return a function that builds two convolutions, a scale and a residual addition."""
    layers = [
        (
            Conv(Window.create([7], [1], [rate], [(3 * rate, 3 * rate)])),
            Constant(draw_array(channel_count, 7, channel_count)),
            Constant(draw_array(channel_count)),
        )
        for rate in (dilation, 1)
    ]
    scale = Constant(draw_array(1, 1, channel_count))

    def build_graph(x):
        y = x
        for op, weights, bias in layers:
            y = op(RELU(y), weights, bias)
        return Add()(x, Mul()(y, scale))

    return build_graph


@pytest.mark.parametrize("dilation", [1, 3])
def test_residual_block_is_one_pipeline_with_a_fused_addition(dilation):
    draw_array = make_integer_sampler(low=-2, high=2)
    build_graph = make_residual_block(draw_array, dilation, channel_count=20)

    with force_threading():
        steps = compare_with_reference(
            build_graph, [draw_array(2, 77, 20)], make_pipelining_target(HOST_TARGET), 2, [(0, 1)]
        )

    assert [step.kernel for step in steps] == ["elementwise", "conv", "conv"]
    assert len({step.stage for step in steps}) == 1


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("mixed16", 1e-3)])
@pytest.mark.parametrize("dilation", [1, 3])
def test_fast_algorithms_do_not_depend_on_the_thread_count(dilation, precision, tolerance):
    rng = np.random.default_rng(0)
    build_graph = make_residual_block(lambda *shape: rng.standard_normal(shape, "f"), dilation, 128)
    source = FunctionSource(build_graph, [np.empty((2, 1, 128), np.float32)], [(1,)])
    target = TARGETS["avx-vnni" if precision == "mixed16" else "avx2"]
    engine = make_engine(source, target, precision=precision)
    threaded_engine = make_engine(source, target, 3, precision)

    for length in (1, 5, 100):
        x = rng.standard_normal((2, length, 128), np.float32)
        actual = run_with_guard_pages(engine, [x])
        with force_threading():
            assert_same(threaded_engine.run(x), actual)
        assert_same(actual, make_engine(source).run(x), tolerance)

    kernels = {step.kernel for step in engine.get_generic_specialization().steps}
    assert ("int16" if precision == "mixed16" else "winograd") in kernels
