"""A Windows Python under Wine. `.ci/run` runs this file alone, inside `.ci/offline`."""

import os
import subprocess

import numpy as np
import pytest

import ulna
from tests import data, harness
from tests.runtime import sample
from tests.targets.test_emulated import ROOT, run_guest

GUEST_TESTS = [
    "tests/runtime/test_cache.py",
    # Under Wine, opening a file changes the access time that this test has set.
    "--deselect=tests/runtime/test_cache.py::test_least_recently_used_entry_is_evicted",
    "tests/runtime/test_threads.py::test_close_and_exit_during_calls_do_not_crash",
    "tests/cpu/test_scheduling.py::test_concurrent_callers_share_the_workers",
    "tests/cli/test_main.py::test_warm_run_imports_no_importer_or_compiler",
    "tests/cli/test_main.py::test_cache_is_listed_and_cleared",
    "tests/cli/test_main.py::test_devices_reports_why_backend_is_unavailable",
    "tests/cli/test_run.py::test_outputs_are_saved_exactly",
]


@pytest.fixture
def python():
    reason = "ULNA_WINDOWS_PYTHON is not set; see .ci/windows-python"
    return data.require(os.environ.get("ULNA_WINDOWS_PYTHON"), reason)


def run_python(python, *arguments):
    """Run with pipes for all standard streams, since Wine cannot pass on every kind of file."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    process = subprocess.run(
        [python, *arguments], cwd=ROOT, env=environment, input=b"", capture_output=True, timeout=900
    )
    assert process.returncode == 0, (process.stdout + process.stderr).decode(errors="replace")


def test_kernels_and_models_on_two_threads(python, tmp_path):
    assert run_guest([python], tmp_path, range(40, 44)) == harness.HOST_TARGET.name


def test_cache_threads_and_command_line(python):
    run_python(python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *GUEST_TESTS)


def test_file_compiled_on_linux_gives_the_same_bytes(python, tmp_path):
    image = sample.make_image(100, 100)
    np.save(tmp_path / "image.npy", image)
    ulna.compile_file(sample.make_model_bytes(), tmp_path / "model.ulna")
    source = """if True:
        import os, sys, numpy, ulna
        os.chdir(sys.argv[1])
        numpy.save("output.npy", ulna.load("model.ulna", threads=2)(numpy.load("image.npy")))
    """
    run_python(python, "-c", source, tmp_path)
    expected = ulna.load(tmp_path / "model.ulna")(image)
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), expected)
