"""Lowers the real Fourier transform to two small matrix products, by one Cooley-Tukey step.

A frame of `outer * inner` samples is an `outer` x `inner` matrix. The first product transforms its
columns. For each resulting frequency `c`, the second product transforms `inner` values to the
frame's frequencies `c + outer * d`.
"""

import math
from typing import Final

import numpy as np

from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import FLOAT32, Array
from ulna.ops import build
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, MatMul
from ulna.ops.spectral import RealFourier
from ulna.ops.window import Window

_MAX_FACTOR: Final = 128


def factor_length(node: Node) -> tuple[int, int] | None:
    """Return `(outer, inner)`, if `node` is a 1-D transform whose length has two small factors."""
    length = node.inputs[0].shape[-1]
    if node.op != RealFourier(1) or not isinstance(length, int):
        return None
    inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    outer = length // inner
    return (outer, inner) if outer <= _MAX_FACTOR else None


def lower_fourier_to_products(node: Node, uses: UseCounts) -> Node | None:
    """RealFourier(x)  ->  gather(grouped_conv(matmul(column_weights, x), row_weights))"""
    factors = factor_length(node) if isinstance(node.op, RealFourier) else None
    if factors is None:
        return None
    (x,) = node.inputs
    outer, inner = factors
    column_frequencies = np.arange(outer // 2 + 1)
    frequencies = column_frequencies[:, None] + outer * np.arange(inner)

    frames = build.reshape(x, -1, outer, inner)
    columns = MatMul()(_make_column_weights(column_frequencies, outer), frames)
    row_weights = _make_row_weights(frequencies, outer * inner)
    channel_count = row_weights.shape[0]
    pixels = build.reshape(columns, 1, frames.shape[0], 1, channel_count)
    row_conv = Conv(Window.create((1, 1)), groups=len(column_frequencies))
    spectrum = row_conv(pixels, row_weights, build.make_zeros(x, channel_count))

    real_channels = _compute_real_channels(frequencies, outer * inner)
    indices = np.concatenate([real_channels, real_channels + inner])
    sorted_spectrum = Gather(3)(spectrum, Constant(indices))
    components = build.reshape(sorted_spectrum, *x.shape[:-1], 2, len(real_channels))
    return build.move_axis(components, -2, -1)


def _make_column_weights(column_frequencies: Array, outer: int) -> Constant:
    """Return the DFT matrix of the columns, with a real and an imaginary row per frequency."""
    twiddles = np.exp(-2j * np.pi / outer * np.outer(column_frequencies, np.arange(outer)))
    return Constant(np.stack([twiddles.real, twiddles.imag], 1).reshape(-1, outer), FLOAT32)


def _make_row_weights(frequencies: Array, length: int) -> Constant:
    """Return the filters of a grouped convolution, with one group per row of `frequencies`.

    A group's inputs and outputs are both `inner` real components, then `inner` imaginary ones.
    """
    _, inner = frequencies.shape
    twiddles = np.exp(-2j * np.pi / length * frequencies[..., None] * np.arange(inner))
    # A frequency above the Nyquist frequency is the complex conjugate of `length - frequency`.
    sign = np.where(frequencies > length // 2, -1, 1)[..., None]
    real = np.concatenate([twiddles.real, -twiddles.imag], -1)
    imaginary = sign * np.concatenate([twiddles.imag, twiddles.real], -1)
    return Constant(np.stack([real, imaginary], 1).reshape(-1, 1, 1, 2 * inner), FLOAT32)


def _compute_real_channels(frequencies: Array, length: int) -> Array:
    """Return the convolution's output channel with the real component of each frequency bin."""
    _, inner = frequencies.shape
    _, flat_indices = np.unique(np.minimum(frequencies, length - frequencies), return_index=True)
    channels: Array = flat_indices + flat_indices // inner * inner
    return channels
