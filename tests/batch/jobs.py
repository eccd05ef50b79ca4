"""Builds small batch jobs, and reads their tables as lists of rows."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from tests.cli import command
from tests.onnx import make

SUFFIXES = [".jsonl", ".parquet"]
SCALE_OPTION = "--scale", "0..255"
_DISTINCT_IMAGE_COUNT = 50
_TIMEOUT_SECONDS = 120


def write_model(directory, op="Neg", side=4):
    case = make.make_single_node_model(op, make.make_random_array(1, side, side, 3))
    return command.save_model(directory, case, f"{op}.onnx")


def write_images(directory, count):
    """Ensure that `directory / "images"` has `count` images. Most are hard links to a few."""
    image_directory = directory / "images"
    image_directory.mkdir(exist_ok=True)
    for index in range(count):
        if (path := image_directory / f"{index:05}.png").exists():
            continue
        if index < _DISTINCT_IMAGE_COUNT:
            Image.fromarray(_make_pixels(index)).save(path)
        else:
            os.link(image_directory / f"{index % _DISTINCT_IMAGE_COUNT:05}.png", path)
    return image_directory


def make_expected_rows(count):
    """Return the rows that the model of `write_model` gives for `write_images`."""
    outputs = [
        (-_make_pixels(seed).astype(np.float32))[None].tolist()
        for seed in range(_DISTINCT_IMAGE_COUNT)
    ]
    return [
        {"file": f"{index:05}.png", "error": None, "y0": outputs[index % _DISTINCT_IMAGE_COUNT]}
        for index in range(count)
    ]


def read_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_bytes().decode().splitlines()]


def start_job(*arguments, prelude="pass"):
    """Start `ulna batch` in a child process, which first runs the statement `prelude`."""
    # A shell ignores SIGINT for a background process, and its children inherit that.
    restore_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    source = f"{restore_sigint}\n{prelude}\nfrom ulna.cli import main\nmain()"
    return subprocess.Popen(
        [sys.executable, "-c", source, "batch", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until(condition, process):
    """Poll `condition` and return its first true value. Fail if `process` exits first."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := condition()):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value


def _make_pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
