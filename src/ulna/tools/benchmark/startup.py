"""Measures the time to first inference and the peak memory of a new process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

from ulna.errors import BackendError
from ulna.tools.io import arrays
from ulna.tools.io.random_inputs import Feed

# On Linux, a child inherits its parent's `ru_maxrss`, so the peak is read from /proc instead.
_SCRIPT_TEMPLATE: Final = """
import json, sys, time, numpy
path, options, input_paths = json.loads(sys.argv[1])
feed = {{name: numpy.load(input_path) for name, input_path in input_paths.items()}}
{import_statement}
import_end_time = time.monotonic()
{load_statement}
load_end_time = time.monotonic()
{run_statement}
run_end_time = time.monotonic()
if sys.platform == "linux":
    with open("/proc/self/status") as lines:
        peak_bytes = 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
elif sys.platform == "win32":
    import ctypes
    counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
    process = ctypes.c_void_p(-1)
    ctypes.windll.kernel32.K32GetProcessMemoryInfo(process, counters, ctypes.sizeof(counters))
    peak_bytes = counters[1]
else:
    import resource
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print()
print(json.dumps([load_end_time - import_end_time, run_end_time, peak_bytes]))
"""


class StartupScript(NamedTuple):
    """Python source that imports an engine, loads `path` with `options`, and runs `feed`."""

    import_statement: str
    load_statement: str
    run_statement: str


ULNA_SCRIPT: Final = StartupScript(
    "import ulna", "model = ulna.load(path, **options)", "model.run(feed)"
)


@dataclass(frozen=True)
class StartupResult:
    load_seconds: float
    first_inference_seconds: float = field(metadata={"json_key": "first_answer_seconds"})
    """Includes the interpreter's startup and the imports."""
    peak_memory_bytes: int


def measure_startup(
    path: Path,
    feed: Feed,
    load_options: Mapping[str, object],
    cache_directory: Path,
    script: StartupScript = ULNA_SCRIPT,
) -> StartupResult:
    """Run `script` in a new process, which caches compiled models in `cache_directory`."""
    with tempfile.TemporaryDirectory() as directory:
        input_paths = {name: f"{directory}/{index}.npy" for index, name in enumerate(feed)}
        for name, input_path in input_paths.items():
            arrays.write_arrays(Path(input_path), {name: feed[name]})
        source = _SCRIPT_TEMPLATE.format_map(script._asdict())
        argument = json.dumps([str(path), load_options, input_paths])
        variables = {"ULNA_CACHE_DIR": str(cache_directory), "ORT_DISABLE_TELEMETRY": "1"}
        start_time = time.monotonic()
        process = subprocess.run(
            [sys.executable, "-P", "-c", source, argument],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise BackendError(f"a new process could not run the model: {reason}")
    load_seconds, run_end_time, peak_bytes = json.loads(process.stdout.splitlines()[-1])
    return StartupResult(load_seconds, run_end_time - start_time, peak_bytes)
