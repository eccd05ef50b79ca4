"""Compares the outputs of Ulna with those of ONNX Runtime."""

import numpy as np
import onnxruntime

import ulna
from tests.data import assert_close

BACKENDS = ("reference", "cpu")


def create_session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # By default its 8-bit accumulators saturate on AVX2.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(source, options)


def run_onnxruntime(case):
    return create_session(case.content).run(None, case.feed)


def run_ulna(case, backend="reference"):
    return list(ulna.load(case.content, backend=backend, threads=1).run(case.feed).values())


def assert_matches_onnxruntime(case, backends=BACKENDS, integer_tolerance=0):
    """Compare floats with `assert_close`, and integers within `integer_tolerance`."""
    expected = run_onnxruntime(case)
    for backend in backends:
        assert_agrees(run_ulna(case, backend), expected, integer_tolerance)


def assert_agrees(actual, expected, integer_tolerance=0):
    if isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_agrees(actual_item, expected_item, integer_tolerance)
    elif expected.dtype.kind == "f":
        assert_close(actual, expected)
    elif integer_tolerance:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert np.abs(actual.astype(np.int64) - expected).max(initial=0) <= integer_tolerance
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
