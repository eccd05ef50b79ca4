"""Compare one thread with two on two cores, while another process occupies half of one core."""

import multiprocessing
import os
import time

import ulna
from benchmarks import cases, harness
from ulna._text import format_duration, format_table
from ulna.cli import console

_BURST_SECONDS = 0.005
_ROUND_SECONDS = 0.25
_ROUND_COUNT = 8


def occupy_half_of_core(cpu: int) -> None:
    os.sched_setaffinity(0, {cpu})
    while True:
        end_time = time.process_time() + _BURST_SECONDS
        while time.process_time() < end_time:
            pass
        time.sleep(_BURST_SECONDS)


def measure_mean_latencies(case: cases.Case) -> list[float]:
    """Return the mean latency on one thread and on two, in alternating rounds."""
    models = [ulna.load(case.path, threads=thread_count) for thread_count in (1, 2)]
    feed = case.make_feeds(models[0])[0]
    total_seconds = [0.0, 0.0]
    call_counts = [0, 0]
    for _ in range(_ROUND_COUNT):
        for index, model in enumerate(models):
            model.run(feed)
            start_time = time.perf_counter()
            while (seconds := time.perf_counter() - start_time) < _ROUND_SECONDS:
                model.run(feed)
                call_counts[index] += 1
            total_seconds[index] += seconds
    return [seconds / count for seconds, count in zip(total_seconds, call_counts, strict=True)]


def main() -> None:
    parser = harness.make_single_model_parser(__doc__ or "", "mobilenetv2_100.onnx")
    case = cases.Case(parser.parse_args().model)
    cpus = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cpus)
    latencies = {"idle": measure_mean_latencies(case)}
    competitor = multiprocessing.Process(target=occupy_half_of_core, args=[cpus[-1]], daemon=True)
    competitor.start()
    latencies["half occupied"] = measure_mean_latencies(case)
    competitor.terminate()
    rows = [
        (label, format_duration(serial), format_duration(parallel), f"{serial / parallel:.2f}")
        for label, (serial, parallel) in latencies.items()
    ]
    console.print_result(format_table(("second core", ">1 thread", ">2 threads", ">speedup"), rows))


if __name__ == "__main__":
    main()
