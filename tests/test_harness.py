"""The test harness and the oracles detect injected faults."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests import data, harness
from tests.fuzz import mutants
from tests.onnx.make import make_random_array, make_single_node_model
from ulna.backends.cpu.compiler import driver
from ulna.errors import BackendError
from ulna.ops.reduction import Softmax


def test_dependent_kernels_in_reverse_order_fail():
    compile_plan = driver.CpuPlan.compile

    def compile_reversed(plan):
        program = compile_plan(plan)
        assert len(program.pipelines) > 1
        return replace(program, pipelines=program.pipelines[::-1])

    def build_graph(x):
        return Softmax(0)(Softmax(1)(x))

    harness.compare_with_reference(build_graph, [make_random_array(9, 9)], tolerance=1e-6)
    with (
        mock.patch.object(driver.CpuPlan, "compile", compile_reversed),
        pytest.raises(AssertionError, match="nan location mismatch"),
    ):
        harness.compare_with_reference(build_graph, [make_random_array(9, 9)], tolerance=1e-6)


def test_error_from_one_backend_is_a_difference():
    model = make_single_node_model("Softsign", make_random_array(3, 11))
    with mock.patch.object(driver.CpuPlan, "compile", side_effect=BackendError("injected")):
        assert mutants.classify_outcome(model.content) == "differs"


@pytest.mark.parametrize("top_probability", [1e-3, 0.9])
def test_float_bound_detects_a_small_probability_that_is_off_by_one_percent(top_probability):
    expected = np.float32([top_probability, *[(1 - top_probability) / 999] * 999])
    actual = expected.copy()
    actual[1] *= 1.01
    with pytest.raises(AssertionError):
        data.assert_close(actual, expected)
