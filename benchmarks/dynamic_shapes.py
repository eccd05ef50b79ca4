"""Compare time, memory and cache size with ONNX Runtime, when every input has a new width."""

import math
import mmap
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ulna
from benchmarks import cases, harness
from ulna._text import format_bytes, format_duration, format_table
from ulna.cli import console
from ulna.runtime import disk_cache
from ulna.tools.benchmark import peers
from ulna.tools.compare import is_within_tolerance
from ulna.tools.io import images
from ulna.tools.io.preprocessing import SCALES

_HEIGHT = 48
_WIDTHS = range(40, 1240)
_CHECKPOINT_COUNT = 6


class Checkpoint(NamedTuple):
    shape_count: int
    seconds: float
    """The load time if `shape_count` is 0, and otherwise the cumulative inference time."""
    resident_bytes: int
    cache_bytes: int
    output: np.ndarray


def measure_engine(
    engine: str, path: Path, input_name: str, widths: Sequence[int], threads: int
) -> list[Checkpoint]:
    """Run one inference per width. Call it in a new process, to isolate the engine's memory."""
    image = cases.read_sample_images()[0].convert("RGB").resize((_WIDTHS.stop, _HEIGHT))
    interval = math.ceil(len(widths) / _CHECKPOINT_COUNT)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["ULNA_CACHE_DIR"] = cache_directory
        start_time = time.perf_counter()
        run_inference = _load_model(engine, path, input_name, threads)
        checkpoints = [_make_checkpoint(0, time.perf_counter() - start_time, np.zeros(0))]
        seconds = 0.0
        for count, width in enumerate(widths, 1):
            layout = images.ImageLayout(_HEIGHT, width, 3, is_channels_first=True, batch_shape=(1,))
            tensor = images.to_input_tensor(image.resize((width, _HEIGHT)), layout, SCALES["-1..1"])
            start_time = time.perf_counter()
            output = run_inference(tensor)
            seconds += time.perf_counter() - start_time
            if count % interval == 0 or count == len(widths):
                checkpoints.append(_make_checkpoint(count, seconds, output[..., :8, :].copy()))
        return checkpoints


def _load_model(
    engine: str, path: Path, input_name: str, threads: int
) -> Callable[[np.ndarray], np.ndarray]:
    if engine == "ulna":
        return ulna.load(path, threads=threads)
    bind_feed = peers.create_onnxruntime_runner(path, {}, threads)
    return lambda tensor: bind_feed({input_name: tensor})()[0]


def _make_checkpoint(shape_count: int, seconds: float, output: np.ndarray) -> Checkpoint:
    resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    cache_bytes = sum(entry.stat().st_size for entry in disk_cache.list_entries())
    return Checkpoint(shape_count, seconds, resident_bytes, cache_bytes, output)


def _format_row(checkpoint: Checkpoint, baseline: Checkpoint) -> tuple[object, ...]:
    if not is_within_tolerance([checkpoint.output], [baseline.output]):
        raise SystemExit(f"error: the engines' outputs differ for shape {checkpoint.shape_count}")
    return (
        checkpoint.shape_count or "load",
        format_duration(checkpoint.seconds),
        format_bytes(checkpoint.resident_bytes),
        format_bytes(checkpoint.cache_bytes),
        format_duration(baseline.seconds),
        format_bytes(baseline.resident_bytes),
        f"{baseline.seconds / checkpoint.seconds:.2f}",
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.make_single_model_parser(__doc__, "ch_PP-OCRv4_rec_infer.onnx")
    parser.add_argument("--shapes", type=harness.parse_count, default=300)
    options = parser.parse_args(arguments)
    input_name = ulna.load(options.model, backend="reference").inputs[0].name
    widths = np.random.default_rng(0).permutation(_WIDTHS)[: options.shapes].tolist()

    results = []
    for engine in "ulna", "onnxruntime":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            parameters = engine, options.model, input_name, widths, options.threads
            results.append(executor.submit(measure_engine, *parameters).result())
    header = ">shapes", ">Ulna", ">memory", ">cache", ">ONNX Runtime", ">memory", ">ratio"
    print(format_table(header, map(_format_row, *results, strict=True)))
    ulna_time, baseline_time = (
        format_duration(run[0].seconds + run[-1].seconds) for run in results
    )
    print(f"\nWith loading, from an empty cache: Ulna {ulna_time}, ONNX Runtime {baseline_time}.")


if __name__ == "__main__":
    with console.report_diagnostics():
        main()
