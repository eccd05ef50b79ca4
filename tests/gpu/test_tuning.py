"""`ulna.tune` and the disk cache. A deterministic cost replaces each measured time."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest

import ulna
from tests.harness import make_integer_sampler
from ulna import nn
from ulna.backends.gpu.compiler.tuner import LayerSearch
from ulna.backends.gpu.kernels import context, gemm_config
from ulna.backends.gpu.kernels.gemm_tile import GemmTile
from ulna.cli import main
from ulna.tools import tuning

draw_array = make_integer_sampler()
WEIGHTS = draw_array(8, 8)
FEED = {"x": draw_array(16, 8)}


@pytest.fixture(autouse=True)
def whole_call_seconds(monkeypatch, tmp_path):
    """Make each candidate faster than the one before, and let tests set the whole-call times."""
    seconds = {"untuned": 2.0, "stored": 1.5, "new": 1.0}

    def measure_seconds(search, executable):
        return 0.5 ** (search.trial_count - 1 if executable is search._best else search.trial_count)

    def time_interleaved(calls, *_):
        return SimpleNamespace(seconds={name: seconds[name] for name in calls})

    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(context, "_WORKGROUP_SIZES", (32,))
    monkeypatch.setattr(gemm_config, "_OCCUPANCY_FACTORS", ())
    monkeypatch.setattr(gemm_config, "_SHARED_TILES", ((2, 1),))
    monkeypatch.setattr(LayerSearch, "_measure_seconds", measure_seconds)
    monkeypatch.setattr(tuning, "time_interleaved", time_interleaved)
    return seconds


def save_model(path, last_node="y = Relu(second)", output_type="float"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[rows, 8] x) => ({output_type}[rows, 8] y) <float scale = {{3}}> {{
            first = MatMul(x, weights)
            rectified = Relu(first)
            second = MatMul(rectified, weights)
            {last_node}
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    onnx.save(model, path)
    return path


@pytest.fixture
def model_path(tmp_path):
    return save_model(tmp_path / "model.onnx")


def list_shared_steps(path):
    return [step.id for step in ulna.load(path, backend="gpu").steps if "shared" in step.tile]


def test_a_later_process_uses_the_tuning_and_the_cached_shaders(model_path):
    assert list_shared_steps(model_path) == []

    report = ulna.tune(model_path, FEED)

    assert (report.layer_count, report.is_complete, report.tuned_seconds) == (1, True, 1.0)
    assert list_shared_steps(model_path) == [0, 1]
    script = f"""
import json, sys, numpy as np, ulna
model = ulna.load({str(model_path)!r}, backend="gpu")
print(json.dumps([model.steps[0].tile, model(np.ones((3, 8), "float32")).tolist()]))
assert not [name for name in sys.modules if "gpu.compiler" in name or name.startswith("onnx")]
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 0, process.stderr
    expected = np.maximum(np.maximum(np.ones((3, 8)) @ WEIGHTS, 0) @ WEIGHTS, 0)
    assert json.loads(process.stdout) == ["2x4 shared", expected.tolist()]


def test_a_tuning_that_slows_whole_calls_is_removed(model_path, whole_call_seconds):
    ulna.tune(model_path, FEED)
    whole_call_seconds["untuned"] = 0.5

    report = ulna.tune(model_path, FEED)

    assert report.tuned_seconds == report.untuned_seconds
    assert list_shared_steps(model_path) == []


def test_a_timeout_keeps_the_faster_stored_tuning(model_path):
    ulna.tune(model_path, FEED)

    report = ulna.tune(model_path, FEED, timeout=1e-9)

    assert (report.is_complete, report.tuned_seconds) == (False, 1.5)
    assert list_shared_steps(model_path) == [0, 1]


def test_a_candidate_with_a_wrong_output_is_rejected(model_path, monkeypatch):
    monkeypatch.setattr(GemmTile, "_multiply_blocks", lambda *_: None)

    report = ulna.tune(model_path, FEED)

    assert report.tuned_seconds == 1.0  # The workgroup size is still tuned.
    assert list_shared_steps(model_path) == []


def test_float_layers_before_a_quantization_are_not_tuned(tmp_path):
    path = save_model(tmp_path / "model.onnx", "y = QuantizeLinear(second, scale)", "uint8")
    assert ulna.tune(path, FEED).layer_count == 0


def test_tuning_one_model_keeps_the_tuning_of_another(model_path):
    def compile_network():
        x = ulna.Input("x", (16, 8), "float32")
        return ulna.compile(nn.fully_connected(x, WEIGHTS[:5]), backend="gpu")

    ulna.tune(model_path, FEED)
    ulna.tune(compile_network())

    assert compile_network().steps[0].tile == "2x4 shared"
    assert list_shared_steps(model_path) == [0, 1]


def test_invalid_arguments_raise(model_path):
    with pytest.raises(ulna.InputError, match="only the gpu backend can be tuned"):
        ulna.tune(ulna.load(model_path, backend="reference"))
    with pytest.raises(ulna.InputError, match="timeout must be a positive number"):
        ulna.tune(model_path, timeout=float("nan"))


def test_an_unwritable_cache_raises(model_path, monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_DIR", str(model_path / "cache"))
    with pytest.raises(ulna.BackendError, match="the tuning cannot be written"):
        ulna.tune(model_path, FEED)


def test_the_command_times_candidates_on_the_device(model_path, monkeypatch, tmp_path, capsys):
    monkeypatch.undo()
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(SystemExit, match="0"):
        main(["tune", str(model_path), "--backend", "gpu", "--timeout", "0.3", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert list(report) == [
        "adapter",
        "layer_count",
        "trial_count",
        "is_complete",
        "untuned_seconds",
        "tuned_seconds",
    ]
    assert report["trial_count"] > 0
