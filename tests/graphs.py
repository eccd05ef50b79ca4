"""Seeded random graphs of image layers, float or quantized, for differential tests."""

import math
from typing import NamedTuple

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.nodes import Constant, Input, Node
from ulna.ir.types import Quantization, TensorType
from ulna.ops import build
from ulna.ops.activation import RELU, RELU6, Gelu, HardSigmoid, HardSwish, PRelu, Sigmoid
from ulna.ops.elementwise import Add, Function, Max, Mul, Sub
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, ConvTranspose, Dense, MatMul
from ulna.ops.movement import Concat, Pad, Slice
from ulna.ops.pooling import AveragePool, MaxPool
from ulna.ops.quantization import dequantize, quantize
from ulna.ops.reduction import Reduce, Softmax
from ulna.ops.resize import Resize
from ulna.ops.window import Window

CHANNEL_COUNTS = (1, 2, 3, 4, 7, 8, 12, 16, 17, 24, 32, 40, 64, 70, 96)
MAX_OUTPUT_ELEMENTS = 400_000


class RandomGraph:
    """A function that builds the same random layers on any image with its channels and dtype."""

    def __init__(self, seed, quantized):
        rng = self._rng = np.random.default_rng(seed)
        self._quantized_dtype = None
        if quantized:
            self._quantized_dtype = np.dtype(rng.choice([np.uint8, np.int8, np.int8, np.int16]))
        self._channel_count = int(rng.choice(CHANNEL_COUNTS))
        self._is_channels_first = rng.random() < 0.3
        non_channel_axes = (0, 2, 3) if self._is_channels_first else (0, 1, 2)
        self.dynamic_axes = [(), (), (0,), non_channel_axes][rng.integers(4)]
        batch = int(rng.choice([1, 1, 2]))
        height, width = rng.integers(1, rng.choice([12, 40]), 2).tolist()
        self.image_size = (batch, height, width)

        image = self.draw_image(self.image_size)
        x = Input("x", TensorType(image.shape, image.dtype))
        self._layer_seeds = []
        for layer_seed in rng.integers(1 << 30, size=rng.integers(1, 9)):
            self._layer_seeds.append(layer_seed)
            if not self._is_valid(x):
                self._layer_seeds.pop()

    def draw_image(self, image_size):
        """Draw an input for `image_size`, which is `(batch, height, width)`."""
        batch, height, width = image_size
        shape = (batch, height, width, self._channel_count)
        if self._is_channels_first:
            shape = (batch, self._channel_count, height, width)
        if self._quantized_dtype is None:
            return self._rng.standard_normal(shape).astype(np.float32)
        return _draw_integers_with_extremes(self._rng, shape, self._quantized_dtype)

    def __call__(self, x):
        """Return the result of the last layer, and those of about a seventh of the others."""
        if self._is_channels_first:
            x = build.to_channels_last(x)
        tensor = _Tensor(x, None)
        if self._quantized_dtype is not None:
            tensor = _Tensor(x, _draw_quantization(np.random.default_rng(0), self._quantized_dtype))
        layer_outputs = []
        for seed in self._layer_seeds:
            tensor = _LayerBuilder(seed, tensor).build_random_layer()
            layer_outputs.append((seed, tensor.node))
        result = build.to_channels_first(tensor.node) if self._is_channels_first else tensor.node
        return [result, *(node for seed, node in layer_outputs[:-1] if seed % 7 == 0)]

    def _is_valid(self, x):
        try:
            return all(node.type.size <= MAX_OUTPUT_ELEMENTS for node in self(x))
        except ShapeError:
            return False


class _Tensor(NamedTuple):
    node: Node
    quantization: Quantization | None


class _LayerBuilder:
    """Builds one random layer: in float, between a dequantization and a quantization if needed."""

    def __init__(self, seed, source):
        self._rng = np.random.default_rng(seed)
        self._source = source
        self._dtype = source.node.dtype
        self._is_quantized = source.quantization is not None

    def build_random_layer(self):
        builders = [self.build_conv] * 3
        builders += [self.build_pointwise_conv, self.build_depthwise_conv] * 4
        builders += [self.build_residual] * 2
        builders += [self.build_pool, self.build_squeeze_excite, self.build_concat]
        builders += [self.build_resize, self.build_pad, self.build_slice, self.build_shuffle]
        builders += [self.build_activation, self.build_transposed_conv, self.build_softmax]
        builders += [self.build_dense, self.build_transpose, self.build_attention]
        scale_preserving_builders = [self.build_pool, self.build_resize, self.build_pad]
        scale_preserving_builders += [self.build_slice, self.build_shuffle, self.build_transpose]

        build_layer = self._choose(builders)
        x, quantization = self._source
        if not self._is_quantized:
            return _Tensor(build_layer(x), None)
        result = build_layer(dequantize(x, quantization))
        if build_layer not in scale_preserving_builders:
            quantization = _draw_quantization(self._rng, self._dtype)
        return _Tensor(quantize(result, quantization, self._dtype), quantization)

    def build_conv(self, x, window=None):
        window = window or self._draw_window(x)
        channel_count = x.shape[-1]
        groups = self._choose([1, 1, 1, *(n for n in (2, 4) if channel_count % n == 0)])
        filter_count = self._choose(CHANNEL_COUNTS) * groups
        parameters = self._draw_parameters(filter_count, *window.kernel, channel_count // groups)
        return self._apply_fusable_activation(Conv(window, groups)(x, *parameters))

    def build_pointwise_conv(self, x):
        return self.build_conv(x, Window.create((1, 1)))

    def build_depthwise_conv(self, x):
        window = self._draw_window(x)
        channel_count = x.shape[-1]
        multiplier = self._choose([1, 1, 1, 1, 2, 3])
        parameters = self._draw_parameters(channel_count * multiplier, *window.kernel, 1)
        return self._apply_fusable_activation(Conv(window, channel_count)(x, *parameters))

    def build_transposed_conv(self, x):
        kernel, stride, pad = self._choose([(2, 2, 0), (3, 2, 1), (4, 2, 1), (3, 1, 1), (1, 2, 0)])
        window = Window.create((kernel, kernel), (stride, stride), pads=[(pad, pad)] * 2)
        filter_count = self._choose(CHANNEL_COUNTS[:8])
        parameters = self._draw_parameters(filter_count, kernel, kernel, x.shape[-1])
        output_padding = self._choose([0, stride - 1])
        return ConvTranspose(window, (output_padding, output_padding))(x, *parameters)

    def build_dense(self, x):
        return Dense()(x, *self._draw_parameters(self._choose(CHANNEL_COUNTS), x.shape[-1]))

    def build_attention(self, x):
        """A quantized graph only requantizes: float attention would not round reproducibly."""
        if self._is_quantized:
            return x
        scores = MatMul()(x, build.transpose(x, 0, 1, 3, 2))
        return MatMul()(Softmax(3)(Function("tanh")(scores)), x)

    def build_residual(self, x):
        channel_count = x.shape[-1]
        parameters = self._draw_parameters(channel_count, 1, 1, channel_count)
        branch = Conv(Window.create((1, 1)))(x, *parameters)
        if self._is_quantized:
            quantization = _draw_quantization(self._rng, self._dtype)
            branch = dequantize(quantize(branch, quantization, self._dtype), quantization)
        return self._choose([Add(), Add(), Sub(), Mul(), Max()])(branch, x)

    def build_squeeze_excite(self, x):
        reduction = self._choose(["mean", "mean", "max"])
        axes = self._choose([(1, 2), (1, 2), (3,), (2,)])
        gate = Reduce(reduction, axes)(x)
        return Mul()(x, gate if self._is_quantized else HardSigmoid()(gate))

    def build_pool(self, x):
        op_type = self._choose([MaxPool, AveragePool])
        return op_type(self._draw_window(x, is_pool=True))(x)

    def build_concat(self, x):
        axis = self._choose([3, 3, 3, 1, 2])
        return Concat(axis)(self._apply_fusable_activation(x), x)

    def build_resize(self, x):
        mode = self._choose(["nearest", "linear"])
        coordinates = self._choose(["half_pixel", "align_corners", "asymmetric"])
        for axis in (2, 1):
            size = self._choose([x.shape[axis] * 2, x.shape[axis] // 2 + 1, 9])
            x = Resize(axis, size, mode, coordinates)(x)
        return x

    def build_pad(self, x):
        pads = ((0, 0), *(self._choose([(0, 0), (1, 1), (0, 3)]) for _ in range(3)))
        mode = self._choose(["constant", "constant", "reflect", "edge"])
        return Pad(pads, mode)(x, build.make_constant_like(x, 0))

    def build_slice(self, x):
        axis = self._choose([1, 2, 3])
        size = x.shape[axis]
        second_half = Slice(axis, size // 2, size - size // 2)
        even_indices = Slice(axis, 0, (size + 1) // 2, 2)
        reversal = Slice(axis, size - 1, size, -1)
        return self._choose([second_half, even_indices, reversal])(x)

    def build_shuffle(self, x):
        return Gather(3)(x, Constant(self._rng.permutation(x.shape[-1])))

    def build_transpose(self, x):
        return build.transpose(x, 0, 2, 1, 3)

    def build_activation(self, x):
        slopes = Constant(self._rng.uniform(-1, 1, x.shape[-1]), np.float32)
        activations = [Sigmoid(), Gelu(), Function("tanh")]
        activations += [lambda x: Mul()(x, Sigmoid()(x)), lambda x: PRelu()(x, slopes)]
        return self._choose(activations)(x)

    def build_softmax(self, x):
        return Softmax(self._choose([3, 3, 2]))(x)

    def _choose(self, choices):
        return _choose(self._rng, choices)

    def _apply_fusable_activation(self, x):
        activation = self._choose([RELU, RELU6, HardSwish(), None, None])
        return activation(x) if activation else x

    def _draw_window(self, x, *, is_pool=False):
        """A pool's window has no dilation, and pads that are smaller than its kernel."""
        kernel = self._choose([(3, 3)] * 4 + [(5, 5), (2, 2), (1, 3), (4, 1), (7, 2), (1, 1)])
        strides = self._choose([(1, 1)] * 4 + [(2, 2), (2, 2), (1, 2), (3, 1)])
        dilations = None if is_pool else self._choose([(1, 1)] * 4 + [(2, 2), (1, 3)])
        window = Window.create(kernel, strides, dilations)
        if self._rng.random() < 0.6:
            return window.with_same_padding(x.shape[1:3])
        pads = [self._rng.integers(0, size, 2, endpoint=not is_pool).tolist() for size in kernel]
        return window.with_pads(list(map(tuple, pads)))

    def _draw_parameters(self, *weight_shape):
        """Return float nodes for weights of `weight_shape` and a bias, quantized if needed."""
        filter_count, *filter_shape = weight_shape
        deviation = 1 / np.sqrt(math.prod(filter_shape))
        if self._is_quantized:
            return self._draw_quantized_parameters(weight_shape, deviation)
        weights = self._rng.standard_normal(weight_shape) * deviation
        bias = self._rng.standard_normal(filter_count)
        return Constant(weights, np.float32), Constant(bias, np.float32)

    def _draw_quantized_parameters(self, weight_shape, deviation):
        """As in TFLite, uint8 weights have a zero point, and int8 weights a scale per filter."""
        filter_count = weight_shape[0]
        if self._dtype == np.uint8:
            weight_dtype = np.uint8
            quantization = Quantization(deviation / 90, self._choose([0, 255, 128, 120, 141]))
        else:
            weight_dtype = np.int8
            scales = self._rng.uniform(0.5, 2, filter_count) * deviation / 90
            quantization = Quantization(scales, axis=0)
        bias_scale = np.multiply(
            self._source.quantization.scale, quantization.scale, dtype=np.float32
        )
        bias_signs = self._rng.integers(-1, 1, filter_count, np.int32, endpoint=True)
        bias = bias_signs * self._choose([999, 999, 999, 2**31 - 1])
        weights = _draw_integers_with_extremes(self._rng, weight_shape, weight_dtype)
        return (
            dequantize(Constant(weights), quantization),
            dequantize(Constant(bias), Quantization(bias_scale, axis=0)),
        )


def _choose(rng, choices):
    return choices[rng.integers(len(choices))]


def _draw_quantization(rng, dtype):
    """Draw a scale and a zero point, which is often at a limit of `dtype`, and 0 for 16 bits."""
    limits = np.iinfo(dtype)
    zero_point = _choose(rng, [limits.min, limits.max, 0, rng.integers(limits.min, limits.max)])
    return Quantization(rng.uniform(2, 12) / limits.max, 0 if limits.bits > 8 else zero_point)


def _draw_integers_with_extremes(rng, shape, dtype):
    """Draw uniform integers, and replace a fifth of them with the limits of `dtype`."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    extremes = np.array([limits.min, limits.max], dtype)[rng.integers(0, 2, shape)]
    return np.where(rng.random(shape) < 0.2, extremes, values)
