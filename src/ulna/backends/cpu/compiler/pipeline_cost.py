"""Estimates the cycles of a pipeline of kernels, and selects its row tile."""

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Final, NamedTuple, Self

import numpy as np

from ulna.backends.cpu.kernels.base import BufferAccess, Kernel
from ulna.backends.cpu.kernels.views import Buffer
from ulna.backends.cpu.runtime.program import MemorySpace, WindowRows
from ulna.backends.cpu.runtime.work_partition import (
    MIN_CYCLES_PER_THREAD,
    Workloads,
    select_thread_grids,
)
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import get_size_hint

_L2_FRACTION_PER_PIPELINE: Final = 0.6
"""The working set of a row tile stays in the L2 cache if it is below this fraction of it."""
_INPUT_TILES_PER_L2: Final = 3
"""A single kernel's row tile reads at most the size of the L2 cache divided by this."""
_MIN_CYCLES_PER_FETCH_CYCLE: Final = 8
"""A row tile computes this much longer than it takes to fetch weights that exceed the L2 cache."""
_PACKING_CYCLES_PER_BYTE: Final = 0.2
"""The cost of packing or transforming the input, in a kernel that has a workspace for that."""


class _Read(NamedTuple):
    buffer: Buffer
    byte_count: int
    rows_per_output_row: float
    halo_rows: int
    """The input rows that two adjacent ranges of output rows both read."""

    @classmethod
    def from_access(cls, access: BufferAccess, output_row_count: int) -> Self:
        view = access.iteration_view.view
        element_count = min(get_size_hint(view.type.size), get_size_hint(view.buffer.size))
        match access.row_map:
            case None:
                halo_rows = 0
            case WindowRows(span=span, stride=stride):
                halo_rows = max(span - stride, 0)
            case _:
                halo_rows = 1
        return cls(
            buffer=view.buffer,
            byte_count=element_count * view.storage_format.dtype.itemsize,
            rows_per_output_row=get_size_hint(access.iteration_view.rows) / output_row_count,
            halo_rows=halo_rows,
        )


class _Write(NamedTuple):
    buffer: Buffer
    byte_count: int


@dataclass(frozen=True, kw_only=True)
class KernelSummary:
    """The work and the memory traffic of a kernel, at the size hints."""

    cycles: float
    row_count: int
    has_static_rows: bool
    row_granularity: int
    channel_block_count: int
    weight_bytes: int
    has_workspace: bool
    reads: Sequence[_Read]
    """The reads of all buffers but weights."""
    writes: Sequence[_Write]

    @classmethod
    def from_kernel(cls, kernel: Kernel) -> Self:
        row_count = get_size_hint(kernel.rows)
        reads = [
            _Read.from_access(access, row_count)
            for access in kernel.reads
            if access.iteration_view.buffer.space != MemorySpace.WEIGHTS
        ]
        writes = [
            _Write(output.buffer, get_size_hint(output.view.storage_bytes))
            for output in kernel.outputs
        ]
        return cls(
            cycles=kernel.estimate_cycles(),
            row_count=row_count,
            has_static_rows=isinstance(kernel.rows, int),
            row_granularity=kernel.row_granularity,
            channel_block_count=get_size_hint(kernel.channel_block_count),
            weight_bytes=kernel.weight_bytes,
            has_workspace=kernel.workspace_bytes != 0,
            reads=reads,
            writes=writes,
        )

    @property
    def row_unit_count(self) -> int:
        """The number of parts into which threads can divide the rows."""
        return math.ceil(self.row_count / self.row_granularity)

    def compute_tile_bytes(self, tile_rows: int) -> int:
        """Return the size of `tile_rows` rows of the first output, rounded up."""
        return -(-self.writes[0].byte_count * tile_rows // self.row_count)


class PipelineEstimate(NamedTuple):
    """The cycles of a pipeline, with the parameters of `Pipeline` that achieve them."""

    cycles: float
    row_tile_bytes: int | None
    weight_cycles: float
    input_fraction: float = 0
    packing_fraction: float = 0


@dataclass(frozen=True)
class PipelineCostModel:
    """Estimates the cycles of the slowest of up to `max_threads` threads on `target`."""

    target: Target
    max_threads: int

    def estimate_single_kernel(self, kernel: KernelSummary) -> PipelineEstimate:
        """Estimate a pipeline of one kernel, whose threads split its rows and channel blocks."""
        costs = self.target.costs
        read_bytes = sum(read.byte_count for read in kernel.reads)
        kernel_cycles = max(kernel.cycles, 1)
        weight_cycles = self._estimate_weight_cycles(kernel.weight_bytes)
        # Another core wrote half of the input, and each read of that takes about twice as long.
        input_cycles = 2 * read_bytes * costs.l2_cycles_per_byte
        packing_cycles = read_bytes * _PACKING_CYCLES_PER_BYTE if kernel.has_workspace else 0
        packing_cycles = min(packing_cycles, kernel_cycles / 2)
        split_costs = weight_cycles, input_cycles / kernel_cycles, packing_cycles / kernel_cycles

        # Unlike a pipeline's row tiles, a single pass hides the latency of uncached weights.
        streaming_cycles = kernel.weight_bytes * costs.l2_cycles_per_byte
        sizes = kernel.row_unit_count, kernel.channel_block_count, kernel_cycles
        fields = *sizes, streaming_cycles, *split_costs[1:]
        workloads = Workloads(*(np.array([field]) for field in fields))
        grid = select_thread_grids(workloads, self.max_threads)
        thread_count = int(grid.row_cell_count[0] * grid.block_cell_count[0])
        cycles = float(grid.cycles[0]) + costs.cycles_per_work_item
        cycles += self._estimate_traffic_cycles(kernel, frozenset()) / thread_count
        cycles += self._estimate_barrier_cycles(thread_count)
        tile_bytes = self._select_single_kernel_tile_bytes(kernel, read_bytes)
        return PipelineEstimate(cycles, tile_bytes, *split_costs)

    def estimate_pipeline(
        self, kernels: Sequence[KernelSummary], ring_buffers: Set[Buffer]
    ) -> PipelineEstimate:
        """Estimate a pipeline of several kernels at its best row tile."""
        row_count = kernels[-1].row_count
        thread_count = self._select_thread_count(
            kernels[-1].row_unit_count, sum(x.cycles for x in kernels)
        )
        work_cycles = self._estimate_work_cycles(kernels, ring_buffers, thread_count)
        weight_bytes = sum(kernel.weight_bytes for kernel in kernels)
        ring_bytes, halo_bytes = _compute_ring_bytes(kernels, ring_buffers)
        dispatch_cycles = self.target.costs.cycles_per_work_item * len(kernels)

        def estimate_cycles(tile_rows: int) -> float:
            tile_count = math.ceil(row_count / thread_count / tile_rows)
            working_set_bytes = weight_bytes + halo_bytes + ring_bytes * tile_rows / row_count
            cycles_per_byte = self._get_cycles_per_byte(working_set_bytes)
            cycles_per_tile = dispatch_cycles + weight_bytes * cycles_per_byte
            ring_cycles = 2 * ring_bytes / thread_count * cycles_per_byte  # One write, one read.
            return work_cycles + tile_count * cycles_per_tile + ring_cycles

        min_tile_rows = max(
            math.ceil(kernel.row_granularity * row_count / kernel.row_count) for kernel in kernels
        )
        max_shift = max(row_count // min_tile_rows, 1).bit_length()
        candidates = (min_tile_rows << shift for shift in range(max_shift + 1))
        tile_rows = min(candidates, key=estimate_cycles)
        tile_bytes = kernels[-1].compute_tile_bytes(tile_rows)
        weight_cycles = self._estimate_weight_cycles(weight_bytes)
        return PipelineEstimate(estimate_cycles(tile_rows), tile_bytes, weight_cycles)

    def _estimate_weight_cycles(self, weight_bytes: int) -> float:
        """Estimate the stalls of one pass over `weight_bytes`, which are never in the L1 cache."""
        return weight_bytes * self._get_cycles_per_byte(max(weight_bytes, self.target.l1_bytes))

    def _select_single_kernel_tile_bytes(
        self, kernel: KernelSummary, read_bytes: int
    ) -> int | None:
        """Every channel block reads a tile's input, so that input should stay in the L2 cache.

        Every tile also reads all the weights, which takes precedence if they are large.
        """
        if kernel.channel_block_count == 1 or not read_bytes:
            return None
        tile_count = read_bytes / (self.target.l2_bytes / _INPUT_TILES_PER_L2)
        if kernel.weight_bytes > self.target.l2_bytes:
            fetch_cycles = kernel.weight_bytes / self.target.costs.memory_bytes_per_cycle
            tile_count = min(tile_count, kernel.cycles / fetch_cycles / _MIN_CYCLES_PER_FETCH_CYCLE)
        if kernel.has_static_rows:
            tile_count = math.ceil(tile_count)
            if tile_count <= 1:
                return None
        return kernel.compute_tile_bytes(math.ceil(kernel.row_count / tile_count))

    def _estimate_work_cycles(
        self, kernels: Sequence[KernelSummary], ring_buffers: Set[Buffer], thread_count: int
    ) -> float:
        """Estimate the cycles that do not depend on the row tile, recomputed halos included."""
        thread_fraction = _compute_thread_fraction(kernels[-1].row_unit_count, thread_count)
        neighbor_count = min(thread_count - 1, 2)
        # The rows beyond its own range that a thread computes for the kernels that follow.
        extra_rows: dict[Buffer, float] = defaultdict(float)
        cycles = self._estimate_barrier_cycles(thread_count)
        for kernel in reversed(kernels):
            extra_output_rows = max(extra_rows[write.buffer] for write in kernel.writes)
            fraction = thread_fraction + extra_output_rows / kernel.row_count * neighbor_count / 2
            traffic_cycles = self._estimate_traffic_cycles(kernel, ring_buffers)
            cycles += fraction * (kernel.cycles + traffic_cycles)
            for read in kernel.reads:
                extra_input_rows = extra_output_rows * read.rows_per_output_row + read.halo_rows
                extra_rows[read.buffer] = max(extra_rows[read.buffer], extra_input_rows)
        return cycles

    def _estimate_traffic_cycles(self, kernel: KernelSummary, ring_buffers: Set[Buffer]) -> float:
        """Estimate the cycles that `kernel` stalls on its buffers, other than `ring_buffers`."""
        costs = self.target.costs
        cycles = 0.0
        accesses: list[_Read | _Write] = [*kernel.reads, *kernel.writes]
        for access in accesses:
            if access.buffer not in ring_buffers:
                is_in_l2 = access.byte_count < self.target.l2_bytes // 2
                rate = costs.l2_cycles_per_byte if is_in_l2 else costs.memory_cycles_per_byte
                cycles += access.byte_count * rate
        return cycles

    def _get_cycles_per_byte(self, working_set_bytes: float) -> float:
        if working_set_bytes < self.target.l1_bytes:
            return 0
        if working_set_bytes < self.target.l2_bytes * _L2_FRACTION_PER_PIPELINE:
            return self.target.costs.l2_cycles_per_byte
        return self.target.costs.memory_cycles_per_byte

    def _estimate_barrier_cycles(self, thread_count: int) -> float:
        return self.target.costs.cycles_per_barrier if thread_count > 1 else 0

    def _select_thread_count(self, max_task_count: int, cycles: float) -> int:
        return max(1, min(self.max_threads, max_task_count, int(cycles // MIN_CYCLES_PER_THREAD)))


def _compute_thread_fraction(item_count: int, thread_count: int) -> float:
    """Return the fraction of `item_count` indivisible items that the busiest thread gets."""
    return math.ceil(item_count / thread_count) / item_count


def _compute_ring_bytes(
    kernels: Sequence[KernelSummary], ring_buffers: Set[Buffer]
) -> tuple[int, float]:
    """Return the bytes that pass through `ring_buffers`, and the size of their halo rows."""
    halo_rows: dict[Buffer, int] = defaultdict(int)
    for kernel in kernels:
        for read in kernel.reads:
            halo_rows[read.buffer] = max(halo_rows[read.buffer], read.halo_rows)
    ring_bytes = 0
    halo_bytes = 0.0
    for kernel in kernels:
        for buffer, byte_count in kernel.writes:
            if buffer in ring_buffers:
                ring_bytes += byte_count
                halo_bytes += byte_count / kernel.row_count * halo_rows[buffer]
    return ring_bytes, halo_bytes
