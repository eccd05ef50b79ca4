"""`ulna quantize`, `ulna compare --against MODEL`, and their report."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from PIL import Image

import ulna
from tests.cli.command import run_for_error, run_for_json, run_for_text
from tests.quantization import models

LAYER_NAMES = ["stem", "expand", "depthwise", "project", "classifier"]


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "images"
    (directory / "nested").mkdir(parents=True)
    generator = np.random.default_rng(0)
    for name in "a.png", "b.JPG", "nested/c.bmp":
        Image.fromarray(generator.integers(0, 256, (20, 30, 3), np.uint8)).save(directory / name)
    (directory / "labels.txt").write_text("not an input")
    (directory / "._a.png").write_text("not an image")
    return directory


@pytest.fixture
def array_directory(block, tmp_path):
    directory = tmp_path / "arrays"
    directory.mkdir()
    for index, feed in enumerate(block.feeds[:3]):
        np.savez(directory / f"{index}.npz", **feed)
    return directory


def test_quantize_reads_a_directory_of_images(block, image_directory, destination, tmp_path):
    page = tmp_path / "report.html"
    arguments = "--scale", "imagenet", "--shape", "1,3,12,12", "--exclude", "stem", "--html", page

    report = run_for_json("quantize", block.source, image_directory, "-o", destination, *arguments)

    assert report["feed_count"] == 3
    assert report["candidate"]["path"] == str(destination)
    assert report["candidate"]["size_bytes"] == destination.stat().st_size
    assert [layer["name"] for layer in report["layers"]] == LAYER_NAMES
    assert "stem" in report["float_layers"]
    assert page.read_text(encoding="utf-8").count('class="bar"') == 5 + 4


def test_python_api_reads_a_directory_and_names_a_bad_file(block, array_directory, destination):
    np.save(array_directory / "bad.npy", block.feeds[0]["x"] * np.nan)
    with pytest.raises(ulna.InputError, match=r"bad\.npy: input 'x' contains NaN"):
        ulna.quantize(block.source, destination, array_directory)


def test_quantize_errors(block, destination, tmp_path):
    arguments = "quantize", block.source, "-o", destination
    assert "requires calibration data" in run_for_error(*arguments)
    assert "has no image" in run_for_error(*arguments, tmp_path)
    assert "would overwrite" in run_for_error(*arguments, "--html", block.source)
    assert "same file" in run_for_error(*arguments, "--html", destination)


def test_compare_reports_the_error_that_onnxruntime_measures(block, array_directory):
    report = run_for_json("compare", block.source, array_directory, "--against", block.destination)

    expected = models.measure_error(block.source, block.destination, block.feeds[:3])
    assert report["outputs"][0]["relative_error"] == pytest.approx(expected, rel=0.1)
    assert all(25 < layer["snr_db"] < 60 for layer in report["layers"])
    assert report["reference"]["seconds"] > 0


def test_compare_locates_a_changed_layer(block, array_directory, destination):
    model = onnx.load(block.source)
    (weights,) = (x for x in model.graph.initializer if x.name == "depthwise_weights")
    changed = onnx.numpy_helper.to_array(weights) * np.float32(1.1)
    weights.CopyFrom(onnx.numpy_helper.from_array(changed, weights.name))
    onnx.save(model, destination)
    arguments = "compare", block.source, array_directory / "0.npz", "--against", destination

    report = run_for_json(*arguments)

    assert [layer["snr_db"] for layer in report["layers"][:3]] == ["inf", "inf", pytest.approx(20)]
    assert report["float_layers"] == LAYER_NAMES
    assert "above the tolerance of 0.001" in run_for_error(*arguments, "--tolerance", "0.001")
    assert "20.0 dB" in run_for_text(*arguments, "--tolerance", "0.5")


def test_compare_matches_the_layers_of_another_quantizer(block, array_directory, destination):
    class FeedReader(quantization.CalibrationDataReader):
        feeds = iter(block.feeds)

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        onnx.load(block.source), destination, FeedReader(), nodes_to_exclude=["project"]
    )

    report = run_for_json("compare", block.source, array_directory, "--against", destination)

    assert all(20 < layer["snr_db"] < 60 for layer in report["layers"])
    assert report["float_layers"] == ["project"]


def test_compare_refuses_models_with_different_inputs(block, tmp_path):
    other = models.save_model(
        tmp_path, "(float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }"
    )
    assert "different inputs" in run_for_error("compare", block.source, "--against", other)


def test_layer_names_are_escaped(tmp_path, destination):
    text = "(float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }"
    source = models.save_model(tmp_path, text, w=models.draw_weights(8, 8))
    model = onnx.load(source)
    model.graph.node[0].name = "<script>\x1b[2J"
    onnx.save(model, source)

    report = ulna.quantize(source, destination, mode="dynamic")

    assert "&lt;script&gt;" in report.to_html()
    assert "<script>" not in report.to_html()
    assert "\x1b" not in str(report)
