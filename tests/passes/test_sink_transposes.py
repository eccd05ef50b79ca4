"""The transposes around NCHW layers cancel, or fold into weights."""

import numpy as np

from tests import harness
from tests.passes.support import build_conv, make_float, optimize_and_compare
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add, Mul
from ulna.ops.linear import Dense
from ulna.ops.movement import Concat


def build_nchw_conv(x, filter_count=4):
    return build.to_channels_first(build_conv(build.to_channels_last(x), filter_count=filter_count))


def test_nchw_graph_is_transposed_only_at_its_input_and_output():
    def build_graph(x):
        features = build_nchw_conv(x)
        residual = Add()(build_nchw_conv(RELU(features)), features)
        scaled = Mul()(RELU(features), make_float(np.full((4, 1, 1), 2)))
        return build_nchw_conv(build.slice_axis(Concat(1)(residual, scaled), 1, 1, 7))

    assert optimize_and_compare(build_graph).op_labels.split().count("Transpose") == 2


def test_transpose_is_folded_into_dense_weights():
    weights = make_float(harness.make_integer_sampler()(3, 2 * 6 * 4))

    def build_graph(x):
        flattened = build.reshape(RELU(build_nchw_conv(x, filter_count=2)), 1, -1)
        return Dense()(flattened, weights, make_float([0, 1, 2]))

    assert optimize_and_compare(build_graph).op_labels == "Transpose Conv Clip Reshape Dense"


def test_channel_shuffle_stays_channels_last():
    def build_graph(x):
        groups = build.reshape(build_nchw_conv(x, filter_count=6), 1, 2, 3, 6, 4)
        shuffled = build.transpose(groups, 0, 2, 1, 3, 4)
        return build_nchw_conv(build.reshape(shuffled, 1, 6, 6, 4))

    expected_ops = "Transpose Conv Reshape Transpose Reshape Conv Transpose"
    assert optimize_and_compare(build_graph).op_labels == expected_ops
