"""Tests that the acc16 strategy is exact for any bytes, and where it is selected."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import (
    TARGETS,
    FunctionSource,
    assert_same,
    compare_with_reference,
    force_threading,
    make_engine,
    run_with_guard_pages,
)
from ulna.ir.nodes import Constant
from ulna.ops.linear import Conv, Dense
from ulna.ops.window import Window

ACC16_TARGET_NAMES = ["avx2", "avx512"]


def draw_weights(rng, filter_count, channel_count, deviation):
    """Draw normal weights, with both ends of the int8 range among them."""
    weights = rng.normal(0, deviation, (filter_count, channel_count)).clip(-128, 127)
    weights[0, :2] = 127
    weights[1, 2:4] = -128
    return weights.astype(np.int16)


def make_adversarial_pixels(rng, weights):
    """Return pixels at every amplitude that are aligned with a filter, saturated, or random."""
    channel_count = weights.shape[1]
    largest_filter = weights[np.square(weights, dtype=np.int32).sum(1).argmax()]
    patterns = [
        largest_filter / np.abs(largest_filter).max(),
        np.sign(weights[0]),
        -np.sign(weights[1]),
        np.arange(channel_count) % 4 // 2 * 2 - 1,
        np.arange(channel_count) < 2,
        rng.uniform(-1, 1, channel_count),
    ]
    amplitudes = [*range(0, 140, 3), 63, 64, 127, 128, 255]
    return np.array(
        [
            (center + amplitude * pattern).clip(0, 255)
            for pattern in patterns
            for amplitude in amplitudes
            for center in (0, 128, 255)
        ],
        np.uint8,
    )


@pytest.mark.parametrize("target_name", ACC16_TARGET_NAMES)
@pytest.mark.parametrize(
    ("channel_count", "filter_count", "deviation"), [(128, 128, 3), (129, 145, 30), (255, 129, 60)]
)
def test_sums_are_exact_for_adversarial_pixels(target_name, channel_count, filter_count, deviation):
    rng = np.random.default_rng(0)
    weights = draw_weights(rng, filter_count, channel_count, deviation)
    bias = Constant(rng.integers(-1000, 1000, filter_count), np.int32)
    pixels = make_adversarial_pixels(rng, weights)
    source = FunctionSource(lambda x: Dense(77)(x, Constant(weights), bias), [pixels], [(0,)])
    engine = make_engine(source, TARGETS[target_name])

    assert [step.kernel for step in engine.get_generic_specialization().steps][-1] == "acc16"
    for x in (pixels, *(pixels[-count:] for count in (1, 2, 3, 5, 6, 7, 13))):
        expected = (x.astype(np.int32) - 77) @ weights.T.astype(np.int32) + bias.value
        assert_same(run_with_guard_pages(engine, [x]), [expected])


@settings(max_examples=3)
@given(
    image_size=st.tuples(st.integers(1, 12), st.integers(1, 25)),
    channel_count=st.integers(128, 200),
    weight_offset=st.integers(-20, 20),
    is_dynamic=st.booleans(),
)
def test_pointwise_conv_matches_reference(image_size, channel_count, weight_offset, is_dynamic):
    rng = np.random.default_rng(0)
    weights = draw_weights(rng, 130, channel_count, 15) + weight_offset
    parameters = Constant(weights[:, None, None]), Constant(np.arange(130), np.int32)
    image = (10 * rng.standard_t(2, (1, *image_size, channel_count))).clip(-128, 127)
    op = Conv(Window.create((1, 1)), zero_point=-3)

    with force_threading():
        steps = compare_with_reference(
            lambda x: op(x, *parameters),
            [image.astype(np.int8)],
            TARGETS["avx2"],
            threads=2,
            dynamic_axes=[(1, 2) if is_dynamic else ()],
        )

    assert steps[-1].kernel == "acc16"


@pytest.mark.parametrize(
    ("target_name", "magnitude", "expected_kernel"),
    [("avx2", 9, "acc16"), ("avx2", 127, "pointwise"), ("x86-64", 9, "pointwise")],
)
def test_strategy_needs_the_instruction_and_moderate_weights(
    target_name, magnitude, expected_kernel
):
    rng = np.random.default_rng(0)
    weights = Constant(rng.choice([-magnitude, magnitude], (128, 128)), np.int16)
    bias = Constant(np.zeros(128, np.int32))
    x = rng.integers(0, 256, (2, 128), np.uint8)

    steps = compare_with_reference(lambda x: Dense()(x, weights, bias), [x], TARGETS[target_name])

    assert steps[-1].kernel == expected_kernel
