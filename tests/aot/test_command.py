"""`ulna compile`, the commands that accept its output, and the status line of a compilation."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest

import ulna
from tests import data
from tests.aot import models
from tests.cli import command
from tests.onnx import make
from tests.onnx.make import make_dynamic, make_random_array
from ulna.tools.io.metadata import read_tflite_metadata


@pytest.fixture
def compiled_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source_path = command.save_model(tmp_path, models.make_dense_model(8))
    assert command.run_for_text("compile", source_path).startswith("wrote model.ulna")
    (tmp_path / "inputs").mkdir()
    np.save(tmp_path / "inputs" / "x.npy", make_random_array(1, 8))
    return tmp_path / "model.ulna"


def test_commands_accept_a_compiled_model(compiled_path):
    expected = command.run_for_json("run", "model.onnx", "inputs/x.npy")
    assert command.run_for_json("run", compiled_path, "inputs/x.npy") == expected
    assert "float32[3, 8]" in command.run_for_text("inspect", compiled_path, "--shape", "3,8")
    assert command.run_for_json("profile", compiled_path, "--runs", 1)["model"] == "model.ulna"
    assert command.run_for_json("bench", compiled_path, "--seconds", 0.01)["model"] == "model.ulna"
    command.run_for_text("batch", compiled_path, "inputs", "-o", "rows.jsonl")
    assert len(compiled_path.with_name("rows.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare model.ulna", "needs the model's .onnx or .tflite file"),
        ("bench model.ulna --against onnxruntime", "need the model's .onnx or .tflite file"),
        ("inspect model.ulna --asm", "only on the cpu backend"),
        ("compile model.ulna -o other.ulna", "is a compiled model"),
        ("compile model.onnx -o model.onnx", "ends in .ulna"),
        ("compile model.onnx --target z80", "there is no target 'z80'"),
        ("compile model.onnx --shape x=1,8 --shape 2,8", "every input has a named one"),
    ],
)
def test_invalid_use_is_explained(compiled_path, arguments, message):
    assert message in command.run_for_error(*arguments.split())


@pytest.mark.parametrize("shapes", ["2 1 5 1", "x0=2 x0=5 x1=1", "x1=1 2 5"])
def test_repeated_shapes_become_specializations(tmp_path, shapes):
    x = make_dynamic(make_random_array(4))
    source_path = command.save_model(tmp_path, make.make_single_node_model("Add", x, x))
    arguments = [f"--shape={shape}" for shape in shapes.split()]
    command.run_for_text("compile", source_path, "-o", tmp_path / "add.ulna", *arguments)
    model = ulna.load(tmp_path / "add.ulna")
    for sizes in (2, 1), (5, 1), (3, 3):
        left, right = map(make_random_array, sizes)
        np.testing.assert_array_equal(model(left, right), left + right)


def test_tflite_metadata_is_kept(tmp_path):
    source_path = data.get_path("face_detection_short_range.tflite")
    ulna.compile_file(source_path, tmp_path / "model.ulna")
    expected = read_tflite_metadata(ulna.load(source_path, backend="reference"))
    assert expected.normalizations
    assert read_tflite_metadata(ulna.load(tmp_path / "model.ulna")) == expected


@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudoterminal")
def test_script_under_exec_shows_the_phases_on_a_terminal(tmp_path):
    source_path = command.save_model(tmp_path, command.make_conv_chain())
    (tmp_path / "script.py").write_text(
        "import sys, onnxruntime, ulna._progress\n"
        "ulna._progress.DELAY_SECONDS = 0.005\n"
        "onnxruntime.InferenceSession(sys.argv[1])\n"
    )
    environment = os.environ | {"ULNA_CACHE_DIR": str(tmp_path / "cache")}
    environment.pop("ULNA_PROGRESS", None)
    controller, terminal = os.openpty()
    arguments = [sys.executable, "-m", "ulna", "exec", tmp_path / "script.py", source_path]
    with (
        subprocess.Popen(arguments, stderr=terminal, env=environment),
        os.fdopen(controller, "rb", 0) as screen,
    ):
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):  # Linux reports the end as EIO.
            while chunk := screen.read(4096):
                output += chunk
    assert b" s] Compiling model.onnx: generating code" in output
    assert output.endswith(b" \r")
