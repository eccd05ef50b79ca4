"""The panel layout of constant weights, which the packed formats share.

A panel holds `nr` filters as `[step, filter, kr]`, so the microkernel reads it sequentially.
"""

from collections.abc import Callable
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.microkernel import Panel, WeightLoader
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.views import IterationView
from ulna.backends.cpu.runtime.command_buffer import CACHE_LINE_BYTES
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import Dim, get_size_hint
from ulna.ir.types import Array, DType, TensorType

_MAX_TILES_TO_PREFETCH: Final = 64
"""With this many tiles per panel, the cache misses of the first tile are negligible."""
_MIN_COMPUTE_BOUND_PIXELS: Final = 8


def is_memory_bound(problem: GemmProblem) -> bool:
    """Return whether fetching weights dominates, so that widening narrow ones is profitable."""
    return get_size_hint(problem.pixel_count) < _MIN_COMPUTE_BOUND_PIXELS


def pack_panels(weights: Array, config: GemmConfig) -> Array:
    """Rearrange `[group, filter, run, element]` weights into each group's sequence of panels.

    The last step of a run overlaps the previous step, with zero weights for the repeated
    elements, so that it ends at the end of the run. Only a run shorter than `kr` is overread.
    """
    group_count, filter_count, _, run_length = weights.shape
    kr = config.kr
    padded_filter_count = config.pad_filter_count(filter_count)
    overlap = -run_length % kr
    padding = [(0, 0), (0, padded_filter_count - filter_count), (0, 0), (0, overlap)]
    if overlap or padded_filter_count > filter_count:
        weights = np.pad(weights, padding)
    if overlap and run_length > kr:
        weights[..., -kr:] = np.roll(weights[..., -kr:], overlap, -1)
    steps = weights.reshape(group_count, padded_filter_count, -1, kr)
    packed = np.empty_like(steps, order="C")
    for first in range(0, filter_count, config.nr):
        panel = steps[:, first : first + config.nr].swapaxes(1, 2)
        packed[:, first : first + config.nr].reshape(panel.shape, copy=False)[...] = panel
    return packed.reshape(group_count, -1)


class PackedWeights:
    """Weights in panels. A load converts them from the stored dtype to the `rhs_dtype`."""

    varies_by_row = False

    def __init__(
        self,
        allocator: BufferAllocator,
        config: GemmConfig,
        shape: tuple[int, ...],
        dtype: DType,
        make_weights: Callable[[], Array],
        pixel_count: Dim = 1,
    ) -> None:
        """Allocate the panels in `dtype`. `make_weights` is called only when they are packed.

        It returns an array of `shape`, which is `[group, filter, run, element]`. `pixel_count`
        is the M of the GEMM, and determines whether the next panel is prefetched.
        """
        group_count, filter_count, run_count, run_length = shape
        self.config = config
        self.padded_filter_count = config.pad_filter_count(filter_count)
        padded_k_size = run_count * (run_length + -run_length % config.kr)
        packed_type = TensorType((group_count, self.padded_filter_count, padded_k_size), dtype)
        self.nbytes = get_size_hint(packed_type.nbytes)

        def pack_weights() -> Array:
            return pack_panels(make_weights().astype(dtype, copy=False), config)

        self.view = IterationView(allocator.allocate_weights(packed_type, pack_weights))
        self._filter_bytes = padded_k_size * dtype.itemsize
        # For a dynamic M, two tiles per panel is the case that needs the most prefetches per step.
        self._tile_count = -(-pixel_count // config.mr) if isinstance(pixel_count, int) else 2
        exceeds_l1 = self.nbytes > allocator.target.l1_bytes
        self._prefetches = exceeds_l1 and 1 < self._tile_count < _MAX_TILES_TO_PREFETCH

    @staticmethod
    def from_problem(problem: GemmProblem, config: GemmConfig, dtype: DType) -> PackedWeights:
        """Pack the constant weights of `problem` in `dtype`."""
        weights = problem.constant_weights
        assert weights is not None
        allocator = problem.kernel.allocator
        return PackedWeights(
            allocator, config, weights.shape, dtype, lambda: weights, problem.pixel_count
        )

    def get_panel(
        self,
        builder: KernelBuilder,
        filters: FilterBlock,
        *,
        row: Index = 0,
        pixel_count: Index = 1,
    ) -> Panel:
        first_filter = filters.group * self.padded_filter_count + filters.first
        panel = builder.get_row_pointer(self.view, first_filter)
        instruction = self.config.instruction
        vector_count = self.config.count_vectors(filters.size)
        vector_length = builder.lane_count * instruction.group_size
        vector_bytes = vector_length * panel.storage_dtype.itemsize
        step_bytes = vector_count * vector_bytes
        emit_prefetch = None
        if self._prefetches:
            emit_prefetch = self._make_prefetcher(
                builder, panel.pointer, filters.size, step_bytes, pixel_count
            )

        def make_loader(step: Index) -> WeightLoader:
            base = panel.pointer + step * step_bytes

            def load_vector(step_offset: int, vector_index: int) -> Value:
                if emit_prefetch and vector_index == 0:
                    emit_prefetch()
                pointer = base + (step_offset * step_bytes + vector_index * vector_bytes)
                if vector_index >= self.config.resident_vectors:
                    prototype = builder.make_constant(0, panel.storage_dtype, vector_length)
                    return pointer.load_volatile(prototype).convert(instruction.rhs_dtype)
                stored = pointer.load(panel.storage_dtype, vector_length)
                return stored.convert(instruction.rhs_dtype)

            return load_vector

        return make_loader

    def _make_prefetcher(
        self,
        builder: KernelBuilder,
        panel: Pointer,
        filter_count: int,
        step_bytes: int,
        pixel_count: Index,
    ) -> Callable[[], None]:
        """Return an emitter to call at each step. It spreads the next panel over all tiles."""
        panel_bytes = self.config.pad_filter_count(filter_count) * self._filter_bytes
        address = builder.make_variable(panel + panel_bytes)
        tile_count = (pixel_count + self.config.mr - 1) // self.config.mr
        increment, _ = builder.emit_divmod(tile_count + step_bytes - 1, tile_count)

        def emit_prefetch() -> None:
            for offset in range(0, -(-step_bytes // self._tile_count), CACHE_LINE_BYTES):
                (address.value + offset).prefetch(level=2)
            address.value += increment

        return emit_prefetch
