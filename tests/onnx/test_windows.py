"""Windows that exceed their input, huge pads and dilations, and long 1-D windows."""

import numpy as np
import pytest

import ulna
from tests.onnx import oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_model,
    make_node,
    make_random_array,
    make_single_node_model,
)

POOLS = {
    "max": ("MaxPool", {}),
    "average": ("AveragePool", {}),
    "average_with_pads": ("AveragePool", {"count_include_pad": 1}),
    "lp": ("LpPool", {"p": 3}),
}
GEOMETRIES = {
    "partial": ((2, 8), {"kernel_shape": [3, 2], "strides": [3, 2]}),
    "partial_padded": ((2, 8), {"kernel_shape": [5, 2], "strides": [3, 2], "pads": [1, 0, 0, 1]}),
    "empty": ((2, 8), {"kernel_shape": [3, 2]}),
    "huge": ((2, 3), {"kernel_shape": [2560] * 2, "strides": [2560] * 2, "ceil_mode": 1}),
    "huge_pads": ((5, 4), {"kernel_shape": [901] * 2, "strides": [449] * 2, "pads": [899] * 4}),
    "overhang": ((9,), {"kernel_shape": [70], "strides": [11], "pads": [60, 20], "ceil_mode": 1}),
    "dilated": ((9,), {"kernel_shape": [30], "dilations": [3], "pads": [29, 29], "strides": [21]}),
    "long": ((3000,), {"kernel_shape": [2000], "strides": [7], "pads": [3, 40]}),
}


@pytest.fixture(autouse=True)
def limit_memory(monkeypatch):
    monkeypatch.setattr(ulna.limits, "memory", 16 << 20)


def assert_runs_on_cpu_and_matches(case, integer_tolerance=0):
    model = ulna.load(case.content, backend="cpu")
    assert {step.backend for step in model.steps} == {"cpu"}
    expected = oracle.run_onnxruntime(case)
    oracle.assert_agrees(list(model.run(case.feed).values()), expected, integer_tolerance)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("pool", POOLS)
def test_pooling_matches_onnxruntime(pool, geometry):
    (op_type, options) = POOLS[pool]
    (sizes, window) = GEOMETRIES[geometry]
    image = make_random_array(2, 11, *sizes)
    is_dynamic = pool in ("max", "average_with_pads")
    operand = make_dynamic(image, None, 11, *[None] * len(sizes)) if is_dynamic else image
    oracle.assert_matches_onnxruntime(make_single_node_model(op_type, operand, **options, **window))


@pytest.mark.parametrize("opset", [11, 19])
def test_the_divisor_of_a_partial_window_depends_on_the_opset(opset):
    options = {"kernel_shape": [3, 3], "strides": [3, 3], "count_include_pad": 1}
    case = make_single_node_model(
        "AveragePool", make_random_array(1, 2, 2, 2), opset=opset, **options
    )
    oracle.assert_matches_onnxruntime(case)


def test_one_model_accepts_inputs_smaller_and_larger_than_its_window(backend):
    case = make_single_node_model(
        "AveragePool",
        make_dynamic(make_random_array(1, 2, 9), 1, 2, None),
        kernel_shape=[6],
        strides=[3],
    )
    model = ulna.load(case.content, backend=backend)
    session = oracle.create_session(case.content)
    for length in (9, 5, 3, 4, 6, 1, 12):
        feed = {"x0": make_random_array(1, 2, length)}
        oracle.assert_agrees(list(model.run(feed).values()), session.run(None, feed))


def test_window_larger_than_the_example_sizes_keeps_the_model_dynamic(backend):
    nodes = [
        make_node("MaxPool", "x", "pooled", kernel_shape=[600]),
        make_node("MaxPool", "pooled", "y", kernel_shape=[2]),
    ]
    case = make_model(nodes, {"x": make_dynamic(make_random_array(1, 2, 700), 1, 2, None)}, ["y"])
    oracle.assert_matches_onnxruntime(case, [backend])


def test_window_far_larger_than_its_input_is_rejected():
    case = make_single_node_model(
        "MaxPool", make_random_array(1, 1, 2), kernel_shape=[9], strides=[3]
    )
    with pytest.raises(ulna.ModelError, match="a window of 9 does not fit a size of 2"):
        oracle.run_ulna(case)


def test_max_pool_indices_of_a_huge_window():
    image = np.rint(make_random_array(2, 3, 5, 4))
    window = GEOMETRIES["huge_pads"][1]
    case = make_single_node_model("MaxPool", image, outputs=2, **window)
    oracle.assert_matches_onnxruntime(case, ["reference"])


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_long_pools_stay_on_cpu(op_type):
    case = make_single_node_model(
        op_type, make_random_array(1, 3, 5000), kernel_shape=[4000], strides=[50]
    )
    assert_runs_on_cpu_and_matches(case)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_large_quantized_pools_stay_on_cpu(op_type):
    nodes = [
        make_node("DequantizeLinear", "x scale zero", "dequantized"),
        make_node(
            op_type, "dequantized", "pooled", kernel_shape=[50, 50], strides=[9, 9], pads=[20] * 4
        ),
        make_node("QuantizeLinear", "pooled scale zero", "y"),
    ]
    parameters = {"scale": make_constant(0.1, np.float32), "zero": make_constant(100, np.uint8)}
    image = make_random_array(1, 3, 40, 40, dtype=np.uint8)
    assert_runs_on_cpu_and_matches(
        make_model(nodes, {"x": image, **parameters}, ["y"]), integer_tolerance=1
    )


@pytest.mark.parametrize(
    ("sizes", "weights_shape", "group"),
    [((3000,), (3, 1, 2049), 3), ((3000,), (2, 3, 2049), 1), ((900, 2), (2, 3, 700, 1), 1)],
    ids=["depthwise", "dense", "vertical"],
)
def test_long_convolutions_stay_on_cpu(sizes, weights_shape, group):
    weights = make_constant(make_random_array(*weights_shape))
    case = make_single_node_model("Conv", make_random_array(1, 3, *sizes), weights, group=group)
    assert_runs_on_cpu_and_matches(case)


def test_convolution_with_huge_dilation_and_pads(backend):
    image = make_random_array(1, 4, 6, 6)
    weights = make_random_array(5, 4, 3, 3)
    case = make_single_node_model(
        "Conv", image, make_constant(weights), dilations=[10**6] * 2, pads=[10**6] * 4
    )
    expected = np.einsum("nchw,oc->nohw", image, weights[:, :, 1, 1])
    oracle.assert_agrees(oracle.run_ulna(case, backend), [expected])


def test_transposed_convolution_with_huge_dilation_and_pads(backend):
    image = make_random_array(1, 4, 6, 6)
    weights = make_random_array(4, 5, 3, 3)
    options = {"dilations": [10**5] * 2, "pads": [10**5] * 4}
    case = make_single_node_model("ConvTranspose", image, make_constant(weights), **options)
    expected = np.einsum("nchw,co->nohw", image, weights[:, :, 1, 1])
    oracle.assert_agrees(oracle.run_ulna(case, backend), [expected])
