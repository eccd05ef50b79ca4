"""The run-time value of a sequence while it passes between sequence ops and subgraphs.

Callers and all other ops see a `list`. Copying one at each iteration would make a loop that
appends to it quadratic, so sequence ops share an immutable B-tree instead.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Final, Self

import numpy as np

from ulna.ir.types import DType

_MAX_CHILD_COUNT: Final = 32


@dataclass(frozen=True, slots=True, eq=False)
class _TreeNode:
    children: tuple[Any, ...]
    """Items in a leaf, and nodes otherwise."""
    is_leaf: bool
    offsets: Sequence[int]
    """The index of each child's first item, followed by the item count."""

    def find_child(self, index: int) -> tuple[int, int]:
        """Return the child that holds item `index`, and the item's index within that child."""
        child_index = bisect_right(self.offsets, index, hi=len(self.children)) - 1
        return child_index, index - self.offsets[child_index]

    def splice(self, index: int, delete_count: int, items: tuple[Any, ...]) -> list[_TreeNode]:
        """Return the nodes that replace this one. Only the path to `index` is copied."""
        if self.is_leaf:
            start = index
            end = index + delete_count
        else:
            start, inner_index = self.find_child(index)
            end = start + 1
            items = tuple(self.children[start].splice(inner_index, delete_count, items))
        return _group_children(self.children[:start] + items + self.children[end:], self.is_leaf)

    def __iter__(self) -> Iterator[Any]:
        if self.is_leaf:
            yield from self.children
        else:
            for child in self.children:
                yield from child


def _group_children(children: Sequence[Any], is_leaf: bool) -> list[_TreeNode]:
    """Divide `children` evenly among as few nodes as can hold them."""
    node_count = -(-len(children) // _MAX_CHILD_COUNT)
    nodes = []
    for node_index in range(node_count):
        start = len(children) * node_index // node_count
        end = len(children) * (node_index + 1) // node_count
        group = tuple(children[start:end])
        if is_leaf:
            offsets: Sequence[int] = range(len(group) + 1)
        else:
            offsets = tuple(accumulate((child.offsets[-1] for child in group), initial=0))
        nodes.append(_TreeNode(group, is_leaf, offsets))
    return nodes


def _make_root(nodes: list[_TreeNode]) -> _TreeNode:
    while len(nodes) > 1:
        nodes = _group_children(nodes, is_leaf=False)
    return nodes[0] if nodes else _TreeNode((), True, (0,))


class SharedSequence:
    """An immutable sequence with logarithmic indexing, insertion and deletion.

    Indices must be in range and not negative. `dtypes` holds those of all items ever inserted.
    """

    __slots__ = ("_root", "dtypes")

    def __init__(self, root: _TreeNode, dtypes: frozenset[DType | None]) -> None:
        self._root = root
        self.dtypes = dtypes

    @staticmethod
    def from_items(items: Sequence[Any]) -> SharedSequence:
        root = _make_root(_group_children(items, is_leaf=True))
        return SharedSequence(root, frozenset(map(get_dtype, items)))

    def with_item(self, index: int, item: Any) -> SharedSequence:
        root = _make_root(self._root.splice(index, 0, (item,)))
        return SharedSequence(root, self.dtypes | {get_dtype(item)})

    def without_item(self, index: int) -> SharedSequence:
        return SharedSequence(_make_root(self._root.splice(index, 1, ())), self.dtypes)

    def __len__(self) -> int:
        return self._root.offsets[-1]

    def __getitem__(self, index: int) -> Any:
        node = self._root
        while not node.is_leaf:
            child_index, index = node.find_child(index)
            node = node.children[child_index]
        return node.children[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._root)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def get_dtype(item: Any) -> DType | None:
    """`None` for an item that is not a tensor, such as a map."""
    return getattr(item, "dtype", None)


def convert_to_shared(value: Any) -> Any:
    return SharedSequence.from_items(value) if isinstance(value, list) else value


def convert_to_list(value: Any) -> Any:
    return list(value) if isinstance(value, SharedSequence) else value


def copy_value(value: Any) -> Any:
    """Copy an array, or a list of arrays, in C order. A `SharedSequence` is not copied."""
    if isinstance(value, list):
        if value and isinstance(value[0], dict):  # A sequence of maps holds no arrays.
            return value.copy()
        return [copy_value(item) for item in value]
    return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else value
