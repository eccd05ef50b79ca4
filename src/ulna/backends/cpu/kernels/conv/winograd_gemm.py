"""The GEMMs of Winograd convolution: one for each point, over a batch of transformed blocks."""

import math
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import BufferAllocator, KernelBuilder
from ulna.backends.cpu.kernels.conv.winograd import WinogradConv
from ulna.backends.cpu.kernels.gemm.config import GemmConfig, GemmShape
from ulna.backends.cpu.kernels.gemm.cost_model import enumerate_configs, select_config
from ulna.backends.cpu.kernels.gemm.microkernel import GemmMicrokernel
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights
from ulna.backends.cpu.kernels.gemm.weights.protocol import FilterBlock
from ulna.backends.cpu.kernels.strided_pointer import StridedPointer, map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import StorageFormat
from ulna.codegen.llvm.target import F32, Target
from ulna.codegen.llvm.values import Index, Pointer
from ulna.ir.dims import ceil_div, get_size_hint
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32, Array

_POINT_PADDING: Final = 16
"""Floats between the matrices of two points. One cache line avoids cache set conflicts."""
_BATCH_MULTIPLES: Final = 5, 6, 7, 8
"""A batch is a multiple of one of these values of `mr`."""


class WinogradGemm:
    """Owns the transformed weights and the layout of the workspace.

    The workspace holds the transformed inputs as `[point, slot, channel]`, and then the products
    of one panel as `[point, slot, filter]`. Each block of a batch occupies one slot.
    """

    def __init__(
        self, allocator: BufferAllocator, node: Node, op: WinogradConv, weights: Array
    ) -> None:
        target = allocator.target
        filter_count, *_, self.channel_count = weights.shape
        self.point_count = op.point_count
        weight_bytes = self.point_count * filter_count * self.channel_count * FLOAT32.itemsize
        min_batch_size = _compute_min_batch_size(node, op, fits_l2=weight_bytes < target.l2_bytes)
        self.batch_size, self.config = _select_batch(
            min_batch_size, filter_count, self.channel_count, target
        )
        nr = self.config.nr
        self.panel_count = -(-filter_count // nr)
        self.weights = PackedWeights(
            allocator,
            self.config,
            (self.panel_count * self.point_count, nr, 1, self.channel_count),
            FLOAT32,
            lambda: _transform_weights(op, weights, nr),
            self.batch_size,
        )
        # All strides are in floats.
        self.input_slot_stride = self.channel_count + -self.channel_count % target.lane_count
        self.product_slot_stride = nr + -nr % target.lane_count
        self.input_point_stride = self.batch_size * self.input_slot_stride + _POINT_PADDING
        self.product_point_stride = self.batch_size * self.product_slot_stride + _POINT_PADDING
        self._input_bytes = self.point_count * self.input_point_stride * FLOAT32.itemsize
        product_bytes = self.point_count * self.product_point_stride * FLOAT32.itemsize
        self.workspace_bytes = self._input_bytes + product_bytes

    def get_input_pointer(self, builder: KernelBuilder) -> StridedPointer:
        return make_matrix_pointer(builder.scratch, self.input_slot_stride)

    def get_product_pointer(self, builder: KernelBuilder) -> StridedPointer:
        return make_matrix_pointer(builder.scratch + self._input_bytes, self.product_slot_stride)

    def emit_panel(
        self,
        builder: KernelBuilder,
        inputs: StridedPointer,
        products: StridedPointer,
        slot_count: Index,
        first_filter: Index,
    ) -> None:
        """Multiply `slot_count` transformed blocks by the panel that starts at `first_filter`."""
        config = self.config
        remainder_mr = config.compute_remainder_mr(builder.target.costs)
        tile_sizes = list(dict.fromkeys([config.mr, remainder_mr]))
        step_count = self.channel_count // config.kr
        for point in builder.emit_for(0, self.point_count):
            group = first_filter // config.nr * self.point_count + point
            filters = FilterBlock(0, config.nr, group)
            panel = self.weights.get_panel(builder, filters, pixel_count=slot_count)
            for slot, mr in builder.emit_blocked_loop(slot_count, tile_sizes):
                microkernel = GemmMicrokernel(builder, config, mr, config.nr)
                lhs = inputs.advance(slot, point * self.input_point_stride)
                for step, count in builder.emit_blocked_loop(step_count, [microkernel.k_unroll]):
                    pixels = [lhs.advance(row, step * config.kr).pointer for row in range(mr)]
                    microkernel.emit_steps(pixels, count, panel(step))
                lane_maps = map_lanes_per_pixel(mr, config.nr, builder.lane_count)
                destination = products.advance(slot, point * self.product_point_stride)
                destination.store(lane_maps, microkernel.emit_results(lane_maps))


def make_matrix_pointer(pointer: Pointer, row_stride: int) -> StridedPointer:
    """Address a row-major float32 matrix whose rows are `row_stride` elements apart."""
    return StridedPointer(pointer, FLOAT32, StorageFormat(FLOAT32), row_stride, 1)


def _compute_min_batch_size(node: Node, op: WinogradConv, *, fits_l2: bool) -> int:
    """Count enough blocks to amortize fetching the weights, and few enough to stay in cache."""
    max_size = 14 if fits_l2 else 64
    blocks_per_row = get_size_hint(ceil_div(node.shape[2], op.block[1]))
    block_count = blocks_per_row if blocks_per_row >= max_size else op.estimate_block_count(node)
    batch_count = math.ceil(block_count / max_size)
    return math.ceil(block_count / batch_count)


def _select_batch(
    min_size: int, filter_count: int, channel_count: int, target: Target
) -> tuple[int, GemmConfig]:
    """Round `min_size` up to the batch size with the fastest tile, and return both."""
    sizes = sorted({min_size + -min_size % mr for mr in _BATCH_MULTIPLES})
    if min_size <= max(_BATCH_MULTIPLES):
        sizes = [min_size, min_size + 1]
    cycles = {}
    for size in sizes:
        config, cycles_per_block = _select_config(size, filter_count, channel_count, target)
        # About half of the added slots stay unused.
        cycles[size, config] = cycles_per_block * (size + min_size) / 2
    return min(cycles, key=cycles.__getitem__)


def _select_config(
    batch_size: int, filter_count: int, channel_count: int, target: Target
) -> tuple[GemmConfig, float]:
    """Select among the tiles that divide all three dimensions of the GEMM."""
    shape = GemmShape(
        instruction=F32,
        pixel_count=batch_size,
        filter_count=filter_count,
        run_length=channel_count,
        allows_k_split=True,
    )
    candidates = [
        config
        for config in enumerate_configs(shape, target)
        if batch_size % config.mr == 0
        and config.pad_filter_count(filter_count) % config.nr == 0
        and channel_count % config.kr == 0
    ]
    return select_config(shape, target, candidates)


def _transform_weights(op: WinogradConv, weights: Array, nr: int) -> Array:
    """Transform OHWI `weights` into `[panel * point, filter, 1, channel]`."""
    vertical, horizontal = op.transforms
    transform = np.kron(vertical.weights, horizontal.weights)
    filter_count, *_, channel_count = weights.shape
    padded = np.pad(weights, [(0, -filter_count % nr), (0, 0), (0, 0), (0, 0)])
    transformed = transform @ padded.reshape(-1, nr, transform.shape[1], channel_count)
    return np.asarray(transformed.swapaxes(1, 2), FLOAT32).reshape(-1, nr, 1, channel_count)
