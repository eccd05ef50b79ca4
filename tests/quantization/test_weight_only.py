"""The dynamic and blockwise modes."""

import numpy as np
import pytest

import ulna
from tests.quantization import models
from tests.quantization.models import draw_array, draw_weights, measure_error


def save_language_model(directory):
    """The embedding table is tied to the last layer, and no size is a multiple of a block."""
    text = """(int64[1, T] ids) => (float[T, 1000] y) {
        a = Gather(table, ids)
        b = MatMul(a, first)
        c = Add(b, bias)
        d = MatMul(a, second)
        e = Mul(c, d)
        f = Flatten <axis = 2> (e)
        y = Gemm <transB = 1> (f, table)
    }"""
    first = draw_weights(70, 70)
    first[:, 0] = 0
    return models.save_model(
        directory,
        text,
        table=draw_array(1000, 70),
        first=first,
        second=draw_weights(70, 70, seed=1),
        bias=draw_array(70),
    )


@pytest.mark.parametrize(
    ("options", "op_type", "max_error", "max_size"),
    [
        ({"mode": "dynamic"}, "MatMulInteger", 0.04, 0.52),
        ({"mode": "blockwise"}, "MatMulNBits", 0.14, 0.47),
        ({"mode": "blockwise", "bits": 8, "block_size": 16}, "MatMulNBits", 0.015, 0.62),
    ],
)
def test_all_weights_are_quantized(options, op_type, max_error, max_size, tmp_path, destination):
    source = save_language_model(tmp_path)

    report = ulna.quantize(source, destination, **options)

    assert models.count_op_types(destination)[op_type] == 3
    assert measure_error(source, destination, [{"ids": np.arange(-5, 15)[np.newaxis]}]) < max_error
    assert report.candidate.size_bytes < max_size * report.reference.size_bytes
    assert (report.feed_count, report.outputs, report.candidate.seconds) == (0, [], None)


def test_feeds_add_errors_to_the_report_and_convolutions_stay_in_float(block, destination):
    report = ulna.quantize(block.source, destination, block.feeds[:4], mode="dynamic")

    assert report.float_layers == ["stem", "expand", "depthwise", "project"]
    expected = measure_error(block.source, destination, block.feeds[:4])
    assert report.outputs[0].relative_error == pytest.approx(expected, rel=0.05)
