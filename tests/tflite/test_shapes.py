"""Dimensions that are dynamic, overridden by the user, or dependent on the data."""

import numpy as np
import pytest

import ulna
from tests import data
from tests.tflite import make, oracle
from tests.tflite.make import Input, Tensor, make_op
from tests.tflite.oracle import assert_matches_litert
from tests.tflite.tensors import FLOAT, INT8, draw_integers, draw_uniform, parametrize_dtypes

STRIDES_OF_2 = {"strideH": 2, "strideW": 2}


def make_dim_query(x, axis):
    """Return `x.shape[axis]` as a scalar tensor."""
    shape = make_op("SHAPE", x, out=np.int32, outType=2)
    return make_op("STRIDED_SLICE", shape, [axis], [axis + 1], [1], shrinkAxisMask=1)


def make_shape_tensor(*dims):
    return make_op("PACK", *dims, valuesCount=len(dims), out=np.int32)


@parametrize_dtypes(FLOAT, INT8)
def test_dynamic_dimensions_need_one_specialization(factory):
    x = factory.make_input(1, 8, 8, 3, dynamic_axes=[0, 1, 2])
    batch, height, width = (make_dim_query(x, axis) for axis in range(3))
    weights = factory.make_weights(4, 3, 3, 3)
    operands = x, weights, factory.make_bias(4, x, weights)
    downsampled = make_op("CONV_2D", *operands, out=factory.make_output(-7, 7), **STRIDES_OF_2)
    upsampled = make_op(
        "TRANSPOSE_CONV",
        make_shape_tensor(batch, height, width, 2),
        factory.make_weights(2, 3, 3, 4),
        downsampled,
        out=factory.make_output(-30, 30),
        **STRIDES_OF_2,
    )
    half_height = make_op("FLOOR_DIV", height, 2)
    resized = make_op("RESIZE_NEAREST_NEIGHBOR", x, make_shape_tensor(half_height, width))
    flattened = make_op("RESHAPE", resized, make_shape_tensor(batch, -1))
    shapes = (1, 8, 8, 3), (2, 11, 6, 3), (3, 4, 13, 3)
    calls = [[factory.make_input(*shape).value] for shape in shapes]

    model = assert_matches_litert(upsampled, flattened, calls=calls)

    assert model.inputs[0].shape == (None, None, None, 3)
    assert {step.backend for step in model.steps} == {"cpu"}
    assert len(model.engine._specializations) == 1


def test_empty_batch():
    x = FLOAT.make_input(1, 4, dynamic_axes=[0])
    logits = make_op("FULLY_CONNECTED", x, draw_uniform(3, 4), draw_uniform(3))
    model = ulna.load(make.make_file(make_op("SOFTMAX", logits, beta=1)))
    assert model(draw_uniform(0, 4)).shape == (0, 3)


@pytest.mark.parametrize("shape", [(2, 160, 192, 3), (None, None, None, 3)])
def test_trained_model_accepts_a_shape_override(shape):
    content = data.get_path("face_detection_short_range.tflite").read_bytes()
    image = draw_uniform(2, 160, 192, 3)
    model = ulna.load(content, backend="reference", shapes={"input": shape})
    expected_outputs = oracle.run_interpreter(oracle.make_interpreter(content), [image])
    for actual, expected in zip(model(image), expected_outputs, strict=True):
        data.assert_close(actual, expected)


@pytest.mark.parametrize("declared_shape", [None, (1, 1)], ids=["unranked", "stale"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("RESHAPE", [[3, 4], [12, 1]]),
        ("TRANSPOSE", [[1, 0], [0, 1]]),
        ("TILE", [[1, 2], [3, 1]]),
        ("PAD", [[[0, 1], [2, 0]], [[0, 0], [0, 0]]]),
        ("BROADCAST_TO", [[2, 6]]),
    ],
)
def test_data_dependent_shape_operands(name, values, declared_shape):
    x = FLOAT.make_input(2, 6)
    operand = Input(np.int32(values[0]))
    y = make_op(name, x, operand, out=Tensor(np.float32, shape=declared_shape))
    results = make_op("SOFTMAX", y, beta=1), make_op("SHAPE", y, out=np.int32, outType=2)
    assert_matches_litert(*results, calls=[[x.value, np.int32(value)] for value in values])


def test_slice_with_a_data_dependent_begin_runs_on_cpu():
    x = FLOAT.make_input(5, 6)
    begin = Input(np.int32([0, 0]))
    model = assert_matches_litert(
        make_op("SLICE", x, begin, [2, 3]), calls=[[x.value, np.int32([3, 1])]]
    )
    assert {step.backend for step in model.steps} == {"cpu"}
    with pytest.raises(ulna.InputError, match="outside"):
        model(x.value, np.int32([4, 1]))


def test_data_dependent_dimension_may_broadcast():
    x = FLOAT.make_input(3)
    mask = Input(np.ones(3, bool))
    selected = make_op("GATHER_ND", x, make_op("WHERE", mask, out=np.int64))
    calls = [[x.value, np.array(flags, bool)] for flags in ([1, 1, 1], [0, 1, 0])]
    assert_matches_litert(make_op("ADD", x, selected), calls=calls)


def test_data_dependent_dimension_is_used_without_its_tensor():
    x = Input(draw_integers(9))
    coordinates = make_op("WHERE", make_op("GREATER", x, 0, out=bool), out=np.int64)
    y = make_op("RANGE", 0, make_op("ADD", make_dim_query(coordinates, 0), 1), 1)
    assert_matches_litert(y, calls=[[x.value], [np.zeros_like(x.value)]])


def test_invalid_data_dependent_shape_is_an_input_error():
    x = FLOAT.make_input(2, 6)
    model = ulna.load(make.make_file(make_op("RESHAPE", x, Input(np.int32([3, 4])))))
    with pytest.raises(ulna.InputError, match=r"RESHAPE.*\[5, 5\]"):
        model(x.value, np.int32([5, 5]))


@pytest.mark.parametrize("signature", [None, (1, -1, -1, 3), (-1, -1, -1, -1)])
def test_layers_that_follow_a_data_dependent_shape(signature):
    x = FLOAT.make_input(1, 4, 4, 3)
    output_size = Input(np.int32([1, 1]))
    resized = Tensor(np.float32, shape=(1, 1, 1, 3), fields={"shapeSignature": signature})
    y = make_op("RESIZE_BILINEAR", x, output_size, out=resized)
    y = make_op(
        "DEPTHWISE_CONV_2D",
        y,
        draw_uniform(1, 3, 3, 6),
        draw_uniform(6),
        depthMultiplier=2,
        **STRIDES_OF_2,
    )
    y = make_op("FULLY_CONNECTED", make_op("MEAN", y, [1, 2]), draw_uniform(2, 6), None)
    assert_matches_litert(y, calls=[[x.value, np.int32(sizes)] for sizes in ([9, 6], [1, 3])])


def test_boolean_mask_may_select_nothing():
    x = FLOAT.make_input(3, 4)
    mask = Input(np.ones(3, bool))
    selected = make_op("TANH", make_op("GATHER_ND", x, make_op("WHERE", mask, out=np.int64)))
    y = make_op("SUM", make_op("CONCATENATION", selected, x), [0])
    assert_matches_litert(
        y, calls=[[x.value, np.array(flags, bool)] for flags in ([1, 0, 1], [0, 0, 0])]
    )
