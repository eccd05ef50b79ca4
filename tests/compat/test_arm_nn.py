"""Tests that Arm NN's delegates and their options map to Ulna's backends."""

import pytest
from numpy.testing import assert_array_equal

import ulna
from tests.compat.models import OFFSETS, X, make_tflite_content
from ulna.compat.litert import interpreter as compat


@pytest.mark.parametrize(
    ("backends", "expected"), [("CpuAcc,CpuRef", "cpu"), ("CpuRef", "reference")]
)
@pytest.mark.parametrize("library", ["libarmnnDelegate.so.29", "libarmnnOpaqueDelegate.so"])
def test_arm_nn_delegate_selects_the_backend(specializations, library, backends, expected):
    options = {"backends": backends, "logging-severity": "info"}
    delegate = compat.load_delegate(f"/usr/lib/{library}", options)

    interpreter = compat.Interpreter(None, make_tflite_content(), [delegate])

    assert_array_equal(interpreter.get_signature_runner()(x=X)["y"], OFFSETS - X)
    assert {increment.backend for increment in specializations[0].steps} == {expected}


def test_arm_nn_options_translate_to_load_options():
    options = {"backends": "GpuAcc, CpuAcc", "reduce-fp32-to-fp16": True, "number-of-threads": 3}
    settings = compat.load_delegate("libarmnnDelegate.so", options).settings
    assert settings == {"backend": ["gpu", "cpu"], "precision": "float16", "threads": 3}


@pytest.mark.parametrize(
    "arguments", [["libedgetpu.so.1.0"], ["libarmnnDelegate.so", {"backends": "EthosNAcc"}]]
)
def test_other_delegates_are_rejected(arguments):
    with pytest.raises(ValueError, match=r"edgetpu|EthosNAcc") as error_info:
        compat.load_delegate(*arguments)
    assert isinstance(error_info.value, ulna.UlnaError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "GpuAcc"}, "did you mean 'backends'"),
        ({"save-cached-network": 1}, "save-cached-network='1' is not supported"),
        ({"serialize-to-dot": "graph.dot"}, "ulna inspect --dot"),
        ({"reduce-fp32-to-fp16": "yes"}, "true or false, not 'yes'"),
        ({"number-of-threads": "-2"}, "integer, not '-2'"),
    ],
)
def test_invalid_and_unsupported_arm_nn_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        compat.load_delegate("libarmnnDelegate.so", options)


def test_arm_nn_hints_and_disabled_options_are_accepted():
    options = {"enable-fast-math": True, "save-cached-network": False, "serialize-to-dot": ""}
    assert compat.load_delegate("libarmnnDelegate.so", options).settings == {"backend": ["cpu"]}
