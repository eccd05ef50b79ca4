"""Compare sentence-transformers with `backend="onnx"` on ONNX Runtime and under `ulna exec`.

The interpreter needs `sentence-transformers` and `optimum-onnx[onnxruntime]`. This file imports
nothing from Ulna or from `benchmarks`, because it is also the program that both engines run.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time

import numpy as np

_LAUNCHERS = {"onnxruntime": [], "ulna.compat.onnxruntime": ["-m", "ulna", "exec"]}
_WORDS = "the a quick model runs every layer of this network on small devices without delay"
_SENTENCE_COUNT = 64
_BATCH_SIZES = 1, 32
_MAX_ABSOLUTE_ERROR = 1e-5


def measure_encoding(model_name: str, threads: int, rounds: int) -> dict:
    """Return the engine's name, the embeddings, and the median seconds for each batch size."""
    import onnxruntime
    from sentence_transformers import SentenceTransformer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model_options = {
        "file_name": "onnx/model.onnx",
        "provider": "CPUExecutionProvider",
        "session_options": options,
    }
    model = SentenceTransformer(model_name, backend="onnx", model_kwargs=model_options)
    generator = random.Random(0)
    sentences = [
        " ".join(generator.choices(_WORDS.split(), k=generator.randint(4, 40)))
        for _ in range(_SENTENCE_COUNT)
    ]
    report = {"engine": onnxruntime.__name__, "embeddings": [], "seconds": []}
    for batch_size in _BATCH_SIZES:
        report["embeddings"].append(model.encode(sentences, batch_size=batch_size).tolist())
        durations = []
        for _ in range(rounds):
            start = time.perf_counter()
            model.encode(sentences, batch_size=batch_size)
            durations.append(time.perf_counter() - start)
        report["seconds"].append(statistics.median(durations))
    return report


def compare_engines() -> None:
    """Run this file on each engine, verify that the embeddings agree, and print the times."""
    reports = []
    for engine, launcher in _LAUNCHERS.items():
        command = [sys.executable, *launcher, __file__, "--measure", *sys.argv[1:]]
        reports.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
        if reports[-1]["engine"] != engine:
            sys.exit(f"the model ran on {reports[-1]['engine']}, not on {engine}")
    baseline, report = reports
    error = np.abs(np.subtract(report["embeddings"], baseline["embeddings"])).max()
    if not error <= _MAX_ABSOLUTE_ERROR:
        sys.exit(f"the embeddings differ by {error:.1e}, which exceeds {_MAX_ABSOLUTE_ERROR}")
    print(f"{_SENTENCE_COUNT} sentences; the embeddings differ by at most {error:.1e}")
    rows = zip(_BATCH_SIZES, baseline["seconds"], report["seconds"], strict=True)
    for batch_size, baseline_seconds, ulna_seconds in rows:
        print(
            f"batch size {batch_size}: ONNX Runtime {baseline_seconds:.3f} s,"
            f" Ulna {ulna_seconds:.3f} s, ratio {baseline_seconds / ulna_seconds:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", action="store_true", help="time the current engine only")
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure_encoding(options.model, options.threads, options.rounds)))
    else:
        compare_engines()


if __name__ == "__main__":
    main()
