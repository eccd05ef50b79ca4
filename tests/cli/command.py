"""Runs the `ulna` command in this process, and builds small models for it."""

import contextlib
import io
import json
from typing import NamedTuple

import numpy as np

from tests.onnx import make
from ulna.cli import main

MARKUP_NAMES = ["</script><b>x", "[red]x", 'a"\\N&lt;{{7*7}}', "\x1b[2J\x07\u202e\n"]
"""Layer names that are syntax in HTML, rich, Graphviz, Jinja or a terminal."""


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_command(*arguments):
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main(list(map(str, arguments)))
        except SystemExit as system_exit:
            status = system_exit.code
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def run_for_text(*arguments):
    """Assert that the command succeeds, and return its standard output."""
    status, stdout, stderr = run_command(*arguments)
    assert status == 0, stderr
    return stdout


def run_for_json(*arguments):
    """Run the command with `--json`, and parse its output as strict JSON."""

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not valid JSON")

    return json.loads(run_for_text(*arguments, "--json"), parse_constant=reject_constant)


def run_for_error(*arguments):
    """Assert that the command fails with one user-facing error, and return its standard error."""
    status, _, stderr = run_command(*arguments)
    assert status != 0
    assert stderr.lower().count("error: ") == 1, stderr
    assert "Traceback" not in stderr
    assert "internal error" not in stderr
    return stderr


def save_model(directory, case, name="model.onnx"):
    path = directory / name
    path.write_bytes(case.content)
    return path


def make_conv_chain(names=("first", "second", "third")):
    """Build a Conv for each name, followed by a Relu whose output is named `NAME out`."""
    operands = {"x": make.make_random_array(1, 8, 12, 12)}
    nodes = []
    input_name = "x"
    for index, name in enumerate(names):
        weights = make.make_random_array(8, 8, 3, 3, seed=index) / np.float32(6)
        operands[f"w{index}"] = make.make_constant(weights)
        conv = make.make_node("Conv", f"x w{index}", f"sum{index}", name, pads=[1] * 4)
        relu = make.make_node("Relu", f"sum{index}", "y", f"relu {index}")
        # `make_node` would split these names at their spaces.
        conv.input[0] = input_name
        relu.output[0] = f"{name} out"
        input_name = relu.output[0]
        nodes += [conv, relu]
    return make.make_model(nodes, operands, [input_name])
