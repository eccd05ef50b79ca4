"""Regression tests for wrong results that have been reported in other engines."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ulna
from tests.data import assert_close
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_node, make_random_array, make_single_node_model


def make_floats(values, *shape):
    return np.array(values, np.float32).reshape(shape or -1)


def run_to_list(case, backend):
    return oracle.run_ulna(case, backend)[0].ravel().tolist()


@pytest.mark.parametrize(("weight", "expected"), [(127, 2072640), (-128, -2088960)])
@pytest.mark.parametrize("make_operand", [make_constant, np.asarray])
@pytest.mark.parametrize(
    ("op", "image", "weights", "options"),
    [
        ("MatMulInteger", (1, 64), (64, 1), {}),
        ("ConvInteger", (1, 64, 1, 1), (1, 64, 1, 1), {}),
        ("ConvInteger", (1, 64, 1, 1), (1, 64, 3, 3), {"pads": [1] * 4}),
        ("ConvInteger", (1, 2, 8, 8), (2, 1, 8, 8), {"group": 2}),
    ],
)
def test_8_bit_accumulators_do_not_saturate(
    op, image, weights, options, make_operand, weight, expected, backend
):
    operands = np.full(image, 255, np.uint8), make_operand(np.full(weights, weight, np.int8))
    assert set(run_to_list(make_single_node_model(op, *operands, **options), backend)) == {expected}


def test_rounding_is_half_to_even_in_vector_remainders_too(backend):
    x = make_floats([0.5, 1.5, 2.5, -0.5, -1.5, 300] * 7)
    case = make_single_node_model(
        "QuantizeLinear", x, make_constant(1, np.float32), make_constant(0, np.int8)
    )
    assert run_to_list(case, backend) == [0, 2, 2, 0, -2, 127] * 7


@pytest.mark.parametrize(
    ("width", "kernel", "dilation", "mode", "expected"),
    [
        (5, 3, 2, "SAME_UPPER", [4, 6, 9, 6, 8]),
        (4, 2, 1, "SAME_UPPER", [3, 5, 7, 4]),
        (4, 2, 1, "SAME_LOWER", [1, 3, 5, 7]),
    ],
)
def test_same_padding(width, kernel, dilation, mode, expected, backend):
    image = make_floats(range(1, width + 1), 1, 1, 1, -1)
    ones = make_floats([1] * kernel, 1, 1, 1, -1)
    case = make_single_node_model(
        "Conv", image, make_constant(ones), dilations=[1, dilation], auto_pad=mode
    )
    assert run_to_list(case, backend) == expected


def test_depth_multiplier(backend):
    weights = make_constant(make_floats([1, 2, 3, 4], 4, 1, 1, 1))
    case = make_single_node_model("Conv", make_floats([1, 10], 1, 2, 1, 1), weights, group=2)
    assert run_to_list(case, backend) == [1, 2, 30, 40]


def test_per_channel_scales_apply_along_their_axis(backend):
    nodes = [
        make_node("DequantizeLinear", "w s", "dequantized", axis=1),
        make_node("MatMul", "x dequantized", "y"),
    ]
    weights = {
        "w": make_constant([[1, 2], [3, 4]], np.int8),
        "s": make_constant(make_floats([1, 10])),
    }
    case = make.make_model(nodes, {"x": make_floats([1, 1], 1, 2), **weights}, ["y"])
    assert run_to_list(case, backend) == [4, 60]


def test_ceil_mode_makes_no_window_of_pure_padding(backend):
    options = {"kernel_shape": [3, 3], "strides": [3, 3], "pads": [1] * 4, "ceil_mode": 1}
    assert run_to_list(
        make_single_node_model("MaxPool", make_floats([1, 2, 3, 4], 1, 1, 2, 2), **options), backend
    ) == [4]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("half_pixel", [0, 3, 9, 12]),
        ("align_corners", [0, 4, 8, 12]),
        ("asymmetric", [0, 6, 12, 12]),
    ],
)
def test_resize_applies_the_coordinate_transformation(mode, expected, backend):
    operands = make_floats([0, 12], 1, 1, 1, 2), None, None, make_constant([1, 1, 1, 4])
    case = make_single_node_model(
        "Resize", *operands, mode="linear", coordinate_transformation_mode=mode
    )
    assert run_to_list(case, backend) == expected


def test_resize_resolves_a_tie_that_float32_would_miss(backend):
    case = make_single_node_model(
        "Resize", make_floats(range(7)), None, None, make_constant([1]), nearest_mode="floor"
    )
    assert run_to_list(case, backend) == [3]


def test_layout_is_channels_first_in_flatten(backend):
    nodes = [
        make_node("Conv", "x k", "c"),
        make_node("Flatten", "c", "f"),
        make_node("Gemm", "f w", "y"),
    ]
    operands = {
        "x": make_floats([1, 2, 3, 4], 1, 2, 1, 2),
        "k": make_constant(make_floats(np.eye(2), 2, 2, 1, 1)),
        "w": make_constant(make_floats([1, 10, 100, 1000], 4, 1)),
    }
    assert run_to_list(make.make_model(nodes, operands, ["y"]), backend) == [4321]


@pytest.fixture
def residual_block():
    nodes = [
        make_node("Pad", "x pads", "padded"),
        make_node("Conv", "padded w", "summed"),
        make_node("BatchNormalization", "summed p p p p", "normal"),
        make_node("Relu", "normal", "active"),
        make_node("Add", "active x", "y"),
    ]
    operands = {
        "x": make_random_array(1, 4, 5, 6),
        "pads": make_constant([0, 0, 1, 1] * 2),
        "w": make_constant(make_random_array(4, 4, 3, 3)),
        "p": make_constant(make_floats([0.5, 1, 2, 3])),
    }
    return make.make_model(nodes, operands, ["y"])


@pytest.mark.parametrize("intermediate", ["x", "w", "padded", "summed", "normal", "active"])
def test_requesting_an_intermediate_tensor_preserves_results(residual_block, intermediate, backend):
    model = ulna.load(residual_block.content, backend=backend)
    both = model.run(residual_block.feed, ["y", intermediate])
    assert_close(both["y"], oracle.run_onnxruntime(residual_block)[0])
    assert_close(both[intermediate], model.run(residual_block.feed, [intermediate])[intermediate])


def test_op_follows_the_declared_opset(backend):
    x = np.zeros((1, 2, 2), np.float32)
    assert (
        run_to_list(make_single_node_model("Softmax", x, axis=1, opset=12), backend) == [0.25] * 4
    )
    assert run_to_list(make_single_node_model("Softmax", x, axis=1, opset=13), backend) == [0.5] * 4


@pytest.mark.parametrize("op", ["ReduceMean", "GlobalAveragePool"])
def test_half_precision_does_not_overflow(op, backend):
    case = make_single_node_model(op, np.full((1, 1, 64, 64), 100, np.float16))
    (mean,) = oracle.run_ulna(case, backend)
    assert_array_equal(mean, np.full((1, 1, 1, 1), 100, np.float16), strict=True)


def copy_unaligned(x):
    copy = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    copy[...] = x
    return copy


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda x: x[..., ::-1],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        copy_unaligned,
        lambda x: x.astype(x.dtype.newbyteorder()),
    ],
    ids=["transposed", "reversed", "broadcast", "read-only", "unaligned", "byte-swapped"],
)
def test_any_memory_layout_equals_its_contiguous_copy(residual_block, layout, backend):
    model = ulna.load(residual_block.content, backend=backend)
    strided = layout(residual_block.feed["x"])
    contiguous = np.array(strided.tolist(), np.float32)
    assert_array_equal(model(strided), model(contiguous))
    assert_array_equal(strided, contiguous)


def test_outputs_alias_no_other_array(backend):
    nodes = [
        make_node("Relu", "x", "y"),
        make_node("Identity", "y", "alias"),
        make_node("Flatten", "x", "view"),
    ]
    case = make.make_model(
        nodes,
        {"x": make_random_array(2, 3), "w": make_constant([1.0])},
        ["y", "alias", "view", "w"],
    )
    with ulna.load(case.content, backend=backend) as model:
        first = model(case.feed["x"])
        copies = [x.copy() for x in first]
        for later in model(-case.feed["x"]):
            later.fill(7)
        assert model(case.feed["x"])[3] == 1
    arrays = [*first, case.feed["x"]]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
    for result, copy in zip(first, copies, strict=True):
        assert_array_equal(result, copy)
