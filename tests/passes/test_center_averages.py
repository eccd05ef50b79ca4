"""A float average of a quantized tensor rounds at the magnitude of its terms."""

import numpy as np
import pytest

from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_node

AVERAGES = {
    "pool": make_node("AveragePool", "real", "y", kernel_shape=[5, 5]),
    "mean": make_node("GlobalAveragePool", "real", "y"),
    "resize": make_node("Resize", "real _ scales", "y", mode="linear"),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_zero_point_does_not_cost_precision(name):
    x = np.full((1, 2, 9, 9), 201, np.uint8)
    x[0, 0, 1, 1] = 202
    operands = {
        "x": x,
        "scale": make_constant(0.3, np.float32),
        "zero_point": make_constant(201, np.uint8),
        "scales": make_constant([1, 1, 1.7, 1.3], np.float32),
    }
    nodes = [make_node("DequantizeLinear", "x scale zero_point", "real"), AVERAGES[name]]
    case = make.make_model(nodes, operands, ["y"])
    (expected,) = oracle.create_session(case.content).run(None, case.feed)
    for backend in oracle.BACKENDS:
        np.testing.assert_allclose(oracle.run_ulna(case, backend)[0], expected, rtol=5e-6)
