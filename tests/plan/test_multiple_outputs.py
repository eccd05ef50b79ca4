"""A kernel with several outputs, through planning, pipelining and execution."""

from dataclasses import dataclass

import pytest

from tests import harness
from tests.plan.helpers import (
    build_plan,
    list_kernel_names,
    make_depthwise_conv,
    make_input,
    make_padded_conv,
)
from ulna.backends.cpu.compiler import kernel_selection
from ulna.backends.cpu.kernels.base import Kernel
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_per_pixel
from ulna.ir.nodes import Op, unpack_tuple
from ulna.ir.types import TupleType
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add, Mul
from ulna.ops.movement import Concat, Transpose

IMAGE_SHAPE = (2, 40, 33, 11)


@dataclass(frozen=True)
class SumAndDifference(Op):
    def infer(self, left, right):
        return TupleType.from_members(left, left)

    def evaluate(self, left, right):
        return left + right, left - right


class SumAndDifferenceKernel(Kernel):
    name = "sum and difference"

    def __init__(self, group, allocator):
        super().__init__(group, allocator)
        self.sources = [self.add_read(self.get_operand(index)) for index in (0, 1)]

    def emit(self, builder):
        views = [*self.sources, *self.outputs]
        channel_count = builder.load_dim(self.output.channels)
        for row, pixel_count in builder.emit_row_run_loop(views):
            row_pointers = [builder.get_row_pointer(view, row) for view in views]
            for pixel in builder.emit_for(0, pixel_count):
                for channel, count in builder.emit_blocked_loop(
                    channel_count, [builder.lane_count]
                ):
                    lane_maps = map_lanes_per_pixel(1, count, builder.lane_count)
                    pointers = [pointer.advance(pixel, channel) for pointer in row_pointers]
                    (left,) = pointers[0].load(lane_maps)
                    (right,) = pointers[1].load(lane_maps)
                    pointers[2].store(lane_maps, [left + right])
                    pointers[3].store(lane_maps, [left - right])


@pytest.fixture(autouse=True)
def _register_kernel(monkeypatch):
    registration = kernel_selection.Registration(SumAndDifferenceKernel, (SumAndDifference,))
    monkeypatch.setattr(kernel_selection, "KERNELS", [registration, *kernel_selection.KERNELS])


def build_members(x):
    return unpack_tuple(SumAndDifference()(x, RELU(x)))


def build_second_member_only(x):
    return [build_members(x)[1]]


def build_concatenated_members(x):
    return [Concat(3)(*build_members(x)[::-1])]


def build_duplicate_projections(x):
    pair = SumAndDifference()(x, RELU(x))
    return [*unpack_tuple(pair), *unpack_tuple(pair)]


def build_consumers_with_different_halos(x):
    first, second = build_members(x)
    return [Add()(make_depthwise_conv(make_depthwise_conv(second)), first)]


def build_consumers_in_different_pipelines(x):
    first, second = build_members(x)
    return [make_padded_conv(first), RELU(Transpose((0, 2, 1, 3))(second))]


@pytest.mark.parametrize(
    "build",
    [
        build_members,
        build_second_member_only,
        build_concatenated_members,
        build_duplicate_projections,
        build_consumers_with_different_halos,
        build_consumers_in_different_pipelines,
    ],
)
@pytest.mark.parametrize(("threads", "dynamic_axes"), [(1, ()), (3, (0, 1, 2))])
def test_kernel_with_two_outputs_matches_reference(build, threads, dynamic_axes):
    image = harness.make_integer_sampler()(*IMAGE_SHAPE)
    target = harness.make_pipelining_target(harness.HOST_TARGET)
    with harness.force_threading():
        harness.compare_with_reference(build, [image], target, threads, (dynamic_axes,))


@pytest.mark.parametrize("build", [build_members, build_concatenated_members])
def test_members_are_written_in_place(build):
    x = make_input(*IMAGE_SHAPE)
    assert list_kernel_names(build_plan([x], build(x))) == ["elementwise", "sum and difference"]


def test_both_outputs_become_ring_buffers():
    x = make_input(1, 256, 256, 16)
    schedule = build_plan([x], [Mul()(*build_members(x))]).schedule
    assert len(schedule.pipelines) == 1
    first, second = schedule.kernels[1].outputs
    assert {first.buffer, second.buffer} <= schedule.ring_row_strides.keys()
