"""The entry point, the auxiliary commands, and error reporting."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.cli.command import make_conv_chain, run_for_error, run_for_json, run_for_text, save_model


def run_python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_version_option_prints_version():
    assert run_python("-m", "ulna", "--version").stdout == f"ulna {ulna.__version__}\n"


def test_warm_run_imports_no_importer_or_compiler(tmp_path):
    model = save_model(tmp_path, make_conv_chain())
    run_for_text("run", model)

    process = run_python("-X", "importtime", "-m", "ulna", "run", model)

    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert (process.returncode, "numpy" in imported) == (0, True)
    assert not imported & {"onnx", "tflite", "llvmlite", "rich", "jinja2", "ulna.passes"}


def test_shell_completion_lists_commands():
    variables = {"_ULNA_COMPLETE": "bash_complete", "COMP_WORDS": "ulna pro", "COMP_CWORD": "1"}
    assert run_python("-m", "ulna", **variables).stdout.split() == ["plain,profile"]
    assert "_ULNA_COMPLETE=zsh_complete" in run_python("-m", "ulna", "completion", "zsh").stdout


def test_non_ascii_name_is_escaped_in_ascii_locale(tmp_path):
    model = save_model(tmp_path, make_conv_chain(["\u732b"]), "mod\xe8le un.onnx")
    process = run_python("-m", "ulna", "run", model, LC_ALL="C", PYTHONIOENCODING="ascii")
    assert (process.returncode, process.stdout.split()[0]) == (0, r"\u732b")


def test_cache_is_listed_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_DIR", str(directory := tmp_path / "cache"))
    assert run_for_json("cache") == {"folder": str(directory), "entries": 0, "bytes": 0}
    run_for_text("run", save_model(tmp_path, make_conv_chain(["only"])))
    (entry,) = directory.iterdir()
    (directory / "notes.txt").touch()

    assert run_for_json("cache") == {
        "folder": str(directory),
        "entries": 1,
        "bytes": entry.stat().st_size,
    }
    assert "0, of at most" in run_for_text("cache", "--clear")
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


def test_devices_reports_why_backend_is_unavailable(monkeypatch):
    report = run_for_json("devices")
    assert report["cpu"]["target"] in report["cpu"]["runnable_targets"]
    assert {"cpu", "reference"} <= {
        backend["name"] for backend in report["backends"] if backend["available"]
    }

    monkeypatch.setenv("ULNA_TARGET", "z80")
    assert "not available: there is no target 'z80'" in run_for_text("devices")


def test_bench_reports_startup_percentiles_and_peers(tmp_path):
    report = run_for_json(
        "bench",
        save_model(tmp_path, make_conv_chain()),
        "--against=onnxruntime,litert",
        "--seconds=0",
    )

    latencies = list(report["latency_seconds"].values())
    assert latencies == sorted(latencies)
    assert report["calls"] == 21
    assert report["cold"]["peak_memory_bytes"] > report["warm"]["peak_memory_bytes"] > 10 << 20
    assert list(report["against"]) == ["onnxruntime"]
    assert report["left_out"] == {"litert": "LiteRT does not read ONNX files"}


@pytest.mark.parametrize("command", ["run", "inspect", "bench", "profile", "compare"])
def test_missing_or_invalid_model_gives_one_error(tmp_path, command):
    (page := tmp_path / "page.onnx").write_text("<!DOCTYPE html><html></html>")
    assert "No such file" in run_for_error(command, tmp_path / "absent.onnx")
    assert "web page" in run_for_error(command, page)
    assert "web page" in run_for_error(command, page, "--shape", "1,2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.png"], "No such file"),
        (["run", "model.onnx"], "not an image"),
        (["run", "wrong.npy"], "must have shape (1, 8, 12, 12), but has (3,)"),
        (["run", "--scale", "0..2", "wrong.npy"], "one of 0..1"),
        (["run", "--mean", "red"], "one per channel"),
        (["profile", "--std", "0"], "positive"),
        (["compare", "--mean", "127.5", "--std", "0.0078"], "ambiguous"),
        (["bench", "--mean", "0.5", "--scale", "imagenet"], "sets --mean"),
        (["inspect", "--crop-fraction", "0.9"], "requires --resize crop"),
        (["run", "--resize", "crop", "--crop-fraction", "87.5"], "(0, 1]"),
        (["run", "--mean", "0.1,0.2", "--std", "0.1,0.2,0.3"], "--std has 3"),
        (["run", "--shape", "1,two"], "list of integers"),
        (["run", "--shape", "y=1"], "inputs are ['x']"),
        (["run", "--shape", "99999,8,99999,12"], "past the limit"),
        (["run", "--threads", "0"], "positive integer"),
        (["run", "--threads", "two"], "--threads"),
        (["run", "--backend", "tpu"], "no backend 'tpu'"),
        (["run", "--labels", "absent.txt"], "No such file"),
        (["run", "-o", "out.csv"], ".npy or .npz"),
        (["run", "-o", "absent/out.npz"], "No such file"),
        (["profile", "--runs=1", "--html", "absent/page.html"], "No such file"),
        (["bench", "--against", "tensorrt"], "choose from onnxruntime"),
        (["inspect", "--asm", "--backend", "reference"], "cpu backend"),
    ],
)
def test_invalid_argument_gives_one_error(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    np.save("wrong.npy", np.zeros(3, np.float32))
    command, *options = arguments
    assert message in run_for_error(command, save_model(Path(), make_conv_chain()), *options)
