"""Tests of `ulna exec`: process semantics, import redirection and warm starts."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.cli import command
from tests.compat import models
from ulna import compat
from ulna.compat import litert, onnxruntime

EXEC = "-m", "ulna", "exec"


def run_python(*arguments, **options):
    arguments = [sys.executable, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=120, **options)


def get_output_lines(*arguments):
    process = run_python(*arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


@pytest.fixture
def write_script(tmp_path, monkeypatch):
    """A function that writes `app/main.py`. The working directory has a model of each format."""
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(models.ONNX_CONTENT)
    Path("model.tflite").write_bytes(models.make_tflite_content())
    Path("app").mkdir()

    def write_source(source):
        Path("app/main.py").write_text(textwrap.dedent(source))
        return "app/main.py"

    return write_source


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"]])
@pytest.mark.parametrize(
    ("last_statement", "status"),
    [("sys.exit(3)", 3), ("1 / 0", 1), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_process_state_and_exit_status_match_python(write_script, program, last_statement, status):
    write_script(f"""
        import os, sys, __main__
        print(sys.argv, sys.path[0], __name__, __main__.__file__, __package__, input())
        print("numpy" in sys.modules, flush=True)
        {last_statement}
    """)
    arguments = *program, "--help", "-m", "--threads", "--", "two words", ""

    actual = run_python(*EXEC, *arguments, input="line\n")
    expected = run_python(*arguments, input="line\n")

    assert actual.returncode == status
    assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)


def test_all_import_forms_resolve_to_the_compatibility_layer(write_script):
    path = write_script("""
        from importlib import metadata, util

        for name in "onnxruntime", "tflite_runtime", "ai_edge_litert":
            assert util.find_spec(name)
            assert metadata.version(name.replace("_", "-")) == __import__(name).__version__
            assert util.find_spec(name)

        import onnxruntime.capi.onnxruntime_pybind11_state as state
        import tflite_runtime.interpreter as tflite
        from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.tensor_buffer import TensorBuffer
        from onnxruntime import InferenceSession, SessionOptions
        from onnxruntime.capi import _pybind_state
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile

        import ulna.compat.litert.compiled_model, ulna.compat.onnxruntime

        assert tflite.Interpreter is Interpreter is ulna.compat.litert.Interpreter
        assert CompiledModel is ulna.compat.litert.compiled_model.CompiledModel
        assert TensorBuffer is ulna.compat.litert.tensor_buffer.TensorBuffer
        assert InferenceSession is ulna.compat.onnxruntime.InferenceSession
        assert state.SessionOptions is _pybind_state.SessionOptions is SessionOptions
        try:
            InferenceSession("absent.onnx")
        except NoSuchFile:
            print("caught")
    """)
    assert get_output_lines(*EXEC, path) == ["caught"]


def test_child_processes_inherit_the_layer_and_options(write_script):
    path = write_script("""
        import multiprocessing, subprocess, sys

        def describe_engine():
            import onnxruntime, ulna
            return f"{onnxruntime.__name__} {ulna.compat.overrides}"

        if __name__ == "__main__":
            if sys.argv[1:]:
                sys.exit(print(describe_engine()))
            for method in "spawn", "forkserver":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(describe_engine), flush=True)
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """)
    lines = get_output_lines(*EXEC, "--threads", "1", "--backend", "reference", path)
    assert lines == ["ulna.compat.onnxruntime {'backend': ['reference'], 'threads': 1}"] * 3


def test_interpreter_without_ulna_imports_the_original(write_script):
    Path("other/onnxruntime").mkdir(parents=True)
    Path("other/onnxruntime/__init__.py").write_text("origin = 'original'")
    search_path = os.pathsep.join([str(Path(compat.__file__).with_name("python-path")), "other"])
    path = write_script("import onnxruntime; print(onnxruntime.origin)")

    process = run_python("-S", path, env={"PYTHONPATH": search_path})

    assert process.stdout == "original\n"
    assert "Ulna is not installed" in process.stderr


def test_warm_start_imports_no_parser_or_compiler(write_script):
    path = write_script("""
        import sys, numpy, onnxruntime
        from tflite_runtime.interpreter import Interpreter

        x = numpy.ones((2, 3), "float32")
        session = onnxruntime.InferenceSession("model.onnx")
        print(session.run(None, {"x": x, "bias": x[0, 0, ...]}), session.get_outputs()[0].shape)
        interpreter = Interpreter("model.tflite")
        print(interpreter.get_signature_runner()(x=x), interpreter.get_tensor_details())
        third_party = {"onnx", "tflite", "llvmlite", "click", "rich"}
        print({*third_party, "ulna.passes", "ulna.ops.linear"} & set(sys.modules))
    """)
    cold = get_output_lines(*EXEC, path)
    warm = get_output_lines(*EXEC, path)
    assert warm == [*cold[:-1], "set()"]


def test_invalid_arguments_fail_before_the_program_starts(write_script):
    assert (
        "no backend 'npu'" in run_python(*EXEC, "--backend", "npu", write_script("print(1)")).stderr
    )
    assert "SCRIPT" in command.run_for_error("exec")
    process = run_python(*EXEC, "absent.py")
    assert (process.returncode, process.stderr.count("absent.py")) == (2, 1)


def test_subpackages_of_the_installed_original_are_importable(write_script):
    path = write_script("""
        import sys
        from importlib.util import find_spec

        import onnxruntime
        from onnxruntime import datasets
        from onnxruntime.quantization import quantize_dynamic

        assert datasets is sys.modules["onnxruntime.datasets"]
        assert find_spec("onnxruntime.training") is None
        quantize_dynamic("model.onnx", "quantized.onnx")
        print(type(onnxruntime.InferenceSession("quantized.onnx")).__module__)
    """)
    assert get_output_lines(*EXEC, path) == ["ulna.compat.onnxruntime.session"]


def test_subpackage_without_the_original_names_the_remedy(write_script):
    path = write_script("""
        import os, sys
        import onnxruntime

        sys.path[:] = [entry for entry in sys.path if not os.path.isdir(f"{entry}/onnxruntime")]
        for statement in "import onnxruntime.transformers.x", "from onnxruntime import tools":
            try:
                exec(statement)
            except ModuleNotFoundError as error:
                print("Ulna" in str(error), "pip install onnxruntime" in str(error))
    """)
    assert get_output_lines(*EXEC, path) == ["True True"] * 2


def test_console_script_is_found_on_path(write_script, monkeypatch):
    source = "import onnxruntime, sys; print(onnxruntime.__name__, sys.argv[1:])"
    executable = Path(write_script(f"#!{sys.executable}\n{source}")).rename("app/serve")
    executable.chmod(0o755)
    Path("serve").mkdir()  # A directory without `__main__.py` is not a script.
    monkeypatch.setenv("PATH", str(executable.parent.absolute()))

    assert get_output_lines(*EXEC, "serve", "app:api") == ["ulna.compat.onnxruntime ['app:api']"]


def test_reported_versions_are_those_of_the_contract_tests():
    pins = (Path(__file__).parents[2] / "constraints.txt").read_text().splitlines()
    assert f"onnxruntime=={onnxruntime.__version__}" in pins
    assert f"ai-edge-litert=={litert.__version__}" in pins
