"""An epilogue with a long formula is computed for several vectors of a tile at a time."""

import numpy as np
import pytest

from tests import harness
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.activation import Gelu, Silu
from ulna.ops.elementwise import Add, Function
from ulna.ops.linear import Dense


@pytest.mark.parametrize("target", harness.TARGETS.values(), ids=harness.TARGETS)
@pytest.mark.parametrize("build_activation", [Gelu(), lambda x: Silu()(Function("sin")(x))])
def test_each_vector_of_a_tile_meets_its_own_operands(target, build_activation):
    draw_array = harness.make_integer_sampler(0, -2, 2)
    filter_count = 4 * target.lane_count + 1
    weights = Constant(draw_array(filter_count, 5) / np.float32(4))

    def build_graph(x, residual):
        product = Dense()(x, weights, build.make_zeros(x, filter_count))
        return Add()(build_activation(product), residual)

    arrays = [draw_array(13, 5), draw_array(13, filter_count)]
    assert len(harness.compare_with_reference(build_graph, arrays, target, tolerance=1e-6)) == 1
