"""Formats a CPU plan as text, for dumps and tests."""

from collections.abc import Iterator

from ulna.backends.common.buffer_assignment import BufferAssignment
from ulna.backends.common.plan_printer import ViewFormatter, format_op_names
from ulna.backends.cpu.compiler.pipelining import KernelSchedule
from ulna.backends.cpu.kernels.base import Kernel
from ulna.backends.cpu.kernels.views import StorageFormat, View
from ulna.backends.cpu.runtime.program import MemorySpace, Pipeline


def format_plan(assignment: BufferAssignment[View], schedule: KernelSchedule) -> str:
    """Format each pipeline, its kernels, and the views that they read and write."""
    formatter = ViewFormatter(assignment.inputs, assignment.outputs)
    lines = []
    for pipeline_index, pipeline in enumerate(schedule.pipelines):
        lines.append(f"pipeline {pipeline_index}: {_format_tiling(pipeline)}")
        for kernel_index in schedule.get_kernel_indices(pipeline):
            kernel = schedule.kernels[kernel_index]
            lines.append(f"  kernel {kernel_index}: {_format_kernel(kernel)}")
            accesses = [("read ", access.iteration_view.view) for access in kernel.reads]
            accesses += [("write", output.view) for output in kernel.outputs]
            for verb, view in accesses:
                storage = ", ".join(_describe_storage(view, schedule))
                lines.append(f"    {verb} {formatter.format_view(view)} ({storage})")
    return "\n".join(lines)


def _format_tiling(pipeline: Pipeline) -> str:
    if pipeline.row_tile_bytes is None:
        return "no row tiles"
    return f"row tiles of {pipeline.row_tile_bytes} bytes"


def _format_kernel(kernel: Kernel) -> str:
    label = f"{kernel.name} {kernel.tile}".rstrip()
    return (
        f"{label} = {format_op_names(kernel.group.nodes)}; {type(kernel).__name__}, "
        f"rows={kernel.rows}, channel_blocks={kernel.channel_block_count}, "
        f"cycles={kernel.estimate_cycles():.0f}"
    )


def _describe_storage(view: View, schedule: KernelSchedule) -> Iterator[str]:
    buffer = view.buffer
    if buffer in schedule.ring_row_strides:
        yield "ring buffer"
    elif buffer.is_graph_io:
        yield "caller's buffer"
    else:
        yield MemorySpace(buffer.space).name.lower().replace("_", " ")
    if buffer.storage_format != StorageFormat(view.dtype):
        dtype, offset = buffer.storage_format
        yield f"stored as {dtype}" + (f" with offset {offset}" if offset else "")
    if buffer.row_padding:
        yield f"row padding {buffer.row_padding.before}+{buffer.row_padding.after}"
