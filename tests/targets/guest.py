"""The checks that run inside the emulator: `python -m tests.targets.guest CASES.npz`."""

import sys

import numpy as np

import ulna
from tests import harness
from tests.graphs import RandomGraph
from ulna.backends.cpu.kernels.conv.winograd import WinogradConv
from ulna.ir.nodes import Constant
from ulna.ir.types import Quantization
from ulna.ops.activation import RELU, Gelu, Sigmoid
from ulna.ops.linear import Conv
from ulna.ops.quantization import dequantize, quantize
from ulna.ops.reduction import Softmax
from ulna.ops.window import Window

WINDOW = Window.create((3, 3), pads=[(1, 1), (1, 0)])


def check_float_kernels():
    draw_array = harness.make_integer_sampler()
    weights = Constant((draw_array(21, 3, 3, 9) + 0.5) / 8)
    bias = Constant(draw_array(21))

    def build_graph(x):
        y = WinogradConv(WINDOW, block=(4, 4))(x, weights, bias)
        return [y, Softmax(3)(Gelu()(y)), RELU(Conv(WINDOW)(x, weights, bias))]

    image = draw_array(1, 9, 11, 9)
    harness.compare_with_reference(build_graph, [image], threads=2, tolerance=1e-5)


def check_extreme_int8_weights():
    quantization = Quantization(1 / 64)
    bias = Constant(np.zeros(19, np.float32))

    def build_layer(x, group_count):
        weights = Constant(np.full((19, 3, 3, 19 // group_count), -128, np.int8))
        conv = Conv(WINDOW, group_count)
        y = conv(dequantize(x, quantization), dequantize(weights, Quantization(2**-14)), bias)
        y = dequantize(quantize(y, quantization, x.dtype), quantization)
        return quantize(Sigmoid()(y), quantization, x.dtype)

    image = harness.make_integer_sampler(0, -128, 127, np.int8)(1, 5, 9, 19)
    harness.compare_with_reference(
        lambda x: [build_layer(x, 1), build_layer(x, 19)], [image], threads=2
    )


def check_graphs(seeds):
    for seed in seeds:
        graph = RandomGraph(seed, quantized=seed % 2 == 1)
        harness.compare_with_reference(
            graph,
            [graph.draw_image(graph.image_size)],
            threads=2,
            dynamic_axes=[graph.dynamic_axes],
            tolerance=2e-5,
        )


def check_models(cases):
    for path in cases["paths"]:
        actual = ulna.load(str(path), threads=2)(cases[f"input {path}"])
        harness.assert_same([actual], [cases[f"output {path}"]], tolerance=1e-4)
    assert np.float32(1e-40) * np.float32(0.5) > 0, "the caller's denormal mode was not restored"


if __name__ == "__main__":
    with np.load(sys.argv[1]) as cases:
        check_float_kernels()
        check_extreme_int8_weights()
        check_graphs(cases["seeds"].tolist())
        check_models(cases)
    print(harness.HOST_TARGET.name)
