"""Pipelining: groups consecutive kernels into pipelines, which run interleaved over row tiles.

In a pipeline, an intermediate tensor needs only a small ring buffer that stays in cache, and the
threads need no barrier between the kernels. In return, adjacent threads both compute the halo rows
between them, and the weights of all the kernels must stay in cache together.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from ulna.backends.cpu.compiler.pipeline_cost import KernelSummary, PipelineCostModel
from ulna.backends.cpu.kernels.base import Kernel
from ulna.backends.cpu.kernels.views import Buffer, IterationView
from ulna.backends.cpu.runtime.program import MemorySpace, Pipeline
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import Dim
from ulna.ops.cache_update import CacheUpdate

MAX_KERNELS_PER_PIPELINE: Final = 12


@dataclass(frozen=True)
class KernelSchedule:
    """Kernels in order of execution, and the pipelines that partition them."""

    kernels: tuple[Kernel, ...]
    pipelines: tuple[Pipeline, ...]
    ring_row_strides: Mapping[Buffer, Dim]
    """The ring buffers, each with its row size in elements. They leave the arena for scratch."""

    def get_kernel_indices(self, pipeline: Pipeline) -> range:
        return range(pipeline.first, pipeline.last + 1)


def build_pipelines(kernels: Sequence[Kernel], target: Target, max_threads: int) -> KernelSchedule:
    """Partition `kernels` into the pipelines with the fewest estimated cycles."""
    uses = _BufferUses(kernels)
    pipelines = _select_pipelines(kernels, uses, PipelineCostModel(target, max_threads))
    ring_row_strides = {
        output.buffer: output.row_stride
        for pipeline in pipelines
        for output in uses.list_local_outputs(pipeline.first, pipeline.last)
        if output.row_stride is not None
    }
    return KernelSchedule(tuple(kernels), pipelines, ring_row_strides)


def _select_pipelines(
    kernels: Sequence[Kernel], uses: _BufferUses, cost_model: PipelineCostModel
) -> tuple[Pipeline, ...]:
    """Find the optimal partition by dynamic programming over the prefixes of `kernels`."""
    summaries = [KernelSummary.from_kernel(kernel) for kernel in kernels]
    is_isolated = _find_isolated_kernels(kernels, cost_model.max_threads)
    # By prefix length: the fewest cycles, and the last pipeline of the partition that takes them.
    prefix_cycles = [0.0]
    last_pipelines: dict[int, Pipeline] = {}
    for last in range(len(kernels)):
        estimates = {last: cost_model.estimate_single_kernel(summaries[last])}
        for first in reversed(range(max(last + 1 - MAX_KERNELS_PER_PIPELINE, 0), last)):
            if is_isolated[first] or is_isolated[last] or not uses.can_stream(first, last):
                break
            local_buffers = {output.buffer for output in uses.list_local_outputs(first, last)}
            members = summaries[first : last + 1]
            estimates[first] = cost_model.estimate_pipeline(members, local_buffers)
        cycles = {first: prefix_cycles[first] + estimates[first].cycles for first in estimates}
        first = min(cycles, key=cycles.__getitem__)
        prefix_cycles.append(cycles[first])
        last_pipelines[last + 1] = Pipeline(first, last, *estimates[first][1:])

    pipelines = []
    prefix_length = len(kernels)
    while prefix_length > 0:
        pipelines.append(last_pipelines[prefix_length])
        prefix_length = pipelines[-1].first
    return tuple(reversed(pipelines))


def _find_isolated_kernels(kernels: Sequence[Kernel], max_threads: int) -> list[bool]:
    """Return whether each kernel must have a pipeline of its own.

    The threads of a longer pipeline split only its rows. A graph that updates a key-value cache
    mostly runs on one row, so its threads must be able to split the channels of each GEMM.
    """
    is_decoder = any(isinstance(kernel.group.nodes[0].op, CacheUpdate) for kernel in kernels)
    splits_channels = is_decoder and max_threads > 1
    return [splits_channels and kernel.weight_bytes > 0 for kernel in kernels]


class _BufferUses:
    """An index of the kernels that access each buffer. Kernel ranges include both ends."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = kernels
        self._user_indices: dict[Buffer, list[int]] = defaultdict(list)
        self._read_buffers: set[Buffer] = set()
        for index, kernel in enumerate(kernels):
            read_buffers = {access.iteration_view.buffer for access in kernel.reads}
            self._read_buffers |= read_buffers
            for buffer in read_buffers.union(output.buffer for output in kernel.outputs):
                self._user_indices[buffer].append(index)

    def list_local_outputs(self, first: int, last: int) -> Iterator[IterationView]:
        """Yield the arena outputs that kernels `first` to `last` read, and no others access."""
        for kernel in self._kernels[first : last + 1]:
            for output in kernel.outputs:
                buffer = output.buffer
                user_indices = self._user_indices[buffer]
                is_local = first <= user_indices[0] and user_indices[-1] <= last
                if is_local and buffer.space == MemorySpace.ARENA and buffer in self._read_buffers:
                    yield output

    def can_stream(self, first: int, last: int) -> bool:
        """Whether kernel `first` can pass its outputs row by row to the kernels up to `last`."""
        producer = self._kernels[first]
        if not (_iterates_output_rows(producer) and _iterates_output_rows(self._kernels[last])):
            return False
        for output in producer.outputs:
            indices = self._user_indices[output.buffer]
            for index in indices[bisect_right(indices, first) : bisect_right(indices, last)]:
                if not _accesses_same_rows(self._kernels[index], output):
                    return False
        return True


def _iterates_output_rows(kernel: Kernel) -> bool:
    """Whether row `n` of the kernel's iteration space writes row `n` of each output."""
    return all(output.rows == kernel.rows for output in kernel.outputs)


def _accesses_same_rows(kernel: Kernel, produced: IterationView) -> bool:
    """Whether `kernel` divides the buffer of `produced` into the same rows, and streams them."""
    row_stride = produced.row_stride
    for output in kernel.outputs:
        if output.buffer is produced.buffer and output.row_stride != row_stride:
            return False
    for view, row_map, is_streamable in kernel.reads:
        if view.buffer is produced.buffer:
            has_same_rows = row_stride is not None and view.row_stride == row_stride
            has_row_mapping = row_map is not None or view.rows == kernel.rows
            if not (is_streamable and has_same_rows and has_row_mapping):
                return False
    return True
