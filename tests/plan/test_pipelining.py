"""Pipelining, and the emission of a pipelined plan."""

import pytest

from tests.plan.helpers import build_plan, make_depthwise_conv, make_input
from ulna.backends.cpu.compiler.emission import emit_module
from ulna.backends.cpu.compiler.pipelining import MAX_KERNELS_PER_PIPELINE, build_pipelines
from ulna.backends.cpu.kernels.softmax import SoftmaxKernel
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.ops.movement import Transpose
from ulna.ops.reduction import Softmax

IMAGE_SHAPE = (1, 256, 256, 16)
"""Much larger than the L2 cache, so that pipelining pays."""


def list_kernel_ranges(schedule):
    return [(pipeline.first, pipeline.last) for pipeline in schedule.pipelines]


def test_intermediate_of_a_pipeline_is_a_ring_buffer():
    x = make_input(*IMAGE_SHAPE)
    plan = build_plan([x], [Softmax(3)(Softmax(3)(x))])
    assert list_kernel_ranges(plan.schedule) == [(0, 1)]
    intermediate = plan.schedule.kernels[0].output.buffer
    assert plan.schedule.ring_row_strides == {intermediate: 256 * 16}


def test_graph_output_is_never_a_ring_buffer():
    x = make_input(*IMAGE_SHAPE)
    intermediate = Softmax(3)(x)
    plan = build_plan([x], [intermediate, Softmax(3)(intermediate)])
    assert plan.schedule.ring_row_strides == {}


def test_consumer_that_reads_columns_starts_a_new_pipeline():
    x = make_input(*IMAGE_SHAPE)
    plan = build_plan([x], [Softmax(3)(Transpose((0, 2, 1, 3))(Softmax(3)(x)))])
    assert list_kernel_ranges(plan.schedule) == [(0, 0), (1, 1)]
    assert plan.schedule.ring_row_strides == {}


def test_pipeline_length_is_limited():
    x = make_input(*IMAGE_SHAPE)
    result = x
    for _ in range(MAX_KERNELS_PER_PIPELINE + 1):
        result = Softmax(3)(result)
    assert len(build_plan([x], [result]).schedule.pipelines) == 2


def test_pipelining_leaves_the_buffers_unchanged():
    x = make_input(*IMAGE_SHAPE)
    plan = build_plan([x], [make_depthwise_conv(Softmax(3)(x))])
    assert {buffer.space for buffer in plan.schedule.ring_row_strides} == {MemorySpace.ARENA}
    assert build_pipelines(plan.schedule.kernels, plan.target, max_threads=1) == plan.schedule


def test_emission_is_repeatable_and_leaves_the_plan_unchanged():
    x = make_input(*IMAGE_SHAPE)
    plan = build_plan([x], [make_depthwise_conv(Softmax(3)(x))])
    text = str(plan)
    first = emit_module(plan.graph, plan.schedule, plan.target)
    second = emit_module(plan.graph, plan.schedule, plan.target)
    assert first.calls == second.calls
    assert str(plan) == text


def test_kernel_cannot_insert_a_copy_during_emission(monkeypatch):
    def emit_with_copy(kernel, builder):
        kernel.allocator.copy_view(kernel.output.view)

    monkeypatch.setattr(SoftmaxKernel, "emit", emit_with_copy)
    x = make_input(4, 8)
    plan = build_plan([x], [Softmax(1)(x)])
    with pytest.raises(RuntimeError, match="in its constructor"):
        plan.compile()
