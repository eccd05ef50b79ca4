"""Compare a new process's time to first inference and peak memory with ONNX Runtime's.

For a directory, compare only the time with an empty cache, for each ONNX model.
"""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import ulna
from benchmarks import cases, harness
from ulna._text import format_bytes, format_duration, format_table
from ulna.cli import console
from ulna.tools.benchmark.startup import ULNA_SCRIPT, StartupScript, measure_startup
from ulna.tools.io.random_inputs import Feed

_BASELINE = "ONNX Runtime"
_COLD = "Ulna, empty cache"
_COMPILED = "Ulna, .ulna file"
_SCRIPTS = {
    _BASELINE: StartupScript(
        "import onnxruntime; settings = onnxruntime.SessionOptions()",
        "settings.intra_op_num_threads = options['threads']\n"
        "session = onnxruntime.InferenceSession(path, settings)",
        "session.run(None, feed)",
    ),
    _COLD: ULNA_SCRIPT,
    "Ulna, warm cache": ULNA_SCRIPT,
    _COMPILED: ULNA_SCRIPT,
}
"""In each round, they run in this order and share one cache directory."""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.make_single_model_parser(__doc__, "mobilenetv2_100.onnx")
    parser.add_argument("--rounds", type=harness.parse_count, default=7)
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of a directory's names")
    options = parser.parse_args(arguments)
    load_options = {"threads": options.threads}
    if options.model.is_dir():
        _compare_directory(options.model, options.only, load_options, options.rounds)
    else:
        _compare_model(options.model, load_options, options.rounds)


def _measure_rounds(paths: dict[str, Path], feed: Feed, load_options: dict, round_count: int):
    """Return the results of each script that `paths` has a model file for."""
    results = {name: [] for name in paths}
    for _ in range(round_count):
        with tempfile.TemporaryDirectory() as cache_directory:
            for name, path in paths.items():
                results[name].append(
                    measure_startup(path, feed, load_options, Path(cache_directory), _SCRIPTS[name])
                )
    return results


def _compare_directory(
    directory: Path, substrings: Sequence[str], load_options: dict, round_count: int
) -> None:
    cases_by_path = {case.path: case for case in reversed(cases.list_cases(directory))}
    ratios = []
    for path, case in reversed(cases_by_path.items()):
        if path.suffix != ".onnx" or not any(text in path.name for text in substrings):
            continue
        if case.feeds_path:  # This avoids compiling the model once more.
            feed = {name: stack[0] for name, stack in np.load(case.feeds_path).items()}
        else:
            feed = case.make_feeds(ulna.load(path, backend="reference"))[0]
        results = _measure_rounds({_BASELINE: path, _COLD: path}, feed, load_options, round_count)
        baseline, cold = (
            statistics.median(result.first_inference_seconds for result in results[name])
            for name in (_BASELINE, _COLD)
        )
        ratios.append(cold / baseline)
        print(f"{path.name:45} {baseline:6.2f} s {cold:6.2f} s {ratios[-1]:5.2f}x", flush=True)
    if not ratios:
        raise SystemExit(f"error: no ONNX model in {directory} matches {substrings}")
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x the time of {_BASELINE}")


def _compare_model(path: Path, load_options: dict, round_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        paths = dict.fromkeys(_SCRIPTS, path) | {_COMPILED: Path(directory) / "model.ulna"}
        ulna.compile_file(path, paths[_COMPILED], **load_options)
        feed = cases.Case(path).make_feeds(ulna.load(paths[_COMPILED], **load_options))[0]
        results = _measure_rounds(paths, feed, load_options, round_count)
    seconds = {name: [item.first_inference_seconds for item in results[name]] for name in paths}
    peak_bytes = {name: [item.peak_memory_bytes for item in results[name]] for name in paths}
    median_seconds = {name: statistics.median(values) for name, values in seconds.items()}
    median_bytes = {name: statistics.median(values) for name, values in peak_bytes.items()}
    rows = [
        (
            name,
            format_duration(median_seconds[name]),
            f"{median_seconds[name] / median_seconds[_BASELINE]:.2f}x",
            format_bytes(median_bytes[name]),
            f"{median_bytes[name] / median_bytes[_BASELINE]:.2f}x",
        )
        for name in _SCRIPTS
    ]
    print(format_table((path.name, ">first inference", "", ">peak memory", ""), rows))


if __name__ == "__main__":
    with console.report_diagnostics():
        main()
