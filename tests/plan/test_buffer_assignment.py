"""Buffer assignment and layout propagation: which tensors are views, in place, or copied."""

import cProfile
import pstats
from functools import reduce

import numpy as np
import pytest

from tests.onnx import make, oracle
from tests.plan.helpers import build_plan, list_kernel_names, make_input, make_padded_conv
from ulna.backends.common.buffer_assignment import (
    ComputeStep,
    ConcatStep,
    OutputCopyStep,
    ReshapeStep,
)
from ulna.backends.cpu.compiler.layout_propagation import merge_constraints
from ulna.backends.cpu.kernels.views import LayoutConstraint, RowPadding, StorageFormat
from ulna.backends.gpu.compiler import plan as gpu_plan
from ulna.backends.gpu.target import Target as GpuTarget
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT16, FLOAT32, INT8, UINT8
from ulna.ops.activation import RELU, Sigmoid
from ulna.ops.elementwise import Add
from ulna.ops.movement import Concat, Reshape, Slice, Transpose
from ulna.ops.reduction import Softmax
from ulna.passes import optimize


def build_gpu_plan(inputs, outputs):
    target = GpuTarget(max_buffer_bytes=1 << 27, accumulator_count=8, min_invocation_count=1)
    return gpu_plan.build_plan(Graph(inputs, outputs), target, use_float16_storage=False)


on_both_backends = pytest.mark.parametrize("build", [build_plan, build_gpu_plan])


def list_step_types(plan):
    return [type(step) for step in plan.assignment.steps]


@on_both_backends
def test_transpose_and_slice_are_views(build):
    x = make_input(4, 8)
    sliced = Slice(0, 2, 4)(Transpose((1, 0))(x))
    plan = build([x], [RELU(sliced)])
    assert list_step_types(plan) == [ComputeStep]
    view = plan.assignment.get_view(sliced)
    assert view.buffer is plan.assignment.inputs[0].buffer
    assert (view.shape, view.strides, view.offset) == ((4, 4), (1, 8), 2)


@on_both_backends
def test_concat_operands_are_written_to_the_reshaped_output(build):
    x = make_input(4, 8)
    plan = build([x], [Reshape((2, 2, 16))(Concat(1)(RELU(x), Sigmoid()(x)))])
    assert list_step_types(plan) == [ComputeStep, ComputeStep]
    views = [step.outputs[0] for step in plan.assignment.steps]
    assert {view.buffer for view in views} == {plan.assignment.outputs[0].buffer}
    assert [view.offset for view in views] == [0, 8]


@on_both_backends
def test_concat_copies_inputs_and_repeated_operands(build):
    x = make_input(4, 8)
    activation = RELU(x)
    plan = build([x], [Concat(1)(activation, x, activation)])
    assert list_step_types(plan) == [ComputeStep, ConcatStep]
    copies = plan.assignment.steps[1].copies
    assert [(copy.operand, copy.start) for copy in copies] == [(x, 8), (activation, 16)]


@on_both_backends
def test_reshape_that_strides_cannot_express_is_copied(build):
    x = make_input(4, 8)
    plan = build([x], [RELU(Reshape((32,))(Transpose((1, 0))(x)))])
    assert list_step_types(plan) == [ReshapeStep, ComputeStep]


@on_both_backends
def test_output_that_is_an_input_is_copied(build):
    x = make_input(4, 8)
    assert list_step_types(build([x], [x])) == [OutputCopyStep]


def test_gpu_copies_concat_operands_that_share_a_vec4():
    x = make_input(4, 6)
    plan = build_gpu_plan([x], [Concat(1)(RELU(x), Sigmoid()(x))])
    assert list_step_types(plan) == [ComputeStep, ComputeStep, ConcatStep]


def test_producer_stores_the_row_padding_of_its_consumer():
    x = make_input(1, 9, 9, 8)
    activation = RELU(x)
    plan = build_plan([x], [make_padded_conv(activation)])
    assert plan.assignment.get_view(activation).buffer.row_padding == RowPadding(1, 1, fill=0)
    assert list_kernel_names(plan) == ["elementwise", "conv"]


def test_consumers_of_an_unpadded_input_share_one_copy():
    x = make_input(1, 9, 9, 8)
    plan = build_plan([x], [make_padded_conv(x), make_padded_conv(x)])
    assert list_kernel_names(plan) == ["copy", "conv", "conv"]


@pytest.mark.parametrize(("row_count", "expected_dtype"), [(64, FLOAT32), (65, FLOAT16)])
def test_float16_storage_applies_to_large_intermediates_only(row_count, expected_dtype):
    x = make_input(row_count, 64)
    intermediate = Softmax(1)(x)
    plan = build_plan([x], [Softmax(1)(intermediate)], use_float16_storage=True)
    assert plan.assignment.get_view(intermediate).storage_format.dtype == expected_dtype
    assert plan.assignment.outputs[0].storage_format.dtype == FLOAT32


def test_merged_constraint_has_the_first_format_and_its_widest_padding():
    signed = StorageFormat(INT8, offset=128)
    constraints = [
        LayoutConstraint(pixel_multiple=4),
        LayoutConstraint(signed, row_padding=RowPadding(1, 0, fill=0)),
        LayoutConstraint(StorageFormat(UINT8), row_padding=RowPadding(5, 5, fill=0)),
        LayoutConstraint(signed, row_padding=RowPadding(7, 7, fill=1)),
        LayoutConstraint(signed, row_padding=RowPadding(0, 2, fill=0)),
    ]
    expected = LayoutConstraint(signed, row_padding=RowPadding(1, 2, fill=0), pixel_multiple=4)
    assert merge_constraints(constraints, allow_padding=True) == expected
    assert merge_constraints(constraints, allow_padding=False) == LayoutConstraint(signed)


@pytest.mark.parametrize("producer", ["Identity", "Relu", "Softmax"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3, 8, 8, 1), 1), ((2, 3, 1, 4, 5), 3), ((2, 1, 3, 2, 2, 3), 2)]
)
def test_concat_of_differently_named_dimensions(shape, axis, producer):
    operands = {}
    for seed, name in enumerate("ab"):
        array = make.make_random_array(*shape, seed=seed)
        operands[name] = make.make_dynamic(array, f"batch_{name}", *shape[1:])
    nodes = [
        make.make_node(producer, "a", "left"),
        make.make_node(producer, "b", "right"),
        make.make_node("Concat", "left right", "y", axis=axis),
    ]
    oracle.assert_matches_onnxruntime(make.make_model(nodes, operands, ["y"]))


def build_wide_concat(operands):
    return [Softmax(1)(Concat(1)(*operands))]


def build_repeated_concat(operands):
    return build_wide_concat(operands[:1] * len(operands))


def build_nested_concat(operands):
    return [reduce(Concat(1), operands)]


def build_split_concat(operands):
    concatenated = Concat(1)(*operands)
    return [Slice(1, 16 * index, 16)(concatenated) for index in range(len(operands))]


@pytest.mark.parametrize(
    "build_outputs",
    [build_wide_concat, build_repeated_concat, build_nested_concat, build_split_concat],
)
def test_planning_a_concat_takes_a_linear_number_of_calls(build_outputs):
    def count_calls(operand_count):
        x = make_input(4, 16)
        addends = [Constant(np.full(16, index), FLOAT32) for index in range(operand_count)]
        graph = Graph([x], build_outputs([Add()(x, addend) for addend in addends]))
        with cProfile.Profile() as profile:
            optimized = optimize(graph)
            build_plan(optimized.inputs, optimized.outputs)
        return pstats.Stats(profile).total_calls

    assert count_calls(256) < 4.5 * count_calls(64)
