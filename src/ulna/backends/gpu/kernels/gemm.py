"""The layers that are GEMMs: dense layers, direct convolutions and matrix products."""

import numpy as np

from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel
from ulna.backends.gpu.kernels.gemm_config import GemmConfig, GemmShape, Microkernel
from ulna.backends.gpu.kernels.gemm_tile import (
    UINT8_OFFSET,
    GemmTile,
    emit_gemm_shader,
    select_tuned_config,
)
from ulna.backends.gpu.kernels.images import Image, Pixel
from ulna.backends.gpu.kernels.rows import Row
from ulna.backends.gpu.kernels.shader import ShaderBuilder
from ulna.backends.gpu.kernels.views import View
from ulna.backends.gpu.kernels.weights import (
    PackedWeights,
    get_constant_weights,
    select_weight_dtype,
)
from ulna.codegen.wgsl.values import LANE_COUNT, Index, Value
from ulna.ir.dims import multiply_dims, require_static
from ulna.ir.nodes import Constant
from ulna.ir.types import INT8, INT32, INT64, UINT8
from ulna.ops.linear import Conv, Dense


def emit_dense(context: KernelContext) -> KernelLabel:
    """Emit a dense layer or a pointwise convolution."""
    op = context.node.op
    assert isinstance(op, Conv | Dense)
    source = context.ensure_aligned(context.get_operand(0))
    shape = GemmShape(1, source.row_count, context.output.channel_count, source.channel_count)
    config, weights = _configure_weights(context, shape, source)
    with emit_gemm_shader(context, shape, config) as (builder, tile):
        pixels = [
            Pixel(Row.from_index(builder, source, row_index), zero_point=op.zero_point)
            for row_index in tile.row_indices
        ]
        tile.accumulate_packed(pixels, weights)
        _store_with_bias(context, builder, tile, _get_bias(context, config), first_vec4_index=0)
    return KernelLabel("dense" if isinstance(op, Dense) else "pointwise", str(config))


def emit_direct_conv(context: KernelContext) -> KernelLabel:
    """Each group is one GEMM of the batch. Its filter count must be a multiple of four."""
    conv = context.node.op
    assert isinstance(conv, Conv)
    shape = get_conv_gemm_shape(context)
    operand = context.get_operand(0)
    grouped = operand.try_reshape((*operand.shape[:-1], conv.groups, shape.depth))
    assert grouped is not None
    source = context.ensure_uniform_rows(grouped)
    config, weights = _configure_weights(context, shape, source)
    with emit_gemm_shader(context, shape, config) as (builder, tile):
        image = Image(builder, source, conv.window, conv.zero_point)
        outputs = [
            builder.unravel_index(row_index, *context.output.shape[:-1])
            for row_index in tile.row_indices
        ]
        for tap, offset in image.emit_tap_loop():
            pixels = [
                image.locate_pixel(batch, (y, x), offset, tile.batch_index)
                for batch, y, x in outputs
            ]
            tile.accumulate_packed(pixels, weights, tap)
        first_vec4_index = tile.batch_index * builder.load_dim(shape.column_vec4_count)
        _store_with_bias(context, builder, tile, _get_bias(context, config), first_vec4_index)
    return KernelLabel("convolution", str(config))


def get_conv_gemm_shape(context: KernelContext) -> GemmShape:
    assert isinstance(context.node.op, Conv)
    group_count = context.node.op.groups
    filter_count, height, width, depth = require_static(context.node.inputs[1].shape)
    return GemmShape(
        batch_count=group_count,
        row_count=context.output.row_count,
        column_count=filter_count // group_count,
        depth=depth,
        tap_count=height * width,
    )


def emit_matmul(context: KernelContext) -> KernelLabel:
    """Emit a batched product of two run-time operands."""
    *batch_shape, row_count, column_count = context.output.shape
    operands = [context.ensure_aligned(context.get_operand(index)) for index in range(2)]
    lhs, rhs = (view.broadcast((*batch_shape, *view.shape[-2:])) for view in operands)
    shape = GemmShape(multiply_dims(batch_shape), row_count, column_count, lhs.channel_count)
    config = select_tuned_config(context, shape)
    with emit_gemm_shader(context, shape, config) as (builder, tile):
        first_row = tile.batch_index * builder.load_dim(row_count)
        rhs_row = Row.from_index(builder, rhs, tile.batch_index * builder.load_dim(shape.depth))

        def load_rhs(k_vec4_index: Index, k_lane: int, tile_column: int) -> Value:
            k = k_vec4_index * LANE_COUNT + k_lane
            if config.microkernel is Microkernel.SHARED:  # It also loads the last vec4's padding.
                k = builder.make_index(k).call("min", builder.load_dim(shape.depth - 1))
            return rhs_row.advance_rows(k).load_vec4(tile.vec4_indices[tile_column])

        pixels = [Pixel(Row.from_index(builder, lhs, first_row + row)) for row in tile.row_indices]
        tile.accumulate(pixels, load_rhs)
        results = [
            result._replace(row_index=first_row + result.row_index)
            for result in tile.emit_results()
        ]
        context.store_results(builder, results)
    return KernelLabel("matrix product", str(config))


def _configure_weights(
    context: KernelContext, shape: GemmShape, source: View
) -> tuple[GemmConfig, PackedWeights]:
    weights = get_constant_weights(context.node)
    storage_dtype = select_weight_dtype(
        weights, use_float16_storage=context.layer.use_float16_storage
    )
    is_int8 = (
        storage_dtype == INT8
        and source.buffer.storage_dtype in (INT8, UINT8)
        and context.node.dtype == INT32
        and isinstance(context.node.inputs[2], Constant)
    )
    config = select_tuned_config(context, shape, is_int8=is_int8)
    weight_shape = require_static(
        [shape.batch_count, shape.column_count, shape.tap_count, shape.depth]
    )
    return config, PackedWeights(
        lambda: weights.reshape(weight_shape), storage_dtype, shape, config
    )


def _get_bias(context: KernelContext, config: GemmConfig) -> View:
    """Return the bias. That of `I8_DOT4` includes the zero point's term, modulo `2**32`."""
    if config.microkernel is not Microkernel.I8_DOT4:
        return context.get_operand(2)
    source, _, bias = context.node.inputs
    assert isinstance(context.node.op, Conv | Dense)
    assert isinstance(bias, Constant)
    zero_point = context.node.op.zero_point - (UINT8_OFFSET if source.dtype == UINT8 else 0)
    weights = get_constant_weights(context.node)
    weight_sums = weights.reshape(len(weights), -1).sum(axis=1, dtype=INT64)
    return View.from_array(np.asarray(bias.value - zero_point * weight_sums).astype(INT32))


def _store_with_bias(
    context: KernelContext,
    builder: ShaderBuilder,
    tile: GemmTile,
    bias: View,
    first_vec4_index: Index,
) -> None:
    bias_row = Row.from_index(builder, bias)
    results = [
        result._replace(vec4_index=first_vec4_index + result.vec4_index)
        for result in tile.emit_results()
    ]
    biased_results = [
        result._replace(value=result.value + bias_row.load_vec4(result.vec4_index))
        for result in results
    ]
    context.store_results(builder, biased_results)
