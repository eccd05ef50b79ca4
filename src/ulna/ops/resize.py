"""Resizing, one axis at a time."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulna._limits import limits
from ulna.ir.dims import Dim, OpCall, require_static
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT32, INT32, Array, TensorType
from ulna.ops.generators import Generator
from ulna.ops.reduction import get_mean_dtype, validate_axes

type Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
type Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


@dataclass(frozen=True)
class Resize(Op):
    """Resize `axis` to `size`. An interpolation adds its weighted taps in order, in float32."""

    axis: int
    size: Dim
    mode: Literal["nearest", "linear", "cubic"]
    coordinates: Coordinates = "half_pixel"
    scale: float | OpCall | None = None
    """The scale factor from the file, if it may differ from the ratio of the sizes."""
    rounding: Rounding = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    uses_float32_ratio: bool = False
    """Whether coordinates use a float32 size ratio, as in TensorFlow, which can break ties."""

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        require_at_least(x.shape[self.axis], 1, f"an empty axis of {x} cannot be resized")
        require_at_least(self.size, 1, f"the output size must be positive, but is {self.size}")
        dtype = x.dtype if self.mode == "nearest" else get_mean_dtype(x.dtype)
        return x.with_axis(self.axis, self.size).with_dtype(dtype)

    def evaluate(self, x: Array, centers: Array | None = None) -> Array:
        """`centers` replaces the input coordinates that `coordinates` would give the outputs."""
        indices, weights = self.compute_taps(x.shape[self.axis], centers)
        if self.mode == "nearest":
            return np.take(x, indices[:, 0], self.axis)
        dtype = get_mean_dtype(x.dtype)
        widened = x.astype(np.promote_types(dtype, FLOAT32))
        weights = weights.T.reshape(*weights.T.shape, *(1,) * (x.ndim - 1 - self.axis))
        terms = (
            np.take(widened, tap_indices, self.axis) * tap_weights
            for tap_indices, tap_weights in zip(indices.T, weights, strict=True)
        )
        return np.asarray(sum(terms, next(terms)), dtype)

    def compute_taps(self, length: int, centers: Array | None = None) -> tuple[Array, Array]:
        """Return the input indices and their weights, each as `[output size, taps]`."""
        (size,) = require_static([self.size])
        scale = self._explicit_scale or size / length
        if centers is None:
            centers = self._compute_centers(length, size)
        centers = centers[:, None]
        if self.mode == "nearest":
            indices = self._round_to_nearest(centers)
            weights = np.ones_like(centers)
        else:
            filter_scale = min(scale, 1) if self.antialias else 1
            radius = int(np.ceil((1 if self.mode == "linear" else 2) / filter_scale))
            limits.enforce("memory", 16 * size * radius, "a resize filter's size in bytes")
            indices = np.floor(centers) + np.arange(1 - radius, radius + 1)
            weights = self._evaluate_filter(np.abs(indices - centers) * filter_scale)
            if self.exclude_outside:
                weights = weights * ((indices >= 0) & (indices < length))
            weights /= weights.sum(1, keepdims=True)
        return indices.clip(0, length - 1).astype(INT32), weights.astype(FLOAT32)

    @property
    def _explicit_scale(self) -> float | None:
        """The value of `scale`, or `None` if it is an integer and so equals the size ratio."""
        scale = self.scale.evaluate_constant() if isinstance(self.scale, OpCall) else self.scale
        return None if scale is None or float(scale).is_integer() else scale

    def _compute_centers(self, length: int, size: int) -> Array:
        """Return the input coordinate of each output."""
        scale = self._explicit_scale

        def multiply_by_ratio(positions: Array, numerator: int, denominator: int) -> Array:
            if self.uses_float32_ratio:
                return np.asarray(
                    positions.astype(FLOAT32) * np.float32(numerator / denominator), np.float64
                )
            return np.asarray(positions * numerator / denominator)

        def map_to_input(positions: Array) -> Array:
            if not scale:
                return multiply_by_ratio(positions, length, size)
            # The file's scale was rounded to float32. Rounding the quotient restores exact ties.
            return (positions / scale).astype(FLOAT32).astype(np.float64)

        positions = np.arange(size, dtype=np.float64)
        if size == length and not scale:
            return positions
        match self.coordinates:
            case "asymmetric":
                return map_to_input(positions)
            case "align_corners":
                return multiply_by_ratio(positions, length - 1, max(size - 1, 1))
            case "tf_half_pixel_for_nn":
                return map_to_input(positions + 0.5)
            case "pytorch_half_pixel" if size == 1:
                return positions
            case "half_pixel_symmetric":
                return map_to_input(positions + (1 - size) / 2) + (length - 1) / 2
        return map_to_input(positions + 0.5) - 0.5

    def _round_to_nearest(self, centers: Array) -> Array:
        tolerance = 1e-6 if self._explicit_scale else 0  # A rounded scale can displace a tie.
        shift = 0.5 + tolerance if self.rounding.startswith("round") else 0
        if self.rounding in ("floor", "round_prefer_ceil"):
            return np.asarray(np.floor(centers + shift))
        return np.asarray(np.ceil(centers - shift))

    def _evaluate_filter(self, distance: Array) -> Array:
        if self.mode == "linear":
            return np.asarray(np.maximum(1 - distance, 0))
        inner_weights = (
            (self.cubic_coefficient + 2) * distance - (self.cubic_coefficient + 3)
        ) * distance**2 + 1
        outer_weights = self.cubic_coefficient * (((distance - 5) * distance + 8) * distance - 4)
        return np.asarray(np.select([distance <= 1, distance < 2], [inner_weights, outer_weights]))


@dataclass(frozen=True)
class ResizeTaps(Generator):
    """The indices or the weights of `Resize.compute_taps`, with a row for each tap."""

    resize: Resize
    length: Dim
    weights: bool

    @property
    def tap_count(self) -> int:
        """The number of taps per output. It depends on the sizes only with antialiasing."""
        if self.resize.antialias:
            return len(self.evaluate())
        return {"nearest": 1, "linear": 2, "cubic": 4}[self.resize.mode]

    def infer(self) -> TensorType:
        return TensorType((self.tap_count, self.resize.size), FLOAT32 if self.weights else INT32)

    def evaluate(self) -> Array:
        indices, weights = self.resize.compute_taps(require_static([self.length])[0])
        return weights.T if self.weights else indices.T
