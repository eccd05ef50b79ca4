"""The reshapes around 1-D convolutions, dense layers and embeddings cost no step."""

import numpy as np
import pytest

from tests import harness
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add, Mul
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, Dense
from ulna.ops.movement import Broadcast
from ulna.ops.window import Window

draw_array = harness.make_integer_sampler(0, -2, 2)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("threads", "dynamic_axes"), [(1, ()), (3, (0, 1))])
def test_residual_blocks_of_signals_have_no_copy_or_separate_addition(batch, threads, dynamic_axes):
    weights = [Constant(draw_array(8, size, 8)) for size in (3, 5, 3)]

    def build_graph(x):
        x = RELU(x)
        for block_weights in weights:
            size = block_weights.shape[1]
            window = Window.create((size,), pads=[(size - 2, 1)])
            x = Add()(Conv(window)(x, block_weights, build.make_zeros(x, 8)), x)
        return x

    target = harness.make_pipelining_target(harness.HOST_TARGET)
    with harness.force_threading():
        steps = harness.compare_with_reference(
            build_graph, [draw_array(batch, 21, 8)], target, threads, (dynamic_axes,)
        )
    assert [step.kernel for step in steps] == ["elementwise", "conv", "conv", "conv"]


@pytest.mark.parametrize(
    ("operand_shape", "expected_step_count"),
    [((3, 5, 8), 1), ((8,), 1), ((1, 1, 1), 1), ((5, 8), 2), ((3, 1, 8), 2), ((5, 1), 2)],
)
def test_operand_of_a_reshaped_dense_layer(operand_shape, expected_step_count):
    weights = Constant(draw_array(8, 4))

    def build_graph(x, operand):
        product = Dense()(x, weights, build.make_zeros(x, 8))
        return RELU(Mul()(operand, build.reshape(product, 3, 5, 8)))

    arrays = [draw_array(15, 4), draw_array(*operand_shape)]
    assert len(harness.compare_with_reference(build_graph, arrays)) == expected_step_count


def test_sum_of_embeddings_is_the_epilogue_of_a_gather():
    table = Constant(draw_array(9, 8))

    def build_graph(indices, positions):
        return Add()(Gather(0)(table, indices), positions)

    arrays = [np.arange(6).reshape(1, 6), draw_array(6, 8)]
    assert len(harness.compare_with_reference(build_graph, arrays)) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_broadcast_indices_are_gathered_once(axis):
    def build_graph(x, indices):
        return RELU(Gather(axis)(x, Broadcast((4, 6))(indices)))

    steps = harness.compare_with_reference(build_graph, [draw_array(7, 8), np.arange(-3, 3)])
    assert [step.outputs[0].size for step in steps if step.kernel == "gather"] == [6 * (8 - axis)]
