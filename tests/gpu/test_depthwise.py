"""Depthwise convolution: tile edges, strides, depth multipliers and zero_point points."""

import itertools

import numpy as np
import pytest

from tests.gpu.harness import (
    LARGE_GPU,
    SMALL_GPU,
    compare_with_reference,
)
from tests.harness import make_integer_sampler
from ulna.ir.nodes import Constant
from ulna.ops.linear import Conv
from ulna.ops.window import Window

ASYMMETRIC_PADS = [(2, 0), (1, 3)]


def make_depthwise_builder(window, channel_count, multiplier=1, zero_point=0, dtype=np.float32):
    draw_array = make_integer_sampler(1, dtype=dtype)
    weights = draw_array(channel_count * multiplier, *window.kernel, 1)
    bias = draw_array(channel_count * multiplier)
    return lambda x: Conv(window, channel_count, zero_point)(x, Constant(weights), Constant(bias))


@pytest.mark.parametrize("strides", list(itertools.product([1, 2, 3], repeat=2)), ids=str)
def test_every_partial_tile_matches_the_reference(strides):
    draw_array = make_integer_sampler()
    stride_y, stride_x = strides
    sizes = itertools.product(
        range(1, 4 * stride_y + 2), range(1, 8 * stride_x + 2, 1 + stride_x // 3)
    )
    images = [[draw_array(2, height, width, 7)] for height, width in sizes]
    window = Window.create((3, 3), strides, pads=ASYMMETRIC_PADS)

    (*_, step) = compare_with_reference(
        make_depthwise_builder(window, 7), *images, dynamic_axes=[(1, 2)]
    )

    assert (step.kernel, step.tile) == ("depthwise", "4x3" if strides == (1, 1) else "4x1")


@pytest.mark.parametrize(
    ("size", "channel_count"), [((3, 4), 4), ((4, 5), 3), ((5, 6), 9), ((6, 7), 17), ((1, 1), 2)]
)
def test_static_sizes_match_the_reference(size, channel_count):
    window = Window.create((3, 3), pads=[(1, 1), (1, 1)])
    compare_with_reference(
        make_depthwise_builder(window, channel_count),
        [make_integer_sampler()(1, *size, channel_count)],
    )


@pytest.mark.parametrize("multiplier", [2, 3, 8])
def test_depth_multipliers_match_the_reference(multiplier):
    window = Window.create((3, 3), (2, 1), pads=[(0, 1), (4, 0)])
    compare_with_reference(
        make_depthwise_builder(window, 5, multiplier),
        [make_integer_sampler()(1, 6, 7, 5)],
        target=LARGE_GPU,
    )


@pytest.mark.parametrize(
    ("window", "is_tiled"),
    [
        (Window.create((3, 3)), True),
        (Window.create((5, 2), (1, 2), pads=ASYMMETRIC_PADS), True),
        (Window.create((3, 3), dilations=(2, 3), pads=ASYMMETRIC_PADS), False),
        (Window.create((7, 2), pads=ASYMMETRIC_PADS), False),
        (Window.create((3, 3), (4, 1)), False),
    ],
)
def test_only_small_undilated_windows_are_tiled(window, is_tiled):
    (step,) = compare_with_reference(
        make_depthwise_builder(window, 6), [make_integer_sampler()(1, 9, 11, 6)], target=SMALL_GPU
    )
    assert bool(step.tile) == is_tiled


def test_integer_padding_is_the_zero_point():
    image = make_integer_sampler(0, 0, 255, np.uint8)(1, 5, 6, 5)
    compare_with_reference(
        make_depthwise_builder(Window.create((3, 3), pads=ASYMMETRIC_PADS), 5, 2, 200, np.int32),
        [image],
    )
