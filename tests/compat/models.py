"""The small ONNX and TFLite models that the contract tests share."""

import numpy as np

from tests.onnx import make as make_onnx
from tests.tflite import make as make_tflite

X = make_onnx.make_random_array(2, 3)
BIAS = np.array(1, np.float32)
OFFSETS = np.float32([0.5, -2, 3])
FEED = {"x": X, "bias": BIAS}
EXPECTED_OUTPUTS = [np.maximum(X, 0) + BIAS, -np.maximum(X, 0)]
"""The outputs `y` and `z` of the ONNX model for `FEED`."""


def make_onnx_proto():
    """Return a model with `y = relu(x) + bias` and `z = -relu(x)`, for any batch size."""
    return make_onnx.make_proto(
        [
            make_onnx.make_node("Relu", "x", "intermediate"),
            make_onnx.make_node("Add", "intermediate bias", "y"),
            make_onnx.make_node("Neg", "intermediate", "z"),
        ],
        {"x": make_onnx.make_dynamic(X, "batch", 3), "bias": BIAS},
        [make_onnx.make_value_info("y", X.dtype, ("batch", None)), "z"],
    )


ONNX_CONTENT = make_onnx_proto().SerializeToString()


def make_tflite_content(dynamic_axes=()):
    """Return a file that computes `OFFSETS - x` in two operators, as the signature `subtract`."""
    x = make_tflite.Input(X, dynamic_axes=dynamic_axes)
    negated = make_tflite.make_op("NEG", x, out=make_tflite.Tensor(X.dtype, shape=X.shape))
    offsets = make_tflite.Constant(OFFSETS)
    y = make_tflite.make_op("ADD", negated, offsets, out=make_tflite.Tensor(X.dtype, shape=X.shape))
    subgraph = make_tflite.Subgraph([y])
    return make_tflite.make_file(subgraph, signatures={"subtract": (subgraph, {"x": x}, {"y": y})})
