"""Elementwise operators and Fourier transforms, compared with LiteRT."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

import ulna
from tests.tflite import make
from tests.tflite.make import Input, make_op
from tests.tflite.oracle import assert_matches_litert
from tests.tflite.tensors import (
    FLOAT,
    INT8,
    INT16,
    UINT8,
    draw_integers,
    draw_uniform,
    parametrize_dtypes,
)

COMPARISONS = "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"


def test_float_functions():
    x = Input(np.append(draw_uniform(20, low=-7, high=7), np.float32([0, 0.5, 1.5, -2.5])))
    positive = FLOAT.make_input(24, low=0.1)
    unary_names = "CEIL", "COS", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE"
    assert_matches_litert(
        *(make_op(name, x) for name in unary_names),
        make_op("POW", positive, x),
        make_op("ATAN2", positive, x),
        make_op("SQRT", positive),
    )


@parametrize_dtypes(FLOAT, INT8)
def test_unary_functions_with_quantized_kernels(factory):
    x = factory.make_input(300, low=-7, high=8)
    positive = factory.make_input(300, low=0.2, high=5)
    activations = "ABS", "ELU", "HARD_SWISH", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"
    assert_matches_litert(
        *(make_op(name, x, out=factory.make_output(-2, 9)) for name in activations),
        make_op("GELU", x, out=factory.make_output(-1, 8), approximate=False),
        make_op("GELU", x, out=factory.make_output(-1, 8), approximate=True),
        make_op("LEAKY_RELU", x, out=factory.make_output(-2, 8), alpha=0.3),
        make_op("LOG", positive, out=factory.make_output(-2, 3)),
        make_op("RSQRT", positive, out=factory.make_output(-2, 3)),
        make_op("EXP", positive, out=factory.make_output(0, 150)),
    )


@parametrize_dtypes()
def test_logistic_and_tanh(factory):
    x = factory.make_input(300, low=-7, high=8)
    if factory is INT16:
        tanh_output = make.Tensor(np.int16, scale=1 / 32768)
        tolerance = 16  # For int16, LiteRT interpolates in a short lookup table.
    else:
        tanh_output = factory.make_output(-1, 127 / 128)
        tolerance = None
    assert_matches_litert(
        make_op("LOGISTIC", x, out=factory.make_probability_output()),
        make_op("TANH", x, out=tanh_output),
        tolerance=tolerance,
    )


@parametrize_dtypes()
@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 1), ()])
def test_broadcast_arithmetic_with_fused_activations(factory, shape):
    def make_fused_op(name, lhs, rhs, output_range, activation):
        output = factory.make_output(*output_range)
        return make_op(name, lhs, rhs, out=output, fusedActivationFunction=activation)

    x = factory.make_input(2, 3, 4)
    y = factory.make_input(*shape, low=-1, high=3)
    assert_matches_litert(
        make_fused_op("ADD", x, y, (-3, 5), Activation.RELU),
        make_fused_op("SUB", y, x, (-3, 5), Activation.RELU_N1_TO_1),
        make_fused_op("MUL", x, y, (-6, 7), Activation.RELU6),
    )


@parametrize_dtypes(FLOAT, UINT8)
def test_div(factory):
    dividend = factory.make_input(3, 4)
    divisor = factory.make_input(4, low=1, high=3)
    assert_matches_litert(make_op("DIV", dividend, divisor, out=factory.make_output(-2, 2)))


@parametrize_dtypes(FLOAT, INT8)
def test_squared_difference_and_prelu(factory):
    x = factory.make_input(1, 2, 3, 4)
    y = factory.make_input(4, high=1)
    slopes = factory.make_constant(1, 1, 4, low=-0.5, high=1)
    assert_matches_litert(
        make_op("SQUARED_DIFFERENCE", x, y, out=factory.make_output(0, 16)),
        make_op("PRELU", x, slopes, out=factory.make_output(-2, 3)),
    )


@parametrize_dtypes()
def test_maximum_and_minimum_ignore_scales(factory):
    x = factory.make_input(3, 4)
    y = factory.make_input(4, low=-1, high=5)
    assert_matches_litert(make_op("MAXIMUM", x, y), make_op("MINIMUM", x, y), tolerance=0)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_binary_ops_on_integer_values(dtype):
    x = Input(draw_integers(5, 6, dtype=dtype))
    y = Input(np.array([-4, -1, 1, 2, 3, 7], dtype))
    names = ["ADD", "SUB", "MUL", "FLOOR_MOD", "MAXIMUM"]
    if dtype != np.int64:
        names += ["DIV", "FLOOR_DIV", "SQUARED_DIFFERENCE"]
    assert_matches_litert(
        *(make_op(name, x, y) for name in names),
        *(make_op(name, x, y, out=bool) for name in COMPARISONS),
    )


def test_bitwise_unary_and_variadic_ops_on_int32():
    x = Input(draw_integers(6, low=-99, high=99))
    y = Input(draw_integers(6, low=0, high=4))
    assert_matches_litert(
        *(make_op(name, x, y) for name in ("BITWISE_XOR", "POW", "RIGHT_SHIFT")),
        *(make_op(name, x) for name in ("ABS", "NEG", "SIGN")),
        make_op("ADD_N", x, y, x),
        make_op("ADD", x, y, fusedActivationFunction=Activation.RELU6),
    )


def test_negative_powers_of_integers_round_toward_zero():
    x = Input(np.int32([2, 1, -1, -1]))
    model = ulna.load(make.make_file(make_op("POW", x, [-1, -5, -3, -2])))
    assert model(x.value).tolist() == [0, 1, -1, 1]


@parametrize_dtypes(INT8, UINT8)
def test_comparisons_use_dequantized_values(factory):
    x = factory.make_input(40, low=-1, high=4)
    y = factory.make_input(40)
    assert_matches_litert(*(make_op(name, x, y, out=bool) for name in COMPARISONS))


def test_logical_ops():
    x, y = (Input(draw_uniform(*shape) > 0) for shape in [(3, 4), (4,)])
    assert_matches_litert(
        make_op("LOGICAL_AND", x, y),
        make_op("LOGICAL_OR", x, y),
        make_op("LOGICAL_NOT", x),
        make_op("EQUAL", x, y),
    )


@parametrize_dtypes(FLOAT, INT8)
def test_select(factory):
    x = factory.make_input(4, 4)
    y = factory.make_input(4, 4, seed=1)
    vector = Input(np.array([True, False, False, True]))
    matrix = Input(draw_uniform(4, 4) > 0)
    outputs = [
        make_op(name, condition, x, y, out=factory.make_output(-2, 2))
        for name, condition in [("SELECT", vector), ("SELECT", matrix), ("SELECT_V2", vector)]
    ]
    assert_matches_litert(*outputs, tolerance=0)


def test_cast():
    dtypes = np.float32, np.int64, np.int32, np.int16, np.uint8, bool, np.complex64
    values = np.float32([0, 0.7, 1, 2.9, 100])
    inputs = [Input(values.astype(dtype)) for dtype in dtypes]
    assert_matches_litert(*(make_op("CAST", x, out=dtype) for x in inputs for dtype in dtypes))
    rounded = make_op("CAST", Input(values), out=np.float16)
    assert_matches_litert(make_op("CAST", rounded, out=np.float32))


def test_bitcast():
    x = Input(draw_uniform(3, 2))
    assert_matches_litert(
        *(make_op("BITCAST", x, out=dtype) for dtype in (np.int32, np.uint8, np.int64))
    )


@parametrize_dtypes(INT8, UINT8, INT16)
def test_quantize_dequantize_and_requantize(factory):
    x = factory.make_input(50)
    assert_matches_litert(
        make_op("QUANTIZE", FLOAT.make_input(50, low=-4, high=4), out=factory.make_output(-3, 2)),
        make_op("DEQUANTIZE", x, out=np.float32),
        make_op("QUANTIZE", x, out=INT8.make_output(-1, 3)),
    )


def test_per_channel_quantize_and_dequantize():
    output = make.Tensor(np.int8, scale=[0.01, 0.02, 0.05], zero_point=[1, -3, 0], axis=1)
    quantized = make_op("QUANTIZE", FLOAT.make_input(2, 3, 4), out=output)
    assert_matches_litert(make_op("DEQUANTIZE", quantized, out=np.float32))


def test_fake_quant():
    assert_matches_litert(make_op("FAKE_QUANT", FLOAT.make_input(99), min=-1.1, max=1.7, numBits=5))


@pytest.mark.parametrize(
    ("minimum", "maximum", "bit_count"),
    [(0, 255, 8), (-3, 12, 4), (-2.5, 12.5, 4), (-1.1, 1.7, 5), (-6, 6, 8), (1, 4, 3)],
)
def test_fake_quant_rounds_ties_as_litert_does(minimum, maximum, bit_count):
    half_level = (maximum - minimum) / (2**bit_count - 1) / 2
    ties = np.float32(np.arange(-520, 520) * half_level)
    x = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    assert_matches_litert(
        make_op("FAKE_QUANT", Input(x), min=minimum, max=maximum, numBits=bit_count)
    )


@pytest.mark.parametrize("name", ["FLOOR_DIV", "FLOOR_MOD"])
@pytest.mark.parametrize("make_divisor", [Input, make.Constant])
def test_floor_division_of_floats_near_integer_quotients(name, make_divisor):
    dividends = Input(np.arange(-12, 13, dtype=np.float32)[:, None])
    assert_matches_litert(
        make_op(name, dividends, make_divisor(np.float32([0.1, -0.1, 0.2, 1 / 3, 0.6, -3, 0.01])))
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32])
def test_cast_of_out_of_range_floats_saturates(dtype):
    x = np.float32([-1, 300, 7.9, -7.9, 254, -129, 70000, -70000, 3e9, -3e9, np.inf, -np.inf])
    assert_matches_litert(make_op("CAST", Input(x), out=dtype))


def test_fourier_transforms():
    x = FLOAT.make_input(2, 5, 12)
    spectra = [
        make_op("RFFT2D", x, lengths, out=np.complex64) for lengths in ([1, 16], [8, 8], [4, 32])
    ]
    gathered = make_op("GATHER", make_op("CAST", spectra[0], out=np.float32), [1, 0])
    transposed = make_op("TRANSPOSE", make_op("RESHAPE", spectra[1], [4, -1]), [1, 0])
    names = "REAL", "IMAG", "COMPLEX_ABS"
    assert_matches_litert(
        *spectra, gathered, *(make_op(name, transposed, out=np.float32) for name in names)
    )


def test_only_the_transform_of_a_magnitude_spectrum_may_run_outside_cpu():
    spectrum = make_op("RFFT2D", FLOAT.make_input(6, 1, 16), [1, 16], out=np.complex64)
    model = assert_matches_litert(
        make_op("COMPLEX_ABS", make_op("RESHAPE", spectrum, [6, 9]), out=np.float32)
    )
    assert {step.kernel for step in model.steps if step.backend != "cpu"} <= {"RealFourier"}


def test_complex_inputs():
    z = Input((draw_uniform(3, 4) + 1j * draw_uniform(3, 4, seed=1)).astype(np.complex64))
    assert_matches_litert(
        make_op("COMPLEX_ABS", make_op("MUL", z, z), out=np.float32),
        make_op("IMAG", z, out=np.float32),
    )
