"""Winograd's 3x3 convolution: an input transform, one GEMM per point, and an output transform."""

import functools
from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna.backends.common.winograd import (
    OUTPUT_TILE_SIZES,
    WinogradGuard,
    compute_guard,
    compute_transforms,
)
from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel
from ulna.backends.gpu.kernels.gemm import get_conv_gemm_shape
from ulna.backends.gpu.kernels.gemm_config import (
    LOAD_COST,
    GemmConfig,
    GemmShape,
    estimate_gemm_cost,
    select_gemm_config,
)
from ulna.backends.gpu.kernels.gemm_tile import emit_gemm_shader, select_tuned_config
from ulna.backends.gpu.kernels.images import Image, OutputTiling, Pixel
from ulna.backends.gpu.kernels.rows import Row
from ulna.backends.gpu.kernels.views import View
from ulna.backends.gpu.kernels.weights import PackedWeights, get_constant_weights
from ulna.backends.gpu.kernels.winograd_fallback import WinogradFallback
from ulna.backends.gpu.target import Target
from ulna.codegen.wgsl.values import Value
from ulna.ir.dims import get_size_hint, is_static, multiply_dims
from ulna.ir.types import FLOAT32, Array, TensorType
from ulna.ops.linear import Conv

_MAX_RELATIVE_COST: Final = 0.85
"""Winograd takes more memory and three more dispatches, so it must be clearly cheaper."""
_WEIGHT_PADDING_FACTOR: Final = 2
"""Bounds the growth of weights by packing."""


def try_emit_winograd_conv(context: KernelContext) -> KernelLabel | None:
    """Emit the convolution if Winograd applies and is faster. Otherwise emit nothing."""
    conv = context.node.op
    assert isinstance(conv, Conv)
    window = conv.window
    is_unit_3x3 = window.kernel == (3, 3) and window.strides == window.dilations == (1, 1)
    if not is_unit_3x3 or conv.groups != 1 or context.node.dtype != FLOAT32:
        return None
    kernels = {size: _WinogradKernel(context, size) for size in OUTPUT_TILE_SIZES}
    costs: dict[int | None, float] = {
        None: _MAX_RELATIVE_COST * _estimate_best_cost(get_conv_gemm_shape(context), context.target)
    }
    for size, kernel in kernels.items():
        if kernel.fits_limits():
            costs[size] = kernel.estimate_cost()
    sizes = sorted(costs, key=costs.__getitem__)
    if not is_static(context.output.shape):  # Other tiles may exceed a limit at larger sizes.
        sizes = [sizes[0], None]
    tile_size = context.select_parameter("winograd tile size", sizes[0], lambda _: sizes)
    if tile_size is None:
        return None
    guard = compute_guard(get_constant_weights(context.node))
    return kernels[tile_size].emit_shaders(guard) if guard else None


class _WinogradKernel:
    """F(`tile_size`, 3). Its scratch tensors are `[points, tiles, channels]`."""

    def __init__(self, context: KernelContext, tile_size: int) -> None:
        self._context = context
        self._transforms = compute_transforms(tile_size)
        self._input_tile_size = len(self._transforms.inputs)
        self._tiling = OutputTiling(context.output, tile_size, tile_size)
        point_count = self._input_tile_size**2
        tile_count = multiply_dims(self._tiling.tile_counts)
        depth = context.node.inputs[0].shape[-1]
        filter_count = context.output.channel_count
        self._shape = GemmShape(point_count, tile_count, filter_count, depth)
        self._inputs = View.allocate_padded(TensorType((point_count, tile_count, depth), FLOAT32))
        self._products = View.allocate_padded(
            TensorType((point_count, tile_count, filter_count), FLOAT32)
        )
        self._fallback = WinogradFallback(context, self._tiling)

    def fits_limits(self) -> bool:
        weight_count = self._shape.batch_count * self._shape.column_count * self._shape.depth
        weight_bytes = _WEIGHT_PADDING_FACTOR * weight_count * FLOAT32.itemsize
        sizes = self._inputs.buffer.nbytes, self._products.buffer.nbytes, weight_bytes
        fits_buffers = max(map(get_size_hint, sizes)) <= self._context.target.max_buffer_bytes
        return fits_buffers and self._fallback.fits_loop_limit()

    def estimate_cost(self) -> int:
        target = self._context.target
        transform_cost = self._input_tile_size**2 * (2 * LOAD_COST + self._input_tile_size)
        invocation_count = sum(
            max(get_size_hint(self._shape.row_count * view.vec4_count), target.min_invocation_count)
            for view in (self._inputs, self._products)
        )
        gemm_cost = _estimate_best_cost(self._shape, target)
        return gemm_cost + transform_cost * invocation_count + self._fallback.estimate_cost()

    def emit_shaders(self, guard: WinogradGuard) -> KernelLabel:
        name = f"winograd {self._tiling.width}x{self._tiling.height}"
        source = self._context.ensure_uniform_rows(self._context.get_operand(0))
        self._emit_input_transform(source)
        config = select_tuned_config(self._context, self._shape, parameter=f"{name} gemm")
        self._emit_gemm(config)
        self._emit_output_transform()
        self._fallback.emit_shader(source, guard)
        return KernelLabel(name, str(config))

    def _emit_input_transform(self, source: View) -> None:
        """Inputs that a partial tile reads beyond the image cancel out of its stored outputs."""
        conv = self._context.node.op
        assert isinstance(conv, Conv)
        tile_count = self._shape.row_count
        offsets = range(self._input_tile_size)
        with self._context.emit_shader() as builder:
            image = Image(builder, source, conv.window)
            tile_index, vec4_index = builder.emit_launch(tile_count, self._inputs.vec4_count)
            batch, tile_y, tile_x = builder.unravel_index(tile_index, *self._tiling.tile_counts)
            origin = tile_y * self._tiling.height, tile_x * self._tiling.width
            pixels = [
                [
                    image.locate_pixel(batch, origin, (y, x)).load_centered(vec4_index)
                    for x in offsets
                ]
                for y in offsets
            ]
            for point, value in enumerate(_transform_tile(self._transforms.inputs, pixels)):
                row_index = tile_index + point * builder.load_dim(tile_count)
                row = Row.from_index(builder, self._inputs, row_index)
                row.store_vec4(vec4_index, value, builder.is_active)

    def _emit_gemm(self, config: GemmConfig) -> None:
        weights = PackedWeights(self._transform_weights, FLOAT32, self._shape, config)
        with emit_gemm_shader(self._context, self._shape, config) as (builder, tile):
            first_row = tile.batch_index * builder.load_dim(self._shape.row_count)
            pixels = [
                Pixel(Row.from_index(builder, self._inputs, first_row + row_index))
                for row_index in tile.row_indices
            ]
            tile.accumulate_packed(pixels, weights)
            for row_index, vec4_index, value, should_store in tile.emit_results():
                row = Row.from_index(builder, self._products, first_row + row_index)
                row.store_vec4(vec4_index, value, should_store)

    def _transform_weights(self) -> Array:
        """Return `[points, filters, 1, depth]`."""
        weights = get_constant_weights(self._context.node)
        weights_by_tap = weights.reshape(len(weights), -1, weights.shape[-1])
        matrix = np.kron(self._transforms.weights, self._transforms.weights).astype(FLOAT32)
        transformed: Array = np.tensordot(matrix, weights_by_tap, (1, 1))
        return transformed[:, :, None]

    def _emit_output_transform(self) -> None:
        context = self._context
        size = self._input_tile_size
        tile_count = self._shape.row_count
        with context.emit_shader() as builder:
            tile_index, vec4_index = builder.emit_launch(tile_count, self._products.vec4_count)
            row_indices = [
                tile_index + point * builder.load_dim(tile_count) for point in range(size**2)
            ]
            products = [
                Row.from_index(builder, self._products, row_index).load_vec4(vec4_index)
                for row_index in row_indices
            ]
            product_rows = [products[start : start + size] for start in range(0, size**2, size)]
            tile = builder.unravel_index(tile_index, *self._tiling.tile_counts)
            bias = Row.from_index(builder, context.get_operand(2))
            outputs = _transform_tile(self._transforms.outputs, product_rows)
            values = [output + bias.load_vec4(vec4_index) for output in outputs]
            results = self._tiling.make_results(builder, tile, vec4_index, values)
            context.store_results(builder, results)


def _estimate_best_cost(shape: GemmShape, target: Target) -> int:
    return estimate_gemm_cost(select_gemm_config(shape, target), shape, target)


def _transform_tile(matrix: Array, tile: Sequence[Sequence[Value]]) -> list[Value]:
    """Return `matrix @ tile @ matrix.T` in row-major order."""
    matrix_rows = matrix.tolist()
    columns = [[_emit_dot(factors, row) for row in tile] for factors in matrix_rows]
    return [_emit_dot(factors, column) for factors in matrix_rows for column in columns]


def _emit_dot(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = [value * factor for factor, value in zip(factors, values, strict=True) if factor]
    return functools.reduce(Value.__add__, terms)
