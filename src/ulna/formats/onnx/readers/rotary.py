"""Rotary position embeddings."""

from typing import Final, NamedTuple

from ulna.errors import ShapeError, UnsupportedError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.attention import (
    merge_heads,
    reshape_to_heads,
    swap_heads_and_length,
)
from ulna.ir.dims import Dim
from ulna.ir.guards import require_equal, specialize_dim
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.elementwise import Add, Mul
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concat, Slice


class Rotation(NamedTuple):
    """The factors that rotate pairs of channels. The members of a pair lie along `pair_axis`."""

    cosines: Node
    signed_sines: Node
    pair_axis: int

    def rotate_heads(self, x: Node) -> Node:
        """Rotate the leading channels of `x`, which is `[batch, length, head, head_size]`."""
        *outer_shape, head_size = x.shape
        rows, columns = self.signed_sines.shape[3:]
        leading, trailing = build.split(x, 3, [rows * columns, head_size - rows * columns])
        pairs = build.reshape(leading, *outer_shape, rows, columns)
        swapped_pairs = Slice(self.pair_axis, 1, 2, -1)(pairs)
        rotated = Add()(Mul()(pairs, self.cosines), Mul()(swapped_pairs, self.signed_sines))
        return Concat(3)(build.reshape(rotated, *leading.shape), trailing)


def build_rotation(
    cosines: Node, sines: Node, positions: Node | None, is_interleaved: bool
) -> Rotation:
    """Select the rows `positions` of two tables. Without `positions`, they are already selected."""
    if positions:
        cosines, sines = (Gather(0, allow_negative=False)(x, positions) for x in (cosines, sines))
    if cosines.rank != 3 or sines.rank != 3:
        raise ShapeError(
            "the cosines and the sines of the positions must have rank 3,"
            f" but are {cosines.type} and {sines.type}"
        )
    pair_axis = 4 if is_interleaved else 3
    signs = build.make_constant_like(sines, [-1, 1] if is_interleaved else [[-1], [1]])
    cosines, sines = (build.unsqueeze(x, [2, pair_axis]) for x in (cosines, sines))
    return Rotation(cosines, Mul()(sines, signs), pair_axis)


def build_positions(first_positions: Node, length: Dim) -> Node:
    """Return `[batch, length]` consecutive positions, from one of `first_positions` per item."""
    return Add()(build.reshape(first_positions, first_positions.type.size, 1), Iota(length)())


def read_rotary_embedding(context: NodeContext) -> Node:
    tables = context.get_input(1), context.get_input(2)
    return _rotate_input(context, *tables, context.get_optional_input(3))


def read_microsoft_rotary_embedding(context: NodeContext) -> Node:
    context.ignore_attributes("scale")  # ONNX Runtime ignores it too.
    if context.get_bool("is_packed_batching"):
        raise UnsupportedError(f"{context.op_type} with is_packed_batching")
    positions = context.get_input(1)
    if positions.rank < 2:
        length = context.get_input(0).shape[-2]
        positions = build_positions(build.reshape(positions, 1), length)
    return _rotate_input(context, context.get_input(2), context.get_input(3), positions)


def _rotate_input(context: NodeContext, cosines: Node, sines: Node, positions: Node | None) -> Node:
    x = context.get_input(0)
    rotation = context.import_context.build_once(
        build_rotation, cosines, sines, positions, context.get_bool("interleaved")
    )
    table_size = 2 * specialize_dim(cosines.shape[-1])
    head_count = context.get_int("num_heads", 0)
    if x.rank == 4:
        heads = swap_heads_and_length(x)
    else:
        inferred_head_count = specialize_dim(x.shape[-1]) // table_size if table_size else 0
        heads = reshape_to_heads(x, head_count or inferred_head_count)
    rotated_size = context.get_int("rotary_embedding_dim", 0) or heads.shape[3]
    require_equal(rotated_size, table_size, f"{cosines.type} cannot rotate {rotated_size} channels")
    rotated = rotation.rotate_heads(heads)
    return swap_heads_and_length(rotated) if x.rank == 4 else merge_heads(rotated)


READERS: Final[ReaderTable] = {
    "RotaryEmbedding": read_rotary_embedding,
    "com.microsoft::RotaryEmbedding": read_microsoft_rotary_embedding,
}
