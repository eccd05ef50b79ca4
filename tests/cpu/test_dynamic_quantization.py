"""Dynamically quantized layers give ONNX Runtime's exact results, in few steps."""

import numpy as np
import pytest

import ulna
from tests import harness
from tests.onnx.make import make_constant, make_dynamic, make_model, make_node, make_random_array
from tests.onnx.oracle import run_onnxruntime, run_ulna
from ulna.formats.onnx.readers.quantization import quantize_dynamically

QUANTIZATION_KERNELS = ["range", "scale and zero point", "elementwise"]


def make_quantize_node():
    return make_node("DynamicQuantizeLinear", "x", "quantized scale zero_point")


def make_integer_layer(op, name, **attributes):
    """Return the nodes that ONNX Runtime's `quantize_dynamic` writes for one layer."""
    return [
        make_node(op, f"quantized {name}_weights zero_point", f"{name}_sum", **attributes),
        make_node("Cast", f"{name}_sum", f"{name}_float", to=1),
        make_node("Mul", f"scale {name}_scale", f"{name}_factor"),
        make_node("Mul", f"{name}_float {name}_factor", name),
    ]


def list_kernels(case):
    return [step.kernel for step in ulna.load(case.content, backend="cpu").steps]


@pytest.mark.parametrize("target", harness.TARGETS.values(), ids=harness.TARGETS)
def test_parameters_match_reference_wherever_the_extrema_are(target):
    def build_graph(x):
        return list(quantize_dynamically(x))

    source = harness.FunctionSource(build_graph, [np.zeros((1, 1), np.float32)], ((0, 1),))
    engine = harness.make_engine(source, target, threads=2)
    reference = harness.make_engine(source)
    for shape in (1, 1), (3, target.lane_count - 1), (17, target.lane_count), (5, 67):
        values = make_random_array(*shape)
        with_nan = values.copy()
        with_nan[-1, -1] = -np.nan
        for x in values, np.abs(values), -np.abs(values), 0 * values, with_nan, -with_nan:
            with harness.force_threading():
                harness.assert_same(harness.run_with_guard_pages(engine, [x]), reference.run(x))


@pytest.mark.parametrize("shape", [(), (7,), (3, 50, 40), (2, 40, 30, 3)])
def test_quantized_values_equal_those_of_onnxruntime(shape):
    x = np.asarray(make_random_array(*shape) + 0.3)
    case = make_model([make_quantize_node()], {"x": x}, ["quantized", "scale", "zero_point"])
    harness.assert_same(run_ulna(case, "cpu"), run_onnxruntime(case))


@pytest.mark.parametrize("scale_shape", [(), (24,)])
def test_projections_share_one_quantization_and_rescale_in_their_epilogues(scale_shape):
    names = ["query", "key", "value"]
    nodes = [make_quantize_node()]
    operands = {"x": make_dynamic(make_random_array(2, 9, 40), None, None, 40)}
    for seed, name in enumerate(names):
        nodes += make_integer_layer("MatMulInteger", name)
        weights = make_random_array(40, 24, dtype=np.int8, seed=seed)
        operands[f"{name}_weights"] = make_constant(weights)
        operands[f"{name}_scale"] = make_constant(make_random_array(*scale_shape, seed=seed) ** 2)
    case = make_model(nodes, operands, names)
    harness.assert_same(run_ulna(case, "cpu"), run_onnxruntime(case))
    kernels = list_kernels(case)
    assert kernels[:3] == QUANTIZATION_KERNELS
    assert len(kernels[3:]) == len(names)


@pytest.mark.parametrize("pad", [0, 1])
def test_integer_convolution_equals_that_of_onnxruntime(pad):
    nodes = [make_quantize_node(), *make_integer_layer("ConvInteger", "y", pads=[pad] * 4)]
    operands = {
        "x": make_random_array(1, 8, 25, 30),
        "y_weights": make_constant(make_random_array(16, 8, 3, 3, dtype=np.uint8)),
        "y_scale": make_constant(0.01, np.float32),
    }
    case = make_model(nodes, operands, ["y"])
    harness.assert_same(run_ulna(case, "cpu"), run_onnxruntime(case))
    assert list_kernels(case)[:3] == QUANTIZATION_KERNELS
