"""The blocking and the workspace of attention for many queries."""

from typing import Final

from ulna.backends.cpu.kernels.attention.operands import FLOAT_BYTES, WorkspaceAllocator, round_up
from ulna.codegen.llvm.target import Target
from ulna.platform.memory import CACHE_LINE_BYTES

KEY_BLOCK: Final = 96
_MAX_MICROKERNEL_ROWS: Final = 8


class PrefillLayout:
    """The tile sizes for a target, and the byte offsets of the arrays in the workspace."""

    def __init__(self, target: Target, head_size: int, value_size: int) -> None:
        has_many_narrow_registers = target.register_count >= 8 * target.lane_count
        self.vector_count = 4 if has_many_narrow_registers else 2
        self.tile_queries = self.vector_count * target.lane_count
        free_registers = target.register_count - self.vector_count - 1
        self.microkernel_rows = min(free_registers // self.vector_count, _MAX_MICROKERNEL_ROWS)
        self.row_bytes = self.tile_queries * FLOAT_BYTES
        """The size of a row of a tile, which has one element for each query."""

        tile = WorkspaceAllocator()
        self.queries = tile.allocate_array(head_size * self.tile_queries)
        padded_value_size = round_up(value_size, target.lane_count)
        self.accumulators = tile.allocate_array(padded_value_size * self.tile_queries)
        self.maximums = tile.allocate_array(self.tile_queries)
        self.denominators = tile.allocate_array(self.tile_queries)
        self.key_starts = tile.allocate_array(self.tile_queries)
        self.key_ends = tile.allocate_array(self.tile_queries)
        self.tile_bytes = tile.byte_count
        tile_count = max(target.l2_bytes // 4 // self.tile_bytes, 1)
        self.block_queries = self.tile_queries << (tile_count - 1).bit_length()

        # The score microkernel may read and write a few rows past the last key.
        row_count = KEY_BLOCK + self.microkernel_rows
        workspace = WorkspaceAllocator()
        self.key_row_bytes = _pad_row(head_size)
        self.value_row_bytes = _pad_row(value_size)
        self.keys = workspace.allocate_array(row_count * self.key_row_bytes // FLOAT_BYTES)
        self.values = workspace.allocate_array(row_count * self.value_row_bytes // FLOAT_BYTES)
        self.scores = workspace.allocate_array(row_count * self.tile_queries)
        self.corrections = workspace.allocate_array(self.tile_queries)
        self.tiles = workspace.byte_count
        tile_count = self.block_queries // self.tile_queries
        self.workspace_bytes = self.tiles + tile_count * self.tile_bytes


def _pad_row(size: int) -> int:
    """Return an odd number of cache lines, so that a column spreads over all the cache sets."""
    return round_up(size * FLOAT_BYTES, CACHE_LINE_BYTES) | CACHE_LINE_BYTES
