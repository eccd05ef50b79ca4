"""Activation functions."""

from dataclasses import dataclass
from math import inf, log, pi, sqrt
from typing import Final

from ulna.ops.elementwise import Elementwise
from ulna.ops.math import Math, Number


class Activation(Elementwise):
    """The base class of activation functions."""


@dataclass(frozen=True)
class Clip(Activation):
    """Clamp to `[low, high]`. NaN is propagated."""

    low: float = -inf
    high: float = inf

    def formula(self, math: Math, x: Number) -> Number:
        x = math.maximum(x, self.low) if self.low > -inf else x
        return math.minimum(x, self.high) if self.high < inf else x


RELU: Final = Clip(0)
RELU6: Final = Clip(0, 6)


@dataclass(frozen=True)
class PRelu(Activation):
    def formula(self, math: Math, x: Number, slope: Number) -> Number:
        return math.where(x < 0, x * slope, x)


@dataclass(frozen=True)
class Sigmoid(Activation):
    def formula(self, math: Math, x: Number) -> Number:
        return 1 / _compute_one_plus_exp(math, x, -1)


@dataclass(frozen=True)
class Silu(Activation):
    def formula(self, math: Math, x: Number) -> Number:
        return x / _compute_one_plus_exp(math, x, -1)


@dataclass(frozen=True)
class HardSigmoid(Activation):
    slope: float = 1 / 6
    offset: float = 0.5

    def formula(self, math: Math, x: Number) -> Number:
        # Not a fused multiply-add: quantized results require the same rounding on all backends.
        return Clip(0, 1).formula(math, x * self.slope + self.offset)


@dataclass(frozen=True)
class HardSwish(Activation):
    def formula(self, math: Math, x: Number) -> Number:
        return x * HardSigmoid().formula(math, x)


@dataclass(frozen=True)
class Gelu(Activation):
    approximate: bool = False

    def formula(self, math: Math, x: Number) -> Number:
        if self.approximate:
            # (1 + tanh(u)) / 2 is sigmoid(2 u).
            cubic = x * math.multiply_add(x * x, 0.044715, 1)
            return x / _compute_one_plus_exp(math, cubic, -2 * sqrt(2 / pi))
        return math.call("gelu", x)


@dataclass(frozen=True)
class Elu(Activation):
    alpha: float = 1.0

    def formula(self, math: Math, x: Number) -> Number:
        return math.where(x < 0, math.call("expm1", x) * self.alpha, x)


@dataclass(frozen=True)
class Softplus(Activation):
    def formula(self, math: Math, x: Number) -> Number:
        tail = math.call("exp", -math.call("abs", x))
        return math.maximum(x, 0) + math.call("log1p", tail)


def _compute_one_plus_exp(math: Math, x: Number, factor: float) -> Number:
    """Return `1 + exp(factor * x)`."""
    return math.call("exp2", x * (factor / log(2))) + 1
