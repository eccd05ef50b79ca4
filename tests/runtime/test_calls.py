"""Input validation, output ownership and load options, through the public API."""

import pickle
from itertools import combinations
from unittest import mock

import numpy as np
import pytest

import ulna
from tests import data
from tests.onnx import make
from tests.runtime import sample
from ulna import nn
from ulna.codegen.llvm import jit

CONTENT = sample.make_model_bytes()
IMAGE = sample.make_image()


@pytest.fixture(scope="module", params=["cpu", "reference"])
def model(request):
    return ulna.load(CONTENT, backend=request.param)


def make_unaligned_copy(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


LAYOUTS = {
    "transposed": IMAGE.swapaxes(2, 3),
    "reversed": IMAGE[..., ::-1],
    "broadcast": np.broadcast_to(IMAGE[:, :1], IMAGE.shape),
    "read-only": np.frombuffer(IMAGE.tobytes(), IMAGE.dtype).reshape(IMAGE.shape),
    "unaligned": make_unaligned_copy(IMAGE),
    "big-endian": IMAGE.astype(">f4"),
    "column-major": np.asfortranarray(IMAGE),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_does_not_affect_the_result(model, layout):
    array = LAYOUTS[layout]
    contiguous_array = np.array(array, np.float32, order="C")
    np.testing.assert_array_equal(model(contiguous_array), model(array))
    np.testing.assert_array_equal(array, contiguous_array)


def test_outputs_alias_nothing_and_outlive_the_model():
    x = ulna.Input("x", (2, 3))
    y = nn.relu(x)
    ones = np.ones((2, 3), np.float32)
    with ulna.compile([y, y, x, nn.reshape(y, (6,))]) as model:
        outputs = model(ones)
        model(ones * 2)
    arrays = [ones, *outputs]
    assert all((array == 1).all() for array in arrays)
    assert not any(np.shares_memory(*pair) for pair in combinations(arrays, 2))
    with pytest.raises(ulna.UlnaError, match="closed"):
        model(ones)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"image": IMAGE}, r"takes the inputs \['x'\], but got \['image'\]"),
        ({"x": IMAGE.astype(np.float64)}, "must be float32, but is float64"),
        ({"x": IMAGE.astype(np.uint8)}, "must be float32, but is uint8"),
        (
            {"x": IMAGE[0]},
            r"must have shape \('batch', 3, 'height', 'width'\), but has \(3, 40, 40\)",
        ),
        ({"x": IMAGE[:, :2]}, r"but has \(1, 2, 40, 40\)"),
        ({"x": IMAGE[:, :, :2]}, r"inputs of shape \(1, 3, 2, 40\).*window"),
        ({"x": "cat.png"}, "must be float32"),
        ([IMAGE], "must be a dict"),
    ],
)
def test_invalid_input_is_reported(model, feed, message):
    model(IMAGE)  # Fills the inline cache, which must not skip the next validation.
    with pytest.raises(ulna.InputError, match=message):
        model.run(feed)


def test_python_numbers_are_accepted_only_if_representable():
    model = ulna.compile(ulna.Input("x", (2,), "int8") + 0)
    assert model([1, -128]).tolist() == [1, -128]
    for values in [1, 128], [1, 0.5]:
        with pytest.raises(ulna.InputError, match="must be int8"):
            model(values)


def test_empty_batch_gives_an_empty_output(model):
    assert model(IMAGE[:0]).shape == (0, 16, 38, 38)


def test_intermediate_tensors_can_be_requested_as_outputs(model):
    outputs = model.run({"x": IMAGE}, outputs=["wide", "y", "positive"])
    assert list(outputs) == ["wide", "y", "positive"]
    np.testing.assert_array_equal(outputs["positive"], outputs["wide"].clip(0))
    data.assert_close(outputs["y"], model(IMAGE))
    with pytest.raises(ulna.InputError, match="undefined_name"):
        model.run({"x": IMAGE}, outputs=["undefined_name"])


def test_model_pickles_after_its_file_is_deleted(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(CONTENT)
    model = ulna.load(path)
    path.unlink()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(IMAGE), model(IMAGE))


def test_dynamic_dimension_of_size_one_broadcasts():
    matrix = np.ones((3, 4), np.float32)
    row = np.arange(4, dtype=np.float32)[None]
    operands = make.make_dynamic(matrix, "n", 4), make.make_dynamic(row, "n", 4)
    model = ulna.load(make.make_single_node_model("Add", *operands).content)
    for lhs, rhs in (matrix, matrix), (matrix, row), (row, matrix), (row, row):
        np.testing.assert_array_equal(model(lhs, rhs), lhs + rhs)
    with pytest.raises(ulna.InputError, match="do not broadcast"):
        model(matrix, matrix[:2])


def test_new_input_shape_generates_no_code():
    path = data.get_path("mobilenetv2_100.onnx")
    shapes = {"input": (None, 3, None, None)}
    model = ulna.load(path, shapes=shapes)
    reference_model = ulna.load(path, backend="reference", shapes=shapes)
    with mock.patch.object(jit, "emit_object", side_effect=AssertionError):
        for height, width in (224, 224), (97, 161), (33, 20):
            image = sample.make_image(height, width)
            data.assert_close(model(image), reference_model(image))


def test_float16_storage_accumulates_in_float32():
    x = ulna.Input("x", (1, 64, 64, 8))
    model = ulna.compile(nn.mean(nn.max_pool2d(x + 1, 1), (1, 2)), precision="float16")
    assert model(np.full((1, 64, 64, 8), 99, np.float32)).tolist() == [[100] * 8]


def test_float16_storage_is_close_to_the_default_but_differs():
    expected = ulna.load(CONTENT)(IMAGE)
    actual = ulna.load(CONTENT, precision="float16")(IMAGE)
    assert 0 < np.abs(expected - actual).max() < 2e-3 * np.abs(expected).max()


def test_call_restores_the_floating_point_mode():
    ulna.load(CONTENT)(IMAGE * np.float32(1e-40))
    assert np.float32(1e-40) * np.float32(0.5) > 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("threads", 0),
        ("threads", 1.5),
        ("precision", "half"),
        ("backend", []),
        ("shapes", {"y": (1,)}),
        ("shapes", {"x": (1.5,)}),
    ],
)
def test_invalid_option_is_reported_by_name(name, value):
    with pytest.raises(ulna.InputError, match=name):
        ulna.load(CONTENT, **{name: value})
