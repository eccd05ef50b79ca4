"""Writes the sample and the schema that later releases must keep reading.

Usage: python -m tests.aot.write_sample VERSION
"""

import shutil
import sys
from pathlib import Path

import numpy as np

import ulna
from tests.aot import models, schema
from tests.onnx import oracle
from ulna.runtime import record_schema

RELEASES_DIRECTORY = Path(__file__).with_name("released")
TARGETS = ["x86-64", "cortex-a53"]


def write_sample(directory):
    """Write `sample.ulna`, ONNX Runtime's outputs for it, and the current schema."""
    directory.mkdir(parents=True, exist_ok=True)
    schema.update_schema()
    content = models.make_mixed_model()
    ulna.compile_file(content, directory / "sample.ulna", targets=TARGETS, threads=2)
    session = oracle.create_session(content)
    outputs = [output for feed in models.list_mixed_feeds() for output in session.run(None, feed)]
    np.savez(directory / "outputs.npz", *outputs)
    shutil.copyfile(record_schema.SCHEMA_PATH, directory / "record_schema.txt")


if __name__ == "__main__":
    write_sample(RELEASES_DIRECTORY / sys.argv[1])
