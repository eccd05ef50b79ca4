"""Runs the fuzzers for any number of seeds. The test suite runs each for a few seeds only.

onnx    generated ONNX files, against ONNX Runtime
graphs  generated convolutional graphs, on each target and thread count
small   mutants of small models, on cpu against reference
real    mutants of trained models
leaks   resident memory over many inferences and loads
"""

import argparse
import os
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import ulna
from tests.cpu import test_random_graphs
from tests.fuzz import leaks, mutants, onnx_graphs, runner


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["onnx", "graphs", "small", "real", "leaks"])
    parser.add_argument("count", type=int, help="the number of seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--corpus", type=Path, nargs="+", help="models to mutate instead")
    parser.add_argument("--keep", type=Path, help="a directory for the models that fail")
    parser.add_argument(
        "--backends", nargs="+", default=["cpu", "reference"], help="the backends that onnx checks"
    )
    return parser.parse_args()


def print_leaks(inference_count):
    print("MiB during inferences:", np.round(leaks.sample_during_inferences(inference_count), 1))
    load_count = max(inference_count // 1000, leaks.SAMPLE_COUNT)
    for is_cached in True, False:
        samples = leaks.sample_during_loads(load_count, is_cached=is_cached)
        print(f"MiB during loads, {is_cached=}:", np.round(samples, 1))


def load_corpus(arguments):
    if arguments.corpus:
        return [path.read_bytes() for path in arguments.corpus]
    if arguments.mode == "real":
        return mutants.read_trained_models()
    return [*mutants.make_synthetic_models() * 100, *mutants.generate_node_test_models()]


def main():
    arguments = parse_arguments()
    match arguments.mode:
        case "leaks":
            print_leaks(arguments.count)
            return 0
        case "onnx":
            generate = onnx_graphs.generate_case
            check = partial(onnx_graphs.check_case, backends=arguments.backends)
        case "graphs":
            generate = int
            check = test_random_graphs.check_random_graph
        case _:
            ulna.limits.memory = 1 << (24 if arguments.mode == "small" else 28)
            ulna.limits.loop_trips = 200
            generate = partial(mutants.generate_mutant, load_corpus(arguments))
            check = mutants.classify_outcome
    seeds = range(arguments.first, arguments.first + arguments.count)
    outcomes = runner.run_cases(generate, check, seeds)
    failures = {
        seed: outcome
        for seed, outcome in outcomes.items()
        if outcome not in runner.PASSING_OUTCOMES
    }
    if arguments.keep and arguments.mode != "graphs":
        arguments.keep.mkdir(parents=True, exist_ok=True)
        for seed, outcome in failures.items():
            if outcome != runner.GENERATOR_FAILS:
                case = generate(seed)
                content = case.content if arguments.mode == "onnx" else case
                (arguments.keep / f"{outcome}-{seed}").write_bytes(content)
    print(dict(Counter(outcomes.values())), failures)
    return 1 if failures else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["ULNA_CACHE_DIR"]:
        raise SystemExit(main())
