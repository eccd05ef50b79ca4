"""Measure the compatibility layers' call overhead, and RapidOCR under `ulna exec`."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import ulna
from benchmarks import cases, harness
from ulna._text import format_duration, format_table
from ulna.cli import console
from ulna.compat import litert, onnxruntime
from ulna.tools.benchmark.comparison import Call
from ulna.tools.io.random_inputs import Feed, make_random_feed

PAGE_SIZES = (
    *((480, 360), (640, 480), (600, 800), (1000, 420), (827, 1169)),
    *((1280, 720), (760, 1340), (1024, 1024), (1240, 1754), (1920, 1080)),
)
_WARMUP_PAGE_SIZE = 500, 400
_WORDS = (
    "invoice number total amount due Monday 14 March 2025 order shipped from Lisbon to Oslo "
    "weight 3.75 kg price $129.90 thank you for your payment account reference delivery address"
)
_LAUNCHERS = {"onnxruntime": [], "ulna.compat.onnxruntime": ["-m", "ulna", "exec"]}


def render_page(directory: Path, width: int, height: int) -> Path:
    """Write an image of text lines that have random lengths and font sizes."""
    page = Image.new("RGB", (width, height), "white")
    canvas = ImageDraw.Draw(page)
    generator = random.Random(width)
    top = 24
    while top < height - 70:
        font = ImageFont.load_default(generator.randint(20, 36))
        words = generator.choices(_WORDS.split(), k=generator.randint(2, 12))
        while canvas.textlength(" ".join(words), font) > width - 60:
            words.pop()
        canvas.text((30, top), " ".join(words), "black", font)
        top += 2 * font.size
    path = directory / f"{width}x{height}.png"
    page.save(path)
    return path


def run_rapidocr(page_sizes: Sequence[tuple[int, int]], threads: int) -> list[dict]:
    """Return the reports of `rapidocr_script`, run on ONNX Runtime and then on Ulna."""
    script = Path(__file__).with_name("rapidocr_script.py")
    reports = []
    with tempfile.TemporaryDirectory() as directory:
        pages = [render_page(Path(directory), *size) for size in (_WARMUP_PAGE_SIZE, *page_sizes)]
        for engine, launcher in _LAUNCHERS.items():
            command = [sys.executable, *launcher, script, str(threads), *pages]
            report = json.loads(subprocess.check_output(command))
            if report["engine"] != engine:
                raise ulna.UlnaError(f"RapidOCR ran on {report['engine']}, not on {engine}")
            reports.append(report)
    return reports


def benchmark_rapidocr(threads: int, rounds: int) -> str:
    """Verify that both engines recognize the same text, and return a table of their times."""
    baseline_times = []
    ulna_times = []
    for _ in range(rounds):
        baseline, report = run_rapidocr(PAGE_SIZES, threads)
        pages = zip(PAGE_SIZES, baseline["texts"], report["texts"], strict=True)
        for size, expected, actual in pages:
            if not expected or actual != expected:
                raise ulna.UlnaError(f"the page of size {size} reads as {actual}, not {expected}")
        baseline_times.append(baseline["seconds"])
        ulna_times.append(report["seconds"])
    baseline_seconds = statistics.median(baseline_times)
    ulna_seconds = statistics.median(ulna_times)
    line_count = sum(map(len, baseline["texts"]))
    header = f"{len(PAGE_SIZES)} pages, {line_count} lines", ">ONNX Runtime", ">Ulna", ">ratio"
    durations = map(format_duration, (baseline_seconds, ulna_seconds))
    return format_table(
        header, [("RapidOCR", *durations, f"{baseline_seconds / ulna_seconds:.2f}")]
    )


def benchmark_call_overhead(model_directory: Path) -> str:
    """Return a table of the overhead, on models that are small enough to expose it."""
    factories = {
        "mnist.onnx": _make_session_call,
        "mlperf_ad01_int8.tflite": _make_interpreter_call,
    }
    rows = []
    for name, make_call in factories.items():
        model = ulna.load(model_directory / name, threads=1)
        feed = make_random_feed(model)
        calls = partial(model.run, feed), make_call(model_directory / name, feed)
        rounds = [[timeit.timeit(call, number=200) / 200 for call in calls] for _ in range(100)]
        direct, indirect = map(min, zip(*rounds, strict=True))
        rows.append((name, *map(format_duration, (direct, indirect, indirect - direct))))
    return format_table(("one call", ">model.run", ">compatibility layer", ">overhead"), rows)


def _make_session_call(path: Path, feed: Feed) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run([output.name for output in session.get_outputs()], feed)


def _make_interpreter_call(path: Path, feed: Feed) -> Call:
    (array,) = feed.values()
    interpreter = litert.Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]

    def run_inference() -> object:
        interpreter.set_tensor(input_index, array)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return run_inference


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=harness.parse_count, default=1)
    parser.add_argument("--rounds", type=harness.parse_count, default=3)
    options = parser.parse_args(arguments)
    print(benchmark_call_overhead(cases.DATA_DIRECTORY / "models"), end="\n\n", flush=True)
    print(benchmark_rapidocr(options.threads, options.rounds))


if __name__ == "__main__":
    with console.report_diagnostics():
        main()
