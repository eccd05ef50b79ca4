"""Tests the cache blocking of the GEMM kernel, and the size hints that it is selected from."""

import dataclasses
from unittest import mock

import pytest

from tests.harness import (
    HOST_TARGET,
    TARGETS,
    compare_with_reference,
    force_threading,
    make_integer_sampler,
)
from ulna.backends.cpu.kernels.gemm.weights.unpacked import CopiedPanels
from ulna.compiler.size_hints import calibrate_size_hints
from ulna.ir.dims import get_size_hint, make_symbol, minimum
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Input
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.linear import Conv, Dense, MatMul
from ulna.ops.window import Window

SMALL_CACHE_TARGET = dataclasses.replace(HOST_TARGET, l2_bytes=4096)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("length", [133, 397])
@pytest.mark.parametrize(("window_size", "stride", "groups"), [(1, 1, 1), (2, 2, 1), (3, 1, 2)])
def test_long_signal_is_computed_in_column_blocks(window_size, stride, groups, length, is_dynamic):
    draw_array = make_integer_sampler()
    weights = Constant(draw_array(140, window_size, 12 // groups))
    bias = Constant(draw_array(140))
    op = Conv(Window.create([window_size], [stride], pads=[(window_size // 2, 0)]), groups)
    dynamic_axes = [(0, 1) if is_dynamic else ()]

    with force_threading():
        compare_with_reference(
            lambda x: op(x, weights, bias),
            [draw_array(3, length, 12)],
            SMALL_CACHE_TARGET,
            threads=2,
            dynamic_axes=dynamic_axes,
        )


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_tall_matmul_is_computed_in_column_blocks(is_dynamic):
    draw_array = make_integer_sampler()
    inputs = [draw_array(2, 269, 20), draw_array(2, 20, 140)]

    compare_with_reference(MatMul(), inputs, SMALL_CACHE_TARGET, 1, [(1,) if is_dynamic else ()])


@pytest.mark.parametrize("target_name", ["avx2", "avx512", "cortex-a76"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_large_runtime_operand_is_copied_by_panels(target_name, is_dynamic):
    draw_array = make_integer_sampler()
    inputs = [draw_array(2, 100, 151), draw_array(2, 151, 277)]
    dynamic_axes = [(2,), (1,)] if is_dynamic else []

    with mock.patch.object(
        CopiedPanels, "get_panel", autospec=True, side_effect=CopiedPanels.get_panel
    ) as get_panel:
        compare_with_reference(MatMul(), inputs, TARGETS[target_name], 2, dynamic_axes)

    assert get_panel.called


def test_dense_layer_after_a_large_stride_gets_a_full_tile():
    draw_array = make_integer_sampler()
    conv_parameters = Constant(draw_array(64, 320, 1)), Constant(draw_array(64))
    dense_parameters = Constant(draw_array(512, 64)), Constant(draw_array(512))

    def build_graph(x):
        frames = Conv(Window.create([320], [320]))(x, *conv_parameters)
        return Dense()(frames, *dense_parameters)

    steps = compare_with_reference(
        build_graph, [draw_array(1, 3200, 1)], TARGETS["avx2"], dynamic_axes=[(1,)]
    )

    assert int(steps[-1].tile.split("x")[0]) >= 4


@pytest.mark.parametrize(
    ("derive_dim", "expected_hint"),
    [
        (lambda length: length // 8, 256),
        (lambda length: length // 320, 16384),
        (lambda length: minimum(length, 5), 256),
    ],
)
def test_size_hint_is_raised_until_derived_dims_are_not_tiny(derive_dim, expected_hint):
    batch = make_symbol("batch", 1)
    length = make_symbol("length", 256)
    x = Input("x", TensorType((batch, derive_dim(length), 4), FLOAT32))
    draw_array = make_integer_sampler()

    calibrate_size_hints(
        Graph([x], [Dense()(x, Constant(draw_array(4, 4)), Constant(draw_array(4)))])
    )

    assert (get_size_hint(batch), get_size_hint(length)) == (1, expected_hint)
