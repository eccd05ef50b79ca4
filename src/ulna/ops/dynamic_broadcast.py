"""Broadcasting between data-dependent dimensions, any of which may be 1 at run time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulna.errors import InputError
from ulna.ir.dims import Dim, Shape, depends_on_data, make_data_dependent_dim
from ulna.ir.nodes import Node, Op
from ulna.ir.types import Array, TensorType
from ulna.ops.elementwise import Elementwise


@dataclass(frozen=True)
class DynamicBroadcast(Op):
    """An elementwise op whose broadcasting is resolved at run time."""

    op: Elementwise
    result_type: TensorType
    label = "Stretching"

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result_type

    def evaluate(self, *operands: Array) -> Array:
        try:
            broadcast_operands = np.broadcast_arrays(*operands)
        except ValueError as error:
            shapes = [operand.shape for operand in operands]
            raise InputError(
                f"for these inputs, the operands of {self.op.label} have the shapes {shapes},"
                " which do not broadcast"
            ) from error
        return self.op.evaluate(*broadcast_operands)


def apply_with_dynamic_broadcast(op: Elementwise, *operands: Node) -> Node:
    """Return `op(*operands)`, without assuming that data-dependent dimensions are equal."""
    shapes = [operand.shape for operand in operands]
    if not needs_dynamic_broadcast(*shapes):
        return op(*operands)
    shape = tuple(map(_infer_broadcast_dim, _collect_sizes_by_axis(shapes)))
    dtype = op.result_dtype(*(operand.dtype for operand in operands))
    return DynamicBroadcast(op, TensorType(shape, dtype))(*operands)


def needs_dynamic_broadcast(*shapes: Shape) -> bool:
    """Return whether some axis has different sizes, of which at least one is data-dependent."""
    sizes_by_axis = _collect_sizes_by_axis(shapes)
    return any(len(sizes) > 1 and depends_on_data(sizes) for sizes in sizes_by_axis)


def _collect_sizes_by_axis(shapes: Sequence[Shape]) -> list[set[Dim]]:
    """Return the sizes other than 1 on each axis, with `shapes` aligned at their last axis."""
    axes = range(-max(map(len, shapes)), 0)
    return [{shape[axis] for shape in shapes if len(shape) >= -axis} - {1} for axis in axes]


def _infer_broadcast_dim(sizes: set[Dim]) -> Dim:
    if len(sizes) < 2:
        return next(iter(sizes), 1)
    static_sizes = [size for size in sizes if isinstance(size, int)]
    return min(static_sizes) if static_sizes else make_data_dependent_dim()
