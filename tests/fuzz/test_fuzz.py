"""Short seeded runs of `python -m tests.fuzz`, and regression tests for its findings."""

import os
import signal

import numpy as np
import pytest

from tests import data
from tests.fuzz import mutants, onnx_graphs, runner
from tests.fuzz.onnx_graphs import bounds
from tests.fuzz.onnx_graphs.builder import GraphBuilder
from tests.onnx.make import make_constant, make_random_array, make_single_node_model
from tests.runtime import sample
from tests.tflite import make as tflite

IMAGE = make_random_array(1, 2, 3, 3)
WEIGHTS = make_random_array(2, 2, 3, 3)
MAX_INT32 = 2**31 - 1
FUZZ_SCRIPT = "from tests.fuzz.__main__ import main; main()"
INFINITE_WEIGHTS = np.where(WEIGHTS > 1, np.inf, WEIGHTS)
REGRESSION_CASES = {
    "linear resize of strings": (
        make_single_node_model(
            "Resize",
            IMAGE.astype(str).astype(object),
            None,
            make_constant([1, 1, 2, 2], np.float32),
            mode="linear",
        ).content,
        "refused",
    ),
    "infinite weights with padding": (
        make_single_node_model(
            "Conv", IMAGE, make_constant(INFINITE_WEIGHTS), pads=[1] * 4
        ).content,
        "agrees",
    ),
    "infinite weights with a transposed stride": (
        make_single_node_model(
            "ConvTranspose", IMAGE, make_constant(INFINITE_WEIGHTS), strides=[3, 2]
        ).content,
        "agrees",
    ),
    "maximum transposed stride": (
        make_single_node_model(
            "ConvTranspose", IMAGE, make_constant(WEIGHTS), strides=[MAX_INT32, 1]
        ).content,
        "refused",
    ),
    "kernel height 2999": (
        make_single_node_model(
            "Conv",
            make_random_array(1, 1, 3000, 2),
            make_constant(make_random_array(2, 1, 2999, 1)),
        ).content,
        "agrees",
    ),
    "maximum dilation": (
        tflite.make_file(
            tflite.make_op(
                "CONV_2D",
                tflite.Input(make_random_array(1, 4, 4, 3)),
                WEIGHTS,
                make_random_array(2),
                strideW=1,
                strideH=1,
                dilationWFactor=MAX_INT32,
            )
        ),
        "agrees",
    ),
}


@pytest.mark.parametrize("name", REGRESSION_CASES)
def test_regression_case_has_the_expected_outcome(name):
    content, expected = REGRESSION_CASES[name]
    assert mutants.classify_outcome(content) == expected


def test_mutants_of_small_models():
    output = sample.run_script(FUZZ_SCRIPT, "small", 300)
    assert output.endswith("} {}"), output
    assert "'agrees'" in output


def test_generated_onnx_files_agree_with_onnx_runtime():
    output = sample.run_script(FUZZ_SCRIPT, "onnx", 100)
    assert output == "{'agrees': 100} {}"


def test_tolerance_detects_a_leak_from_an_outlier():
    """The leak is 1e-7 of the largest output, which a bound for the whole tensor would allow."""
    builder = GraphBuilder(seed=0)
    x = builder.add_input_of([np.float32([[[1e6, 0, 0, 0, 1, 1]]])] * 2)
    weights = builder.add_constant(np.ones((1, 1, 2)), np.float32)
    result = builder.add_node("Conv", [x, weights], bounds.bound_sum_of_products)
    expected, tolerances = result.values[0], result.errors[0]
    onnx_graphs.assert_within(expected * np.float32(1 + 1e-6), expected, tolerances, "rounded")
    with pytest.raises(AssertionError, match="4 of 5 elements differ"):
        onnx_graphs.assert_within(expected + np.float32(0.1), expected, tolerances, "leaked")


def check_faulty_case(outcome):
    if outcome == runner.CRASHES:
        os.kill(os.getpid(), signal.SIGKILL)
    if outcome == runner.HANGS:
        signal.pause()
    if outcome == runner.RAISES:
        raise ValueError(outcome)
    assert outcome == runner.AGREES


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_runner_reports_each_failure_and_continues():
    expected = [runner.CRASHES, runner.HANGS, runner.RAISES, runner.DIFFERS, runner.AGREES]
    outcomes = runner.run_cases(
        expected.__getitem__, check_faulty_case, range(6), timeout_seconds=1
    )
    assert list(outcomes.values()) == [*expected, runner.GENERATOR_FAILS]


def test_mutants_of_trained_models():
    corpus = map(data.get_path, ["mnist.onnx", "mlperf_kws_int8.tflite"])
    output = sample.run_script(FUZZ_SCRIPT, "real", 30, "--corpus", *corpus)
    assert output.endswith("} {}"), output
    assert "'agrees'" in output
