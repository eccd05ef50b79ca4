"""The keys of `--json` are a public interface, although most come from dataclass field names."""

import json

import numpy as np
import pytest

from tests import data
from tests.cli import command
from tests.onnx import make
from tests.tflite import make as make_tflite
from tests.tflite.tensors import INT8


def collect_keys(value, path="", keys_by_path=None):
    """Map the dotted path of each JSON object to its keys. The items of a list share its path."""
    keys_by_path = {} if keys_by_path is None else keys_by_path
    if isinstance(value, dict):
        keys_by_path.setdefault(path, set()).update(value)
        for key, item in value.items():
            collect_keys(item, f"{path}.{key}", keys_by_path)
    elif isinstance(value, list):
        for item in value:
            collect_keys(item, path, keys_by_path)
    return keys_by_path


def assert_keys(report, expected):
    assert collect_keys(report) == {path: set(keys.split()) for path, keys in expected.items()}


TENSOR_KEYS = "name shape dtype quantization opaque"
STEP_KEYS = """id name backend ops layers reason kernel tile stage parameters sources inputs outputs
    multiply_adds integer bytes"""
INSPECT_KEYS = {
    "": "inputs outputs metadata shown_for steps declined memory",
    ".inputs": TENSOR_KEYS,
    ".outputs": TENSOR_KEYS,
    ".metadata": "",
    ".shown_for": "",
    ".steps": STEP_KEYS,
    ".memory": "code_bytes weight_bytes working_bytes places",
    ".memory.places": "first_step last_step offset bytes ring_rows",
}


@pytest.fixture
def model_path(tmp_path):
    return command.save_model(tmp_path, command.make_conv_chain())


@pytest.fixture
def quantized_model_path(tmp_path):
    scores = make_tflite.make_op(
        "SOFTMAX", INT8.make_input(1, 20), beta=1, out=INT8.make_probability_output()
    )
    (tmp_path / "model.tflite").write_bytes(make_tflite.make_file(scores))
    return tmp_path / "model.tflite"


def test_run_keys(quantized_model_path):
    expected = {
        "": "input outputs",
        ".outputs": "name shape dtype summary values classes",
        ".outputs.summary": "min mean max",
        ".outputs.classes": "index label score box",
    }
    assert_keys(command.run_for_json("run", quantized_model_path), expected)


def test_inspect_keys_of_a_quantized_model(quantized_model_path):
    expected = INSPECT_KEYS | {
        ".inputs.quantization": "scale zero_point axis",
        ".outputs.quantization": "scale zero_point axis",
    }
    assert_keys(command.run_for_json("inspect", quantized_model_path), expected)


def test_inspect_keys_of_a_declined_rewrite(tmp_path):
    nodes = [
        make.make_node("Conv", "x weights", "sum"),
        make.make_node("Mul", "sum scale", "scaled"),
    ]
    operands = {
        "x": make.make_random_array(1, 4, 5, 5),
        "weights": make.make_constant(make.make_random_array(4, 4, 1, 1)),
        "scale": make.make_constant(2, np.float32),
    }
    model_path = command.save_model(tmp_path, make.make_model(nodes, operands, ["sum", "scaled"]))
    expected = INSPECT_KEYS | {".declined": "rule layer reason"}
    assert_keys(command.run_for_json("inspect", model_path), expected)


def test_profile_keys(model_path):
    expected = {
        "": "model inputs threads runs latency timed_latency load_seconds peak steps share_of_peak",
        ".inputs": "x",
        ".load_seconds": "cache",
        ".peak": """target threads float_multiply_adds integer_multiply_adds cache_bytes
            memory_bytes""",
        ".steps": f"{STEP_KEYS} seconds share share_of_peak",
    }
    command.run_for_json("run", model_path)  # Fills the cache, which determines the load's phases.
    assert_keys(command.run_for_json("profile", model_path), expected)


def test_compare_keys(model_path):
    check_keys = "tensor type step ops difference allowed"
    expected = {
        "": "engines checks first_divergence",
        ".checks": check_keys,
        ".first_divergence": check_keys,
    }
    outcome = command.run_command("compare", model_path, "--tolerance", 0, "--json")
    assert_keys(json.loads(outcome.stdout), expected)


def test_bench_keys(model_path):
    startup_keys = "load_seconds first_answer_seconds peak_memory_bytes"
    expected = {
        "": """model inputs threads calls latency_seconds calls_per_second share_of_peak cold warm
            against left_out""",
        ".inputs": "x",
        ".latency_seconds": "min p50 p90 p99 max",
        ".cold": startup_keys,
        ".warm": startup_keys,
        ".against": "onnxruntime",
        ".against.onnxruntime": "seconds ratio",
        ".left_out": "litert",
    }
    report = command.run_for_json(
        "bench", model_path, "--against=onnxruntime,litert", "--seconds=0"
    )
    assert_keys(report, expected)


def test_batch_keys(model_path, tmp_path):
    (source := tmp_path / "inputs").mkdir()
    np.save(source / "sample.npy", make.make_random_array(1, 8, 12, 12))
    report = command.run_for_json("batch", model_path, source, "-o", tmp_path / "table.jsonl")
    assert_keys(report, {"": "output files earlier written failed first_error"})


def test_cache_keys():
    assert_keys(command.run_for_json("cache"), {"": "folder entries bytes"})


def test_devices_keys():
    report = command.run_for_json("devices")
    data.require(report["gpus"], "there is no GPU adapter")
    expected = {
        "": "system cores threads cpu gpus backends",
        ".cpu": "processor target runnable_targets features l1_bytes l2_bytes",
        ".gpus": "name api driver software",
        ".backends": "name available reason",
    }
    assert_keys(report, expected)
