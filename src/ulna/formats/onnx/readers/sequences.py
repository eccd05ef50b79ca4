"""Sequences and optionals. An op on a sequence whose items are known at import time is folded."""

from collections.abc import Sequence
from functools import reduce
from typing import Final

from ulna._limits import limits
from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.formats.onnx.readers.generators import read_dtype
from ulna.formats.onnx.types import UNKNOWN
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import BOOL, FLOAT32, INT64, DType, OpaqueType, TensorType
from ulna.ops import build
from ulna.ops.movement import Concat
from ulna.ops.sequences import (
    ConcatSequence,
    ConstructSequence,
    ListType,
    SequenceAccess,
    erase_item,
    insert_item,
    join_types,
    normalize_position,
)


def make_sequence(items: Sequence[Node], dtype: DType = FLOAT32) -> Node:
    """Return a sequence of `items`. `dtype` is its element type if it is empty."""
    types: list[TensorType] = [ListType.from_item(item.type) for item in items]
    sequence_type = reduce(join_types, types or [ListType((), dtype, empty=True)])
    assert isinstance(sequence_type, ListType)
    return ConstructSequence(sequence_type)(*items)


def refine_sequence_input(x: Node, declared_type: TensorType) -> Node:
    """Give the opaque graph input `x` its `declared_type` if that is a sequence, with a check."""
    if isinstance(declared_type, ListType) and isinstance(x.type, OpaqueType):
        return SequenceAccess("check", declared_type)(x)
    return x


def _get_stored_operands(context: NodeContext) -> list[Node]:
    return list(filter(None, context.stored_inputs))


def _get_sequence_type(sequence: Node) -> ListType:
    return sequence.type if isinstance(sequence.type, ListType) else ListType((), sequence.dtype)


def _can_fold_access(context: NodeContext, position: Node | None = None) -> bool:
    """Return whether input 0 has known items, and `position` is a constant or omitted."""
    if not isinstance(context.get_input(0).op, ConstructSequence):
        return False
    return position is None or context.get_constant(position) is not None


def read_sequence_construct(context: NodeContext) -> Node:
    return make_sequence(_get_stored_operands(context))


def read_sequence_empty(context: NodeContext) -> Node:
    return make_sequence([], read_dtype(context, default=FLOAT32))


def read_sequence_insert(context: NodeContext) -> Node:
    sequence, item, *position = _get_stored_operands(context)
    if _can_fold_access(context, context.get_optional_input(2)):
        items = insert_item(list(sequence.inputs), item, *map(context.require_constant, position))
        return make_sequence(items)
    result_type = join_types(_get_sequence_type(sequence), ListType.from_item(item.type))
    return SequenceAccess("insert", result_type)(sequence, item, *position)


def read_sequence_erase(context: NodeContext) -> Node:
    sequence, *position = context.operands
    if _can_fold_access(context, context.get_optional_input(1)):
        items = erase_item(list(sequence.inputs), *map(context.require_constant, position))
        return make_sequence(items, sequence.dtype)
    return SequenceAccess("erase", _get_sequence_type(sequence))(sequence, *position)


def read_sequence_at(context: NodeContext) -> Node:
    sequence, position = context.operands
    if _can_fold_access(context, position):
        index = normalize_position(context.require_constant(position), len(sequence.inputs))
        return sequence.inputs[index]
    return SequenceAccess("at", _get_sequence_type(sequence).get_item_type())(sequence, position)


def read_sequence_length(context: NodeContext) -> Node:
    sequence = context.get_input(0)
    if _can_fold_access(context):
        return Constant(len(sequence.inputs), INT64)
    return SequenceAccess("length", TensorType((), INT64))(sequence)


def read_concat_from_sequence(context: NodeContext) -> Node:
    sequence = context.get_input(0)
    has_new_axis = context.get_bool("new_axis")
    if _can_fold_access(context) and not any(
        isinstance(item.type, OpaqueType) for item in sequence.inputs
    ):
        new_axes = [context.get_int("axis")] if has_new_axis else []
        items = [build.unsqueeze(item, new_axes) for item in sequence.inputs]
        return Concat(context.get_axis(items[0].rank))(*items)

    item_dims = _get_sequence_type(sequence).sizes
    if item_dims is None:
        raise NotStaticError("the rank of the sequence's items is unknown")
    axis = context.get_axis(len(item_dims) + 1 if has_new_axis else len(item_dims))
    trailing_dims = item_dims[axis:] if has_new_axis else item_dims[axis + 1 :]
    result_dims = (*item_dims[:axis], None, *trailing_dims)
    result_type = ListType((), sequence.dtype, result_dims).get_item_type()
    return ConcatSequence(axis, has_new_axis, result_type)(sequence)


def read_split_to_sequence(context: NodeContext) -> Node:
    x = context.get_stored_input(0)
    split = context.get_optional_input(1)
    axis = context.get_axis(x.rank, 0)
    removes_axis = not context.get_bool("keepdims", default=True) and split is None
    axis_dims = [] if removes_axis else [None]
    context.expected_shape = [*x.shape[:axis], *axis_dims, *x.shape[axis + 1 :]]
    if split and split.rank:
        return make_sequence(build.split(x, axis, context.get_dims(1)), x.dtype)

    (chunk_size,) = context.get_static_dims(1) or [1]
    length = x.shape[axis]
    if not isinstance(length, int):
        raise NotStaticError(f"the number of items depends on the dynamic dimension {length}")
    limits.enforce("nodes", length // chunk_size, "the length of a sequence")
    sizes = [min(chunk_size, length - start) for start in range(0, length, chunk_size)]
    items = build.split(x, axis, sizes)
    if removes_axis:
        items = [build.squeeze(item, [axis]) for item in items]
    return make_sequence(items, x.dtype)


def read_identity(context: NodeContext) -> ReaderResult:
    return _get_stored_operands(context)


def read_optional(context: NodeContext) -> ReaderResult:
    context.ignore_attributes("type")
    return _get_stored_operands(context) or SequenceAccess("absent", UNKNOWN)()


def read_optional_get_element(context: NodeContext) -> ReaderResult:
    if context.has_opaque_operand:
        optional = context.get_input(0)
        return SequenceAccess("get", optional.type)(optional)
    return _get_stored_operands(context)


def read_optional_has_element(context: NodeContext) -> Node:
    if context.has_opaque_operand:
        return SequenceAccess("present", TensorType((), BOOL))(context.get_input(0))
    return Constant(context.has_input(0))


READERS: Final[ReaderTable] = {
    "ConcatFromSequence": read_concat_from_sequence,
    "Identity": read_identity,
    "Optional": read_optional,
    "OptionalGetElement": read_optional_get_element,
    "OptionalHasElement": read_optional_has_element,
    "SequenceAt": read_sequence_at,
    "SequenceConstruct": read_sequence_construct,
    "SequenceEmpty": read_sequence_empty,
    "SequenceErase": read_sequence_erase,
    "SequenceInsert": read_sequence_insert,
    "SequenceLength": read_sequence_length,
    "SplitToSequence": read_split_to_sequence,
}
