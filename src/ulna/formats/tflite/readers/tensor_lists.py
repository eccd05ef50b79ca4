"""Recognizes the converter's lowering of `TensorListSetItem`, which Keras RNN loops contain."""

from collections.abc import Sequence

from ulna.formats.tflite.subgraph import RuntimeImportedOp
from ulna.ir.nodes import Constant, Node, TupleGetItem
from ulna.ops import build
from ulna.ops.elementwise import Add, Compare, Where
from ulna.ops.movement import Concat, Reshape


def convert_concat_to_row_update(operands: Sequence[Node]) -> Node | None:
    """concat(x[:i], row, x[i + 1:])  ->  where(row_index == i, row, x).

    The shapes of the slices change in each iteration, so each would be imported and bound again.
    The shapes of the replacement are static. Return `None` if `operands` do not match.
    """
    if len(operands) != 3:
        return None
    prefix, row, suffix = operands
    match _get_dynamic_slice_operands(prefix), _get_dynamic_slice_operands(suffix):
        case (x, Constant(prefix_begin), prefix_size), (other, suffix_begin, Constant(suffix_size)):
            if other is not x or prefix_begin.any() or (suffix_size != -1).any():
                return None
        case _:
            return None
    match _get_first_element(prefix_size, others=-1), _get_first_element(suffix_begin, others=0):
        case Node() as index, Node(Add(), [augend, Constant(increment)]) if augend is index:
            if increment.size == 1 and increment == 1 and row.type == x.type.with_axis(0, 1):
                row_indices = build.cast(build.make_axis_indices(x.shape, 0), index.dtype)
                return Where()(Compare("==")(row_indices, build.reshape(index)), row, x)
    return None


def _get_dynamic_slice_operands(node: Node) -> tuple[Node, ...] | None:
    """Return `(input, begin, size)` if `node` is a `SLICE` that is imported at run time."""
    match node:
        case Node(TupleGetItem(), [Node(RuntimeImportedOp("SLICE"), operands)]):
            return operands
    return None


def _get_first_element(vector: Node, *, others: int) -> Node | None:
    """Return the scalar that `vector` starts with, if each later element equals `others`."""
    match vector:
        case Node(Concat(), [Node(Reshape((1,)), [first]), Constant(remainder)]):
            return first if (remainder == others).all() else None
    return None
