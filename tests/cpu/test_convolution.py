"""Compares the convolution and pooling kernels with the reference backend."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.harness import TARGETS, compare_with_reference, make_integer_sampler
from ulna.backends.cpu.kernels.conv.winograd import WinogradConv
from ulna.ir.nodes import Constant
from ulna.ir.types import Quantization
from ulna.ops import build
from ulna.ops.activation import RELU, RELU6
from ulna.ops.elementwise import Add
from ulna.ops.linear import Conv, ConvTranspose
from ulna.ops.pooling import AveragePool, MaxPool
from ulna.ops.quantization import dequantize, quantize
from ulna.ops.window import Window

NHW_AXES = (0, 1, 2)

parametrize_targets = pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))


class ConvCase(NamedTuple):
    op: Conv
    image_shape: tuple
    weight_shape: tuple


def make_pair_strategy(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


@st.composite
def make_conv_strategy(draw):
    """Draw a dense, depthwise or grouped 2-D convolution whose output is not empty."""
    pads = (draw(make_pair_strategy(0, 4)), draw(make_pair_strategy(0, 4)))
    kernel = draw(make_pair_strategy(1, 5))
    strides = draw(make_pair_strategy(1, 3))
    dilations = draw(make_pair_strategy(1, 3))
    window = Window(kernel, strides, dilations, pads)
    image_size = draw(make_pair_strategy(1, 20))
    for size, axis_pads, span in zip(image_size, pads, window.spans, strict=True):
        assume(size + sum(axis_pads) >= span)
    group_count, channels_per_group, filters_per_group = draw(
        st.tuples(st.just(1), st.integers(1, 35), st.integers(1, 70))
        | st.tuples(st.integers(2, 70), st.just(1), st.integers(1, 3))
        | st.tuples(st.integers(2, 4), st.integers(2, 9), st.integers(1, 20))
    )
    return ConvCase(
        op=Conv(window, group_count),
        image_shape=(draw(st.integers(1, 2)), *image_size, group_count * channels_per_group),
        weight_shape=(group_count * filters_per_group, *kernel, channels_per_group),
    )


def get_kernel_labels(steps):
    return [step.kernel for step in steps]


@parametrize_targets
@given(
    case=make_conv_strategy(),
    is_channels_first=st.booleans(),
    has_runtime_weights=st.booleans(),
    is_dynamic=st.booleans(),
)
def test_float_conv_matches_reference(
    target, case, is_channels_first, has_runtime_weights, is_dynamic
):
    draw_array = make_integer_sampler()
    image = draw_array(*case.image_shape)
    weights = draw_array(*case.weight_shape)
    bias = draw_array(len(weights))
    nhw_axes = NHW_AXES
    if is_channels_first:
        image = np.ascontiguousarray(np.moveaxis(image, -1, 1))
        nhw_axes = (0, 2, 3)
    inputs = [image, weights, bias] if has_runtime_weights else [image]
    dynamic_axes = [nhw_axes if is_dynamic else ()]

    def compare_with_activation(activation, tolerance):
        def build_graph(x, *parameters):
            parameters = parameters or (Constant(weights), Constant(bias))
            if not is_channels_first:
                return case.op(x, *parameters)
            y = case.op(build.to_channels_last(x), *parameters)
            return build.to_channels_first(activation(y))

        return compare_with_reference(build_graph, inputs, target, 2, dynamic_axes, tolerance)

    # Winograd's error is relative to the largest output, which RELU6 would clip.
    if "winograd" not in get_kernel_labels(compare_with_activation(RELU, 5e-6)):
        compare_with_activation(RELU6, 1e-6)


@parametrize_targets
@given(
    case=make_conv_strategy(),
    dtype=st.sampled_from([np.uint8, np.int8, np.int16]),
    weight_zero_point=st.integers(0, 255),
    is_dynamic=st.booleans(),
)
def test_quantized_conv_matches_reference(target, case, dtype, weight_zero_point, is_dynamic):
    limits = np.iinfo(dtype)
    filter_count = case.weight_shape[0]
    image = make_integer_sampler(0, limits.min, limits.max, dtype)(*case.image_shape)
    weights = Constant(make_integer_sampler(1, 0, 255, np.uint8)(*case.weight_shape))
    bias = Constant(make_integer_sampler(2, -9999, 9999, np.int32)(filter_count))
    scales = np.linspace(0.001, 0.002, filter_count, dtype=np.float32)
    zero_point = weight_zero_point if dtype == np.uint8 else 128

    def build_graph(x):
        y = case.op(
            dequantize(x, Quantization(0.5, 3)),
            dequantize(weights, Quantization(scales, zero_point, axis=0)),
            dequantize(bias, Quantization(scales / 2, axis=0)),
        )
        return quantize(y, Quantization(0.3, 7), x.dtype)

    compare_with_reference(build_graph, [image], target, 3, [NHW_AXES if is_dynamic else ()])


@settings(max_examples=40)
@given(
    data=st.data(),
    rank=st.sampled_from([1, 2, 3]),
    op_type=st.sampled_from(["conv", "transposed", "max", "mean"]),
)
def test_window_ops_of_each_rank_match_reference(data, rank, op_type):
    def draw_per_axis(minimum, maximum):
        return tuple(data.draw(st.integers(minimum, maximum)) for _ in range(rank))

    kernel = draw_per_axis(1, 3)
    pads = [data.draw(make_pair_strategy(0, tap_count - 1)) for tap_count in kernel]
    window = Window.create(kernel, draw_per_axis(1, 3), draw_per_axis(1, 2), pads)
    group_count = data.draw(st.sampled_from([1, 2, 6]))
    draw_array = make_integer_sampler()
    weights = Constant(draw_array(6, *kernel, 6 // group_count))
    bias = Constant(draw_array(6))
    output_padding = draw_per_axis(0, 1)
    graph_builders = {
        "conv": lambda x: Conv(window, group_count)(x, weights, bias),
        "transposed": lambda x: ConvTranspose(window, output_padding, group_count)(
            x, weights, bias
        ),
        "max": MaxPool(window),
        "mean": AveragePool(window),
    }
    dynamic_axes = data.draw(st.sampled_from([(), tuple(range(rank + 1))]))
    image = draw_array(2, *draw_per_axis(5, 7), 6)

    compare_with_reference(
        graph_builders[op_type], [image], dynamic_axes=[dynamic_axes], tolerance=1e-6
    )


@parametrize_targets
@settings(max_examples=8)
@given(
    image_size=make_pair_strategy(7, 30),
    channel_count=st.integers(24, 70),
    filter_count=st.integers(24, 70),
    pads=make_pair_strategy(0, 2),
    batch_size=st.integers(1, 2),
    is_dynamic=st.booleans(),
    kernel=st.just((3, 3)) | make_pair_strategy(1, 7),
    strides=make_pair_strategy(1, 2),
    block=st.tuples(st.sampled_from([4, 2, 1]), st.sampled_from([4, 2, 1])),
)
def test_winograd_matches_reference(
    target,
    image_size,
    channel_count,
    filter_count,
    pads,
    batch_size,
    is_dynamic,
    kernel,
    strides,
    block,
):
    rng = np.random.default_rng(0)
    image = rng.standard_normal((batch_size, *image_size, channel_count), np.float32)
    weights = Constant(rng.standard_normal((filter_count, *kernel, channel_count), np.float32))
    bias = Constant(rng.standard_normal(filter_count, np.float32))
    op = WinogradConv(Window.create(kernel, strides, pads=[pads, pads[::-1]]), block=block)
    dynamic_axes = [NHW_AXES if is_dynamic else ()]

    steps = compare_with_reference(
        lambda x: op(Add()(x, x), weights, bias), [image], target, 3, dynamic_axes, tolerance=5e-6
    )

    assert steps[-1].kernel == "winograd"


@pytest.mark.parametrize("dynamic_axes", [(), NHW_AXES])
@pytest.mark.parametrize(
    ("dilations", "pads"), [((2, 2), (2, 2)), ((1, 3), (1, 5)), ((4, 2), (0, 0))]
)
def test_dilated_conv_is_lowered_to_winograd(dilations, pads, dynamic_axes):
    draw_array = make_integer_sampler()
    op = Conv(Window.create((3, 3), None, dilations, [pads, pads[::-1]]))
    weights = Constant(draw_array(96, 3, 3, 80) + 0.5)
    bias = Constant(draw_array(96))
    image = draw_array(2, 37, 42, 80)

    steps = compare_with_reference(
        lambda x: op(x, weights, bias), [image], dynamic_axes=[dynamic_axes], tolerance=5e-6
    )

    assert "winograd" in get_kernel_labels(steps)


def test_outlier_weight_leaves_other_outputs_exact():
    draw_array = make_integer_sampler()
    weights = draw_array(64, 3, 3, 64)
    weights[5, 1, 1, 7] = -1e30
    bias = draw_array(64)
    op = Conv(Window.create((3, 3)))
    image = draw_array(1, 30, 30, 64)

    compare_with_reference(lambda x: RELU(op(RELU(x), Constant(weights), Constant(bias))), [image])
