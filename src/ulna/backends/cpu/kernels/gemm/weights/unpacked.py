"""Weights that are known only at run time. They are read as a row-major K x N matrix."""

from dataclasses import dataclass
from typing import Final

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.kernels.gemm.config import GemmConfig
from ulna.backends.cpu.kernels.gemm.microkernel import Panel, WeightLoader
from ulna.backends.cpu.kernels.gemm.problem import GemmProblem, view_as_matrix_batch
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import IterationView
from ulna.codegen.llvm.values import Index, Value
from ulna.ir.dims import Dim, get_size_hint

_MIN_TILES_PER_COPY: Final = 6
"""Copying a panel takes about as long as multiplying it by one tile."""


class UnpackedFormat:
    """Reads the right operand of a `MatMul` in place, and transposes run-time OHWI weights."""

    allows_k_split = False

    def is_applicable(self, problem: GemmProblem) -> bool:
        return problem.constant_weights is None

    def pack(self, problem: GemmProblem, config: GemmConfig) -> UnpackedWeights | CopiedPanels:
        kernel = problem.kernel
        allocator = kernel.allocator
        node = problem.node
        constraint = kernel.get_layout_constraint(node, 1, kernel.target)
        view = allocator.get_view(node.inputs[1])
        if problem.is_matmul:
            view = allocator.satisfy_constraint(view, constraint)
            view = view_as_matrix_batch(view.broadcast((*node.shape[:-2], *view.shape[-2:])))
            weights = UnpackedWeights(kernel.add_read(view), problem.filter_count)
            return (
                CopiedPanels(weights, config) if _should_copy_panels(problem, config) else weights
            )
        view = allocator.copy_view(view.transpose([*range(1, len(view.shape)), 0]), constraint)
        column_count = view.shape[-1]
        view = allocator.reshape_view(view, (1, 1, view.type.size // column_count, column_count))
        return UnpackedWeights(kernel.add_read(view, is_streamable=False), problem.filter_count)


def _should_copy_panels(problem: GemmProblem, config: GemmConfig) -> bool:
    """Return whether many tiles read a panel whose strided rows would conflict in the cache."""
    matrix_bytes = get_size_hint(problem.run_length * problem.filter_count) * problem.lhs_itemsize
    return (
        matrix_bytes > 2 * problem.kernel.target.l1_bytes
        and get_size_hint(problem.filter_count) > 2 * config.nr
        and get_size_hint(problem.kernel.output.width) >= _MIN_TILES_PER_COPY * config.mr
    )


@dataclass
class UnpackedWeights:
    """A batch of K x N matrices: either one matrix, or one for each output row."""

    matrices: IterationView
    """Each row of the view is a matrix, and each pixel holds the weights of one step."""
    filters_per_group: Dim
    nbytes: int = 0
    varies_by_row: bool = True

    def get_panel(
        self,
        builder: KernelBuilder,
        filters: FilterBlock,
        *,
        row: Index = 0,
        pixel_count: Index = 1,
    ) -> Panel:
        matrix = builder.get_row_pointer(self.matrices, 0 if self.matrices.rows == 1 else row)
        group_offset = builder.emit_mul(filters.group, builder.load_dim(self.filters_per_group))
        panel = matrix.advance(0, group_offset + filters.first)
        lane_maps = map_lanes_per_pixel(1, filters.size, builder.lane_count)

        def make_loader(step: Index) -> WeightLoader:
            base = panel.advance(step)

            def load_vector(step_offset: int, vector_index: int) -> Value:
                pointer = base.advance(step_offset)
                return pointer.load_raw([lane_maps[vector_index]], builder.lane_count)[0]

            return load_vector

        return make_loader


class CopiedPanels:
    """Copies each panel of a run-time matrix to the workspace, where its steps are contiguous."""

    nbytes = 0
    varies_by_row = True

    def __init__(self, source: UnpackedWeights, config: GemmConfig) -> None:
        self._source = source
        self._config = config
        self._vector_bytes = config.lane_count * config.instruction.rhs_dtype.itemsize
        self.workspace_bytes = source.matrices.width * config.nr_vectors * self._vector_bytes

    def get_panel(
        self,
        builder: KernelBuilder,
        filters: FilterBlock,
        *,
        row: Index = 0,
        pixel_count: Index = 1,
    ) -> Panel:
        vector_count = self._config.count_vectors(filters.size)
        step_bytes = vector_count * self._vector_bytes
        source_panel = self._source.get_panel(builder, filters, row=row)
        for source_step in builder.emit_for(0, builder.load_dim(self._source.matrices.width)):
            load_source = source_panel(source_step)
            destination = builder.scratch + source_step * step_bytes
            for index in range(vector_count):
                (destination + index * self._vector_bytes).store(load_source(0, index))

        def make_loader(step: Index) -> WeightLoader:
            base = builder.scratch + step * step_bytes

            def load_vector(step_offset: int, vector_index: int) -> Value:
                pointer = base + (step_offset * step_bytes + vector_index * self._vector_bytes)
                return pointer.load(self._config.instruction.rhs_dtype, builder.lane_count)

            return load_vector

        return make_loader
