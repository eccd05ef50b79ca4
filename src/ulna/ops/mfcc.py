"""Mel-frequency cepstral coefficients, as TensorFlow defines them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Final

import numpy as np
from numpy.typing import ArrayLike

from ulna._limits import limits
from ulna.errors import InputError, ShapeError
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT32, FLOAT64, Array, TensorType

_MIN_FILTER_ENERGY: Final = 1e-12
"""Keeps the logarithm finite for a silent frame."""
_MAX_CACHED_MATRICES: Final = 8


@dataclass(frozen=True)
class Mfcc(Op):
    """The cosine transform of the logarithm of a mel filter bank's responses to each frame.

    Operands: a squared-magnitude spectrogram `[channels, frames, bins]`, and the sample rate in Hz.
    """

    min_frequency: int
    max_frequency: int
    filter_count: int
    coefficient_count: int

    def infer(self, spectrogram: TensorType, sample_rate: TensorType) -> TensorType:
        if spectrogram.rank != 3 or spectrogram.dtype != FLOAT32:
            raise ShapeError(f"the spectrogram must be float32 with 3 axes, but is {spectrogram}")
        if not 0 <= self.min_frequency < self.max_frequency:
            raise ShapeError(
                f"the frequency limits are {self.min_frequency} and {self.max_frequency},"
                " but must be non-negative and increasing"
            )
        if not 1 <= self.coefficient_count <= self.filter_count:
            raise ShapeError(
                f"dct_coefficient_count is {self.coefficient_count}, but must be between 1 and"
                f" filterbank_channel_count, which is {self.filter_count}"
            )
        require_at_least(spectrogram.shape[2], 2, f"the spectrogram {spectrogram} needs 2 bins")
        require_equal(sample_rate.size, 1, f"the sample rate must be one value, not {sample_rate}")
        return spectrogram.with_shape(*spectrogram.shape[:2], self.coefficient_count)

    def evaluate(self, spectrogram: Array, sample_rate: Array) -> Array:
        *outer_shape, bin_count = spectrogram.shape
        row_count = max(bin_count, self.coefficient_count, outer_shape[0] * outer_shape[1])
        byte_count = row_count * self.filter_count * FLOAT64.itemsize
        limits.enforce("memory", byte_count, "the size of a mel filter bank's arrays in bytes")
        bins, filter_bank = _make_filter_bank(self, bin_count, sample_rate.item())
        magnitudes = np.sqrt(spectrogram[..., bins], dtype=FLOAT64)
        log_energies = np.log(np.maximum(magnitudes @ filter_bank, _MIN_FILTER_ENERGY))
        coefficients: Array = log_energies @ _make_dct_matrix(self)
        return coefficients.astype(FLOAT32)


def _convert_to_mel(frequency: ArrayLike) -> Array:
    mel: Array = 1127 * np.log1p(np.divide(frequency, 700))
    return mel


@lru_cache(_MAX_CACHED_MATRICES)
def _make_filter_bank(op: Mfcc, bin_count: int, sample_rate: int) -> tuple[slice, Array]:
    """Return the bins within the frequency limits, and their `[bins, filters]` weights.

    The filters are triangles, evenly spaced on the mel scale, that reach the adjacent centers.
    """
    if sample_rate <= 0:
        raise InputError(f"Mfcc's sample rate must be positive, but is {sample_rate}")
    bin_width = 0.5 * sample_rate / (bin_count - 1)
    first_bin = int(1.5 + op.min_frequency / bin_width)  # This always excludes the DC bin.
    last_bin = int(op.max_frequency / bin_width)
    if last_bin >= bin_count:
        raise InputError(
            f"Mfcc's upper_frequency_limit is {op.max_frequency} Hz,"
            f" which exceeds half of the sample rate {sample_rate} Hz"
        )
    bin_mels = _convert_to_mel(np.arange(first_bin, last_bin + 1) * bin_width)
    min_mel, max_mel = _convert_to_mel([op.min_frequency, op.max_frequency])
    spacing = (max_mel - min_mel) / (op.filter_count + 1)
    centers = min_mel + spacing * np.arange(1, op.filter_count + 1)
    distances = np.abs(bin_mels[:, None] - centers) / spacing
    return slice(first_bin, last_bin + 1), np.maximum(1 - distances, 0)


@lru_cache(_MAX_CACHED_MATRICES)
def _make_dct_matrix(op: Mfcc) -> Array:
    """Return the `[filters, coefficients]` matrix of the DCT-II."""
    phases = np.outer(np.arange(op.filter_count) + 0.5, np.arange(op.coefficient_count))
    matrix: Array = np.sqrt(2 / op.filter_count) * np.cos(phases * np.pi / op.filter_count)
    return matrix
