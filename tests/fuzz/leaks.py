"""Samples resident memory during many inferences and many loads, to detect leaks."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ulna
from tests.runtime import sample

SAMPLE_COUNT = 10
_CALLER_COUNT = 8


def measure_resident_mib():
    gc.collect()
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def sample_during_inferences(inference_count):
    """Return the resident MiB at intervals, while several threads call one model."""
    model = ulna.load(sample.make_model_bytes(), threads=2)
    images = [sample.make_image(8 + index, 16) for index in range(_CALLER_COUNT)]

    def run_inferences(image):
        for _ in range(inference_count // (SAMPLE_COUNT * _CALLER_COUNT)):
            model(image)

    samples = []
    with ThreadPoolExecutor(_CALLER_COUNT) as pool:
        for _ in range(SAMPLE_COUNT):
            list(pool.map(run_inferences, images))
            samples.append(measure_resident_mib())
    return samples


def sample_during_loads(load_count, *, is_cached):
    """Return the resident MiB at intervals. Unless `is_cached`, each load compiles a new model."""
    samples = []
    for index in range(load_count):
        content = sample.make_model_bytes(0 if is_cached else index)
        with ulna.load(content, threads=2, cache=is_cached) as model:
            model(sample.make_image(100, 100))
        if (index + 1) % (load_count // SAMPLE_COUNT) == 0:
            samples.append(measure_resident_mib())
    return samples
