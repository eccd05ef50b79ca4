"""A small network with dynamic dimensions, which has enough work to run on several threads."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from tests.onnx import make

_SCRIPT_PRELUDE = """
import os, sys, threading, time, numpy as np, ulna
from tests.runtime import sample
"""


def make_model_bytes(seed=0):
    generator = np.random.default_rng(seed)
    shapes = {"a": (32, 3, 3, 3), "b": (32, 1, 3, 3), "c": (16, 32, 1, 1)}
    weights = {
        name: make.make_constant(generator.standard_normal(shape, np.float32))
        for name, shape in shapes.items()
    }
    nodes = [
        make.make_node("Conv", "x a", "wide", pads=[1] * 4),
        make.make_node("Relu", "wide", "positive"),
        make.make_node("Conv", "positive b", "filtered", group=32),
        make.make_node("Conv", "filtered c", "y"),
    ]
    image = make.make_dynamic(make_image(), "batch", 3, "height", "width")
    return make.make_model(nodes, {"x": image, **weights}, ["y"]).content


def make_image(height=40, width=40, seed=0):
    return np.random.default_rng(seed).standard_normal((1, 3, height, width), np.float32)


def run_script(source, *arguments, **options):
    """Run `source` in a new process, after `_SCRIPT_PRELUDE`, and return its standard output."""
    script = _SCRIPT_PRELUDE + textwrap.dedent(source)
    process = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        cwd=Path(__file__).parents[2],
        **options,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
