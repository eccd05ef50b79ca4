from types import SimpleNamespace

import pytest

import ulna
from tests.quantization import models


@pytest.fixture
def destination(tmp_path):
    return tmp_path / "quantized.onnx"


@pytest.fixture(scope="session")
def block(tmp_path_factory):
    """The model of `save_block`, with every layer quantized. Tests must not change its files."""
    directory = tmp_path_factory.mktemp("block")
    source = models.save_block(directory)
    destination = directory / "quantized.onnx"
    feeds = models.draw_feeds(16, 1, 3, 12, 12)
    report = ulna.quantize(source, destination, feeds, float_budget=0, threads=1)
    return SimpleNamespace(source=source, destination=destination, feeds=feeds, report=report)
