"""Compares string tensors with LiteRT's."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ulna
from tests.tflite import make, oracle
from tests.tflite.make import Constant, Input, make_op

STRINGS = np.array([[b"yes", b"", "é".encode()], [b"a\0", b"\xff", b"no"]], object)


@pytest.mark.parametrize(
    ("op_type", "operands", "output_dtype"),
    [
        ("EQUAL", [STRINGS[0]], bool),
        ("NOT_EQUAL", [STRINGS[1]], bool),
        ("GATHER_ND", [[[1, 0], [0, 2]]], object),
        ("RESHAPE", [[3, 2]], object),
        ("EXPAND_DIMS", [[1]], object),
        ("SLICE", [[0, 1], [2, 2]], object),
        ("STRIDED_SLICE", [[0, 0], [2, 3], [1, 2]], object),
        ("TILE", [[2, 1]], object),
    ],
)
def test_string_operator_matches_litert(op_type, operands, output_dtype):
    content = make.make_file(make_op(op_type, Input(STRINGS), *operands, out=output_dtype))
    (expected,) = oracle.run_interpreter(oracle.make_interpreter(content), [STRINGS])
    assert_array_equal(ulna.load(content)(STRINGS), expected, strict=True)


def test_text_input_equals_its_utf8_encoding():
    model = ulna.load(make.make_file(make_op("EQUAL", Input(STRINGS[0]), STRINGS[0], out=bool)))
    assert_array_equal(model(["no", "", "é"]), [False, True, True])
    with pytest.raises(ulna.InputError, match="str or bytes, not int"):
        model(np.array([1, 2, 3], object))


def test_constant_with_a_wrong_string_count_is_rejected():
    labels = Constant(STRINGS[0], shape=[2])
    with pytest.raises(ulna.ModelError, match="does not hold 2 strings"):
        ulna.load(make.make_file(make_op("GATHER", labels, Input(np.int32([0])))))


def test_arithmetic_on_strings_is_rejected():
    with pytest.raises(ulna.UnsupportedError, match="STRING in operator ADD"):
        ulna.load(make.make_file(make_op("ADD", Input(STRINGS), STRINGS)))
