"""The variables of a stateful model, which persist between calls."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Final

from ulna.backends.protocol import Value
from ulna.ir.types import Array
from ulna.runtime.engine import Engine
from ulna.runtime.origin import OutputNames

_STATES: Final[weakref.WeakSet[ModelState]] = weakref.WeakSet()


class ModelState:
    """Passes the variables to the engine as trailing inputs, and keeps its trailing outputs."""

    def __init__(self, variables: Sequence[Array]) -> None:
        self.variables = tuple(variables)
        self._lock = threading.Lock()
        _STATES.add(self)

    def assign_variables(self, variables: Sequence[Array]) -> None:
        with self._lock:
            self.variables = tuple(variables)

    def run_and_update(
        self, engine: Engine, inputs: Sequence[Value], output_names: OutputNames
    ) -> Sequence[Value]:
        """Run `engine` exclusively, update the variables, and return the other outputs."""
        with self._lock:
            values = [*inputs, *self.variables]
            results = engine.get_run_function(values, output_names)(*values)
            output_count = len(results) - len(self.variables)
            self.variables = tuple(results[output_count:])
            return results[:output_count]


def _replace_locks() -> None:
    """Replace the locks in a forked child, where a thread that held one no longer exists.

    The variables change in one assignment, so the child has those of the last finished call.
    """
    for state in _STATES:
        state._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
