"""Pooling, resizing and space transforms, compared with LiteRT."""

import struct

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import Padding
from hypothesis import given
from hypothesis import strategies as st

import ulna
from tests.tflite import make
from tests.tflite.make import make_op
from tests.tflite.oracle import BACKENDS, assert_matches_litert
from tests.tflite.tensors import (
    FLOAT,
    INT8,
    INT16,
    UINT8,
    draw_integers,
    draw_uniform,
    parametrize_dtypes,
)

RESIZE_OPTIONS = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]
pool_options = st.fixed_dictionaries(
    dict.fromkeys(["strideH", "strideW", "filterHeight", "filterWidth"], st.integers(1, 4))
    | {"padding": st.sampled_from([Padding.SAME, Padding.VALID])}
    | {"fusedActivationFunction": st.integers(0, 3)}
)


@given(st.sampled_from([FLOAT, INT8, UINT8, INT16]), pool_options)
def test_pooling(factory, options):
    names = ["AVERAGE_POOL_2D", "MAX_POOL_2D"]
    if factory is FLOAT:
        names.append("L2_POOL_2D")
    x = factory.make_input(2, 6, 7, 3, low=-4, high=8)
    assert_matches_litert(*(make_op(name, x, **options) for name in names))


@parametrize_dtypes(FLOAT, INT8, UINT8)
@pytest.mark.parametrize("options", RESIZE_OPTIONS, ids=str)
def test_resize(factory, options):
    x = factory.make_input(2, 4, 6, 3)
    sizes = ([8, 12], [7, 5], [1, 6], [4, 6])
    assert_matches_litert(*(make_op("RESIZE_BILINEAR", x, size, **options) for size in sizes))
    assert_matches_litert(
        *(make_op("RESIZE_NEAREST_NEIGHBOR", x, size, **options) for size in sizes), tolerance=0
    )


@pytest.mark.parametrize("options", RESIZE_OPTIONS, ids=str)
@pytest.mark.parametrize("length", [2, 14, 26])
def test_nearest_neighbor_coordinates_round_as_in_litert(options, length):
    x = make.Input(np.arange(length, dtype=np.float32).reshape(1, 1, -1, 1))
    sizes = (11, 22, 41, 42, 46, 47, 49, 82, 83, 94, 95)
    assert_matches_litert(
        *(make_op("RESIZE_NEAREST_NEIGHBOR", x, [1, size], **options) for size in sizes)
    )


def test_resize_accepts_uint8_without_a_scale():
    image = make.Input(draw_integers(1, 3, 3, 2, low=0, high=256, dtype=np.uint8))
    assert_matches_litert(make_op("RESIZE_BILINEAR", image, [6, 6]), tolerance=1)


def test_average_pool_and_resize_do_not_requantize():
    options = {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    x = UINT8.make_input(1, 4, 4, 2)
    assert_matches_litert(
        make_op("AVERAGE_POOL_2D", x, out=UINT8.make_output(0, 9), **options),
        make_op("RESIZE_BILINEAR", x, [8, 8], out=UINT8.make_output(0, 9)),
    )


@parametrize_dtypes(FLOAT, INT8)
def test_space_to_depth_and_space_to_batch_and_their_inverses(factory):
    x = factory.make_input(2, 4, 6, 12)
    pads = [[1, 1], [0, 3]]
    batched = make_op("SPACE_TO_BATCH_ND", x, [2, 3], pads)
    batched_1d = make_op("SPACE_TO_BATCH_ND", factory.make_input(1, 5, 3), [3], [[2, 2]])
    assert_matches_litert(
        *(make_op(name, x, blockSize=2) for name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")),
        batched,
        make_op("BATCH_TO_SPACE_ND", batched, [3, 2], [[2, 1], [0, 1]]),
        make_op("BATCH_TO_SPACE_ND", batched_1d, [3], [[1, 0]]),
        tolerance=0,
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_mediapipe_pooling_and_unpooling(backend):
    """LiteRT has no builtin kernels for these operators, so the oracle is NumPy."""
    image = draw_uniform(1, 4, 6, 2)
    options = struct.pack("<10i", 1, 3, 2, 3, 2, *[0] * 5)
    pooled = make_op(
        "MaxPoolingWithArgmax2D", make.Input(image), out=[np.float32] * 2, custom=options
    )
    content = make.make_file(*pooled, make_op("MaxUnpooling2D", *pooled, custom=options))

    maximums, argmax, unpooled = ulna.load(content, backend=backend)(image)

    windows = image.reshape(1, 2, 2, 2, 3, 2).swapaxes(2, 3).reshape(1, 2, 2, 6, 2)
    np.testing.assert_array_equal(maximums, windows.max(3))
    np.testing.assert_allclose(argmax, windows.argmax(3) + 0.1, rtol=1e-6)
    np.testing.assert_array_equal(unpooled, np.where(np.isin(image, maximums), image, 0))


def test_pool_window_much_larger_than_the_image():
    x = FLOAT.make_input(1, 3, 4, 2)

    def make_pool(size):
        return make_op(
            "AVERAGE_POOL_2D", x, filterHeight=size, filterWidth=size, strideH=2, strideW=1
        )

    assert_matches_litert(make_pool(1 << 20), oracle_outputs=[make_pool(50)])
