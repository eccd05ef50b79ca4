"""`python -m tests.gpu.test_random_graphs FIRST_SEED COUNT` tests further seeds."""

import sys

import pytest

from tests import harness
from tests.gpu.harness import LARGE_GPU, SMALL_GPU, get_steps, make_engine, run_poisoned
from tests.graphs import RandomGraph


def check_random_graph(seed):
    is_quantized = seed % 2 == 1
    source, cases = harness.make_random_cases(RandomGraph(seed, is_quantized))
    engine = make_engine(source, SMALL_GPU if seed % 4 < 2 else LARGE_GPU)
    for image, expected in cases:
        harness.assert_same(run_poisoned(engine, [image]), expected, 0 if is_quantized else 5e-5)
    reasons = {step.reason for step in get_steps(engine, source.arrays) if step.backend != "gpu"}
    assert reasons <= {"gpu: shaders have no int64 accumulators"}


@pytest.mark.parametrize("seed", range(12))
def test_gpu_matches_the_reference(seed):
    check_random_graph(seed)


def main():
    first_seed, count = map(int, sys.argv[1:])
    for seed in range(first_seed, first_seed + count):
        print(seed, end="\r", flush=True)
        check_random_graph(seed)
    print(f"{count} graphs match the reference")


if __name__ == "__main__":
    main()
