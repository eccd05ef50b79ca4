"""The op of Winograd convolution, its cost model, and the selection of its block size."""

import itertools
import math
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.backends.common.winograd import (
    OUTPUT_TILE_SIZES,
    WinogradTransforms,
    compute_guard,
    compute_transforms,
)
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import get_size_hint, require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32
from ulna.ops.linear import Conv
from ulna.ops.window import Window

_MAX_TAPS_PER_AXIS: Final = 15
_MAX_POINT_COUNT: Final = 81
"""The transforms are unrolled, so both limits bound the code size."""


@dataclass(frozen=True)
class WinogradConv(Conv):
    """A `Conv` that the CPU backend computes with Winograd's F(block, kernel)."""

    block: tuple[int, ...] = (2, 2)
    """The height and width of the block of outputs that one transform produces."""

    @property
    def transforms(self) -> list[WinogradTransforms]:
        """The vertical and the horizontal transforms."""
        window = self.window
        return [*map(compute_transforms, self.block, window.kernel, window.strides, strict=True)]

    @property
    def point_count(self) -> int:
        """The elements of one transformed block."""
        return math.prod(len(axis.inputs) for axis in self.transforms)

    def estimate_block_count(self, node: Node) -> int:
        """Estimate the blocks that cover the output of `node`, from its size hints."""
        batch_size, height, width, _ = map(get_size_hint, node.shape)
        return batch_size * -(-height // self.block[0]) * -(-width // self.block[1])

    def estimate_cycles(self, node: Node, target: Target) -> float:
        """Estimate the cycles of computing the convolution `node` with this op."""
        costs = target.costs
        filter_count, *_, channel_count = require_static(node.inputs[1].shape)
        total_point_count = self.estimate_block_count(node) * self.point_count
        input_vectors = -(-channel_count // target.lane_count)
        output_vectors = -(-filter_count // target.lane_count)
        cycles_per_vector = channel_count / costs.multiplies_per_cycle + 1
        gemm_cycles = total_point_count * output_vectors * cycles_per_vector
        weight_bytes = self.point_count * filter_count * channel_count * FLOAT32.itemsize
        fetch_cycles = weight_bytes / costs.memory_bytes_per_cycle
        terms_per_point = sum(
            np.count_nonzero(axis.inputs) / len(axis.inputs) for axis in self.transforms
        )
        transformed_vectors = total_point_count * (input_vectors + output_vectors)
        transform_cycles = transformed_vectors * (
            1 + terms_per_point / costs.winograd_terms_per_cycle
        )
        return float(max(gemm_cycles, fetch_cycles) + transform_cycles)


def select_winograd_op(node: Node, target: Target, direct_cycles: float) -> WinogradConv | None:
    """Return the fastest Winograd op for `node`, if it is accurate and beats `direct_cycles`."""
    match node:
        case Node(Conv(Window(_, _, (1, 1), _) as window, 1), [_, Constant(weights), Constant()]):
            if isinstance(node.op, WinogradConv) or node.dtype != FLOAT32:
                return None
        case _:
            return None
    if window.is_pointwise or max(*window.kernel, *window.strides) > _MAX_TAPS_PER_AXIS:
        return None
    block_sizes = (
        OUTPUT_TILE_SIZES if tap_count > stride else [1]
        for tap_count, stride in zip(window.kernel, window.strides, strict=True)
    )
    candidates = (WinogradConv(window, block=block) for block in itertools.product(*block_sizes))
    cycles = {
        op: op.estimate_cycles(node, target)
        for op in candidates
        if op.point_count <= _MAX_POINT_COUNT
    }
    fastest = min(cycles, key=cycles.__getitem__, default=None)
    if fastest is None or cycles[fastest] >= target.costs.winograd_max_cycle_ratio * direct_cycles:
        return None
    return fastest if compute_guard(weights) else None
