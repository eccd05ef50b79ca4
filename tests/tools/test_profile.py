"""`Model.profile` describes and times each step."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulna
from tests.onnx import make
from tests.runtime import sample
from tests.tools.stateful_model import load_accumulator_model
from ulna.runtime.profiling.timing import attribute_wall_time


@pytest.mark.parametrize(("backend", "threads"), [("cpu", 1), ("cpu", 2), ("reference", 1)])
def test_each_step_is_described_and_timed(backend, threads):
    model = ulna.load(sample.make_model_bytes(), backend=backend, threads=threads)

    profile = model.profile({"x": sample.make_image(100, 60)}, runs=3)

    assert [(step.id, step.name) for step in profile.steps] == [
        (step.id, step.name) for step in model.steps
    ]
    assert {span.task for span in profile.spans} == {step.id for step in model.steps}
    conv_steps = [step for step in profile.steps if step.multiply_adds]
    assert [step.multiply_adds for step in conv_steps] == [
        100 * 60 * 32 * 27,
        98 * 58 * 32 * 9,
        98 * 58 * 32 * 16,
    ]
    assert conv_steps[-1].bytes == 4 * (98 * 58 * (32 + 16) + 32 * 16 + 16)
    assert all((step.share_of_peak is None) == (backend == "reference") for step in conv_steps)
    assert math.isclose(sum(step.share for step in profile.steps), 1)
    assert sum(step.seconds for step in profile.steps) <= profile.timed_latency
    assert json.loads(json.dumps(profile.to_dict()))["runs"] == 3
    assert profile.load_seconds
    assert len(profile.table(top=2).partition("\n\n")[0].splitlines()) == 3


def test_data_dependent_dims_are_resolved():
    nodes = [
        make.make_node("Compress", "x keep", "rows", axis=0),
        make.make_node("MatMul", "rows w", "y"),
    ]
    feed = {"x": make.make_random_array(4, 8), "keep": np.array([True, False, True, True])}
    operands = feed | {"w": make.make_constant(make.make_random_array(8, 5))}
    model = ulna.load(make.make_model(nodes, operands, ["y"]).content)

    profile = model.profile(feed, runs=1)

    last = profile.steps[-1]
    assert (last.outputs, last.multiply_adds) == (("float32[3, 5]",), 3 * 8 * 5)
    assert "<canvas" in profile.html()


def test_trace_has_one_named_track_per_thread_without_overlaps():
    profile = ulna.load(sample.make_model_bytes(), threads=2).profile(
        {"x": sample.make_image(200, 200)}, runs=2
    )

    events = json.loads(profile.trace())["traceEvents"]

    thread_names = {
        event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"
    }
    assert sorted(thread_names.values()) == sorted(
        {f"thread {span.thread}" for span in profile.spans}
    )
    slices = sorted(
        (event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"
    )
    assert len(slices) == len(profile.spans)
    for (thread_id, start, duration), (next_thread_id, next_start, _) in itertools.pairwise(slices):
        assert thread_id != next_thread_id or start + duration <= next_start


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20), st.integers(0, 9)), max_size=9))
def test_wall_time_is_split_among_concurrent_spans(spans):
    expected = np.zeros(3)
    for tick in range(30):
        active_steps = [step for step, start, duration in spans if start <= tick < start + duration]
        for step in active_steps:
            expected[step] += 1 / len(active_steps)

    rows = np.array([(step, 0, start, start + duration) for step, start, duration in spans], float)

    np.testing.assert_allclose(attribute_wall_time(rows.reshape(-1, 4), 3), expected)


def test_profiling_preserves_variables():
    model = load_accumulator_model()
    one = np.ones(1, np.float32)
    model(one)
    model.profile({"x": one}, runs=2)
    assert model(one) == -2


def test_invalid_arguments_are_rejected():
    model = ulna.load(sample.make_model_bytes())
    for feed, runs in ({}, 1), ({"x": sample.make_image()}, 0):
        with pytest.raises(ulna.InputError):
            model.profile(feed, runs)
