"""The quantile function of the standard normal distribution."""

from dataclasses import dataclass
from math import pi
from typing import Final

from ulna.ops.elementwise import Elementwise
from ulna.ops.math import Math, Number

_WINITZKI_CONSTANT: Final = 0.147


@dataclass(frozen=True)
class Probit(Elementwise):
    """`sqrt(2) * erfinv(2 * p - 1)`, by Winitzki's approximation, as in ONNX Runtime."""

    def formula(self, math: Math, probability: Number) -> Number:
        x = probability * 2 - 1
        logarithm = math.call("log", (1 - x) * (x + 1))
        offset = logarithm * 0.5 + 2 / (pi * _WINITZKI_CONSTANT)
        root = math.call("sqrt", offset * offset - logarithm * (1 / _WINITZKI_CONSTANT))
        magnitude = math.call("sqrt", math.maximum(root - offset, 0) * 2)
        return math.where(x < 0, -magnitude, magnitude)
