"""Every kind of tuning candidate computes the reference's result."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from tests.gpu.harness import LARGE_GPU, compare_with_reference
from tests.harness import make_integer_sampler
from ulna.backends.gpu.kernels.context import KernelContext
from ulna.backends.gpu.kernels.gemm_config import GemmConfig, Microkernel
from ulna.backends.gpu.kernels.reduction import ReductionConfig
from ulna.ir.nodes import Constant
from ulna.ops.linear import Conv, Dense, MatMul
from ulna.ops.reduction import Reduce, Softmax
from ulna.ops.window import Window

draw_array = make_integer_sampler()
PADDED_3X3 = Window.create((3, 3), pads=[(1, 1), (1, 1)])
SHARED_CONFIGS = [
    GemmConfig(2, 1, 8, 1, Microkernel.SHARED),
    GemmConfig(8, 2, 8, 1, Microkernel.SHARED),
]


def force_parameters(parameters):
    def select_parameter(_, name, default, list_candidates):
        return parameters.get(name, default)

    return mock.patch.object(KernelContext, "select_parameter", select_parameter)


def make_layer_builder(op, *weight_shape, draw_weights=draw_array):
    weights = Constant(draw_weights(*weight_shape))
    bias = Constant(draw_weights(weight_shape[0]))
    return lambda x: op(x, weights, bias)


@pytest.mark.parametrize("config", SHARED_CONFIGS, ids=str)
@pytest.mark.parametrize(("depth", "column_count"), [(3, 5), (32, 64), (37, 70)])
def test_shared_gemm_matches_at_tile_edges(config, depth, column_count):
    feeds = [[draw_array(row_count, depth)] for row_count in (2, 15, 16, 17, 64, 65)]
    build = make_layer_builder(Dense(), column_count, depth)
    with force_parameters({"gemm": config}):
        (step,) = compare_with_reference(build, *feeds, dynamic_axes=[(0,)])
    assert step.tile.endswith("shared")


def test_shared_gemm_supports_matmul_grouped_convolution_and_winograd():
    config = SHARED_CONFIGS[0]
    parameters = {"gemm": config, "winograd tile size": 2, "winograd 2x2 gemm": config}
    feeds = [[draw_array(2, size, size)] for size in (2, 5, 33)]
    rng = np.random.default_rng(0)
    winograd = make_layer_builder(
        Conv(PADDED_3X3), 9, 3, 3, 40, draw_weights=lambda *shape: rng.random(shape, np.float32) + 1
    )
    with force_parameters(parameters):
        for arrays in feeds:
            compare_with_reference(lambda x: MatMul()(x, x), arrays)
        grouped = make_layer_builder(Conv(PADDED_3X3, groups=2), 8, 3, 3, 5)
        compare_with_reference(grouped, [draw_array(2, 5, 3, 10)])
        *_, step = compare_with_reference(winograd, [draw_array(1, 5, 7, 40)], tolerance=1e-5)
    assert (step.kernel, step.tile) == ("winograd 2x2", "2x4 shared")


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, -128), (np.int8, 7), (np.uint8, 200)])
@pytest.mark.parametrize(
    "config", [GemmConfig(3, 2, 2, 4, Microkernel.I8_DOT4), SHARED_CONFIGS[0]], ids=str
)
def test_integer_candidates_are_exact(config, dtype, zero_point):
    limits = np.iinfo(dtype)
    image = make_integer_sampler(0, limits.min, limits.max, dtype)(1, 4, 5, 21)
    draw_weights = make_integer_sampler(1, -128, 127, np.int32)
    conv = make_layer_builder(
        Conv(PADDED_3X3, 1, zero_point), 10, 3, 3, 21, draw_weights=draw_weights
    )
    with force_parameters({"gemm": config}):
        *_, step = compare_with_reference(conv, [image])
    assert step.tile == str(config)


@pytest.mark.parametrize("workgroup_size", [32, 128])
def test_workgroup_sizes_and_depthwise_tiles_match_the_reference(workgroup_size):
    depthwise = make_layer_builder(Conv(PADDED_3X3, groups=20), 20, 3, 3, 1)
    dense = make_layer_builder(Dense(), 9, 20)
    parameters = {"workgroup size": workgroup_size, "tile": (2, 2), "gemm": GemmConfig(2, 1, 3, 2)}
    with force_parameters(parameters):
        compare_with_reference(lambda x: dense(depthwise(x)), [draw_array(2, 5, 7, 20)])


@pytest.mark.parametrize("use_subgroups", [False, True])
@pytest.mark.parametrize("split_k", [32, 128])
def test_reduction_candidates_match_the_reference(adapter, split_k, use_subgroups):
    if use_subgroups and not adapter.target.has_subgroups:
        pytest.skip("the adapter has no subgroup operations")
    target = dataclasses.replace(LARGE_GPU, has_subgroups=use_subgroups)
    ops = [Reduce("sum", (0,)), Reduce("min", (1,)), Softmax(1)]
    with force_parameters({"reduction": ReductionConfig(split_k, use_subgroups)}):
        compare_with_reference(
            lambda x: [op(x) for op in ops], [draw_array(5, 601)], target=target, tolerance=1e-6
        )
