"""An engine's in-memory caches, of specializations and of their bindings to concrete shapes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

import numpy as np

from ulna.backends.protocol import RunFunction, Value
from ulna.compiler.specialization import Specialization
from ulna.runtime.origin import OutputNames

MAX_SPECIALIZATIONS: Final = 16
MAX_BINDINGS: Final = 256


class SpecializationCache:
    """Keeps the first specialization, which is the generic one, and the most recent others.

    Lookups need no lock, because `add` replaces the lists instead of mutating them.
    """

    def __init__(self) -> None:
        self.selectors: list[int] = []
        """The indices of the inputs whose values any specialization's guards have tested."""
        self._entries: list[tuple[OutputNames, Specialization]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def find_match(
        self, values: Sequence[Value], output_names: OutputNames
    ) -> tuple[Specialization, dict[str, int]] | None:
        """Return the first specialization that accepts `values`, with its dimension bindings."""
        for entry_output_names, specialization in self._entries:
            if entry_output_names == output_names:
                dim_bindings = specialization.match_inputs(values)
                if dim_bindings is not None:
                    return specialization, dim_bindings
        return None

    def add(self, specialization: Specialization, output_names: OutputNames) -> None:
        self.selectors = sorted({*self.selectors, *specialization.selectors})
        entries = [*self._entries, (output_names, specialization)]
        if len(entries) > MAX_SPECIALIZATIONS:
            del entries[1]
        self._entries = entries


@dataclass(slots=True)
class BindingSlot:
    """The cached run function for one key, or `None` until the engine has bound it."""

    run: RunFunction | None = None


class BindingCache:
    """An LRU cache of run functions, keyed by output names, input types and selector values."""

    def __init__(self) -> None:
        # Binding needs the inputs, which are not hashable, so the cache holds mutable slots.
        self._get_or_create_slot = lru_cache(MAX_BINDINGS)(_create_slot)

    def __len__(self) -> int:
        return self._get_or_create_slot.cache_info().currsize

    def get_slot(
        self, values: Sequence[Value], output_names: OutputNames, selectors: Sequence[int]
    ) -> BindingSlot:
        input_types = [
            (value.shape, value.dtype) if isinstance(value, np.ndarray) else None
            for value in values
        ]
        selector_values = [(index, values[index].tobytes()) for index in selectors]
        return self._get_or_create_slot(output_names, *input_types, *selector_values)


def _create_slot(*_key: Hashable) -> BindingSlot:
    return BindingSlot()
