"""Time the shared models under two source trees, in alternating rounds.

A baseline tree is a checkout of another commit: `git worktree add ../baseline COMMIT`. Each tree
runs in its own process. A ratio is the candidate's time over the baseline's, so above 1 is slower.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import ulna
from benchmarks import cases
from ulna._text import format_duration, format_table

# Runs under either tree, so it uses only the public API. It prints the time of `ulna.load` with
# the first inference, and then the median inference time for each duration that it reads.
WORKER = """
import itertools, json, statistics, sys, time
import numpy as np
import ulna

path, threads, feed_paths = json.loads(sys.argv[1])
feeds = [dict(np.load(feed_path)) for feed_path in feed_paths]
start = time.perf_counter()
model = ulna.load(path, threads=threads)
model.run(feeds[0])
print(time.perf_counter() - start, flush=True)
feeds = itertools.cycle(feeds)
for line in sys.stdin:
    durations = []
    deadline = time.perf_counter() + float(line)
    while len(durations) < 3 or time.perf_counter() < deadline:
        feed = next(feeds)
        start = time.perf_counter()
        model.run(feed)
        durations.append(time.perf_counter() - start)
    print(statistics.median(durations), flush=True)
"""
SPIN_DOWN_SECONDS = 0.1
"""A pause between rounds, after which the other process's worker threads have stopped spinning."""

type Timings = dict[str, tuple[list[float], list[float]]]
"""For each metric, the seconds of the baseline and of the candidate in each round."""


class Worker:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.load_seconds = self.read_seconds()

    def read_seconds(self) -> float:
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"error: a worker exited with status {self.process.wait()}")
        return float(line)

    def measure_inference(self, duration_seconds: float) -> float:
        print(duration_seconds, file=self.process.stdin, flush=True)
        return self.read_seconds()


@contextlib.contextmanager
def start_worker(tree: Path, job: str, cache_directory: Path) -> Iterator[Worker]:
    variables = {"PYTHONPATH": str(tree / "src"), "ULNA_CACHE_DIR": str(cache_directory)}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", WORKER, job],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Worker(process)


def write_job(case: cases.Case, thread_count: int, directory: Path) -> str:
    """Save the inputs of `case` in `directory`, and return the worker's argument."""
    feed_paths = []
    for index, feed in enumerate(case.make_feeds(ulna.load(case.path, backend="reference"))):
        feed_paths.append(str(directory / f"feed{index}.npz"))
        np.savez(feed_paths[-1], **feed)
    return json.dumps([str(case.path), thread_count, feed_paths])


def measure_case(case: cases.Case, options: argparse.Namespace, directory: Path) -> Timings:
    job = write_job(case, options.threads, directory)
    trees = options.baseline, options.candidate
    timings: Timings = {"run": ([], [])}
    for round_index in range(options.load_rounds):
        for metric in "cold load", "warm load":
            for side, tree in enumerate(trees):
                with start_worker(tree, job, directory / f"cache{round_index}-{side}") as worker:
                    timings.setdefault(metric, ([], []))[side].append(worker.load_seconds)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker(tree, job, directory / f"cache0-{side}"))
            for side, tree in enumerate(trees)
        ]
        for round_index in range(options.rounds):
            for side in (0, 1) if round_index % 2 else (1, 0):
                timings["run"][side].append(workers[side].measure_inference(options.duration))
                time.sleep(SPIN_DOWN_SECONDS if options.threads > 1 else 0)
    return timings


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the root of the baseline's source tree")
    parser.add_argument("--candidate", type=Path, default=Path(__file__).parents[1])
    parser.add_argument(
        "--models", type=Path, default=cases.DATA_DIRECTORY / "models", metavar="DIRECTORY"
    )
    parser.add_argument("--only", nargs="+", default=["float"], help="classes, or name prefixes")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--duration", type=float, default=0.05, help="seconds in one round")
    parser.add_argument("--load-rounds", type=int, default=0, help="of cold and warm loads")
    options = parser.parse_args(arguments)
    for tree in options.baseline, options.candidate:
        if not (tree / "src" / "ulna").is_dir():
            parser.error(f"{tree} has no directory src/ulna")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    selected_cases = [
        case
        for case in cases.list_cases(options.models)
        if case.group in options.only or case.path.name.startswith(tuple(options.only))
    ]
    if not selected_cases:
        sys.exit(f"error: no model in {options.models} matches --only {' '.join(options.only)}")
    rows = []
    ratios: dict[str, list[float]] = {}
    for case in selected_cases:
        with tempfile.TemporaryDirectory() as directory:
            timings = measure_case(case, options, Path(directory))
        for metric, (baseline, candidate) in timings.items():
            ratio = statistics.median(np.divide(candidate, baseline))
            ratios.setdefault(metric, []).append(ratio)
            times = [format_duration(statistics.median(side)) for side in (baseline, candidate)]
            rows.append((case.name, metric, *times, f"{ratio:.3f}"))
            print(f"{case.name}, {metric}: {ratio:.3f}", file=sys.stderr)
    for metric, values in ratios.items():
        rows.append(("geometric mean", metric, "", "", f"{statistics.geometric_mean(values):.3f}"))
    print(format_table(("model", "metric", ">baseline", ">candidate", ">ratio"), rows))


if __name__ == "__main__":
    main()
