"""Lookup of numbers and strings in a constant list of keys."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ulna.errors import InputError
from ulna.ir.nodes import Op
from ulna.ir.types import INT64, Array, TensorType

type Key = int | float | str


class Vocabulary(NamedTuple):
    """A list of keys. Unlike a plain tuple, it is not searched for dynamic dimensions."""

    entries: tuple[Key, ...]

    def build_index(self) -> dict[Key, int]:
        """Map each key to the index of its first occurrence."""
        return {key: index for index, key in reversed(list(enumerate(self.entries)))}


@dataclass(frozen=True)
class FindKeys(Op):
    """The index of each element's first occurrence in `keys`. NaN matches NaN.

    An unknown element gives the number of keys, or an error if `is_strict`.
    """

    keys: Vocabulary = field(repr=False)
    is_strict: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(INT64)

    def evaluate(self, x: Array) -> Array:
        key_count = len(self.keys.entries)
        if x.dtype.hasobject or not key_count:
            matches = map(self._index.get, x.ravel().tolist(), repeat(key_count))
            indices = np.fromiter(matches, INT64, x.size).reshape(x.shape)
        else:
            sorted_keys, key_indices = self._sorted_index
            ranks = np.minimum(sorted_keys.searchsorted(x), len(sorted_keys) - 1)
            candidates = sorted_keys[ranks]
            is_match = (candidates == x) | (np.isnan(candidates) & np.isnan(x))
            indices = np.where(is_match, key_indices[ranks], key_count)
        if self.is_strict and (unknown := x[indices == key_count]).size:
            raise InputError(f"the category {unknown.item(0)!r} is not one of the model's")
        return indices

    @cached_property
    def _index(self) -> dict[Key, int]:
        return self.keys.build_index()

    @cached_property
    def _sorted_index(self) -> tuple[Array, Array]:
        return np.unique(np.array(self.keys.entries), return_index=True)
