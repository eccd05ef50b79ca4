"""Conversions between floating-point values and quantized integers.

Importers express a quantized layer as `Dequantize`, the float op, and `Quantize`. The passes in
`ulna.passes.quantized` lower that to the integer arithmetic of `docs/numerics.md`.
"""

from dataclasses import dataclass

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT32, UINT8, Array, DType, Quantization, TensorType
from ulna.ops.elementwise import Elementwise, require_same_dtype
from ulna.ops.math import Math, Number


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """`(quantized - zero_point) * scale`."""

    def result_dtype(self, *dtypes: DType) -> DType:
        quantized, scale, zero_point = dtypes
        _require_integers(require_same_dtype(quantized, zero_point))
        return require_same_dtype(scale, FLOAT32)

    def formula(self, math: Math, quantized: Number, scale: Number, zero_point: Number) -> Number:
        if quantized.dtype.itemsize < INT32.itemsize:
            quantized = math.cast(quantized, INT32)
            zero_point = math.cast(zero_point, INT32)
        return math.cast(quantized - zero_point, FLOAT32) * scale


@dataclass(frozen=True)
class Quantize(Elementwise):
    """`round(x / scale) + zero_point`, clamped to `[low, high]`, in the dtype of `zero_point`."""

    low: int
    high: int

    @staticmethod
    def for_dtype(dtype: DType) -> Quantize:
        dtype_info = np.iinfo(_require_integers(dtype))
        return Quantize(dtype_info.min, dtype_info.max)

    def result_dtype(self, *dtypes: DType) -> DType:
        require_same_dtype(*dtypes[:2], FLOAT32)
        return _require_integers(dtypes[2])

    def formula(self, math: Math, x: Number, scale: Number, zero_point: Number) -> Number:
        return math.saturate(math.divide(x, scale), zero_point, self.low, self.high, bounded=False)


@dataclass(frozen=True)
class DynamicScale(Elementwise):
    """The uint8 scale of the smallest range that contains `minimum`, `maximum` and zero."""

    def formula(self, math: Math, minimum: Number, maximum: Number) -> Number:
        width = math.maximum(maximum, 0) - math.minimum(minimum, 0)
        return math.where(width == 0, 1, width / 255)


@dataclass(frozen=True)
class DynamicZeroPoint(Elementwise):
    """The uint8 zero point that corresponds to `DynamicScale`."""

    def result_dtype(self, *dtypes: DType) -> DType:
        require_same_dtype(*dtypes, FLOAT32)
        return UINT8

    def formula(self, math: Math, minimum: Number, maximum: Number) -> Number:
        scale = DynamicScale().formula(math, minimum, maximum)
        rounded = math.call("rint", -math.minimum(minimum, 0) / scale)
        return math.cast(rounded, UINT8)


@dataclass(frozen=True)
class Requantize(Elementwise):
    """`round(float32(accumulator) * multiplier) + zero_point`, clamped to `[low, high]`."""

    low: int
    high: int
    bounded: bool
    """Whether the product is guaranteed to be below 2**31 in magnitude."""

    def result_dtype(self, *dtypes: DType) -> DType:
        require_same_dtype(dtypes[1], FLOAT32)
        return _require_integers(dtypes[2])

    def formula(
        self, math: Math, accumulator: Number, multiplier: Number, zero_point: Number
    ) -> Number:
        scaled = math.cast(accumulator, FLOAT32) * multiplier
        return math.saturate(scaled, zero_point, self.low, self.high, self.bounded)


@dataclass(frozen=True, repr=False)
class Lookup(Elementwise):
    """A function of an 8- or 16-bit integer, as a table that starts at `min_input`."""

    entries: bytes
    dtype: DType
    min_input: int

    @staticmethod
    def from_table(table: Array, input_dtype: DType) -> Lookup:
        return Lookup(table.tobytes(), table.dtype, np.iinfo(input_dtype).min)

    @property
    def table(self) -> Array:
        return np.frombuffer(self.entries, self.dtype)

    def result_dtype(self, *dtypes: DType) -> DType:
        dtype_info = np.iinfo(_require_integers(dtypes[0]))
        if (self.min_input, self.min_input + self.table.size - 1) != (
            dtype_info.min,
            dtype_info.max,
        ):
            raise ShapeError(f"a table of {self.table.size} entries does not cover {dtypes[0]}")
        return self.dtype

    def formula(self, math: Math, quantized: Number) -> Number:
        return math.lookup(self.table, math.cast(quantized, INT32) - self.min_input)

    def __repr__(self) -> str:
        return f"Lookup({self.table.size} of {self.dtype})"


def dequantize(quantized: Node, quantization: Quantization) -> Node:
    return Dequantize()(quantized, *map(Constant, quantization.to_arrays(quantized.type)))


def quantize(x: Node, quantization: Quantization, dtype: DType) -> Node:
    scale, zero_point = quantization.to_arrays(TensorType(x.shape, dtype))
    return Quantize.for_dtype(dtype)(x, Constant(scale), Constant(zero_point))


def _require_integers(dtype: DType) -> DType:
    if dtype.kind not in "iu":
        raise ShapeError(f"a quantized tensor must have an integer type, not {dtype}")
    return dtype
