"""Bad arguments get a clear error, and never damage a file."""

import numpy as np
import onnx
import pytest

import ulna
from tests import data
from tests.quantization import models
from tests.quantization.models import draw_feeds, draw_weights
from ulna.quantization import api

FEED = draw_feeds(1, 2, 64)[0]


@pytest.fixture
def source(tmp_path):
    text = "(float[2, 64] x) => (float[2, 8] y) { a = Exp(x) [dense] y = MatMul(a, w) }"
    return models.save_model(tmp_path, text, w=draw_weights(64, 8))


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "requires calibration data"),
        ([], "calibration data is empty"),
        (FEED, "iterable of dicts by input name, not dict"),
        ([FEED["x"]], r"feed 0: expected a dict with the keys \['x'\], not ndarray"),
        ([FEED, {"x": FEED["x"].T}], r"feed 1: .*64, 2"),
        ([{"z": FEED["x"]}], "feed 0: .*'x'"),
        ([FEED, FEED, {"x": FEED["x"] * np.nan}], "feed 2: input 'x' contains NaN"),
        ([{"x": FEED["x"] * 1000}], "feed 0: tensor 'a', the input of layer 'dense', contains inf"),
        ("missing", "no such file or directory"),
    ],
)
def test_invalid_calibration_data(calibration, message, source, destination):
    with pytest.raises(ulna.InputError, match=message):
        ulna.quantize(source, destination, calibration)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "int8"},
        {"float_budget": 1},
        {"float_budget": float("nan")},
        {"bits": 3},
        {"block_size": 33},
        {"exclude": "dense"},
        {"exclude": ["missing"]},
    ],
)
def test_invalid_option_is_named(options, source, destination):
    with pytest.raises(ulna.InputError, match=f"^{next(iter(options))} "):
        ulna.quantize(source, destination, [FEED], **options)


def test_quantized_model_is_refused(block, destination):
    with pytest.raises(ulna.InputError, match="already quantized"):
        ulna.quantize(block.destination, destination, block.feeds)


def test_tflite_file_is_refused(destination):
    with pytest.raises(ulna.UnsupportedError, match="TFLite file"):
        ulna.quantize(data.get_path("mlperf_ad01_int8.tflite"), destination, [FEED])


def test_model_without_layers_is_refused(tmp_path, destination):
    source = models.save_model(tmp_path, "(float[2, 64] x) => (float[2, 64] y) { y = Relu(x) }")
    with pytest.raises(ulna.UnsupportedError, match="no layer to quantize"):
        ulna.quantize(source, destination, [FEED])


@pytest.mark.parametrize("name", ["float.onnx", "link.onnx", "weights.bin"])
def test_source_files_are_never_overwritten(name, source, tmp_path):
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights.bin")
    if name == "link.onnx":
        (tmp_path / name).hardlink_to(source)
    with pytest.raises(ulna.InputError, match="would overwrite the model"):
        ulna.quantize(source, tmp_path / name, [FEED])


@pytest.mark.parametrize(("name", "message"), [(".", "is a directory"), ("a/b", "not a directory")])
def test_invalid_destination(name, message, source, tmp_path):
    with pytest.raises(ulna.InputError, match=message):
        ulna.quantize(source, tmp_path / name, [FEED])


def test_interruption_keeps_the_previous_destination(source, destination, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "compare_models", interrupt)
    destination.write_text("previous")

    with pytest.raises(KeyboardInterrupt):
        ulna.quantize(source, destination, [FEED])

    assert destination.read_text() == "previous"
    assert sorted(source.parent.iterdir()) == [source, destination]
