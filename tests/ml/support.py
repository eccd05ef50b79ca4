"""Builds models of one `ai.onnx.ml` node, and compares Ulna with ONNX Runtime on them."""

import numpy as np
import onnx

import ulna
from tests.onnx import make
from tests.onnx.oracle import run_onnxruntime

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def make_case(op_type, *inputs, version=3, output_count=1, **attributes):
    """Return a model whose inputs have a dynamic first dimension. List attributes may be arrays."""
    operands = [make.make_dynamic(x, None, *x.shape[1:]) if np.ndim(x) else x for x in inputs]
    attributes = {
        name: value.ravel().tolist() if is_list_attribute(name, value) else value
        for name, value in attributes.items()
    }
    case = make.make_single_node_model(
        f"ai.onnx.ml::{op_type}", *operands, outputs=output_count, **attributes
    )
    model = onnx.load_from_string(case.content)
    model.opset_import[1].version = version
    return make.Case(model.SerializeToString(), case.feed)


def is_list_attribute(name, value):
    tensor_names = ("nodes_splits", "leaf_weights", "membership_values")
    is_mode_tensor = name == "nodes_modes" and getattr(value, "dtype", None) == np.uint8
    is_tensor = name.endswith("_tensor") or name in tensor_names or is_mode_tensor
    return isinstance(value, np.ndarray) and not is_tensor


def run_ulna(case, backend="cpu"):
    return list(ulna.load(case.content, backend=backend, threads=1).run(case.feed).values())


def assert_matches_onnxruntime(case, backends=("reference",), tolerance=1e-5):
    expected_outputs = run_onnxruntime(case)
    for backend in backends:
        for actual, expected in zip(run_ulna(case, backend), expected_outputs, strict=True):
            assert_same_output(actual, expected, tolerance)


def assert_same_output(actual, expected, tolerance=1e-5):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def select_backends(seed):
    """Compile only every eighth seed's model, because that takes most of the time."""
    return ("reference", "cpu") if seed % 8 == 0 else ("reference",)


def draw_item(generator, items):
    return items[generator.integers(len(items))]


def draw_labels(generator, class_count, integer_name):
    labels = generator.permutation(20)[:class_count]
    if generator.integers(2):
        return {integer_name: labels}
    return {"classlabels_strings": [f"class {label}" for label in labels]}
