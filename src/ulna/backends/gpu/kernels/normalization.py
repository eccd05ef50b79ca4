"""Layer and RMS normalization along the last axis. The scale and the shift are the epilogue."""

from collections.abc import Callable

from ulna.backends.common.normalization import Normalize
from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel
from ulna.backends.gpu.kernels.reduction import Reducer, emit_reduction_shader, emit_row_loop
from ulna.codegen.wgsl.values import Value
from ulna.ir.types import FLOAT32


def emit_normalization(context: KernelContext) -> KernelLabel:
    """Compute the statistics of each row in separate passes, and then normalize it."""
    op = context.node.op
    assert isinstance(op, Normalize)
    source = context.get_operand(0)
    with emit_reduction_shader(context, (source.row_count,), source.vec4_count) as (builder, item):
        (row_index,) = item
        mean_terms: list[Value] = []

        def subtract_mean(value: Value) -> Value:
            for mean_term in mean_terms:
                value -= mean_term
            return value

        def compute_mean(transform: Callable[[Value], Value]) -> Value:
            reducer = Reducer(builder, "mean", FLOAT32, source.channel_count)
            for _, value, mask in emit_row_loop(builder, source, row_index):
                reducer.accumulate(transform(value), mask)
            return reducer.compute_result(builder.load_dim(source.channel_count), across_lanes=True)

        if op.subtracts_mean:
            mean_terms.append(compute_mean(subtract_mean))
            # The first term's rounding error matters if the mean is large beside the deviation.
            mean_terms.append(compute_mean(subtract_mean))
        mean_square = compute_mean(lambda value: subtract_mean(value) * subtract_mean(value))
        factor = 1 / (mean_square + op.epsilon).call("sqrt")
        for vec4_index, value, _ in emit_row_loop(builder, source, row_index):
            result = subtract_mean(value) * factor
            context.store_result(builder, row_index, vec4_index, result, builder.is_active)
    return KernelLabel("layer norm" if op.subtracts_mean else "rms norm")
