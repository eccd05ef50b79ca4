"""Prefetches the rows that attention for many queries reads next.

The rows of a head are short and far apart, so no hardware prefetcher follows them.
"""

import math

from ulna.backends.cpu.kernels.attention.operands import (
    FLOAT_BYTES,
    AttentionOperands,
    Head,
    get_matrix_pointer,
)
from ulna.backends.cpu.kernels.attention.prefill_layout import KEY_BLOCK
from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.codegen.llvm.values import Index, Value
from ulna.platform.memory import CACHE_LINE_BYTES


class Prefetcher:
    """While the block of keys at `origin` is multiplied, each of the first tiles fetches a matrix.

    They are the next block's keys and values, and the next head's queries and results.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        operands: AttentionOperands,
        head: Head,
        origin: Value,
        key_end: Value,
    ) -> None:
        self._builder = builder
        row_bytes = max(operands.head_size, operands.value_size) * FLOAT_BYTES
        self._line_count = math.ceil(row_bytes / CACHE_LINE_BYTES)
        next_head = Head(head.batch, head.head + 1)
        has_next_block = origin + KEY_BLOCK < key_end
        key_head = operands.get_key_head(
            Head(head.batch, has_next_block.select(builder.make_index(head.head), next_head.head))
        )
        first_key = has_next_block.select(origin + KEY_BLOCK, 0)
        output = operands.kernel.output.view.transpose((0, 2, 1, 3))
        self._matrices = [
            get_matrix_pointer(builder, operands.key, key_head).advance(first_key),
            get_matrix_pointer(builder, operands.value, key_head).advance(first_key),
            get_matrix_pointer(builder, operands.query, next_head).advance(origin),
            get_matrix_pointer(builder, output, next_head).advance(origin),
        ]

    def prefetch_rows(self, tile_index: Index, first_row: Index, row_count: int) -> None:
        """Prefetch `row_count` rows from `first_row` of the matrix of `tile_index`, if any."""
        builder = self._builder
        for index, matrix in enumerate(self._matrices):
            with builder.emit_if(builder.make_index(tile_index) == index):
                for row in builder.emit_for(first_row, first_row + row_count):
                    pointer = matrix.advance(row).pointer
                    for line in range(self._line_count):
                        (pointer + line * CACHE_LINE_BYTES).prefetch(level=2)
