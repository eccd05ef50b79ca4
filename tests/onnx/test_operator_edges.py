"""Defaults and corner cases of single operators, against ONNX Runtime or exact arithmetic."""

import numpy as np
import pytest

from tests.onnx import oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_model,
    make_node,
    make_random_array,
    make_single_node_model,
)


@pytest.mark.parametrize(
    ("query_count", "key_count", "past_length"),
    [(1, 5, 0), (2, 5, 0), (4, 2, 0), (1, 1, 3), (3, 3, 2), (2, 3, 1)],
)
def test_causal_multi_head_attention(query_count, key_count, past_length):
    shapes = [(2, query_count, 8), (2, key_count, 8), (2, key_count, 8)]
    operands = [
        make_dynamic(make_random_array(*shape, seed=n), 2, None, 8)
        for n, shape in enumerate(shapes)
    ]
    if past_length:
        operands += [None] * 3 + [make_random_array(2, 2, past_length, 4, seed=n) for n in (3, 4)]
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 3 if past_length else 1}
    case = make_single_node_model("com.microsoft::MultiHeadAttention", *operands, **options)
    oracle.assert_matches_onnxruntime(case)


@pytest.mark.parametrize("query_count", [1, 3])
def test_causal_packed_attention_with_past(query_count):
    parameters = make_constant(make_random_array(8, 24)), make_constant(make_random_array(24))
    operands = (
        make_random_array(2, query_count, 8),
        *parameters,
        None,
        make_random_array(2, 2, 2, 5, 4),
    )
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    case = make_single_node_model("com.microsoft::Attention", *operands, **options)
    oracle.assert_matches_onnxruntime(case)


@pytest.mark.parametrize(
    ("query_count", "key_count", "past_length"), [(1, 5, 0), (2, 5, 0), (1, 1, 3), (2, 3, 1)]
)
def test_causal_standard_attention(query_count, key_count, past_length):
    lengths = [query_count, key_count, key_count]
    operands = [make_random_array(1, 2, length, 4, seed=n) for n, length in enumerate(lengths)]
    if past_length:
        operands += [None] + [make_random_array(1, 2, past_length, 4, seed=n) for n in (3, 4)]
    options = {"is_causal": 1, "opset": 23, "outputs": 3 if past_length else 1}
    oracle.assert_matches_onnxruntime(make_single_node_model("Attention", *operands, **options))


@pytest.mark.parametrize("frame_length", [1, 2, 15, 16])
@pytest.mark.parametrize("shape", [(2, 64), (2, 64, 1), (2, 64, 2)], ids=str)
def test_two_sided_stft(shape, frame_length, backend):
    signal = make_random_array(*shape)
    window = make_random_array(frame_length)
    case = make_single_node_model(
        "STFT",
        signal,
        make_constant(8),
        make_constant(window),
        make_constant(frame_length),
        onesided=0,
    )
    samples = signal.reshape(2, 64, -1)
    samples = samples @ np.array([1, 1j])[: samples.shape[-1]]
    frames = np.lib.stride_tricks.sliding_window_view(samples, frame_length, axis=1)[:, ::8]
    spectrum = np.fft.fft(frames * window)
    expected = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    oracle.assert_agrees(oracle.run_ulna(case, backend), [expected])


@pytest.mark.parametrize("scale", [[0.01, -0.01, 0, 0.02], -0.01, 0], ids=str)
def test_nonpositive_weight_scales(scale):
    weights = make_constant(make_random_array(4, 3, 2, 2, dtype=np.int8))
    scale = make_constant(scale, np.float32)
    weight_zero_point = make_constant(np.zeros_like(scale.value), np.int8)
    nodes = [
        make_node("DequantizeLinear", "w scale zero", "dequantized", axis=0),
        make_node("Conv", "x dequantized", "y"),
    ]
    constants = {"w": weights, "scale": scale, "zero": weight_zero_point}
    case = make_model(nodes, {"x": make_random_array(1, 3, 5, 5), **constants}, ["y"])
    oracle.assert_matches_onnxruntime(case)

    image = make_random_array(1, 3, 5, 5, dtype=np.uint8)
    unit_scale = make_constant(1, np.float32)
    zero_point = make_constant(128, np.uint8)
    operands = (
        image,
        unit_scale,
        zero_point,
        weights,
        scale,
        weight_zero_point,
        unit_scale,
        zero_point,
    )
    oracle.assert_matches_onnxruntime(
        make_single_node_model("QLinearConv", *operands), integer_tolerance=1
    )


def test_negative_scale_reverses_order(backend):
    x = make_random_array(1, 2, 4, 4, dtype=np.int8)
    nodes = [
        make_node("DequantizeLinear", "x scale", "dequantized"),
        make_node("MaxPool", "dequantized", "pooled", kernel_shape=[4, 4]),
        make_node("ArgMax", "dequantized", "indices", axis=3),
    ]
    case = make_model(
        nodes, {"x": x, "scale": make_constant(-0.5, np.float32)}, ["pooled", "indices"]
    )
    expected = [x.min((2, 3), keepdims=True) * np.float32(-0.5), x.argmin(3, keepdims=True)]
    oracle.assert_agrees(oracle.run_ulna(case, backend), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("make_bound", [make_constant, np.asarray])
@pytest.mark.parametrize("bound_index", [None, 0, 1])
def test_missing_clip_bound_is_finite(bound_index, make_bound, dtype, backend):
    bounds = [make_bound(0, dtype) if index == bound_index else None for index in (0, 1)]
    case = make_single_node_model(
        "Clip", np.array([-np.inf, -1, 1, np.inf, np.nan], dtype), *bounds
    )
    (expected,) = oracle.run_onnxruntime(case)
    np.testing.assert_array_equal(oracle.run_ulna(case, backend)[0], expected, strict=True)


@pytest.mark.parametrize("exponent_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("make_exponent", [make_constant, np.asarray])
def test_integer_powers_are_exact(make_exponent, exponent_dtype, backend):
    bases = [3, -3, 7, 2, 1, -1, 0]
    exponents = [39, 39, 22, -1, -2, -3, 0]
    case = make_single_node_model("Pow", np.int64(bases), make_exponent(exponents, exponent_dtype))
    assert oracle.run_ulna(case, backend)[0].tolist() == [3**39, -(3**39), 7**22, 0, 1, -1, 1]


@pytest.mark.parametrize("make_input", [make_dynamic, np.asarray])
def test_hardmax_and_padded_conv_accept_an_empty_axis(make_input):
    x = make_input(make_random_array(2, 4, 0, 2))
    oracle.assert_matches_onnxruntime(make_single_node_model("Hardmax", x, axis=2))
    case = make_single_node_model(
        "Conv",
        x,
        make_constant(make_random_array(3, 4, 3, 3)),
        make_constant(make_random_array(3)),
        pads=[2] * 4,
    )
    oracle.assert_matches_onnxruntime(case)
