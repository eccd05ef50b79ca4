"""Readers of TensorFlow's custom operators for audio features."""

import math
from collections.abc import Mapping
from typing import Final

import numpy as np

from ulna._limits import limits
from ulna.errors import ModelError
from ulna.formats.tflite.context import NodeContext, Reader
from ulna.formats.tflite.readers.custom import parse_attributes
from ulna.ir.dims import maximum
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT64
from ulna.ops import build
from ulna.ops.elementwise import Add, Function, Mul
from ulna.ops.indexing import Gather
from ulna.ops.mfcc import Mfcc
from ulna.ops.movement import Pad
from ulna.ops.spectral import AsComplex, RealFourier, split_complex


def read_audio_spectrogram(context: NodeContext) -> Node:
    """Transform `[samples, channels]` to `[channels, frames, bins]`.

    Each frame has a periodic Hann window, and is zero-padded to a power of two.
    """
    samples = context.get_float(0, rank=2)
    window_size = _get_integer_option(context, "window_size", minimum=2)
    stride = _get_integer_option(context, "stride", minimum=1)
    limits.enforce("memory", window_size * FLOAT64.itemsize, "the size of the window in bytes")
    frames_shape = maximum((samples.shape[0] - window_size) // stride + 1, 0), window_size
    starts = Mul()(build.make_axis_indices(frames_shape, 0), build.make_dim_value(stride))
    indices = Add()(starts, build.make_axis_indices(frames_shape, 1))
    frames = Gather(1)(build.transpose(samples, 1, 0), indices)

    window = 0.5 - 0.5 * np.cos(2 * np.pi / window_size * np.arange(window_size))
    frames = Mul()(frames, build.make_constant_like(frames, window))
    fft_length = 1 << (window_size - 1).bit_length()
    pads = (0, 0), (0, 0), (0, fft_length - window_size)
    frames = Pad(pads)(frames, build.make_constant_like(frames, 0))
    real, imaginary = split_complex(AsComplex()(RealFourier()(frames)))
    power = Add()(Mul()(real, real), Mul()(imaginary, imaginary))
    is_squared = _get_integer_option(context, "magnitude_squared")
    return power if is_squared else Function("sqrt")(power)


def read_mfcc(context: NodeContext) -> Node:
    op = Mfcc(
        min_frequency=_get_integer_option(context, "lower_frequency_limit"),
        max_frequency=_get_integer_option(context, "upper_frequency_limit"),
        filter_count=_get_integer_option(context, "filterbank_channel_count"),
        coefficient_count=_get_integer_option(context, "dct_coefficient_count"),
    )
    return op(context.get_float(0, rank=3), context.get_indices(1))


def _get_integer_option(context: NodeContext, name: str, minimum: int = 0) -> int:
    """As in LiteRT, an absent option is 0, and a float is truncated."""
    value = parse_attributes(context.operator.custom_options.tobytes()).get(name, 0)
    if not isinstance(value, int | float) or not minimum <= value < math.inf:
        raise ModelError(f"{name} must be a number of at least {minimum}, but is {value!r}")
    return int(value)


READERS: Final[Mapping[str, Reader]] = {
    "AudioSpectrogram": read_audio_spectrogram,
    "Mfcc": read_mfcc,
}
