"""The kernels of `ScatterND` and of the cumulative ops."""

import numpy as np
import pytest

from tests import harness
from ulna.errors import InputError
from ulna.ops.activation import RELU
from ulna.ops.movement import Transpose
from ulna.ops.scatter import CumProd, CumSum, ScatterND

on_every_target = pytest.mark.parametrize("target", harness.TARGETS.values(), ids=harness.TARGETS)


def draw_scatter_operands(shape, index_depth, dtype):
    """Return operands with negative and repeated indices."""
    draw_array = harness.make_integer_sampler(0, -2, 2, dtype)
    sizes = np.array(shape[:index_depth])
    indices = np.random.default_rng(0).integers(-sizes, sizes, (2, 4, index_depth))
    return [draw_array(*shape), indices, draw_array(2, 4, *shape[index_depth:])]


@on_every_target
@pytest.mark.parametrize(("extra_channels", "dynamic_axes"), [(-1, ()), (0, ()), (1, (0,))])
def test_scatter_at_vector_edges(target, extra_channels, dynamic_axes):
    operands = draw_scatter_operands((3, target.lane_count + extra_channels), 1, np.float32)
    with harness.force_threading():
        harness.compare_with_reference(ScatterND("add"), operands, target, 2, (dynamic_axes,))


@pytest.mark.parametrize(
    ("reduction", "dtype", "shape", "index_depth"),
    [
        ("none", np.bool_, (5,), 1),
        ("none", np.int8, (2, 3, 4, 19), 2),
        ("none", np.int64, (1, 3, 2, 5), 4),
        ("mul", np.int32, (3, 2, 9), 1),
        ("max", np.float32, (4, 3), 2),
        ("min", np.int64, (2, 1, 3), 2),
    ],
)
def test_scatter_matches_reference(reduction, dtype, shape, index_depth):
    harness.compare_with_reference(
        ScatterND(reduction), draw_scatter_operands(shape, index_depth, dtype)
    )


def test_scatter_between_other_kernels_with_dynamic_slices():
    def build_graph(x, indices, updates):
        transposed = Transpose((1, 0, 2, 3))(RELU(x))
        return RELU(ScatterND("add")(transposed, indices, RELU(updates)))

    operands = draw_scatter_operands((3, 3, 2, 21), 2, np.float32)
    target = harness.make_pipelining_target(harness.HOST_TARGET)
    with harness.force_threading():
        harness.compare_with_reference(build_graph, operands, target, 3, ((3,), (), (3,)))


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_scatter_rejects_an_index_outside_its_axis(index):
    x, indices, updates = draw_scatter_operands((5, 3), 2, np.float32)
    indices[1, 2, 1] = index
    source = harness.FunctionSource(ScatterND(), [x, indices, updates])
    engine = harness.make_engine(source, harness.HOST_TARGET)
    with pytest.raises(InputError, match=f"the index {index} is outside an axis of size 3"):
        harness.run_with_guard_pages(engine, source.arrays)


@on_every_target
@pytest.mark.parametrize(("extra_channels", "dynamic_axes"), [(-1, ()), (0, ()), (1, (0, 1, 2))])
def test_cumulative_sum_along_each_axis(target, extra_channels, dynamic_axes):
    def build_graph(x):
        return [RELU(CumSum(axis)(x)) for axis in range(x.rank)]

    x = harness.make_integer_sampler()(3, 4, target.lane_count + extra_channels)
    with harness.force_threading():
        harness.compare_with_reference(build_graph, [x], target, 2, (dynamic_axes,))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
def test_exclusive_and_reverse_cumulative_ops(dtype):
    def build_graph(x):
        return [
            op_type(1, exclusive, reverse)(x)
            for op_type in (CumSum, CumProd)
            for exclusive, reverse in ((True, False), (False, True), (True, True))
        ]

    harness.compare_with_reference(
        build_graph, [harness.make_integer_sampler(dtype=dtype)(2, 5, 3)]
    )
