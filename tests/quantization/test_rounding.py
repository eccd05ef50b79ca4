"""Patch sampling, range selection and weight rounding, against direct computation."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.quantization.models import draw_array, draw_weights
from ulna.quantization.layers import Layer
from ulna.quantization.patches import Window
from ulna.quantization.ranges import MAX_ACTIVATION, MAX_WEIGHT, choose_quantizer
from ulna.quantization.rounding import quantize_weights
from ulna.quantization.statistics import InputStatistics

PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


def collect_matmul_statistics(filters, inputs):
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    bias = np.zeros(len(filters), np.float32)
    statistics = InputStatistics(Layer(node, "y", filters[np.newaxis, :, :, np.newaxis], bias))
    statistics.update(inputs)
    return statistics


@given(PAIRS, PAIRS, PAIRS, st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_patches_times_weights_equal_the_convolution(kernel_shape, strides, dilations, pads):
    node = helper.make_node(
        "Conv", ["x", "w"], ["y"], strides=strides, dilations=dilations, pads=pads
    )
    image = draw_array(2, 3, 8, 7)
    weights = draw_array(4, 3, *kernel_shape)
    layer = Layer(node, "y", weights.reshape(1, 4, 3, -1), np.zeros(4), kernel_shape)
    (expected,) = ReferenceEvaluator(node).run(None, {"x": image, "w": weights})

    window = Window.from_layer(layer, image.shape[2:])
    patches = window.sample_patches(image.reshape(2, 3, -1), 10**6, np.random.default_rng(0))

    actual = np.einsum("pct,fct->pf", patches, layer.weights[0])
    np.testing.assert_allclose(actual, expected.transpose(0, 2, 3, 1).reshape(-1, 4), atol=1e-5)


def test_error_compensation_beats_rounding_to_nearest_on_correlated_inputs():
    inputs = draw_array(4000, 8) @ draw_array(8, 64) + draw_array(4000, 64) / 10 + 1
    filters = draw_weights(32, 64)
    statistics = collect_matmul_statistics(filters, inputs[:2000])
    quantizer = choose_quantizer([statistics], math.inf)

    quantized = quantize_weights(statistics, quantizer)

    levels = inputs[2000:] / quantizer.channel_scales
    expected = inputs[2000:] @ filters.T
    sums = levels @ quantized.values[0, :, :, 0].T + quantized.bias
    errors = sums * quantized.accumulator_scales - expected
    equalized = filters * quantizer.channel_scales
    scales = np.abs(equalized).max(1, keepdims=True) / MAX_WEIGHT
    nearest_errors = levels @ (np.rint(equalized / scales) * scales).T - expected
    assert errors.std() < nearest_errors.std() / 3
    assert np.abs(errors.mean(0)).max() < errors.std() / 4


def test_a_rarely_active_channel_gets_the_range_of_the_others():
    inputs = np.abs(draw_array(64, 50, 4))
    inputs[:, :, 0] = 0
    inputs[0, 0, 0] = 0.1
    inputs[:, :, 1] /= 40
    filters = np.float32([[1, 40, 1, 1]])

    quantizer = choose_quantizer([collect_matmul_statistics(filters, inputs)], math.inf)

    limits = quantizer.channel_scales * MAX_ACTIVATION
    assert quantizer.zero_point == 0
    assert np.all(limits >= inputs.max((0, 1)))
    assert limits[0] > 0.9 * limits.max()
    assert limits[1] < 0.1 * limits.max()
