"""A float op between `Dequantize` and `Quantize` is lowered to integer ops."""

import numpy as np
import pytest

from tests import harness
from tests.passes.support import PADDED_3X3, POINTWISE, make_float, optimize_and_compare
from ulna.ir.nodes import Constant
from ulna.ir.types import INT8, Quantization
from ulna.ops import build
from ulna.ops.activation import RELU, RELU6
from ulna.ops.elementwise import Function, Mul
from ulna.ops.linear import Conv
from ulna.ops.pooling import MaxPool
from ulna.ops.quantization import dequantize, quantize

INPUT_QUANTIZATION = Quantization(0.25, -3)
OTHER_QUANTIZATION = Quantization(1, 5)


def build_conv_relu(x):
    weights = dequantize(Constant(np.eye(4)[:, None, None], INT8), INPUT_QUANTIZATION)
    return RELU(Conv(POINTWISE)(x, weights, make_float([0] * 4)))


@pytest.mark.parametrize(
    ("build_layer", "output_quantization", "expected_ops"),
    [
        (
            lambda x: build.reshape(MaxPool(PADDED_3X3)(x), -1),
            INPUT_QUANTIZATION,
            "MaxPool Reshape",
        ),
        (RELU6, INPUT_QUANTIZATION, "Clip"),
        (lambda x: Mul()(x, Function("tanh")(x)), OTHER_QUANTIZATION, "Lookup"),
        (lambda x: x, OTHER_QUANTIZATION, "Lookup"),
        (build_conv_relu, OTHER_QUANTIZATION, "Conv Requantize"),
    ],
)
def test_quantized_layer_is_lowered_to_integer_ops(build_layer, output_quantization, expected_ops):
    image = harness.make_integer_sampler(0, -128, 127, np.int8)(1, 5, 6, 4)

    def build_graph(x):
        return quantize(build_layer(dequantize(x, INPUT_QUANTIZATION)), output_quantization, INT8)

    assert optimize_and_compare(build_graph, image).op_labels == expected_ops
