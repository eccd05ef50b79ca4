"""Measure costs in a server: idle CPU use, alternating between models, and denormal inputs."""

import argparse
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

import ulna
from benchmarks import cases, harness
from ulna._text import format_table
from ulna.cli import console
from ulna.tools.benchmark.comparison import ULNA, BenchmarkConfig, Call, time_interleaved

_MODEL_SETS = {
    "small": (
        "face_detection_short_range.tflite",
        "face_landmark.tflite",
        "selfie_segmentation.tflite",
    ),
    "large": ("mobilenetv2_100.onnx", "hand_landmark_full.tflite", "selfie_segmentation.tflite"),
}
_CALLS_PER_SECOND = 10


def measure_cpu_utilization(call: Call, duration_seconds: int = 4) -> float:
    """Return the CPU time per unit of wall time, with `_CALLS_PER_SECOND` calls each second."""
    call()
    time.sleep(1)
    cpu_start_time = time.process_time()
    wall_start_time = time.perf_counter()
    for _ in range(duration_seconds * _CALLS_PER_SECOND):
        call()
        time.sleep(1 / _CALLS_PER_SECOND)
    return (time.process_time() - cpu_start_time) / (time.perf_counter() - wall_start_time)


def measure_relative_latency(call: Call, baselines: Sequence[Call]) -> float:
    """Return the latency of `call` divided by the sum of the latencies of `baselines`."""
    calls = {ULNA: [call]} | {str(index): [other] for index, other in enumerate(baselines)}
    seconds = time_interleaved(calls, 1, BenchmarkConfig()).seconds
    return seconds.pop(ULNA) / sum(seconds.values())


def run_calls(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=harness.parse_count, default=2)
    threads = parser.parse_args(arguments).threads
    calls = {}
    for case in cases.list_cases(cases.DATA_DIRECTORY / "models"):
        if any(case.name in names for names in _MODEL_SETS.values()):
            model = ulna.load(case.path, threads=threads)
            calls[case.name] = partial(model, *case.make_feeds(model)[0].values())

    image_call = calls["mobilenetv2_100.onnx"]
    denormal_call = partial(image_call.func, np.full_like(*image_call.args, 1e-40))
    utilization = measure_cpu_utilization(image_call)
    denormal_ratio = measure_relative_latency(denormal_call, [image_call])
    rows = [
        (f"MobileNetV2 at {_CALLS_PER_SECOND} inferences/s", f"{utilization:.1%} of a core"),
        ("MobileNetV2 on denormals", f"{denormal_ratio:.2f} times the latency on an image"),
    ]
    for title, names in _MODEL_SETS.items():
        set_calls = [calls[name] for name in names]
        ratio = measure_relative_latency(partial(run_calls, set_calls), set_calls)
        rows.append((f"Three {title} models, alternating", f"{ratio:.2f} times their sum"))
    print(format_table(("case", "cost"), rows))


if __name__ == "__main__":
    with console.report_diagnostics():
        main()
