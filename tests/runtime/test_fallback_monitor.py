"""Tests the warning about NumPy fallbacks, on a simulated clock."""

import time

import numpy as np
import pytest

import ulna
from tests.onnx import make
from ulna.backends.cpu.runtime.executable import CpuExecutable
from ulna.runtime.fallback_monitor import OBSERVATION_SECONDS

X = np.stack([np.eye(3, dtype=np.float32)] * 2)
NODES = [make.make_node("Relu", "x", "matrices"), make.make_node("Det", "matrices", "y")]
CONTENT = make.make_proto(NODES, {"x": X}, ["y"]).SerializeToString()


@pytest.mark.parametrize(
    ("backend", "fallback_share", "warning_count"),
    [("cpu", 0.8, 1), ("cpu", 0.2, 0), ("reference", 0.8, 0)],
)
def test_dominant_fallback_is_reported_once(
    monkeypatch, caplog, backend, fallback_share, warning_count
):
    model = ulna.load(CONTENT, backend=backend)
    elapsed_shares = []

    def add_duration(function, share):
        return lambda *arguments: elapsed_shares.append(share) or function(*arguments)

    bind = CpuExecutable.bind
    monkeypatch.setattr(
        CpuExecutable, "bind", lambda *arguments: add_duration(bind(*arguments), 1 - fallback_share)
    )
    monkeypatch.setattr(np.linalg, "det", add_duration(np.linalg.det, fallback_share))
    monkeypatch.setattr(time, "perf_counter", lambda: sum(elapsed_shares) * OBSERVATION_SECONDS / 3)

    for _ in range(10):
        np.testing.assert_array_equal(model(X), [1, 1])

    assert len(caplog.messages) == warning_count
    assert all("80%" in message and "Det" in message for message in caplog.messages)
