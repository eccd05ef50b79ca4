"""Runs RapidOCR, an unmodified ONNX Runtime application, under `ulna exec`."""

from importlib.util import find_spec

from benchmarks import compat_overhead
from tests import data


def test_rapidocr_recognizes_the_same_text():
    data.require(find_spec("rapidocr"), "rapidocr is not installed")

    expected, actual = compat_overhead.run_rapidocr(compat_overhead.PAGE_SIZES[:4], threads=1)

    assert all(len(lines) >= 4 for lines in expected["texts"])
    assert actual["texts"] == expected["texts"]
