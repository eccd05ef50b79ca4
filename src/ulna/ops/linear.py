"""Convolutions and matrix products.

On integers they are exact, and the result has the dtype of the bias. The caller selects a bias
dtype that cannot overflow, and subtracts the zero point from the weights.
"""

import math
from dataclasses import dataclass

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.dims import Dim, multiply_dims, require_static
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Node, Op
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, DType, TensorType
from ulna.ops.elementwise import broadcast_shapes, require_same_dtype
from ulna.ops.window import Window


class LinearOp(Op):
    """The base class of convolutions and matrix products."""

    zero_point: int
    """The quantized value that represents 0 in the first operand. It is subtracted first."""


@dataclass(frozen=True)
class Conv(LinearOp):
    """Convolve a channels-last image with `[filters, *kernel, channels / groups]` weights."""

    window: Window
    groups: int = 1
    zero_point: int = 0

    def infer(self, image: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        _validate_filters(self.window, self.groups, image, weights, bias)
        output_size = self.window.compute_output_size(image.shape[1:-1])
        shape = image.shape[0], *output_size, weights.shape[0]
        return TensorType(shape, _infer_accumulator_dtype(image, weights, bias))

    def evaluate(self, image: Array, weights: Array, bias: Array) -> Array:
        taps = self.window.extract_taps(_widen(image) - self.zero_point)
        accumulator = _widen(bias)
        for tap, x in taps:
            accumulator = accumulator + _multiply_grouped(
                x, _get_tap_weights(weights, tap), self.groups
            )
        return np.asarray(accumulator, bias.dtype)

    def count_macs(self, node: Node) -> Dim:
        return node.type.size * multiply_dims(node.inputs[1].shape[1:])


@dataclass(frozen=True)
class ConvTranspose(LinearOp):
    """The transpose of `Conv`: each input pixel is scattered into a window of the output.

    The weights have the layout of `Conv`. Each output axis is extended by `output_padding`, and is
    then cropped by the window's pads.
    """

    window: Window
    output_padding: tuple[Dim, ...]
    groups: int = 1
    zero_point: int = 0

    def infer(self, image: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        _validate_filters(self.window, self.groups, image, weights, bias)
        sizes = []
        uncropped_sizes = self._compute_uncropped_size(image)
        for size, (before, after) in zip(uncropped_sizes, self.window.pads, strict=True):
            message = f"the pads {before} and {after} leave nothing of an output of size {size}"
            require_at_least(size, before + after + 1, message)
            sizes.append(size - before - after)
        shape = image.shape[0], *sizes, weights.shape[0]
        return TensorType(shape, _infer_accumulator_dtype(image, weights, bias))

    def evaluate(self, image: Array, weights: Array, bias: Array) -> Array:
        operand_types = (TensorType(x.shape, x.dtype) for x in (image, weights, bias))
        shape = require_static(self.infer(*operand_types).shape)
        accumulator = np.zeros(shape, _widen(bias).dtype)
        centered = _widen(image) - self.zero_point
        for tap in np.ndindex(*self.window.kernel):
            source, destination = self.window.find_overlap(tap, shape[1:-1], image.shape[1:-1])
            accumulator[destination] += _multiply_grouped(
                centered[source], _get_tap_weights(weights, tap), self.groups
            )
        return np.asarray(accumulator + bias, bias.dtype)

    def count_macs(self, node: Node) -> Dim:
        return multiply_dims(node.inputs[0].shape[:-1]) * node.inputs[1].type.size

    def _compute_uncropped_size(self, image: TensorType) -> list[Dim]:
        sizes = []
        window = self.window
        axes = zip(
            image.shape[1:-1], window.strides, window.spans, self.output_padding, strict=True
        )
        for size, stride, span, output_padding in axes:
            require_at_least(size, 1, f"the image is empty: {image}")
            require_at_least(output_padding, 0, f"the output padding is negative: {output_padding}")
            sizes.append((size - 1) * stride + span + output_padding)
        return sizes


@dataclass(frozen=True)
class Dense(LinearOp):
    """Multiply the last axis by `[outputs, inputs]` weights, and add a bias."""

    zero_point: int = 0

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        if x.rank < 1 or weights.rank != 2:
            raise ShapeError(f"a dense layer cannot multiply {x} by {weights}")
        output_count, depth = weights.shape
        message = f"the input has {x.shape[-1]} features but the weights expect {depth}"
        require_equal(x.shape[-1], depth, message)
        _validate_bias(bias, output_count)
        return TensorType((*x.shape[:-1], output_count), _infer_accumulator_dtype(x, weights, bias))

    def evaluate(self, x: Array, weights: Array, bias: Array) -> Array:
        accumulator = _multiply_grouped(_widen(x) - self.zero_point, _widen(weights), 1)
        return np.asarray(accumulator + _widen(bias), bias.dtype)

    def count_macs(self, node: Node) -> Dim:
        return node.type.size * node.inputs[1].shape[1]


@dataclass(frozen=True)
class MatMul(LinearOp):
    """Multiply batches of matrices, broadcasting the batch axes. Integer sums wrap around."""

    zero_point = 0

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        message = f"a matrix product cannot multiply {left} by {right}"
        if min(left.rank, right.rank) < 2:
            raise ShapeError(message)
        require_equal(left.shape[-1], right.shape[-2], message)
        batch_shape = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        shape = *batch_shape, left.shape[-2], right.shape[-1]
        return TensorType(shape, require_same_dtype(left.dtype, right.dtype))

    def evaluate(self, left: Array, right: Array) -> Array:
        if left.dtype.kind in "iu":
            return np.asarray(left @ right)
        return np.asarray(_widen(left) @ _widen(right), left.dtype)

    def count_macs(self, node: Node) -> Dim:
        return node.type.size * node.inputs[0].shape[-1]


def is_depthwise(conv: Node) -> bool:
    """Return whether `conv` is a grouped `Conv` in which each filter reads one channel."""
    return isinstance(conv.op, Conv) and conv.op.groups > 1 and conv.inputs[1].shape[-1] == 1


def select_accumulator_dtype(
    input_dtype: DType, zero_point: int, weights: Array, bias: Array
) -> DType:
    """Return int32 if no accumulator can overflow it with these weights, and otherwise int64."""
    max_input = get_max_magnitude(input_dtype, zero_point)
    headroom = (1 << 31) - np.abs(bias.astype(FLOAT64))
    max_weight = max(float(weights.max(initial=0)), -float(weights.min(initial=0)))
    if np.all(max_weight * math.prod(weights.shape[1:]) * max_input < headroom):
        return INT32  # This bound usually suffices, and is much faster than the sums.
    weight_sums = np.abs(weights).sum(tuple(range(1, weights.ndim)), FLOAT64)
    return INT32 if np.all(weight_sums * max_input < headroom) else INT64


def get_max_magnitude(input_dtype: DType, zero_point: int) -> int:
    """Return the maximum of `abs(value - zero_point)` over the range of `input_dtype`."""
    dtype_info = np.iinfo(input_dtype)
    return int(max(dtype_info.max - zero_point, zero_point - dtype_info.min))


def _widen(array: Array) -> Array:
    """Widen for accumulation. float64 is exact on integers below 2**53, and has a fast matmul."""
    return array.astype(
        FLOAT64 if array.dtype.kind in "iu" else np.promote_types(array.dtype, FLOAT32)
    )


def _get_tap_weights(weights: Array, tap: tuple[int, ...]) -> Array:
    """Return the `[filters, channels / groups]` weights of one kernel position."""
    return _widen(np.moveaxis(weights, 0, -2)[tap])


def _multiply_grouped(x: Array, weights: Array, groups: int) -> Array:
    """Multiply `[..., channels]` by `[filters, channels / groups]`, separately for each group."""
    filter_count, depth = weights.shape
    pixel_shape = x.shape[:-1]
    if depth == 1:
        return np.asarray(np.repeat(x, filter_count // groups, -1) * weights[:, 0])
    rows = x.reshape(int(np.prod(pixel_shape)), groups, depth).swapaxes(0, 1)
    products = rows @ weights.reshape(groups, filter_count // groups, depth).swapaxes(1, 2)
    return np.asarray(products.swapaxes(0, 1).reshape(*pixel_shape, filter_count))


def _validate_filters(
    window: Window, groups: int, image: TensorType, weights: TensorType, bias: TensorType
) -> None:
    if image.rank != weights.rank or weights.shape[1:-1] != window.kernel:
        raise ShapeError(f"weights {weights} do not fit a {window.kernel} window over {image}")
    filter_count, *_, depth = require_static(weights.shape)
    if groups < 1 or filter_count % groups or not filter_count * depth:
        raise ShapeError(f"weights {weights} cannot be split into {groups} groups")
    message = f"the image has {image.shape[-1]} channels but the weights expect {depth * groups}"
    require_equal(image.shape[-1], depth * groups, message)
    _validate_bias(bias, filter_count)


def _validate_bias(bias: TensorType, output_count: Dim) -> None:
    if bias.shape != (output_count,):
        raise ShapeError(f"the bias is {bias}, but there are {output_count} output channels")


def _infer_accumulator_dtype(*operands: TensorType) -> DType:
    if all(operand.dtype.kind in "iu" for operand in operands):
        return operands[-1].dtype
    return require_same_dtype(*(operand.dtype for operand in operands))
