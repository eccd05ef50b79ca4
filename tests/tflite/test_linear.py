"""Convolutions and matrix multiplications, compared with LiteRT and with exact values."""

import struct

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation
from ai_edge_litert.schema_py_generated import Padding
from hypothesis import given
from hypothesis import strategies as st

import ulna
from tests.tflite import make
from tests.tflite.make import make_op
from tests.tflite.oracle import BACKENDS, assert_matches_litert
from tests.tflite.samples import UNIT_STRIDES
from tests.tflite.tensors import (
    FLOAT,
    INT8,
    INT16,
    UINT8,
    draw_integers,
    draw_uniform,
    parametrize_dtypes,
)

small_sizes = st.integers(1, 3)
paddings = st.sampled_from([Padding.SAME, Padding.VALID])
activations = st.sampled_from(
    [Activation.NONE, Activation.RELU, Activation.RELU6, Activation.RELU_N1_TO_1]
)
factories = st.sampled_from([FLOAT, INT8, UINT8, INT16])
conv_options = st.fixed_dictionaries(
    dict.fromkeys(["strideH", "strideW", "dilationHFactor", "dilationWFactor"], small_sizes)
    | {"padding": paddings, "fusedActivationFunction": activations}
)


@given(factories, small_sizes, small_sizes, st.sampled_from([1, 2]), conv_options)
def test_conv_2d(factory, height, width, group_count, options):
    if factory is UINT8:  # LiteRT has no grouped uint8 convolution.
        group_count = 1
    x = factory.make_input(2, 8, 9, 3 * group_count)
    weights = factory.make_weights(6, height, width, 3)
    bias = factory.make_bias(6, x, weights)
    y = make_op("CONV_2D", x, weights, bias, out=factory.make_output(-8, 9), **options)
    assert_matches_litert(y)


@given(factories, small_sizes, small_sizes, small_sizes, conv_options)
def test_depthwise_conv_takes_its_multiplier_from_the_shapes(
    factory, height, width, multiplier, options
):
    x = factory.make_input(2, 8, 9, 3)
    weights = factory.make_weights(1, height, width, 3 * multiplier, axis=3)
    bias = factory.make_bias(3 * multiplier, x, weights)
    assert_matches_litert(
        make_op("DEPTHWISE_CONV_2D", x, weights, bias, out=factory.make_output(-5, 6), **options)
    )


@given(factories, small_sizes, small_sizes, small_sizes, paddings, st.integers(0, 2), st.booleans())
def test_transpose_conv(factory, height, stride_y, stride_x, padding, output_padding, has_bias):
    def compute_output_size(input_size, kernel_size, stride):
        min_size = (input_size - 1) * stride + (1 if padding == Padding.SAME else kernel_size)
        return min_size + output_padding % stride

    x = factory.make_input(2, 4, 5, 3)
    weights = factory.make_weights(4, height, 3, 3)
    shape = [2, compute_output_size(4, height, stride_y), compute_output_size(5, 3, stride_x), 4]
    operands = [shape, weights, x]
    options = {"strideH": stride_y, "strideW": stride_x, "padding": padding}
    if has_bias:
        operands.append(factory.make_bias(4, x, weights))
        options["fusedActivationFunction"] = Activation.RELU
    y = make_op("TRANSPOSE_CONV", *operands, out=factory.make_output(-6, 7), **options)
    assert_matches_litert(y)


@pytest.mark.parametrize("padding", [Padding.SAME, Padding.VALID])
def test_conv_3d_and_its_transpose(padding):
    options = {"strideD": 2, "strideH": 1, "strideW": 3, "dilationHFactor": 2, "padding": padding}
    shape = [2, 5, 7, 8, 3]
    weights = draw_uniform(2, 3, 2, 3, 4)
    y = make_op("CONV_3D", FLOAT.make_input(*shape), weights, draw_uniform(4), **options)
    z = make_op("CONV_3D_TRANSPOSE", shape, weights, y, draw_uniform(3), out=np.float32, **options)
    assert_matches_litert(y, z)


@pytest.mark.parametrize(("padding", "kernel", "size"), [(1, 2, 8), (2, 2, 8), (2, 3, 9)])
def test_mediapipe_conv_transpose_bias(padding, kernel, size):
    x = FLOAT.make_input(1, 4, 4, 3)
    out = make.Tensor(np.float32, shape=(1, size, size, 5))
    operands = x, draw_uniform(5, kernel, kernel, 3), draw_uniform(5)
    y = make_op(
        "Convolution2DTransposeBias", *operands, out=out, custom=struct.pack("<3i", padding, 2, 2)
    )
    assert_matches_litert(y, xnnpack=True)


@parametrize_dtypes()
@pytest.mark.parametrize(
    ("shape", "keep_num_dims"), [((2, 3, 4), False), ((2, 3, 12), True), ((24,), False)]
)
def test_fully_connected(factory, shape, keep_num_dims):
    x = factory.make_input(*shape)
    weights = factory.make_weights(5, 12, axis=0 if keep_num_dims else None)
    bias = factory.make_bias(5, x, weights) if x.value.ndim > 1 else None
    options = {"keepNumDims": keep_num_dims, "fusedActivationFunction": Activation.RELU}
    assert_matches_litert(
        make_op("FULLY_CONNECTED", x, weights, bias, out=factory.make_output(-4, 6), **options)
    )


@parametrize_dtypes(FLOAT, INT8)
def test_weights_may_be_inputs(factory):
    x = factory.make_input(1, 4, 4, 3)
    weights = factory.make_input(2, 3, 3, 3, low=-1, high=1)
    weights.zero_point = 0
    assert_matches_litert(
        make_op(
            "CONV_2D",
            x,
            weights,
            factory.make_bias(2, x, weights),
            out=factory.make_output(-9, 9),
            **UNIT_STRIDES,
        )
    )


@parametrize_dtypes(FLOAT, INT8, INT16)
@pytest.mark.parametrize(
    ("lhs_shape", "rhs_shape", "options", "is_rhs_constant"),
    [
        ((2, 3, 4), (2, 4, 5), {}, False),
        ((2, 1, 4, 3), (3, 5, 4), {"adjX": True, "adjY": True}, False),
        ((3, 4), (1, 1, 5, 4), {"adjY": True}, True),
    ],
)
def test_batch_matmul(factory, lhs_shape, rhs_shape, options, is_rhs_constant):
    lhs = factory.make_input(*lhs_shape)
    rhs = factory.make_constant(*rhs_shape) if is_rhs_constant else factory.make_input(*rhs_shape)
    y = make_op("BATCH_MATMUL", lhs, rhs, out=factory.make_output(-7, 8), **options)
    assert_matches_litert(y)


def make_int4_constant(values):
    """Return an INT4 constant that has one scale for each index along axis 0."""
    nibbles = np.append(values.ravel(), [0] * (values.size % 2)).astype(np.uint8) & 15
    scales = draw_uniform(len(values), low=0.05, high=0.1)
    packed_bytes = nibbles[::2] | nibbles[1::2] << 4
    return make.Tensor("INT4", scales, shape=values.shape, value=packed_bytes)


def test_int4_weights():
    x = INT8.make_input(1, 4, 4, 3)
    weights = make_int4_constant(draw_integers(5, 3, 3, 3, low=-7, high=8))
    assert_matches_litert(
        make_op(
            "CONV_2D",
            x,
            weights,
            INT8.make_bias(5, x, weights),
            out=INT8.make_output(-6, 6),
            **UNIT_STRIDES,
        )
    )


@pytest.mark.parametrize("storage", ["int8", "int4", "float16", "int8 typed as uint8"])
def test_float_layer_dequantizes_its_weights(storage):
    values = draw_integers(5, 7, low=-7, high=8, dtype=np.int8)
    scales = np.reshape(
        make_int4_constant(values).scale if storage != "int8 typed as uint8" else 0.25, (-1, 1)
    )
    dequantized = (values * scales).astype(np.float16 if storage == "float16" else np.float32)
    weights = {
        "int8": make.Constant(values, scales),
        "int4": make_int4_constant(values),
        "float16": make_op("DEQUANTIZE", dequantized, out=np.float32),
        "int8 typed as uint8": make.Constant(values.view(np.uint8), scales),
    }[storage]
    x = FLOAT.make_input(3, 7)
    float_layer = make_op("FULLY_CONNECTED", x, dequantized.astype(np.float32), draw_uniform(5))
    assert_matches_litert(
        make_op("FULLY_CONNECTED", x, weights, draw_uniform(5)), oracle_outputs=[float_layer]
    )


@pytest.mark.parametrize("backend", BACKENDS)
class TestExactValues:
    """Hand-computed results for cases that other engines have been reported to get wrong."""

    @staticmethod
    def run_graph(y, backend):
        x, *_ = make.Subgraph([y]).inputs
        return ulna.load(make.make_file(y), backend=backend)(x.value).ravel().tolist()

    @staticmethod
    def make_row_image(*values):
        return np.array(values, np.float32).reshape(1, 1, -1, 1)

    def test_same_padding_accounts_for_dilation(self, backend):
        x = make.Input(self.make_row_image(1, 2, 3, 4, 5))
        y = make_op(
            "CONV_2D", x, self.make_row_image(1, 1, 1), None, dilationWFactor=2, **UNIT_STRIDES
        )
        assert self.run_graph(y, backend) == [4, 6, 9, 6, 8]

    def test_odd_same_padding_has_the_extra_pad_at_the_end(self, backend):
        y = make_op(
            "CONV_2D",
            make.Input(self.make_row_image(1, 2, 3, 4)),
            self.make_row_image(1, 1),
            None,
            **UNIT_STRIDES,
        )
        assert self.run_graph(y, backend) == [3, 5, 7, 4]

    def test_depth_multiplier(self, backend):
        x, weights = (
            self.make_row_image(*values).swapaxes(2, 3) for values in ([1, 10], [1, 2, 3, 4])
        )
        y = make_op("DEPTHWISE_CONV_2D", make.Input(x), weights, depthMultiplier=0, **UNIT_STRIDES)
        assert self.run_graph(y, backend) == [1, 2, 30, 40]

    def test_scales_apply_along_the_quantized_dimension(self, backend):
        weights = make.Constant(np.int8([[1, 2], [3, 4]]), [1, 10], axis=1)
        y = make_op("BATCH_MATMUL", make.Input(np.float32([[1, 1]])), weights)
        assert self.run_graph(y, backend) == [4, 60]

    @pytest.mark.parametrize(("weight", "accumulator"), [(127, 2072640), (-128, -2088960)])
    @pytest.mark.parametrize(
        ("name", "shape"),
        [
            ("FULLY_CONNECTED", (1, 64)),
            ("CONV_2D", (1, 2, 2, 16)),
            ("DEPTHWISE_CONV_2D", (1, 8, 8, 1)),
        ],
    )
    def test_accumulators_do_not_saturate(self, backend, name, shape, weight, accumulator):
        x = make.Input(np.full(shape, 255, np.uint8), 1)
        weights = make.Constant(np.full(shape, weight, np.int8), 1)
        options = {} if name == "FULLY_CONNECTED" else UNIT_STRIDES | {"padding": Padding.VALID}
        y = make_op(name, x, weights, None, out=make.Tensor(np.int16, 64), **options)
        assert self.run_graph(y, backend) == [accumulator // 64]

    def test_ties_round_to_even(self, backend):
        x = make.Input(np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 300]))
        y = make_op("QUANTIZE", x, out=make.Tensor(np.int8, 1))
        assert self.run_graph(y, backend) == [0, 2, 2, 0, -2, 127]

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({"halfPixelCenters": True}, [0, 3, 9, 12]),
            ({"alignCorners": True}, [0, 4, 8, 12]),
            ({}, [0, 6, 12, 12]),
        ],
    )
    def test_resize(self, backend, options, expected):
        y = make_op("RESIZE_BILINEAR", make.Input(self.make_row_image(0, 12)), [1, 4], **options)
        assert self.run_graph(y, backend) == pytest.approx(expected)

    def test_float16_mean_does_not_overflow(self, backend):
        y = make_op("MEAN", make.Input(np.full((64, 64), 100, np.float16)), [0, 1])
        assert self.run_graph(y, backend) == [100]
