"""The reporting commands on trained models, which share one compiled copy in the cache."""

import math

import pytest

from tests import data
from tests.cli.command import run_for_json, run_for_text

SMALL_MODELS = [
    "mnist.onnx",
    "silero_vad.onnx",
    "mlperf_resnet8_int8.tflite",
    "mlperf_kws_float32_hybrid.tflite",
    "ds_cnn_small_int16.tflite",
]


@pytest.mark.parametrize("name", data.list_models())
def test_run_inspect_and_profile_are_consistent(name):
    model = data.get_path(name), "--threads", 1

    run_report = run_for_json("run", *model)
    inspected = run_for_json("inspect", *model)
    profiled = run_for_json("profile", *model, "--runs", 1)

    output_names = [output["name"] for output in run_report["outputs"]]
    assert output_names == [output["name"] for output in inspected["outputs"]]
    for described, timed in zip(inspected["steps"], profiled["steps"], strict=True):
        assert described.items() <= timed.items()
        assert all(source < described["id"] for source in described["sources"])
    assert math.isclose(sum(step["share"] for step in profiled["steps"]), 1)
    assert inspected["memory"]
    assert "placement" in run_for_text("inspect", *model, "--memory")


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_compare_reports_no_false_positive(name):
    engine = "onnxruntime" if name.endswith(".onnx") else "litert"
    for against in "reference", engine:
        stdout = run_for_text("compare", data.get_path(name), "--against", against, "--threads", 1)
        assert f"cpu and {against} agree" in stdout
