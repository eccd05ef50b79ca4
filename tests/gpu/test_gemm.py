"""Dense build_layers, convolutions and matrix products."""

import numpy as np
import pytest

from tests.gpu.harness import (
    LARGE_GPU,
    SMALL_GPU,
    collect_fallback_reasons,
    compare_with_reference,
)
from tests.harness import make_integer_sampler
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add
from ulna.ops.linear import Conv, ConvTranspose, Dense, MatMul
from ulna.ops.quantization import Requantize
from ulna.ops.window import Window

PADDED_3X3 = Window.create((3, 3), pads=[(1, 1), (1, 1)])


def draw_parameters(*shape, dtype=np.float32):
    draw_array = make_integer_sampler(1, dtype=dtype)
    return Constant(draw_array(*shape)), Constant(draw_array(shape[0]))


@pytest.mark.parametrize("target", [SMALL_GPU, LARGE_GPU], ids=["small", "large"])
@pytest.mark.parametrize(("depth", "output_count"), [(1, 1), (3, 8), (70, 9), (64, 140)])
def test_dense_layer_matches_at_every_row_count(target, depth, output_count):
    feeds = [[make_integer_sampler()(1, row_count, depth)] for row_count in (*range(1, 18), 130)]
    compare_with_reference(
        lambda x: Dense()(x, *draw_parameters(output_count, depth)),
        *feeds,
        target=target,
        dynamic_axes=[(1,)],
    )


def test_a_small_layer_splits_its_sums():
    parameters = draw_parameters(10, 515)
    (step,) = compare_with_reference(
        lambda x: Dense()(x, *parameters), [make_integer_sampler()(1, 515)], target=LARGE_GPU
    )
    assert step.tile.endswith("/16")


@pytest.mark.parametrize(
    ("window", "depth", "filter_count", "group_count"),
    [
        (Window.create((3, 3), (2, 2), pads=[(0, 1), (4, 0)]), 3, 5, 1),
        (Window.create((2, 3), (1, 3), (3, 2)), 9, 12, 1),
        (Window.create((1, 1), (2, 1)), 1, 4, 1),
        (PADDED_3X3, 4, 8, 2),
        (Window.create((1, 1)), 3, 15, 3),
        (Window.create((4,), (2,), pads=[(1, 2)]), 5, 3, 1),
        (Window.create((2, 2, 2), pads=[(1, 0)] * 3), 2, 3, 1),
    ],
)
def test_convolution_matches_the_reference(window, depth, filter_count, group_count):
    image = make_integer_sampler()(2, *(7, 9, 3)[: len(window.kernel)], depth * group_count)
    parameters = draw_parameters(filter_count, *window.kernel, depth)
    compare_with_reference(lambda x: Conv(window, group_count)(x, *parameters), [image])


@pytest.mark.parametrize(
    ("size", "dynamic_axes", "kernel"), [(4, (), "2x2"), (14, [(1, 2)], "4x4")]
)
def test_winograd_fuses_a_residual(size, dynamic_axes, kernel):
    rng = np.random.default_rng(0)
    parameters = [
        Constant(rng.standard_normal(shape), np.float32) for shape in [(70, 3, 3, 70), 70]
    ]
    sizes = [(size + 1, size + 2), (1, 7), (8, 4)] if dynamic_axes else [(size + 1, size + 2)]
    feeds = [[rng.standard_normal((2, *image_size, 70), np.float32)] for image_size in sizes]

    steps = compare_with_reference(
        lambda x: RELU(Add()(Conv(PADDED_3X3)(x, *parameters), x)),
        *feeds,
        dynamic_axes=dynamic_axes,
        tolerance=2e-5,
    )

    assert [step.kernel for step in steps] == [f"winograd {kernel}"]


def test_transposed_convolution_matches_the_reference():
    window = Window.create((3, 4), (2, 3), pads=[(1, 0), (2, 1)])
    parameters = draw_parameters(6, 3, 4, 5)
    compare_with_reference(
        lambda x: ConvTranspose(window, (1, 0))(x, *parameters),
        [make_integer_sampler()(2, 4, 3, 5)],
    )


@pytest.mark.parametrize("target", [SMALL_GPU, LARGE_GPU], ids=["small", "large"])
def test_matmul_supports_dynamic_sizes_and_broadcast_batches(target):
    draw_array = make_integer_sampler()
    feeds = [[draw_array(2, 1, length, 5), draw_array(3, length, 5)] for length in (2, 3, 4, 5, 37)]

    def build_products(queries, keys):
        return MatMul()(MatMul()(queries, build.transpose(keys, 0, 2, 1)), keys)

    compare_with_reference(build_products, *feeds, target=target, dynamic_axes=[(2,), (1,)])


def test_dense_layer_accepts_runtime_weights():
    draw_array = make_integer_sampler()
    compare_with_reference(Dense(), [draw_array(6), draw_array(5, 6), draw_array(5)])


@pytest.mark.parametrize("weight", [127, -128, -255, 40000])
def test_integer_sums_do_not_saturate(weight):
    parameters = Constant(np.full((5, 3, 3, 7), weight, np.int32)), Constant(np.arange(5), np.int32)
    compare_with_reference(
        lambda x: Conv(PADDED_3X3, zero_point=3)(x, *parameters),
        [np.full((1, 3, 4, 7), 255, np.uint8)],
    )


def test_an_int64_bias_is_added_exactly():
    weights, _ = draw_parameters(5, 9, dtype=np.int16)
    bias = Constant([2**31 - 1, -(2**31), 2**33 + 129, -(2**40), 0], np.int64)
    scale = Constant([4e-8, 4e-8, 1e-8, 1e-10, 0.01], np.float32)

    def build_layer(x):
        accumulator = Dense(-7)(x, weights, bias)
        return [accumulator, Requantize(-128, 127, False)(accumulator, scale, Constant(1, np.int8))]

    compare_with_reference(build_layer, [make_integer_sampler(0, -128, 127, np.int8)(11, 9)])


def test_int64_accumulation_falls_back():
    parameters = Constant(np.full((2, 900), 127, np.int16)), Constant([0, 0], np.int64)
    actual = collect_fallback_reasons(
        lambda x: Dense()(x, *parameters), [np.full((1, 900), -32768, np.int16)]
    )
    assert actual == {"gpu: shaders have no int64 accumulators"}


def test_float16_storage_accumulates_in_float32():
    first_parameters = (
        Constant(np.full((8, 1, 1, 4), 1 / 3, np.float32)),
        Constant(np.zeros(8, np.float32)),
    )
    second_parameters = (
        Constant(np.full((4, 3, 3, 8), 64, np.float32)),
        Constant(np.zeros(4, np.float32)),
    )

    def build_layers(x):
        return Conv(PADDED_3X3)(
            Conv(Window.create((1, 1)))(x, *first_parameters), *second_parameters
        )

    image = np.full((1, 24, 24, 4), 100, np.float32)  # The results far exceed 65504.
    compare_with_reference(build_layers, [image], precision="float16", tolerance=2e-3)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        compare_with_reference(build_layers, [image], precision="float16", tolerance=1e-5)
