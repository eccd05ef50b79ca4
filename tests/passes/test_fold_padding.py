"""Explicit zero padding is folded into a convolution's window."""

from tests.passes.support import PADDED_3X3, build_conv, make_float, optimize_and_compare
from ulna.ops.movement import Pad

PAD = Pad(((0, 0), (2, 0), (0, 1), (0, 0)))


def test_zero_padding_is_folded():
    result = optimize_and_compare(lambda x: build_conv(PAD(x, make_float(0)), PADDED_3X3))
    assert result == ("Conv", [])


def test_nonzero_padding_is_not_folded():
    result = optimize_and_compare(lambda x: build_conv(PAD(x, make_float(1))))
    assert result == ("Pad Conv", ["the padding value is 1.0, but must be 0"])
