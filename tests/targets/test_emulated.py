"""Other processors under qemu, which terminates the guest on an unsupported instruction."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests import data, harness

ROOT = Path(__file__).parents[2]
MODELS = ["mlperf_vww_96_float.tflite", "mlperf_kws_int8.tflite", "mlperf_resnet8_int8.tflite"]


def run_guest(command, directory, seeds, **environment):
    """Check that the guest reproduces the host's outputs, and return the target it selected."""
    cases = {"paths": [str(data.get_path(name)) for name in MODELS], "seeds": seeds}
    for name, path in zip(MODELS, cases["paths"], strict=True):
        model = ulna.load(path)
        (array,) = data.make_feed(name, model.inputs).values()
        cases |= {f"input {path}": array, f"output {path}": model(array)}
    np.savez(directory / "cases.npz", **cases)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")} | environment
    environment.pop("OPENBLAS_CORETYPE", None)  # It would force the host's instructions.
    command = [*command, "-m", "tests.targets.guest", directory / "cases.npz"]
    process = subprocess.run(
        command, cwd=ROOT, env=environment, input="", capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.parametrize(
    ("cpu", "target", "first_seed"),
    [
        ("cortex-a53", "cortex-a53", 0),
        ("cortex-a76", "cortex-a76", 10),
        # With qemu's SME, NumPy's own float64 matrix product returns NaN.
        ("max,pauth=off,sme=off", "neoverse-v1", 20),
    ],
)
def test_arm(tmp_path, cpu, target, first_seed):
    python = data.require(
        os.environ.get("ULNA_ARM_PYTHON"), "ULNA_ARM_PYTHON is not set; see .ci/arm-python"
    )
    assert run_guest([python], tmp_path, range(first_seed, first_seed + 10), QEMU_CPU=cpu) == target


@pytest.mark.skipif(
    harness.HOST_TARGET.architecture != "x86_64", reason="it emulates the host's Python binary"
)
def test_x86_without_avx(tmp_path):
    qemu = data.require(shutil.which("qemu-x86_64"), "qemu-user is not installed")
    assert run_guest([qemu, "-cpu", "Nehalem", sys.executable], tmp_path, range(30, 40)) == "x86-64"
