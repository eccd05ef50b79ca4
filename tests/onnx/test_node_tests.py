"""The ONNX conformance tests of single nodes. Run with `-s` for the counts."""

import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import ulna
from ulna.runtime import disk_cache

DOCUMENTATION = Path(__file__).parents[2] / "docs/onnx.md"
RANDOM = re.compile("bernoulli|training_dropout(?!_zero_ratio)")


def to_numpy(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def flatten_values(values):
    """The runner's own comparison skips the missing items of a sequence, and fails on scalars."""
    for value in map(to_numpy, values):
        if isinstance(value, list):
            yield np.array(len(value))
            yield from flatten_values(value)
        else:
            yield value


def run_case(case):
    try:
        model = ulna.load(case.model.SerializeToString(), threads=1)
        names = [spec.name for spec in model.inputs]
        runs = [
            model.run(dict(zip(names, map(to_numpy, x), strict=True))) for x, _ in case.data_sets
        ]
    except ulna.UlnaError:
        return "refused"
    for run, (_, expected) in zip(runs, case.data_sets, strict=True):
        expected_values = list(flatten_values(expected))
        actual_values = list(flatten_values(run.values()))
        try:
            Runner.assert_similar_outputs(expected_values, actual_values, case.rtol, case.atol)
        except AssertionError:
            return "wrong"
    uses_evaluator = any(step.kernel == "Borrowed" for step in model.steps)
    return "pass through onnx's evaluator" if uses_evaluator else "pass on Ulna's own ops"


def read_documented_count(prefix, suffix=" |"):
    pattern = rf"^\| {re.escape(prefix)}.*?([\d,]+){re.escape(suffix)}"
    return int(re.search(pattern, DOCUMENTATION.read_text(), re.MULTILINE)[1].replace(",", ""))


def test_conformance_results_match_the_documentation(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 0)  # Entries are encoded, but not written.
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if not RANDOM.search(case.name)]
    names = defaultdict(list)
    for case in cases:
        names[run_case(case)].append(case.name)
    print(f"\nOf {len(cases)}:", {key: len(group) for key, group in names.items()})

    assert names["wrong"] == []
    assert names["refused"] == [
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ]
    assert len(cases) == read_documented_count("Of", " tests")
    assert len(names["pass on Ulna's own ops"]) == read_documented_count("Pass on Ulna's own ops")
    assert len(names["pass through onnx's evaluator"]) == read_documented_count("Pass with a step")
