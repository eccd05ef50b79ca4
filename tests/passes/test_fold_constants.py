"""Constant folding."""

from tests.passes.support import make_float, optimize_and_compare
from ulna.ops.elementwise import Add, Mul


def test_op_on_constants_is_folded():
    result = optimize_and_compare(lambda x: Add()(x, Mul()(make_float(2), make_float(3))))
    assert result == ("Add", [])
