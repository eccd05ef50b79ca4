"""Epilogues without an anchor, and the copies that strided views cannot replace."""

from collections.abc import Sequence

from ulna.backends.common.buffer_assignment import OperandSlice
from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel
from ulna.backends.gpu.kernels.rows import (
    Row,
    emit_channels,
    emit_clamped_channels,
    gather_elements,
)
from ulna.backends.gpu.kernels.views import View
from ulna.codegen.wgsl.values import LANE_COUNT
from ulna.ir.dims import Dim


def emit_elementwise(context: KernelContext) -> KernelLabel:
    output = context.output
    with context.emit_shader() as builder:
        row_index, vec4_index = builder.emit_launch(output.row_count, output.vec4_count)
        context.store_result(builder, row_index, vec4_index, None, builder.is_active)
    return KernelLabel("elementwise")


def emit_output_copy(context: KernelContext) -> KernelLabel:
    context.emit_copy(context.get_operand(0), context.output)
    return KernelLabel("copy")


def emit_reshape(context: KernelContext) -> KernelLabel:
    output = context.output
    with context.emit_shader() as builder:
        row_index, vec4_index = builder.emit_launch(output.row_count, output.vec4_count)
        channels = emit_clamped_channels(builder, vec4_index, output.channel_count)
        flat_indices = channels + row_index * builder.load_dim(output.channel_count)
        value = gather_elements(builder, context.get_operand(0), flat_indices)
        context.store_result(builder, row_index, vec4_index, value, builder.is_active)
    return KernelLabel("reshape")


def emit_concat(copies: Sequence[OperandSlice[View]], context: KernelContext) -> KernelLabel:
    """Copy the operands in order, so that each may overwrite the rest of its last `vec4`."""
    for copy in copies:
        source = context.layer.get_view(copy.operand)
        if copy.view.is_aligned:
            context.emit_copy(source, copy.view)
        else:
            _emit_unaligned_copy(context, source, copy.start)
    return KernelLabel("concatenate")


def _emit_unaligned_copy(context: KernelContext, source: View, first_channel: Dim) -> None:
    """Copy `source` to the output from `first_channel` on, and preserve the earlier channels."""
    preserved_count = first_channel % LANE_COUNT
    destination = context.output.slice(
        axis=len(source.shape) - 1,
        start=first_channel - preserved_count,
        count=preserved_count + source.channel_count,
    )
    with context.emit_shader() as builder:
        row_index, vec4_index = builder.emit_launch(destination.row_count, destination.vec4_count)
        channels = emit_channels(builder, vec4_index) - builder.load_dim(preserved_count)
        clamped = channels.call("min", builder.load_dim(source.channel_count - 1)).call("max", 0)
        copied = Row.from_index(builder, source, row_index).gather_channels(clamped)
        row = Row.from_index(builder, destination, row_index)
        merged = (channels < 0).select(row.load_vec4(vec4_index), copied)
        row.store_vec4(vec4_index, merged, builder.is_active)
