"""Readers of Fourier transforms, and of the operators on their complex results."""

from collections.abc import Mapping
from typing import Final

from ulna.formats.tflite.context import NodeContext, Reader
from ulna.ir.dims import maximum
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.elementwise import Add, Function, Mul
from ulna.ops.movement import Pad
from ulna.ops.spectral import AsComplex, RealFourier, split_complex


def read_rfft2d(context: NodeContext) -> Node:
    """The last two axes are cropped or padded to `fft_length`. A 1-D transform has height 1."""
    x = context.get_float(0)
    fft_lengths = context.get_dims(1, count=2)
    trailing_pads = []
    for axis, length in zip((-2, -1), fft_lengths, strict=True):
        require_at_least(length, 1, f"each fft_length must be at least 1, but one is {length}")
        x = build.slice_axis(x, axis, None, length)
        trailing_pads.append((0, maximum(length - x.shape[axis], 0)))
    leading_pads = [(0, 0)] * (x.rank - 2)
    x = Pad((*leading_pads, *trailing_pads))(x, build.make_constant_like(x, 0))
    transform_rank = 1 if fft_lengths[0] == 1 else 2
    return AsComplex()(RealFourier(transform_rank)(x))


def read_complex_abs(context: NodeContext) -> Node:
    real, imaginary = split_complex(context.get_operand(0))
    return Function("sqrt")(Add()(Mul()(real, real), Mul()(imaginary, imaginary)))


def read_real(context: NodeContext) -> Node:
    real, _ = split_complex(context.get_operand(0))
    return real


def read_imag(context: NodeContext) -> Node:
    _, imaginary = split_complex(context.get_operand(0))
    return imaginary


READERS: Final[Mapping[str, Reader]] = {
    "COMPLEX_ABS": read_complex_abs,
    "IMAG": read_imag,
    "REAL": read_real,
    "RFFT2D": read_rfft2d,
}
