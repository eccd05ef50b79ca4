"""The cpu kernels other than GEMM and convolution, against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

from tests.harness import (
    HOST_TARGET,
    TARGETS,
    FunctionSource,
    compare_with_reference,
    make_engine,
    make_integer_sampler,
)
from ulna import InputError
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.elementwise import Add, Cast, Compare, Where
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concat, Pad
from ulna.ops.pooling import MaxPool
from ulna.ops.recurrent import GruCell, LstmCell, Recurrence, RnnCell
from ulna.ops.reduction import ArgExtreme, Reduce, Softmax
from ulna.ops.resize import Resize
from ulna.ops.spectral import RealFourier
from ulna.ops.window import Window

targets = st.sampled_from(list(TARGETS)).map(TARGETS.get)
dtypes = st.sampled_from([np.float32, np.int8, np.uint8, np.int16, np.int32, np.int64, np.bool_])
axis_sizes = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 33, 70])
shapes = st.lists(axis_sizes, min_size=1, max_size=5).filter(lambda shape: np.prod(shape) < 200_000)
more_examples = settings(max_examples=4 * settings.default.max_examples)


def draw_dynamic_axes(data, rank):
    return [data.draw(st.sets(st.integers(0, rank - 1)))]


@more_examples
@given(st.data(), targets, shapes, dtypes)
def test_chains_of_data_movement(data, target, shape, dtype):
    rank = len(shape)
    order = data.draw(st.permutations(range(rank)))
    slice_axis = data.draw(st.integers(0, rank - 1))
    concat_axis = data.draw(st.integers(0, rank - 1))
    step = data.draw(st.sampled_from([1, 2, -1, -3]))
    mode = data.draw(st.sampled_from(["constant", "wrap"]))
    pads = tuple((data.draw(st.integers(0, 1)), data.draw(st.integers(0, 1))) for _ in shape)

    def build_graph(x):
        sliced = build.slice_axis(build.transpose(x, *order), slice_axis, None, None, step)
        padded = Pad(pads, mode)(sliced, build.make_constant_like(x, 1))
        return [sliced, build.reshape(Concat(concat_axis)(padded, padded), -1), x]

    compare_with_reference(
        build_graph,
        [make_integer_sampler(0, 0, 99, dtype)(*shape)],
        target,
        2,
        draw_dynamic_axes(data, rank),
    )


@more_examples
@given(
    targets, mutually_broadcastable_shapes(num_shapes=3, max_dims=5, max_side=19), dtypes, dtypes
)
def test_broadcasting_and_casts(target, shapes, source_dtype, result_dtype):
    draw_array = make_integer_sampler(0, 0, 99, source_dtype)

    def build_graph(x, y, z):
        return Cast(np.dtype(result_dtype))(Where()(Compare("<")(x, y), z, y))

    compare_with_reference(
        build_graph, [draw_array(*shape).reshape(shape) for shape in shapes.input_shapes], target
    )


@more_examples
@given(
    st.data(),
    targets,
    shapes,
    st.sampled_from(["sum", "mean", "max", "min"]),
    st.sampled_from([np.float32, np.int32, np.uint8]),
)
def test_reductions(data, target, shape, operation, dtype):
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    if operation == "sum" and dtype == np.uint8:  # A wrapping 8-bit sum has no cpu kernel.
        dtype = np.int32
    x = make_integer_sampler(0, 0, 8, dtype)(*shape)
    compare_with_reference(
        Reduce(operation, axes), [x], target, 2, draw_dynamic_axes(data, len(shape)), tolerance=1e-6
    )


@more_examples
@given(st.data(), targets, shapes, st.booleans(), st.sampled_from([np.float32, np.int8, np.int64]))
def test_argmax_and_argmin_return_the_first_index(data, target, shape, largest, dtype):
    x = make_integer_sampler(dtype=dtype)(*shape)
    if dtype == np.float32:
        x.flat[5::23] = np.nan
    op = ArgExtreme(data.draw(st.integers(0, len(shape) - 1)), largest)
    compare_with_reference(op, [x], target, 1, draw_dynamic_axes(data, len(shape)))


@given(st.data(), targets, shapes)
def test_softmax(data, target, shape):
    x = make_integer_sampler(0, -200, 200)(*shape) / 7
    x.flat[1::5] = -np.inf
    op = Softmax(data.draw(st.integers(0, len(shape) - 1)))
    compare_with_reference(op, [x], target, 2, draw_dynamic_axes(data, len(shape)), tolerance=1e-6)


@given(st.data(), targets, shapes)
def test_standardization_computes_the_variance_in_one_pass(data, target, shape):
    axes = sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x = make_integer_sampler(0, 90, 110)(*shape)
    dynamic_axes = draw_dynamic_axes(data, len(shape))

    steps = compare_with_reference(
        lambda x: build.standardize(x, axes, 0.1), [x], target, 2, dynamic_axes, tolerance=1e-4
    )

    kernels = {step.kernel for step in steps}
    assert kernels & {"variance", "layer norm"} or all(shape[axis] == 1 for axis in axes)


@given(targets, axis_sizes, axis_sizes, st.sampled_from([np.uint8, np.int8]), st.booleans())
def test_8_bit_mean_is_exact(target, width, channel_count, dtype, is_dynamic):
    x = make_integer_sampler(0, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)(
        2, 9, width, channel_count
    )
    compare_with_reference(Reduce("mean", (1, 2)), [x], target, 2, [(0, 1) if is_dynamic else ()])


@given(targets, st.integers(2, 6), st.sampled_from([(), (1, 2)]))
def test_few_channels_are_reduced_along_the_pixels(target, channel_count, dynamic_axes):
    x = make_integer_sampler(0, -200, 200)(1, 19, 37, channel_count) / 8
    x.flat[::11] = -np.inf

    def build_graph(x):
        return [Softmax(3)(x), *(Reduce(operation, (3,))(x) for operation in ("sum", "min"))]

    steps = compare_with_reference(build_graph, [x], target, 2, [dynamic_axes], tolerance=1e-6)

    assert {step.kernel for step in steps} == {"elementwise"}


@more_examples
@given(
    st.data(),
    targets,
    shapes,
    array_shapes(min_dims=0, max_dims=2, max_side=5),
    dtypes,
    st.booleans(),
)
def test_gather(data, target, shape, index_shape, dtype, is_constant):
    axis = data.draw(st.integers(0, len(shape) - 1))
    x = make_integer_sampler(0, 0, 99, dtype)(*shape)
    indices = np.asarray(
        make_integer_sampler(1, -shape[axis], shape[axis] - 1, np.int32)(*index_shape)
    )

    def build_graph(x, index_input):
        return Gather(axis)(x, Constant(indices) if is_constant else index_input)

    compare_with_reference(
        build_graph, [x, indices], target, 2, draw_dynamic_axes(data, len(shape))
    )


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("index", [5, -6, 1 << 40])
def test_out_of_range_index_raises(axis, index):
    arrays = [np.ones((5,) * 4, np.float32), np.array([0, index, 1])]
    engine = make_engine(FunctionSource(Gather(axis), arrays), HOST_TARGET)
    with pytest.raises(InputError, match=f"index {index} is outside an axis of size 5"):
        engine.run(*arrays)
    assert engine.run(arrays[0], np.array([0, 1, 2]))[0].all()


@more_examples
@given(
    st.data(),
    targets,
    shapes,
    axis_sizes,
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from([np.float32, np.uint8]),
)
def test_resize(data, target, shape, size, mode, dtype):
    op = Resize(data.draw(st.integers(0, len(shape) - 1)), size, mode)
    compare_with_reference(
        op,
        [make_integer_sampler(0, 0, 99, dtype)(*shape)],
        target,
        2,
        draw_dynamic_axes(data, len(shape)),
    )


@given(
    targets,
    st.sampled_from([RnnCell(), GruCell(), LstmCell()]),
    axis_sizes,
    st.integers(1, 3),
    st.integers(1, 5),
)
def test_recurrence(target, cell, unit_count, batch_size, step_count):
    draw_array = make_integer_sampler()
    width = cell.gate_count * unit_count
    weights = Constant(draw_array(width, unit_count) / 64)
    bias = Constant(draw_array(width) / 8)
    arrays = [
        draw_array(step_count, batch_size, width) / 4,
        draw_array(batch_size, cell.state_count, unit_count) / 8,
    ]
    compare_with_reference(
        lambda input_projection, state: Recurrence(cell)(input_projection, weights, bias, state),
        arrays,
        target,
        2,
        [(0,)],
        1e-5,
    )


@pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
def test_nan_passes_through_max_pooling(target):
    x = make_integer_sampler()(1, 9, 9, 5)
    x.flat[::31] = np.nan
    compare_with_reference(MaxPool(Window.create((3, 3), pads=[(1, 1), (1, 1)])), [x], target)


def test_long_sum_keeps_its_precision():
    x = np.full((1, 1000, 1000, 2), 100.1, np.float32)
    compare_with_reference(
        lambda x: [Reduce("mean", (1, 2))(x), Reduce("mean", (1, 2, 3))(x)], [x], tolerance=2e-5
    )


def test_empty_batch():
    compare_with_reference(
        lambda x: Softmax(1)(Add()(x, x)), [np.ones((0, 7), np.float32)], dynamic_axes=[(0,)]
    )


@pytest.mark.parametrize("length", [1, 2, 7, 15, 64, 400, 512, 2048])
def test_real_fourier_transform(length):
    compare_with_reference(
        RealFourier(), [make_integer_sampler()(2, 3, length)], dynamic_axes=[(0,)], tolerance=1e-6
    )
