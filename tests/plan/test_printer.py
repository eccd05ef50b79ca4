"""The text of buffer assignments and plans."""

import re

from tests.plan.helpers import build_plan, make_input
from ulna.backends.common.plan_printer import format_buffer_assignment
from ulna.ops.activation import RELU
from ulna.ops.movement import Concat
from ulna.ops.reduction import Softmax


def build_example_plan():
    x = make_input(4, 8)
    return build_plan([x], [Softmax(1)(Concat(1)(RELU(Softmax(1)(x)), x))])


def test_buffer_assignment_lists_the_views_of_each_step():
    assert format_buffer_assignment(build_example_plan().assignment).splitlines() == [
        "step 0: Softmax + Clip",
        "  read  @in0 float32[4, 8]",
        "  write @0 float32[4, 8] strides=(16, 1)",
        "step 1: copy for Concat",
        "  read  @in0 float32[4, 8]",
        "  write @0 float32[4, 8] offset=8 strides=(16, 1)",
        "step 2: Softmax",
        "  read  @0 float32[4, 16]",
        "  write @out0 float32[4, 16]",
    ]


def test_plan_lists_the_kernels_and_their_storage():
    text = str(build_example_plan())
    kernel_lines = re.findall(r"kernel \d+: (.*), rows=4", text)
    assert kernel_lines == [
        "softmax = Softmax + Clip; SoftmaxKernel",
        "copy = Copy; ElementwiseKernel",
        "softmax = Softmax; SoftmaxKernel",
    ]
    assert "write @out0 float32[4, 16] (caller's buffer)" in text
