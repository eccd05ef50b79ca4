"""The discrete Fourier transform, and the mel filter bank that is applied to its output."""

from typing import Final

import numpy as np

from ulna._limits import limits
from ulna.errors import ShapeError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.tensors import to_numpy_dtype
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import Array
from ulna.ops import build
from ulna.ops.fourier import Fourier


def read_dft(context: NodeContext) -> Node:
    x = context.get_input(0)
    is_inverse = context.get_bool("inverse")
    is_onesided = context.get_bool("onesided")
    has_real_output = is_inverse and is_onesided
    component_count = 1 if has_real_output else 2
    context.expected_shape = [*[None] * (x.rank - 1), component_count]
    if context.opset >= 20:
        (axis,) = context.get_static_dims(2) or [-2]
    else:
        axis = context.get_int("axis", 1)
    axis = build.normalize_axis(x.rank, axis)
    context.expected_shape = [*x.shape[:axis], None, *x.shape[axis + 1 : -1], component_count]
    default_length = 2 * (x.shape[axis] - 1) if has_real_output else x.shape[axis]
    (length,) = context.get_dims(1) or [default_length]
    return Fourier(axis, length, is_inverse, is_onesided)(x)


def read_mel_weight_matrix(context: NodeContext) -> Node:
    dtype = to_numpy_dtype(context.get_int("output_datatype", 1))
    context.expected_shape = [None, None]
    parameters = [
        context.require_constant(context.get_scalar_input(index)).item() for index in range(5)
    ]
    band_count, length, sample_rate, low_hertz, high_hertz = parameters
    if band_count < 0 or min(length, sample_rate) < 1:
        raise ShapeError(
            f"num_mel_bins={band_count}, dft_length={length}, sample_rate={sample_rate}"
            " must be positive"
        )
    bin_count = length // 2 + 1
    limits.enforce("memory", 8 * bin_count * (band_count + 2), "a mel matrix's size in bytes")
    edges = np.floor(
        (length + 1) * _compute_band_edges(band_count, low_hertz, high_hertz) / sample_rate
    )
    if not np.all((edges >= 0) & (edges <= bin_count)):
        raise ShapeError(
            f"the range {low_hertz} to {high_hertz} Hz is outside the spectrum at {sample_rate} Hz"
        )
    lower = edges[:-2]
    center = edges[1:-1]
    upper = edges[2:]
    bins = np.arange(bin_count)[:, None]
    rising = (bins - lower) / np.maximum(center - lower, 1)
    falling = (upper - bins) / np.maximum(upper - center, 1)
    weights = np.select([bins < center, bins > center], [rising, falling], 1)
    return Constant(weights.clip(min=0).astype(dtype))


def _compute_band_edges(band_count: int, low_hertz: float, high_hertz: float) -> Array:
    """Return `band_count + 2` frequencies in hertz, evenly spaced on the mel scale."""
    with np.errstate(all="ignore"):  # The caller rejects NaN.
        low_mel, high_mel = 2595 * np.log10(1 + np.array([low_hertz, high_hertz]) / 700)
        mels = np.linspace(low_mel, high_mel, band_count + 2, endpoint=False)
        return np.asarray(700 * (10 ** (mels / 2595) - 1))


READERS: Final[ReaderTable] = {"DFT": read_dft, "MelWeightMatrix": read_mel_weight_matrix}
