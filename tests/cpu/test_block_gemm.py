"""The GEMM of block-quantized weights, on every target."""

import numpy as np
import pytest

from tests.harness import (
    HOST_TARGET,
    TARGETS,
    FunctionSource,
    assert_same,
    compare_with_reference,
    make_engine,
    run_unoptimized,
)
from ulna.ops.block_quantization import BlockFormat, build_block_dense, build_block_weights
from ulna.ops.elementwise import Add


def make_layer(bits, block_size, k_size, n_size, has_zero_points, quantizes_activations):
    """Return a layer whose scales are powers of two, so that it sums integers exactly."""
    generator = np.random.default_rng(0)
    parameter_shape = n_size, -(-k_size // block_size)
    codes = generator.integers(0, 1 << bits, (n_size, k_size), np.uint8)
    codes[0] = (1 << bits) - 1
    scales = generator.choice([1, -1, 2, 0], parameter_shape)
    zero_points = generator.integers(0, 1 << bits, parameter_shape if has_zero_points else ())
    weights = build_block_weights(codes, scales, zero_points, BlockFormat(bits, block_size))
    return lambda x: build_block_dense(x, weights, quantizes_activations=quantizes_activations)


def make_activations(row_count, k_size):
    """Return integers that int8 holds exactly. The first row gives the largest possible sums."""
    x = np.random.default_rng(1).integers(-127, 128, (row_count, k_size)).astype(np.float32)
    x[:, ::8] = -127
    x[0] = 127
    return x


@pytest.mark.parametrize("quantizes_activations", [False, True])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_full_and_partial_tiles_match_reference(target, quantizes_activations):
    # Only int16 sums need a long block to overflow, and portable dot instructions compile slowly.
    block_size = 16 if target.int8_dot else 32
    layer = make_layer(4, block_size, 96, 37, False, quantizes_activations)
    compare_with_reference(layer, [make_activations(11, 96)], target, dynamic_axes=[[0]])


@pytest.mark.parametrize("quantizes_activations", [False, True])
@pytest.mark.parametrize(
    ("bits", "block_size", "k_size"), [(2, 16, 48), (4, 128, 200), (8, 32, 64), (8, 64, 70)]
)
def test_formats_with_zero_points_match_reference(bits, block_size, k_size, quantizes_activations):
    layer = make_layer(bits, block_size, k_size, 17, True, quantizes_activations)
    compare_with_reference(layer, [make_activations(5, k_size)], HOST_TARGET)


@pytest.mark.parametrize("row_count", [1, 4, 64, 131])
def test_threads_and_epilogue_match_reference(row_count):
    layer = make_layer(4, 32, 64, 64, False, True)
    arrays = [make_activations(row_count, 64)]
    compare_with_reference(lambda x: Add()(layer(x), x), arrays, HOST_TARGET, threads=3)


def test_projections_of_one_input_are_one_product():
    layers = [make_layer(4, 32, 64, n_size, True, True) for n_size in (16, 5, 5)]
    layers.append(make_layer(4, 32, 64, 5, True, quantizes_activations=False))
    arrays = [make_activations(3, 64)]

    def build(x):
        return [layer(x) for layer in layers]

    steps = compare_with_reference(build, arrays)
    assert [step.kernel for step in steps].count("block matmul") == 2
    actual = make_engine(FunctionSource(build, arrays), HOST_TARGET).run(*arrays)
    assert_same(actual, run_unoptimized(build, arrays))
