"""Checks the invariants of a CPU plan that the generated code relies on. It runs in tests."""

from collections import defaultdict
from collections.abc import Iterator

from ulna.backends.common.buffer_assignment import BufferAssignment
from ulna.backends.cpu.compiler.pipelining import KernelSchedule
from ulna.backends.cpu.compiler.plan_printer import format_plan
from ulna.backends.cpu.kernels.views import Buffer, View
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.ir.dims import get_size_hint
from ulna.ir.verifier import VerificationError


def verify_plan(assignment: BufferAssignment[View], schedule: KernelSchedule) -> None:
    """Raise a `VerificationError` that lists the violated invariants, if there are any."""
    errors = [
        *_check_view_types(assignment),
        *_check_bounds(schedule),
        *_check_data_flow(assignment, schedule),
        *_check_pipelines(schedule),
        *_check_ring_buffers(schedule),
    ]
    if errors:
        lines = ["the cpu plan is invalid:", *errors, format_plan(assignment, schedule)]
        raise VerificationError("\n".join(lines))


def _check_view_types(assignment: BufferAssignment[View]) -> Iterator[str]:
    for node, view in assignment.views.items():
        if view.type != node.type:
            yield f"{node!r} is assigned a view of type {view.type}"


def _check_bounds(schedule: KernelSchedule) -> Iterator[str]:
    """Every static view that a kernel accesses must lie within its buffer."""
    for index, kernel in enumerate(schedule.kernels):
        for iteration_view in (*(read.iteration_view for read in kernel.reads), *kernel.outputs):
            view = iteration_view.view
            dims = (*view.shape, *view.strides, view.offset, view.buffer.size)
            if not all(isinstance(dim, int) for dim in dims):
                continue
            axes = zip(view.shape, view.strides, strict=True)
            extents = [get_size_hint((size - 1) * stride) for size, stride in axes]
            lowest = get_size_hint(view.offset) + sum(min(extent, 0) for extent in extents)
            highest = get_size_hint(view.offset) + sum(max(extent, 0) for extent in extents)
            if lowest < 0 or highest >= get_size_hint(view.buffer.size):
                yield (
                    f"kernel {index} accesses elements {lowest} to {highest} "
                    f"of a buffer of {view.buffer.size} elements"
                )


def _check_data_flow(assignment: BufferAssignment[View], schedule: KernelSchedule) -> Iterator[str]:
    """Kernels must write only the arena and the graph's outputs, and before reading them."""
    output_buffers = [view.buffer for view in assignment.outputs]

    def is_writable(buffer: Buffer) -> bool:
        first_output_space = MemorySpace.FIRST_IO + len(assignment.inputs)
        return buffer.space == MemorySpace.ARENA or buffer.space >= first_output_space

    written_buffers: set[Buffer] = set()
    for index, kernel in enumerate(schedule.kernels):
        for view, *_ in kernel.reads:
            if is_writable(view.buffer) and view.buffer not in written_buffers:
                yield f"kernel {index} reads a buffer that no earlier kernel writes"
        for output in kernel.outputs:
            written_buffers.add(output.buffer)
            if not is_writable(output.buffer):
                yield f"kernel {index} writes to the read-only memory space {output.buffer.space}"
    for index, buffer in enumerate(output_buffers):
        if buffer not in written_buffers:
            yield f"no kernel writes output {index}"


def _check_pipelines(schedule: KernelSchedule) -> Iterator[str]:
    indices = [
        index for pipeline in schedule.pipelines for index in schedule.get_kernel_indices(pipeline)
    ]
    if indices != list(range(len(schedule.kernels))):
        yield f"the pipelines run kernels {indices}, not each of {len(schedule.kernels)} in order"


def _check_ring_buffers(schedule: KernelSchedule) -> Iterator[str]:
    """A ring buffer must be private to one pipeline, and accessed only in its own rows."""
    pipeline_indices: dict[Buffer, set[int]] = defaultdict(set)
    for pipeline_index, pipeline in enumerate(schedule.pipelines):
        for index in schedule.get_kernel_indices(pipeline):
            kernel = schedule.kernels[index]
            for view in (*(read.iteration_view for read in kernel.reads), *kernel.outputs):
                row_stride = schedule.ring_row_strides.get(view.buffer)
                if row_stride is None:
                    continue
                pipeline_indices[view.buffer].add(pipeline_index)
                if view.buffer.space != MemorySpace.ARENA:
                    yield f"kernel {index} uses memory space {view.buffer.space} as a ring buffer"
                if view.row_stride != row_stride:
                    yield (
                        f"kernel {index} accesses a ring buffer with row stride {view.row_stride}, "
                        f"not {row_stride}"
                    )
    for indices in pipeline_indices.values():
        if len(indices) > 1:
            yield f"pipelines {sorted(indices)} share a ring buffer"
