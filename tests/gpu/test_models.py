"""`python -m tests.gpu.test_models` runs all the trained models, which takes several minutes."""

import numpy as np
import pytest

import ulna
from tests import data


def run_both_backends(model_name, **options):
    """Return the steps on `gpu`, and `(actual, expected)` for each output."""
    path = data.get_path(model_name)
    model = ulna.load(path, backend="gpu", **options)
    feed = data.make_feed(model_name, model.inputs)
    expected = ulna.load(path, backend="reference").run(feed)
    return model.steps, [(actual, expected[name]) for name, actual in model.run(feed).items()]


def check_model(model_name):
    """Assert that the outputs match the reference and no convolution falls back. Return steps."""
    steps, outputs = run_both_backends(model_name)
    for actual, expected in outputs:
        if expected.dtype.kind == "f":
            data.assert_close(actual, expected)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
    fallback_steps = [step for step in steps if step.backend != "gpu"]
    assert not [step for step in fallback_steps if step.parameters[0].startswith("Conv")]
    return steps


@pytest.mark.parametrize(
    "model_name",
    [
        "mnist.onnx",
        "resnet18.onnx",
        "mlperf_vww_96_float.tflite",
        "mlperf_resnet8_int8.tflite",
        "mlperf_kws_int8.tflite",
    ],
)
def test_every_step_runs_on_the_gpu_and_matches_the_reference(model_name):
    assert {step.backend for step in check_model(model_name)} == {"gpu"}


def test_float16_storage_is_close_to_the_reference():
    model_name = "mlperf_kws_float32_hybrid.tflite"
    _, [(actual, expected)] = run_both_backends(model_name, precision="float16")
    np.testing.assert_allclose(actual, expected, atol=1e-2)


def main():
    for model_name in data.list_models():
        reasons = {step.reason for step in check_model(model_name) if step.backend != "gpu"}
        print(model_name, "matches", *sorted(reasons), sep="; ", flush=True)


if __name__ == "__main__":
    main()
