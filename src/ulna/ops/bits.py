"""Conversions that are defined on the representation of a number."""

from dataclasses import dataclass
from typing import Final, Literal

import ml_dtypes
import numpy as np

from ulna.errors import ShapeError
from ulna.ir.nodes import Op
from ulna.ir.types import BOOL, UINT8, Array, DType, TensorType

type RoundMode = Literal["up", "down", "nearest"]

FLOAT8_E8M0: Final[DType] = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS: Final = 127
_E8M0_NAN: Final = 255


@dataclass(frozen=True)
class BitCast(Op):
    """Reinterpret each element's bits as `dtype`."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.hasobject or self.dtype.hasobject or x.dtype.itemsize != self.dtype.itemsize:
            raise ShapeError(f"{x} cannot be reinterpreted as {self.dtype}")
        return x.with_dtype(self.dtype)

    def evaluate(self, x: Array) -> Array:
        if self.dtype == BOOL:  # Generated code requires a boolean to be 0 or 1.
            return np.asarray(x.view(UINT8) != 0)
        return x.view(self.dtype)


@dataclass(frozen=True)
class CastToE8M0(Op):
    """Round each magnitude to a power of two. Out of range, the result saturates or is NaN."""

    round_mode: RoundMode
    saturate: bool

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(FLOAT8_E8M0)

    def evaluate(self, x: Array) -> Array:
        magnitudes = np.abs(x.astype(np.float64))
        clipped = np.clip(magnitudes, 2.0**-_E8M0_BIAS, 2.0**_E8M0_BIAS)
        fractions, exponents = np.frexp(clipped)
        rounds_up = {"up": fractions > 0.5, "nearest": fractions >= 0.75, "down": fractions >= 1}
        codes = np.where(rounds_up[self.round_mode], exponents, exponents - 1) + _E8M0_BIAS
        is_nan = np.isnan(magnitudes) if self.saturate else clipped != magnitudes
        return np.asarray(np.where(is_nan, _E8M0_NAN, codes), UINT8).view(FLOAT8_E8M0)
