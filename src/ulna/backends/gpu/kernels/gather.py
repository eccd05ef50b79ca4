"""Gather along one axis, and resize, which is a weighted sum of gathers."""

import numpy as np

from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel, RuntimeIndices
from ulna.backends.gpu.kernels.rows import Row
from ulna.backends.gpu.kernels.shader import ShaderBuilder
from ulna.backends.gpu.kernels.views import ConstantBuffer, View
from ulna.codegen.wgsl.builder import Variable
from ulna.codegen.wgsl.math import convert_value
from ulna.codegen.wgsl.values import Value
from ulna.errors import UnsupportedError
from ulna.ir.dims import Dim, is_static, multiply_dims
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32, INT32
from ulna.ops.generators import PadSourceIndices
from ulna.ops.indexing import Gather, validate_indices
from ulna.ops.resize import Resize, ResizeTaps


class _AxisGather:
    """Launches one invocation per output `vec4`, which reads the first operand along `axis`."""

    def __init__(self, context: KernelContext, builder: ShaderBuilder, axis: int) -> None:
        output = context.output
        self._context = context
        self._builder = builder
        self._source = context.get_operand(0)
        self._row_index, self._vec4_index = builder.emit_launch(output.row_count, output.vec4_count)
        self._is_channel_axis = axis == len(output.shape) - 1
        if not self._is_channel_axis:
            outer_size = multiply_dims(output.shape[:axis])
            inner_size = multiply_dims(output.shape[axis + 1 : -1])
            outer_index, self._axis_index, inner_index = builder.unravel_index(
                self._row_index, outer_size, output.shape[axis], inner_size
            )
            outer_stride = builder.load_dim(self._source.shape[axis] * inner_size)
            self._first_source_row = outer_index * outer_stride + inner_index
            self._source_row_step = builder.load_dim(inner_size)

    def load_table(self, table: Row) -> Value:
        """Load this invocation's elements of `table`, which has one per index along the axis."""
        if self._is_channel_axis:
            return table.load_vec4(self._vec4_index)
        return table.gather_channels(self._axis_index)

    def load_indices(self, table: Row) -> Value:
        return convert_value(self.load_table(table), INT32)

    def load_source(self, indices: Value) -> Value:
        """Load the operand at `indices` along the axis, which must be in range."""
        if self._is_channel_axis:
            row = Row.from_index(self._builder, self._source, self._row_index)
            return row.gather_channels(indices)
        row_index = self._first_source_row + indices.extract_lane(0) * self._source_row_step
        return Row.from_index(self._builder, self._source, row_index).load_vec4(self._vec4_index)

    def store_result(self, value: Value) -> None:
        self._context.store_result(
            self._builder, self._row_index, self._vec4_index, value, self._builder.is_active
        )


def emit_gather(context: KernelContext) -> KernelLabel:
    """Gather by 1-D indices. Those that are unknown at compile time are validated after the run."""
    op = context.node.op
    assert isinstance(op, Gather)
    source, indices = context.node.inputs
    axis_size = source.shape[op.axis]
    is_in_range = True
    if isinstance(indices, Constant) and isinstance(axis_size, int):
        validate_indices(indices.value, axis_size, op.allow_negative)
        table = View.from_array(np.asarray(indices.value.astype(INT32) % axis_size))
    elif isinstance(indices.op, PadSourceIndices):
        table = context.get_operand(1)
    else:
        table = _register_runtime_indices(context, axis_size, allow_negative=op.allow_negative)
        is_in_range = False
    with context.emit_shader() as builder:
        gather = _AxisGather(context, builder, op.axis)
        index_values = gather.load_indices(Row.from_index(builder, table))
        if not is_in_range:
            index_values = _clamp_indices(builder, index_values, axis_size)
        gather.store_result(gather.load_source(index_values))
    return KernelLabel("gather")


def _register_runtime_indices(
    context: KernelContext, axis_size: Dim, *, allow_negative: bool
) -> View:
    """Return the second operand in a buffer that the host reads back and validates."""
    view = context.get_operand(1)
    if isinstance(view.buffer, ConstantBuffer):
        readable = View.allocate_padded(view.type)
        context.emit_copy(view, readable)
        view = readable
    context.runtime_indices.append(RuntimeIndices(view, axis_size, allow_negative))
    return view


def _clamp_indices(builder: ShaderBuilder, indices: Value, axis_size: Dim) -> Value:
    """Count negative `indices` from the end. Clamp invalid ones, so that loads stay in bounds."""
    wrapped = (indices < 0).select(indices + builder.load_dim(axis_size), indices)
    return wrapped.call("min", builder.load_dim(axis_size - 1)).call("max", 0)


def emit_resize(context: KernelContext) -> KernelLabel:
    op = context.node.op
    assert isinstance(op, Resize)
    input_size = context.node.inputs[0].shape[op.axis]
    if op.antialias and not is_static([op.size, input_size]):
        raise UnsupportedError("an antialiased resize requires a static axis")
    tap_indices = View.from_generator(ResizeTaps(op, input_size, False))
    tap_weights = View.from_generator(ResizeTaps(op, input_size, True))
    with context.emit_shader() as builder:
        gather = _AxisGather(context, builder, op.axis)
        if op.mode == "nearest":
            result = gather.load_source(gather.load_indices(Row.from_index(builder, tap_indices)))
        else:
            accumulator = Variable(builder.make_constant(0, FLOAT32))
            with builder.use_exact_arithmetic(context.layer.is_exact):
                for tap in builder.emit_for(tap_indices.row_count):
                    indices = gather.load_indices(Row.from_index(builder, tap_indices, tap))
                    inputs = convert_value(gather.load_source(indices), FLOAT32)
                    partial_sum = accumulator.load()
                    weights = gather.load_table(Row.from_index(builder, tap_weights, tap))
                    accumulator.store(partial_sum + inputs * weights)
            result = accumulator.load()
        gather.store_result(result)
    return KernelLabel("resize")
