"""Which models use the disk cache, through each way of loading one."""

import pickle

import numpy as np
import pytest

import ulna
from tests.compat import models as compat_models
from tests.onnx import make
from ulna.compat import onnxruntime
from ulna.compat.litert.interpreter import Interpreter
from ulna.runtime import disk_cache

pytestmark = pytest.mark.usefixtures("cache_directory")

X = make.make_random_array(2, 3)
CONTENT = make.make_model(
    [make.make_node("Neg", "x", "negated"), make.make_node("Abs", "negated", "y")], {"x": X}, ["y"]
).content


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(CONTENT)
    return path


@pytest.mark.parametrize(
    ("is_path", "option", "expected_entry_count"),
    [
        (True, None, 1),
        (True, True, 1),
        (True, False, 0),
        (False, None, 0),
        (False, True, 1),
        (False, False, 0),
    ],
)
def test_policy_applies_to_load_unpickling_and_specializations(
    model_path, is_path, option, expected_entry_count
):
    model = ulna.load(model_path if is_path else CONTENT, cache=option)
    assert len(disk_cache.list_entries()) == expected_entry_count
    disk_cache.clear_entries()
    restored = pickle.loads(pickle.dumps(ulna.Predictor(model)))
    np.testing.assert_array_equal(restored({"x": X})["y"], abs(X))
    assert len(disk_cache.list_entries()) == expected_entry_count
    disk_cache.clear_entries()
    np.testing.assert_array_equal(model.run({"x": X}, ["negated"])["negated"], -X)
    assert len(disk_cache.list_entries()) == expected_entry_count


def test_disabled_cache_is_not_read(model_path):
    ulna.load(model_path)
    assert "cache" in ulna.load(model_path).engine.load_seconds
    assert "cache" not in ulna.load(model_path, cache=False).engine.load_seconds
    assert "cache" not in ulna.load(CONTENT).engine.load_seconds


def test_in_memory_models_create_no_cache_directory(cache_directory):
    onnxruntime.InferenceSession(CONTENT).run(None, {"x": X})
    Interpreter(model_content=compat_models.make_tflite_content()).allocate_tensors()
    ulna.compile(ulna.Input("x", X.shape) * X)(X)
    assert not cache_directory.exists()


def test_cache_option_must_be_boolean():
    with pytest.raises(ulna.InputError, match="cache must be None, True or False, not 'no'"):
        ulna.load(CONTENT, cache="no")
