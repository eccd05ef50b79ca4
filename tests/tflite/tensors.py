"""Seeded random tensors for each storage type of TFLite files."""

import zlib
from dataclasses import dataclass

import numpy as np
import pytest

from tests.tflite import make


def draw_uniform(*shape, low=-2.0, high=2.0, seed=0):
    """Return float32 values that are a deterministic function of all arguments."""
    rng = np.random.default_rng([seed, zlib.crc32(repr((shape, low, high)).encode())])
    return rng.uniform(low, high, shape).astype(np.float32)


def draw_integers(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    return np.floor(draw_uniform(*shape, low=low, high=high, seed=seed)).astype(dtype)


@dataclass(frozen=True)
class TensorFactory:
    """Makes the tensors of a model whose activations are `dtype`, as the converter would."""

    dtype: type

    def make_output(self, low, high):
        """Return a tensor without data that can represent the range from `low` to `high`."""
        if self.dtype == np.float32:
            return make.Tensor(np.float32)
        if self.dtype == np.int16:
            return make.Tensor(np.int16, scale=max(-low, high) / 32767)
        low = min(low, 0)
        scale = (high - low) / 255
        return make.Tensor(self.dtype, scale, np.iinfo(self.dtype).min - round(low / scale))

    def make_probability_output(self):
        """Return a tensor with the quantization that LiteRT requires of `SOFTMAX`."""
        if self.dtype == np.int16:
            return make.Tensor(np.int16, scale=1 / 32768)
        return self.make_output(0, 255 / 256)

    def make_input(self, *shape, low=-2.0, high=2.0, seed=0, **fields):
        return make.Input(*self._draw_quantized(shape, low, high, seed), **fields)

    def make_constant(self, *shape, low=-2.0, high=2.0):
        return make.Constant(*self._draw_quantized(shape, low, high, seed=9))

    def make_weights(self, *shape, axis=0):
        """Signed weights are symmetric, per channel along `axis` unless `axis` is `None`."""
        if self.dtype in (np.float32, np.uint8):
            return self.make_constant(*shape, low=-0.6, high=0.8)
        values = draw_integers(*shape, low=-127, high=128, dtype=np.int8)
        if axis is None:
            return make.Constant(values, scale=0.004)
        scales = draw_uniform(shape[axis], low=0.002, high=0.006)
        return make.Constant(values, scale=scales, axis=axis)

    def make_bias(self, channel_count, x, weights):
        if self.dtype == np.float32:
            return self.make_constant(channel_count)
        scale = np.float32(x.scale) * np.asarray(weights.scale, np.float32)
        dtype = np.int64 if self.dtype == np.int16 else np.int32
        return make.Constant((draw_uniform(channel_count) / scale).astype(dtype), scale)

    def _draw_quantized(self, shape, low, high, seed):
        """Return random values in the storage type, their scale and their zero point."""
        values = draw_uniform(*shape, low=low, high=high, seed=seed)
        template = self.make_output(low, high)
        if template.scale:
            dtype_range = np.iinfo(self.dtype)
            quantized = np.rint(values / template.scale) + template.zero_point
            values = np.asarray(quantized.clip(dtype_range.min, dtype_range.max), self.dtype)
        return values, template.scale, template.zero_point


FLOAT = TensorFactory(np.float32)
INT8 = TensorFactory(np.int8)
UINT8 = TensorFactory(np.uint8)
INT16 = TensorFactory(np.int16)


def parametrize_dtypes(*factories):
    """Run a test with each of `factories` as its `factory`, or with all four by default."""
    factories = factories or (FLOAT, INT8, UINT8, INT16)
    ids = [factory.dtype.__name__ for factory in factories]
    return pytest.mark.parametrize("factory", factories, ids=ids)
