"""The update of a key-value cache at a position that is known only at run time."""

from dataclasses import dataclass

from ulna.errors import ShapeError
from ulna.ir.composite_op import CompositeOp
from ulna.ir.dims import Dim
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT64, TensorType
from ulna.ops import build
from ulna.ops.elementwise import Add, Compare, Max, Min, Mul, Sub, Where, require_same_dtype
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.movement import Pad


@dataclass(frozen=True)
class CacheUpdate(CompositeOp):
    """Pad `cache` with zeros to `capacity` rows, and overwrite some of them with `rows`.

    `cache` and `rows` are `[batch, heads, length, size]`. `positions` is int64 `[batch]`: the first
    row to overwrite, clamped so that `rows` fits. A backend may update a donated `cache` in place.
    """

    capacity: Dim

    def infer(self, *operands: TensorType) -> TensorType:
        cache, rows, positions = operands
        message = f"the rows {rows} at the positions {positions} do not match the cache {cache}"
        if (cache.rank, rows.rank, positions.rank) != (4, 4, 1) or positions.dtype != INT64:
            raise ShapeError(message)
        require_same_dtype(cache.dtype, rows.dtype)
        require_equal(positions.shape[0], rows.shape[0], message)
        for axis in 0, 1, 3:
            require_equal(cache.shape[axis], rows.shape[axis], message)
        for operand in cache, rows:
            message = f"{operand} does not fit in a cache of {self.capacity} rows"
            require_at_least(self.capacity, operand.shape[2], message)
        return rows.with_axis(2, self.capacity)

    def decompose(self, *operands: Node) -> Node:
        cache, rows, positions = operands
        batch, head_count, row_count, size = rows.shape
        positions = _clamp_index(build.reshape(positions, batch, 1), self.capacity - row_count)
        offsets = Sub()(Iota(self.capacity)(), positions)
        row_indices = _clamp_index(offsets, row_count - 1)
        is_overwritten = build.unsqueeze(Compare("==")(offsets, row_indices), [1, 3])

        batch_indices = build.make_axis_indices((batch, 1), 0)
        flat_indices = Add()(Mul()(batch_indices, build.make_dim_value(row_count)), row_indices)
        flat_rows = build.reshape(
            build.transpose(rows, 0, 2, 1, 3), batch * row_count, head_count, size
        )
        placed_rows = build.transpose(Gather(0)(flat_rows, flat_indices), 0, 2, 1, 3)
        pads = (0, 0), (0, 0), (0, self.capacity - cache.shape[2]), (0, 0)
        padded_cache = Pad(pads)(cache, build.make_constant_like(cache, 0))
        return Where()(is_overwritten, placed_rows, padded_cache)


def _clamp_index(index: Node, maximum: Dim) -> Node:
    return Max()(Min()(index, build.make_dim_value(maximum)), Constant(0, INT64))
