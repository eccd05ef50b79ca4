"""Random graphs give the reference's results on every target, with and without threads."""

import pytest

from tests import harness
from tests.graphs import RandomGraph

FLOAT_TOLERANCE = 2e-5


def check_random_graph(seed):
    is_quantized = seed % 2 == 1
    tolerance = 0 if is_quantized else FLOAT_TOLERANCE
    graph = RandomGraph(seed, is_quantized)
    targets = list(harness.TARGETS.values())
    target = targets[seed // 2 % len(targets)]
    thread_count = 3 if seed % 3 == 2 else 2
    source, cases = harness.make_random_cases(graph)
    serial_engine = harness.make_engine(source, target)
    parallel_engine = harness.make_engine(
        source, harness.make_pipelining_target(target), thread_count
    )
    for image, expected in cases:
        if not is_quantized:
            harness.assert_same(expected, harness.run_unoptimized(graph, [image]), tolerance)
        serial_results = harness.run_with_guard_pages(serial_engine, [image])
        harness.assert_same(serial_results, expected, tolerance)
        with harness.force_threading():
            parallel_results = harness.run_with_guard_pages(parallel_engine, [image])
        harness.assert_same(parallel_results, serial_results)


@pytest.mark.parametrize("seed", range(128))
def test_serial_and_parallel_runs_match_reference(seed):
    check_random_graph(seed)
