"""The documented values of `step.kernel` are a public interface, whatever the classes are named.

The tests of `winograd`, `paired` and `sparse` are in `tests/cpu`, with their selection rules.
"""

import numpy as np
import pytest

import ulna
from tests.onnx import make


def get_kernel_labels(case, backend):
    model = ulna.load(case.content, threads=1)
    return {step.kernel for step in model.steps if step.backend == backend}


def test_deferred_label():
    case = make.make_single_node_model("ReduceSum", make.make_random_array(2, 3), np.array([1]))
    assert get_kernel_labels(case, "reference") == {"Deferred"}


def test_stretching_label():
    nodes = [
        make.make_node("NonZero", "x", "x_indices"),
        make.make_node("NonZero", "y", "y_indices"),
        make.make_node("Add", "x_indices y_indices", "sum"),
    ]
    case = make.make_model(
        nodes, {"x": make.make_random_array(3), "y": make.make_random_array(3)}, ["sum"]
    )
    assert "Stretching" in get_kernel_labels(case, "reference")


def test_borrowed_label():
    assert get_kernel_labels(
        make.make_single_node_model("Det", make.make_random_array(3, 3)), "reference"
    ) == {"Borrowed"}


def test_custom_label():
    ulna.register_op("test.labels::Negate", np.negative, infer=lambda x: [(x.shape, x.dtype)])
    case = make.make_single_node_model("test.labels::Negate", make.make_random_array(3))
    assert get_kernel_labels(case, "reference") == {"Custom"}


@pytest.mark.parametrize(
    ("label", "channel_count", "weight_shape"),
    [("conv", 3, (8, 3, 3, 3)), ("pointwise", 8, (8, 8, 1, 1)), ("depthwise", 8, (8, 1, 3, 3))],
)
def test_convolution_labels(label, channel_count, weight_shape):
    image = make.make_random_array(1, channel_count, 9, 9)
    weights = make.make_constant(make.make_random_array(*weight_shape))
    case = make.make_single_node_model(
        "Conv", image, weights, group=channel_count // weight_shape[1]
    )
    assert label in get_kernel_labels(case, "cpu")
