"""Pooling, reductions, softmax, resize, gathers and data movement."""

import dataclasses

import numpy as np
import pytest

from tests import harness
from tests.gpu.harness import (
    LARGE_GPU,
    SMALL_GPU,
    compare_with_reference,
    get_steps,
    make_engine,
    run_poisoned,
)
from tests.harness import make_integer_sampler
from ulna import InputError
from ulna.ir.nodes import Constant
from ulna.ir.types import INT8, Quantization
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Neg
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concat, Pad, Slice
from ulna.ops.pooling import AveragePool, MaxPool
from ulna.ops.quantization import dequantize, quantize
from ulna.ops.reduction import ArgExtreme, Reduce, Softmax
from ulna.ops.resize import Resize
from ulna.ops.window import Window

WINDOW = Window.create((3, 2), (2, 1), pads=[(1, 2), (0, 1)])
draw_int8 = make_integer_sampler(0, -128, 127, np.int8)


def test_pooling_excludes_padding():
    image = make_integer_sampler(0, -9, -1)(2, 6, 5, 7)
    compare_with_reference(
        lambda x: [MaxPool(WINDOW)(x), AveragePool(WINDOW)(x)], [image], tolerance=1e-6
    )


@pytest.mark.parametrize("dynamic_axes", [(), (1, 2)], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "window",
    [
        Window.create((2560, 2560), (2560, 2560), pads=[(0, 2559)] * 2),
        Window.create((900, 9), (450, 1), (1, 2), pads=[(899, 899), (14, 15)]),
    ],
    ids=["huge", "dilated"],
)
def test_pooling_visits_only_the_taps_inside_the_image(window, dynamic_axes):
    sizes = [(3, 5), (7, 2), (2, 23)] if dynamic_axes else [(3, 5)]
    images = [make_integer_sampler()(1, *size, 3) for size in sizes]
    ops = [MaxPool(window), AveragePool(window)]
    engine = make_engine(
        harness.FunctionSource(lambda x: [op(x) for op in ops], images[:1], [dynamic_axes])
    )
    assert {step.backend for step in get_steps(engine, images[:1])} == {"gpu"}

    for image in images:
        maxima, means = run_poisoned(engine, [image])
        for y, x in np.ndindex(maxima.shape[1:3]):
            rows, columns = (
                find_window_indices(window, axis, output_index, image.shape[1 + axis])
                for axis, output_index in enumerate((y, x))
            )
            pixels = image[0, rows][:, columns]
            np.testing.assert_array_equal(maxima[0, y, x], pixels.max((0, 1)))
            np.testing.assert_allclose(means[0, y, x], pixels.mean((0, 1)), rtol=1e-6)


def find_window_indices(window, axis, output_index, size):
    start = output_index * window.strides[axis] - window.pads[axis][0]
    indices = start + window.dilations[axis] * np.arange(window.kernel[axis])
    return indices[(indices >= 0) & (indices < size)]


@pytest.mark.parametrize(
    "layer",
    [
        AveragePool(WINDOW),
        MaxPool(WINDOW),
        Reduce("mean", (1, 2)),
        Reduce("sum", (1, 3)),
        Softmax(3),
        lambda x: Resize(1, 9, "linear")(Resize(2, 11, "linear", "align_corners")(x)),
    ],
    ids=["average", "maximum", "mean", "sum", "softmax", "resize"],
)
def test_quantized_layers_match_exactly(layer):
    def build_quantized(x):
        return quantize(layer(dequantize(x, Quantization(0.03, -5))), Quantization(0.011, 9), INT8)

    compare_with_reference(build_quantized, [draw_int8(2, 6, 5, 39)], target=LARGE_GPU)


@pytest.mark.parametrize("target", [SMALL_GPU, LARGE_GPU], ids=["small", "large"])
@pytest.mark.parametrize(
    ("reduction", "axes"), [("sum", (0, 2)), ("max", (3,)), ("min", (1, 3)), ("mean", (1, 2))]
)
def test_reduction_matches_the_reference(target, reduction, axes):
    image = make_integer_sampler(0, -99, -1)(3, 9, 11, 70)
    compare_with_reference(Reduce(reduction, axes), [image], target=target, tolerance=1e-6)


def test_a_long_mean_neither_drifts_nor_overflows_float16():
    feeds = [[np.full((1, *size, 3), 100.1, np.float32)] for size in [(700, 900), (1, 2)]]
    compare_with_reference(
        Reduce("mean", (1, 2)), *feeds, dynamic_axes=[(1, 2)], precision="float16", tolerance=1e-6
    )


def test_arg_extreme_selects_the_first_index():
    compare_with_reference(
        lambda x: [ArgExtreme(1)(x), ArgExtreme(0, False)(x)], [make_integer_sampler()(30, 41)]
    )


def test_softmax_supports_a_dynamic_length():
    feeds = [[make_integer_sampler(0, -200, 200)(3, length) / 2] for length in (2, 3, 4, 5, 1001)]
    compare_with_reference(
        lambda x: [Softmax(1)(x), Softmax(0)(x)], *feeds, dynamic_axes=[(1,)], tolerance=1e-6
    )


@pytest.mark.parametrize(("mode", "axis"), [("nearest", 1), ("linear", 2), ("cubic", 0)])
def test_resize_supports_dynamic_sizes(mode, axis):
    feeds = [[make_integer_sampler()(size, size + 1, size + 2)] for size in (2, 7)]
    compare_with_reference(
        lambda x: Resize(axis, x.shape[axis] * 2 - 1, mode)(x), *feeds, dynamic_axes=[(0, 1, 2)]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64, np.bool_])
def test_views_and_concatenations_need_no_vec4_alignment(dtype):
    def build_movement(x):
        reversed_slice = Slice(2, 6, 3, -2)(build.transpose(x, 1, 0, 2))
        concatenated = Concat(2)(reversed_slice, build.transpose(x, 1, 0, 2), reversed_slice)
        return build.reshape(concatenated, 13, 6)

    compare_with_reference(build_movement, [make_integer_sampler(0, -2, 2, dtype)(2, 3, 7)])


def test_operands_of_a_concatenation_are_written_in_place():
    def build_concat(x):
        first = RELU(x)
        return Concat(1)(first, Neg()(first))

    steps = compare_with_reference(build_concat, [make_integer_sampler()(3, 8)])
    assert [step.kernel for step in steps] == ["elementwise"] * 2


def test_concatenation_supports_a_dynamic_channel_count():
    feeds = [[make_integer_sampler()(2, channels)] for channels in range(2, 7)]
    compare_with_reference(lambda x: Concat(1)(RELU(x), x, Neg()(x)), *feeds, dynamic_axes=[(1,)])


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("axis", [1, 4])
def test_concatenation_of_operands_that_name_a_dynamic_dimension_differently(axis, channels):
    arrays = list(make_integer_sampler()(2, 2, 3, 2, 5, channels))

    def build_outputs(x, y):
        negated = Neg()(y)
        flattened = build.reshape(negated, y.shape[0] * 3, 10 * channels)
        return [Concat(axis)(x, negated, y), RELU(flattened)]

    class RenamedBatch(harness.FunctionSource):
        @property
        def signature(self):
            specs = (
                dataclasses.replace(spec, shape=(f"batch_{spec.name}", *spec.shape[1:]))
                for spec in super().signature.inputs
            )
            return dataclasses.replace(super().signature, inputs=tuple(specs))

    x, y = arrays
    expected = [np.concatenate([x, -y, y], axis), np.maximum(-y, 0).reshape(6, -1)]
    harness.assert_same(
        run_poisoned(make_engine(RenamedBatch(build_outputs, arrays)), arrays), expected
    )


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pad_matches_the_reference(mode):
    pad = Pad(((0, 0), (2, 1), (1, 3)), mode)
    feeds = [[draw_int8(2, height, 5)] for height in (3, 6)]
    compare_with_reference(
        lambda x: pad(x, build.make_constant_like(x, -7)), *feeds, dynamic_axes=[(1,)]
    )


def test_gather_validates_constant_indices():
    def build_gather(x):
        return Gather(1)(x, Constant([[4, -1], [0, -5]]))

    compare_with_reference(build_gather, [draw_int8(3, 5)], [draw_int8(3, 9)], dynamic_axes=[(1,)])
    for dynamic_axes in (), [(1,)]:
        with pytest.raises(InputError, match="the index 4 is outside an axis of size 4"):
            make_engine(harness.FunctionSource(build_gather, [draw_int8(3, 4)], dynamic_axes)).run(
                draw_int8(3, 4)
            )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_gather_accepts_runtime_indices(axis, dtype):
    indices = np.array([[4, -1, 0], [-5, 2, 2]], dtype)
    feeds = [[draw_int8(5, 7), indices[:row_count]] for row_count in (2, 1)]
    compare_with_reference(Gather(axis), *feeds, dynamic_axes=[(), (0,)])


@pytest.mark.parametrize(
    ("index", "allow_negative"), [(5, True), (-6, True), (2**32 + 1, True), (-1, False)]
)
def test_an_invalid_runtime_index_raises_and_leaves_the_model_usable(index, allow_negative):
    def build_gather(x, indices):
        reversed_indices = Slice(0, 2, 3, -1)(Neg()(indices))
        return RELU(Gather(0, allow_negative)(x, reversed_indices))

    x = make_integer_sampler()(5, 6)
    valid_indices = np.array([0, -4, -2])
    engine = make_engine(harness.FunctionSource(build_gather, [x, valid_indices]))
    assert {step.backend for step in get_steps(engine, [x, valid_indices])} == {"gpu"}
    with pytest.raises(InputError, match=f"the index {index} is outside an axis of size 5"):
        engine.run(x, np.array([0, -index, -2]))
    harness.assert_same(engine.run(x, valid_indices), [np.maximum(x[[2, 4, 0]], 0)])


def test_empty_batches_and_scalars_are_supported():
    draw_array = make_integer_sampler()
    compare_with_reference(RELU, [draw_array(2, 3)], [draw_array(0, 3)], dynamic_axes=[(0,)])
    compare_with_reference(RELU, [draw_array()])


def test_a_dispatch_may_exceed_the_workgroup_limit_of_one_axis():
    compare_with_reference(RELU, [draw_int8(65535 * 64 + 1000, 4)])
