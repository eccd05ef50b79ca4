"""Readers of the operators that query shapes, or that generate tensors from shapes."""

import math
from collections.abc import Mapping
from typing import Final

from ulna.errors import ModelError
from ulna.formats.tflite.context import NodeContext, Reader
from ulna.ir.dims import Dim, ceil_div
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT32
from ulna.ops import build, decompositions
from ulna.ops.elementwise import Compare, Where
from ulna.ops.generators import DimValues
from ulna.ops.movement import Broadcast, Pad


def read_shape(context: NodeContext) -> Node:
    return build.cast(DimValues(context.get_shape(0))(), context.output.dtype)


def read_rank(context: NodeContext) -> Node:
    return Constant(context.get_operand(0).rank, INT32)


def read_fill(context: NodeContext) -> Node:
    return Broadcast(tuple(context.get_dims(0)))(build.reshape(context.get_operand(1)))


def read_zeros_like(context: NodeContext) -> Node:
    return Broadcast(context.get_shape(0))(build.make_constant_like(context.get_operand(0), 0))


def read_range(context: NodeContext) -> Node:
    start = context.get_operand(0)
    is_float = start.dtype.kind == "f"
    count = _count_float_range(context) if is_float else _count_integer_range(context)
    return decompositions.make_range(start, context.get_operand(2), count)


def read_broadcast_args(context: NodeContext) -> Node:
    """Return the shape that two shapes broadcast to."""
    shapes = [context.get_operand(index, rank=1) for index in range(2)]
    rank = max(context.get_element_count(0), context.get_element_count(1))
    one = build.make_constant_like(shapes[0], 1)
    lhs, rhs = (Pad(((rank - shape.shape[0], 0),))(shape, one) for shape in shapes)
    return Where()(Compare("==")(lhs, one), rhs, lhs)


def _count_float_range(context: NodeContext) -> int:
    start, limit, delta = (context.get_constant(index).reshape(()) for index in range(3))
    if not delta:
        raise ModelError(f"delta must lead from start={start} to limit={limit}, but is 0")
    count: int = math.ceil(abs((limit - start) / delta))
    return count


def _count_integer_range(context: NodeContext) -> Dim:
    (start,) = context.get_dims(0, count=1)
    (limit,) = context.get_dims(1, count=1)
    (delta,) = context.get_integers(2, count=1)
    distance = limit - start if delta > 0 else start - limit
    count = ceil_div(distance, abs(delta)) if delta else None
    if count is None or (isinstance(count, int) and count < 0):
        raise ModelError(f"delta must lead from start={start} to limit={limit}, but is {delta}")
    return count


READERS: Final[Mapping[str, Reader]] = {
    "BROADCAST_ARGS": read_broadcast_args,
    "FILL": read_fill,
    "RANGE": read_range,
    "RANK": read_rank,
    "SHAPE": read_shape,
    "ZEROS_LIKE": read_zeros_like,
}
