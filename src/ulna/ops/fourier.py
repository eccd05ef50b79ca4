"""The general discrete Fourier transform."""

from dataclasses import dataclass

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.dims import Dim, require_static
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Op
from ulna.ir.types import Array, TensorType


@dataclass(frozen=True)
class Fourier(Op):
    """Transform `axis`, zero-padded or truncated to `length`.

    The last axis has size 1 for real values, or 2 for real and imaginary parts. With `onesided`,
    the signal is real and the spectrum has `length // 2 + 1` bins.
    """

    axis: int
    length: Dim
    inverse: bool = False
    onesided: bool = False

    def infer(self, x: TensorType) -> TensorType:
        if not 0 <= self.axis < x.rank - 1:
            raise ShapeError(f"axis {self.axis} is not a signal axis of {x}")
        if isinstance(x.shape[-1], int) and x.shape[-1] not in (1, 2):
            raise ShapeError(f"the last axis of {x} must have size 1 (real) or 2 (complex)")
        require_at_least(self.length, 1, f"the transform length {self.length} must be positive")
        if self.onesided and self.inverse:
            return x.with_axis(self.axis, self.length).with_axis(x.rank - 1, 1)
        bin_count = self.length // 2 + 1 if self.onesided else self.length
        return x.with_axis(self.axis, bin_count).with_axis(x.rank - 1, 2)

    def evaluate(self, x: Array) -> Array:
        output_type = self.infer(TensorType(x.shape, x.dtype))
        (length,) = require_static([self.length])
        signal = np.zeros(x.shape[:-1], np.promote_types(x.dtype, np.complex64))
        signal.real = x[..., 0]
        if x.shape[-1] == 2:
            signal.imag = x[..., 1]
        if self.onesided and self.inverse:
            return np.fft.irfft(signal, length, self.axis)[..., None].astype(x.dtype)
        transformed = (np.fft.ifft if self.inverse else np.fft.fft)(signal, length, self.axis)
        bins = transformed.take(range(*require_static([output_type.shape[self.axis]])), self.axis)
        return np.stack([bins.real, bins.imag], axis=-1).astype(x.dtype)
