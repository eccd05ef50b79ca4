"""Tree ensembles, traversed without data-dependent branches.

One step of a traversal is a chain of three dependent loads, so a tile advances several pairs of a
row and a tree together, until all have reached leaves. A block of rows visits one group of trees
at a time, which keeps that group in cache. `tree_packing` describes the table.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.base import BufferAllocator, Kernel, KernelBuilder
from ulna.backends.cpu.kernels.ml import tree_packing
from ulna.backends.cpu.kernels.ml.tree_packing import ENTRY_BYTES, MAGNITUDE_MASK, MISSING_KEY
from ulna.backends.cpu.kernels.strided_pointer import map_lanes_per_pixel
from ulna.backends.cpu.kernels.views import View
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, TensorType
from ulna.ops.ml.trees import Forest, TreeEnsemble

_TRAVERSAL_COUNT: Final = 8
"""Concurrent traversals: enough to hide the load latency, and few enough for x86's registers."""
_STEPS_PER_TEST: Final = 2
"""Steps between two tests of whether all traversals have reached leaves."""
_CYCLES_PER_STEP: Final = 3
_MAX_BLOCK_ROWS: Final = 512
_MAX_WEIGHT_EXPANSION: Final = 64
"""The most that storing a weight for every target of every leaf may multiply their number by."""
_MAX_TABLE_ENTRIES: Final = 1 << 24
"""Offsets in the table are int32, and a branch may expand to a few entries."""
_INFINITY_BITS: Final = 0x7F80_0000
_AGGREGATES: Final = {
    "sum": (np.add, 0.0),
    "min": (np.minimum, math.inf),
    "max": (np.maximum, -math.inf),
}
"""The function that combines weights, and its identity."""


class TreeEnsembleKernel(Kernel):
    """The workspace holds the keys and the float64 scores of one block of rows."""

    name = "trees"

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target) -> str | None:
        forest = _get_forest(node)
        leaf_count = len(forest.leaf_offsets)
        entry_count = leaf_count + len(forest.features) + len(forest.member_keys)
        if entry_count > _MAX_TABLE_ENTRIES:
            return f"the trees have {entry_count:,} nodes; the cpu limit is {_MAX_TABLE_ENTRIES:,}"
        if not np.isfinite(forest.weights).all():
            return "a leaf weight is not finite"
        dense_count = leaf_count * get_size_hint(node.shape[1])
        max_count = _MAX_WEIGHT_EXPANSION * max(len(forest.weights), leaf_count)
        if dense_count > min(max_count, _MAX_TABLE_ENTRIES * 16):
            if tree_packing.analyze_forest(forest).tree_targets is None:
                return f"the leaves are too sparse: stored densely, {dense_count:,} weights"
        return None

    def __init__(self, group: FusionGroup, allocator: BufferAllocator) -> None:
        super().__init__(group, allocator)
        node = group.nodes[0]
        assert isinstance(node.op, TreeEnsemble)
        self.op = node.op
        self.source = self.add_read(self.get_operand(0))
        forest = _get_forest(node)
        tree_targets, mean_depth = tree_packing.analyze_forest(forest)
        self.leaf_width = self.op.target_count if tree_targets is None else 1
        if tree_targets is None:
            tree_targets = np.zeros(len(forest.roots), INT64)
        trees_per_target = len(tree_targets) // len(np.unique(tree_targets))
        self.tile_trees = min(1 << (trees_per_target.bit_length() - 1), _TRAVERSAL_COUNT)
        self.tile_rows = _TRAVERSAL_COUNT // self.tile_trees
        self.tile = f"{self.tile_rows}x{self.tile_trees}"
        self.cycles_per_row = len(forest.roots) * (mean_depth + 2) * _CYCLES_PER_STEP

        lane_count = self.target.lane_count
        self.key_count = _round_up(max(self.op.feature_count, 1), lane_count)
        self.score_count = _round_up(self.op.target_count, lane_count)
        self.key_bytes = 2 * self.key_count * INT32.itemsize
        self.row_bytes = self.key_bytes + self.score_count * FLOAT64.itemsize
        cached_rows = min(self.target.l2_bytes // 4 // self.row_bytes, _MAX_BLOCK_ROWS)
        self.block_rows = _round_up(max(cached_rows, 1), self.tile_rows)
        self.workspace_bytes = self.block_rows * self.row_bytes

        combine, self.identity = _AGGREGATES[self.op.aggregate]
        leaf_bytes = self.leaf_width * FLOAT32.itemsize
        self.origin_offset = len(forest.leaf_offsets) * ENTRY_BYTES
        self.entries = self._store(tree_packing.pack_entries(forest, self.key_count, leaf_bytes))
        self.groups = self._store(tree_packing.pack_groups(forest, tree_targets, self.tile_trees))
        self.weights = self._store(
            tree_packing.pack_weights(forest, self.leaf_width, combine, self.identity)
        )

    def _store(self, table: Array) -> View:
        self.weight_bytes += table.nbytes
        return self.allocator.allocate_weights(TensorType(table.shape, table.dtype), lambda: table)

    def estimate_cycles(self) -> float:
        return super().estimate_cycles() + get_size_hint(self.rows) * self.cycles_per_row

    def emit(self, builder: KernelBuilder) -> None:
        groups = builder.get_pointer(self.groups)
        group_bytes = (1 + self.tile_trees) * INT32.itemsize
        for first_row in builder.emit_for(builder.first_row, builder.end_row, self.block_rows):
            row_count = builder.emit_min(builder.end_row - first_row, self.block_rows)
            for row in builder.emit_for(0, row_count):
                self._initialize_row(builder, first_row + row, self._get_row(builder, row))
            for offset in builder.emit_for(0, get_size_hint(self.groups.type.nbytes), group_bytes):
                # Rows past `row_count` hold arbitrary keys, which also lead to leaves.
                for row in builder.emit_for(0, row_count, self.tile_rows):
                    self._emit_tile(builder, groups + offset, self._get_row(builder, row))
            for row in builder.emit_for(0, row_count):
                self._store_scores(builder, first_row + row, self._get_row(builder, row))

    def _get_row(self, builder: KernelBuilder, block_row: Index) -> Pointer:
        return builder.scratch + block_row * self.row_bytes

    def _initialize_row(self, builder: KernelBuilder, row: Index, workspace: Pointer) -> None:
        """Write the keys of `row`, and set its scores to the aggregate's identity."""
        lane_count = builder.lane_count
        source = builder.get_row_pointer(self.source, row)
        for feature, count in builder.emit_blocked_loop(self.op.feature_count, [lane_count]):
            (values,) = source.advance(0, feature).load(map_lanes_per_pixel(1, count, lane_count))
            bits = values.bitcast(INT32)
            magnitudes = bits & MAGNITUDE_MASK
            keys = (bits < 0).select(-magnitudes, magnitudes)
            keys = (magnitudes > _INFINITY_BITS).select(MISSING_KEY, keys)
            destination = workspace + feature * INT32.itemsize
            destination.store(keys)
            (destination + self.key_count * INT32.itemsize).store(-keys)
        identities = builder.make_constant(self.identity, FLOAT64, lane_count)
        for target in builder.emit_for(0, self.score_count, lane_count):
            (workspace + self.key_bytes + target * FLOAT64.itemsize).store(identities)

    def _emit_tile(self, builder: KernelBuilder, group: Pointer, first_row: Pointer) -> None:
        origin = builder.get_pointer(self.entries) + self.origin_offset
        target, *roots = (
            _load_offset(group + index * INT32.itemsize) for index in range(1 + self.tile_trees)
        )
        rows = [first_row + index * self.row_bytes for index in range(self.tile_rows)]
        offsets = [[builder.make_variable(root) for root in roots] for _ in rows]

        def emit_any_branch() -> Value:
            values = (offset.value for row_offsets in offsets for offset in row_offsets)
            return functools.reduce(Value.__and__, values) >= 0

        with builder.emit_while(emit_any_branch, at_least_once=True):
            for _ in range(_STEPS_PER_TEST):
                for keys, row_offsets in zip(rows, offsets, strict=True):
                    for offset in row_offsets:
                        offset.value = _emit_step(origin + offset.value, keys)
        weights = builder.get_pointer(self.weights)
        for row, row_offsets in zip(rows, offsets, strict=True):
            leaves = [weights + _load_offset(origin + offset.value + 4) for offset in row_offsets]
            scores = row + self.key_bytes + target * FLOAT64.itemsize
            self._accumulate_leaves(builder, leaves, scores)

    def _accumulate_leaves(
        self, builder: KernelBuilder, leaves: Sequence[Pointer], scores: Pointer
    ) -> None:
        combiners: dict[str, Callable[[Value, Value], Value]] = {
            "sum": Value.__add__,
            "min": builder.math.minimum,
            "max": builder.math.maximum,
        }
        combine = combiners[self.op.aggregate]
        lane_count = min(1 << (self.leaf_width - 1).bit_length(), builder.lane_count)
        # The last vector may read the next leaf's weights. They go to the padding of the scores.
        for target in builder.emit_for(0, self.leaf_width, lane_count):
            weights = (
                (leaf + target * FLOAT32.itemsize).load(FLOAT32, lane_count).convert(FLOAT64)
                for leaf in leaves
            )
            destination = scores + target * FLOAT64.itemsize
            group_scores = functools.reduce(combine, weights)
            destination.store(combine(destination.load(FLOAT64, lane_count), group_scores))

    def _store_scores(self, builder: KernelBuilder, row: Index, workspace: Pointer) -> None:
        lane_count = builder.lane_count
        epilogue = self.make_epilogue(builder, row)
        for target, count in builder.emit_blocked_loop(self.op.target_count, [lane_count]):
            source = workspace + self.key_bytes + target * FLOAT64.itemsize
            scores = source.load(FLOAT64, lane_count).convert(FLOAT32)
            if self.identity:  # A target that no leaf names is 0.
                scores = (scores == self.identity).select(0, scores)
            epilogue.advance(0, target).store(map_lanes_per_pixel(1, count, lane_count), [scores])


def _emit_step(entry: Pointer, keys: Pointer) -> Value:
    """Return the offset of the entry that follows `entry` for the row with `keys`."""
    key = (keys + _load_offset(entry)).load(INT32)
    is_greater = key > (entry + 4).load(INT32)
    return _load_offset(entry + 8 + is_greater.convert(INT64) * INT32.itemsize)


def _load_offset(pointer: Pointer) -> Value:
    return pointer.load(INT32).convert(INT64)


def _get_forest(node: Node) -> Forest:
    return Forest(*(operand.value for operand in node.inputs[1:] if isinstance(operand, Constant)))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
