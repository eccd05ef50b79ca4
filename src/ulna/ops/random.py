"""Ops that draw random numbers. None is folded or merged: every evaluation is a new draw."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final, Literal

import numpy as np

from ulna.errors import InputError, ShapeError
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Op
from ulna.ir.types import BOOL, Array, DType, OpaqueType, TensorType, TupleType

type RandomGenerator = np.random.Generator | np.random.RandomState

_SEED_INCREMENT: Final = 0x9E3779B9
"""Odd, so that the seeds of successive draws have a period of 2**32."""


@dataclass(frozen=True, eq=False)
class RandomStream:
    """The sequence of draws that `seed` determines. Its only state is a counter, with no lock."""

    seed: int | None
    _draw_indices: Iterator[int] = field(default_factory=itertools.count, init=False, repr=False)

    def create_generator(self) -> RandomGenerator:
        """Return the generator for the next draw. Without `seed`, use the process's stream."""
        stream = _process_stream if self.seed is None else self
        if stream.seed is None:
            return np.random.default_rng()
        offset = next(stream._draw_indices) * _SEED_INCREMENT
        return np.random.RandomState((stream.seed + offset) % (1 << 32))


_process_stream = RandomStream(None)


def set_random_seed(seed: int | None) -> None:
    """Restart the stream shared by all ops without a seed. `None` restores system entropy."""
    global _process_stream
    _process_stream = RandomStream(seed)


@dataclass(frozen=True)
class RandomOp(Op):
    stream: RandomStream = field(repr=False)
    foldable = False


@dataclass(frozen=True)
class RandomSample(RandomOp):
    """`offset + scale * sample`, in the shape of the operand, or in `shape` if there is none."""

    distribution: Literal["normal", "uniform"]
    offset: float
    scale: float
    dtype: DType
    shape: tuple[int, ...] = ()

    def infer(self, template: TensorType | None = None) -> TensorType:
        if min(self.shape, default=0) < 0:
            raise ShapeError(f"shape {list(self.shape)} has a negative size")
        if template is None:
            return TensorType(self.shape, self.dtype)
        return replace(template, dtype=self.dtype)

    def evaluate(self, template: Array | None = None) -> Array:
        shape = self.shape if template is None else np.shape(template)
        generator = self.stream.create_generator()
        draw = generator.standard_normal if self.distribution == "normal" else generator.random
        samples = np.asarray(self.offset + self.scale * draw(shape)).astype(self.dtype)
        if self.distribution == "normal":
            return samples
        # Rounding to `dtype` can produce the upper bound, which the interval excludes.
        low, high = np.array([self.offset, self.offset + self.scale]).astype(self.dtype)
        return np.where(samples == high, np.nextafter(high, low), samples).astype(self.dtype)


@dataclass(frozen=True)
class Bernoulli(RandomOp):
    """1 with the probability that the operand gives, and otherwise 0."""

    dtype: DType

    def infer(self, probabilities: TensorType) -> TensorType:
        return replace(probabilities, dtype=self.dtype)

    def evaluate(self, probabilities: Array) -> Array:
        samples = self.stream.create_generator().random(np.shape(probabilities))
        return np.asarray(samples < probabilities).astype(self.dtype)


@dataclass(frozen=True)
class Multinomial(RandomOp):
    """`sample_count` class indices for each row of logits. A non-finite logit is never drawn."""

    sample_count: int
    dtype: DType

    def infer(self, logits: TensorType) -> TensorType:
        if self.sample_count < 1:
            raise ShapeError(f"sample_size must be positive, but is {self.sample_count}")
        if isinstance(logits, OpaqueType):
            return OpaqueType((), self.dtype)
        if logits.rank != 2:
            raise ShapeError(f"logits must have rank 2, but are {logits}")
        require_at_least(logits.shape[1], 1, f"logits {logits} have no classes")
        return TensorType((logits.shape[0], self.sample_count), self.dtype)

    def evaluate(self, logits: Array) -> Array:
        self.infer(TensorType(logits.shape, logits.dtype))
        logits = np.where(np.isfinite(logits), logits.astype(np.float64), -np.inf)
        maxima = logits.max(axis=1, keepdims=True)
        if not np.isfinite(maxima).all():
            raise InputError("each row of Multinomial's logits needs a finite value")
        cumulative = np.exp(logits - maxima).cumsum(axis=1)
        samples = self.stream.create_generator().random((len(logits), self.sample_count))
        classes = np.empty(samples.shape, self.dtype)
        for row, weights in enumerate(cumulative):
            classes[row] = np.searchsorted(weights / weights[-1], samples[row], side="right")
        return classes


@dataclass(frozen=True)
class Dropout(RandomOp):
    """The output and its mask. Operands: the data, and the scalars `ratio` and `training_mode`."""

    def infer(self, x: TensorType, ratio: TensorType, training_mode: TensorType) -> TensorType:
        return TupleType.from_members(x, replace(x, dtype=BOOL))

    def evaluate(self, x: Array, ratio: Array, training_mode: Array) -> tuple[Array, Array]:
        if not training_mode.item():
            return x, np.ones(x.shape, BOOL)
        probability = float(ratio.item())
        if not 0 <= probability < 1:
            raise InputError(f"Dropout's ratio must be in [0, 1), but is {probability}")
        mask = np.asarray(self.stream.create_generator().random(x.shape) >= probability)
        return np.asarray(x * mask / (1 - probability)).astype(x.dtype), mask
