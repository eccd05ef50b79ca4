"""The plan verifier rejects each kind of corrupted plan."""

from dataclasses import replace

import pytest

from tests.plan.helpers import build_plan, make_input
from ulna.backends.cpu.compiler.plan_verifier import verify_plan
from ulna.backends.cpu.kernels.views import IterationView
from ulna.ir.verifier import VerificationError
from ulna.ops.movement import Transpose
from ulna.ops.reduction import Softmax


@pytest.fixture
def plan():
    """Two kernels in separate pipelines, with one intermediate buffer."""
    x = make_input(8, 8)
    return build_plan([x], [Softmax(1)(Transpose((1, 0))(Softmax(1)(x)))])


def assert_invalid(plan, message, **schedule_changes):
    with pytest.raises(VerificationError, match=message):
        verify_plan(plan.assignment, replace(plan.schedule, **schedule_changes))


def test_read_before_write_is_invalid(plan):
    kernels = plan.schedule.kernels[::-1]
    assert_invalid(plan, "kernel 0 reads a buffer that no earlier kernel writes", kernels=kernels)


def test_unwritten_output_is_invalid(plan):
    kernels = plan.schedule.kernels[:1]
    pipelines = plan.schedule.pipelines[:1]
    assert_invalid(plan, "no kernel writes output 0", kernels=kernels, pipelines=pipelines)


def test_write_to_an_input_is_invalid(plan):
    plan.schedule.kernels[0].outputs = (IterationView(plan.assignment.inputs[0]),)
    assert_invalid(plan, "kernel 0 writes to the read-only memory space")


def test_out_of_bounds_view_is_invalid(plan):
    kernel = plan.schedule.kernels[0]
    kernel.outputs = (IterationView(replace(kernel.output.view, offset=1)),)
    assert_invalid(plan, "kernel 0 accesses elements 1 to 64 of a buffer of 64 elements")


def test_kernel_outside_all_pipelines_is_invalid(plan):
    assert_invalid(plan, r"pipelines run kernels \[0\]", pipelines=plan.schedule.pipelines[:1])


@pytest.mark.parametrize(
    "message", [r"pipelines \[0, 1\] share a ring buffer", "kernel 1 accesses a ring buffer"]
)
def test_ring_buffer_with_a_transposed_reader_is_invalid(plan, message):
    intermediate = plan.schedule.kernels[0].output.buffer
    assert_invalid(plan, message, ring_row_strides={intermediate: 8})


def test_output_as_a_ring_buffer_is_invalid(plan):
    output = plan.assignment.outputs[0].buffer
    assert_invalid(plan, "kernel 1 uses memory space 4 as a ring", ring_row_strides={output: 8})


def test_view_with_the_wrong_shape_is_invalid(plan):
    (x,) = plan.graph.inputs
    views = {x: plan.assignment.inputs[0].slice(0, 0, 4)}
    corrupted = replace(plan, assignment=replace(plan.assignment, views=views))
    assert_invalid(corrupted, r"is assigned a view of type float32\[4, 8\]")
