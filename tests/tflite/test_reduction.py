"""Reductions and normalizations, compared with LiteRT."""

import numpy as np
import pytest

from tests.tflite.make import Input, make_op
from tests.tflite.oracle import assert_matches_litert
from tests.tflite.tensors import (
    FLOAT,
    INT8,
    INT16,
    UINT8,
    draw_integers,
    draw_uniform,
    parametrize_dtypes,
)


@parametrize_dtypes()
@pytest.mark.parametrize(
    ("axes", "keep_dims"), [([1, 2], True), ([-1], False), ([0, 2, 2], False), ([], False)]
)
def test_reductions(factory, axes, keep_dims):
    x = factory.make_input(2, 3, 4, 5)
    outputs = [make_op(name, x, axes, keepDims=keep_dims) for name in ("REDUCE_MAX", "REDUCE_MIN")]
    if axes:
        outputs += [
            make_op("MEAN", x, axes, out=factory.make_output(-2, 3), keepDims=keep_dims),
            make_op("SUM", x, axes, out=factory.make_output(-25, 24), keepDims=keep_dims),
        ]
    assert_matches_litert(*outputs)


@parametrize_dtypes(FLOAT, INT8)
def test_reduce_prod(factory):
    assert_matches_litert(
        make_op("REDUCE_PROD", factory.make_input(9, 2), [1], out=factory.make_output(-4, 4))
    )


def test_reductions_of_integers_and_booleans():
    x = Input(draw_integers(6, 5))
    booleans = Input(draw_uniform(6, 2) > 0)
    assert_matches_litert(
        *(make_op(name, x, [1]) for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX")),
        *(make_op(name, booleans, [1]) for name in ("REDUCE_ALL", "REDUCE_ANY")),
    )


@parametrize_dtypes(FLOAT, INT8, UINT8)
def test_arg_max_and_arg_min(factory):
    x = factory.make_input(3, 40, 5)
    assert_matches_litert(
        make_op("ARG_MAX", x, 1, out=np.int32, outputType=2),
        make_op("ARG_MIN", x, [-1], out=np.int64, outputType=4),
    )


@parametrize_dtypes()
@pytest.mark.parametrize("beta", [1, 0.4])
def test_softmax(factory, beta):
    x = factory.make_input(4, 11, low=-4, high=5)
    y = make_op("SOFTMAX", x, out=factory.make_probability_output(), beta=beta)
    # For int16, LiteRT interpolates in short lookup tables.
    assert_matches_litert(y, tolerance=8 if factory is INT16 else None)


@parametrize_dtypes(FLOAT, INT8, UINT8)
def test_log_softmax_and_l2_normalization(factory):
    x = factory.make_input(2, 3, 9)
    assert_matches_litert(
        make_op("LOG_SOFTMAX", x, out=factory.make_output(-255 / 16, 0)),
        make_op("L2_NORMALIZATION", x, out=factory.make_output(-1, 127 / 128)),
    )


def test_l2_normalization_of_zeros():
    assert_matches_litert(make_op("L2_NORMALIZATION", Input(np.zeros((2, 3), np.float32))))


@pytest.mark.parametrize("radius", [0, 2, 20])
def test_local_response_normalization(radius):
    x = FLOAT.make_input(1, 2, 3, 7)
    y = make_op("LOCAL_RESPONSE_NORMALIZATION", x, radius=radius, bias=1.5, alpha=0.3, beta=0.75)
    assert_matches_litert(y)


@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, False), (True, True)])
def test_cumsum(exclusive, reverse):
    x = FLOAT.make_input(3, 5)
    assert_matches_litert(make_op("CUMSUM", x, -1, exclusive=exclusive, reverse=reverse))


def test_bucketize():
    assert_matches_litert(
        make_op("BUCKETIZE", FLOAT.make_input(3, 5), out=np.int32, boundaries=[-1, 0, 0.5]),
        make_op("BUCKETIZE", Input(draw_integers(20)), boundaries=[-1, 0, 4]),
    )
