"""Sequences of tensors, and optional values. An absent optional is `None` at run time."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ulna._limits import limits
from ulna.errors import InputError, ShapeError
from ulna.ir.dims import make_data_dependent_dim
from ulna.ir.nodes import Op
from ulna.ir.sequence import SharedSequence, convert_to_shared
from ulna.ir.types import Array, OpaqueType, TensorType
from ulna.ops.elementwise import require_same_dtype


@dataclass(frozen=True)
class ListType(OpaqueType):
    """The type of a sequence of tensors."""

    sizes: tuple[int | None, ...] | None = None
    """The shape of every item, with `None` for a size that varies, or `None` if the rank does."""
    empty: bool = False

    @staticmethod
    def from_item(item: TensorType) -> ListType:
        sizes = tuple(size if isinstance(size, int) else None for size in item.shape)
        return ListType((), item.dtype, None if isinstance(item, OpaqueType) else sizes)

    def get_item_type(self) -> TensorType:
        if self.sizes is None:
            return OpaqueType((), self.dtype)
        shape = tuple(make_data_dependent_dim() if size is None else size for size in self.sizes)
        return TensorType(shape, self.dtype)


def join_types(first: TensorType, second: TensorType) -> TensorType:
    """Return a supertype of both, with a data-dependent dimension wherever their sizes differ."""
    if first == second:
        return first
    if isinstance(first, ListType) and isinstance(second, ListType):
        if first.empty or second.empty:
            return second if first.empty else first
        return ListType.from_item(join_types(first.get_item_type(), second.get_item_type()))
    if isinstance(first, OpaqueType) or isinstance(second, OpaqueType):
        return OpaqueType((), first.dtype)
    dtype = require_same_dtype(first.dtype, second.dtype)
    if first.rank != second.rank:
        return OpaqueType((), dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorType(tuple(a if a == b else make_data_dependent_dim() for a, b in pairs), dtype)


@dataclass(frozen=True)
class ConstructSequence(Op):
    """Construct a sequence from the operands."""

    result: ListType
    label = "Listed"

    def infer(self, *items: TensorType) -> TensorType:
        if any(item.dtype != self.result.dtype for item in items):
            raise ShapeError(f"the items of a sequence of {self.result.dtype} differ in type")
        return self.result

    def evaluate(self, *items: Array) -> list[Array]:
        return list(items)


type Action = Literal["check", "insert", "erase", "at", "length", "absent", "present", "get"]


@dataclass(frozen=True)
class SequenceAccess(Op):
    """Perform `action` on a sequence or an optional that exists only at run time."""

    action: Action
    result: TensorType
    accepts_shared_sequences = True
    label = "Access"

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result

    def evaluate(self, *operands: Any) -> Any:
        request: list[Any] = [self.action, *operands]
        match request:
            case ["check", list() | SharedSequence() as items]:
                if convert_to_shared(items).dtypes - {self.result.dtype}:
                    raise InputError(f"a sequence must hold arrays of {self.result.dtype}")
                return items
            case ["insert", SharedSequence() as items, item, *position]:
                index = normalize_position(
                    position[0] if position else len(items), len(items), allow_end=True
                )
                return items.with_item(index, item)
            case ["erase", SharedSequence() as items, *position]:
                return items.without_item(
                    normalize_position(position[0] if position else -1, len(items))
                )
            case ["insert", list(items), item, *position]:
                return insert_item(items, item, *position)
            case ["erase", list(items), *position]:
                return erase_item(items, *position)
            case ["at", list() | SharedSequence() as items, position]:
                return items[normalize_position(position, len(items))]
            case ["length", list() | SharedSequence() as items]:
                return np.array(len(items), self.result.dtype)
            case ["absent"]:
                return None
            case ["present", value]:
                return np.array(value is not None)
            case ["get", value]:
                if value is None:
                    raise InputError("the model reads an optional value that is absent")
                return value
        raise InputError("the model needs a sequence, which is a list of arrays")


@dataclass(frozen=True)
class ConcatSequence(Op):
    """Concatenate a sequence's items along `axis`, or stack them along it if `new_axis` is set."""

    axis: int
    new_axis: bool
    result: TensorType

    def infer(self, sequence: TensorType) -> TensorType:
        return self.result

    def evaluate(self, items: list[Array]) -> Array:
        limits.enforce("memory", sum(item.nbytes for item in items), "a tensor's size in bytes")
        try:
            result: Array = (
                np.stack(items, self.axis) if self.new_axis else np.concatenate(items, self.axis)
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"the items of a sequence cannot be concatenated: {error}") from error
        if result.ndim != self.result.rank or any(
            isinstance(expected, int) and expected != actual
            for expected, actual in zip(self.result.shape, result.shape, strict=True)
        ):
            raise InputError(
                f"concatenating a sequence gives the shape {result.shape}, not {self.result}"
            )
        return result


def insert_item(items: list[Any], item: Any, position: Array | None = None) -> list[Any]:
    index = (
        len(items) if position is None else normalize_position(position, len(items), allow_end=True)
    )
    return [*items[:index], item, *items[index:]]


def erase_item(items: list[Any], position: Array | int = -1) -> list[Any]:
    index = normalize_position(position, len(items))
    return [*items[:index], *items[index + 1 :]]


def normalize_position(position: Array | int, length: int, *, allow_end: bool = False) -> int:
    """Convert `position`, which may be negative, to an index. `allow_end` permits `length`."""
    is_single_element = isinstance(position, np.ndarray | np.generic) and position.size == 1
    index = np.asarray(position).item() if is_single_element else position
    max_index = length if allow_end else length - 1
    if not isinstance(index, int) or not -length <= index <= max_index:
        raise InputError(f"there is no position {position} in a sequence of {length}")
    return index if index >= 0 else index + length
