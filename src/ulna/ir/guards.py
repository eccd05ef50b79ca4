"""Guards: the assumptions that a graph makes about its dynamic dimensions.

Shape inference states its requirements with `require_*`. An importer that needs the value of a
dimension calls `specialize_condition` or `specialize_dim`. On static sizes these are ordinary
checks. On dynamic ones they record a `Guard`, and a specialization runs only on input shapes that
satisfy all of its guards.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from ulna.errors import ShapeError, UnsupportedError
from ulna.ir.dims import Dim, DimBindings, DimEvaluator, Expr, is_clamp_of, is_nonnegative

type Relation = Literal["==", "!=", ">="]


@dataclass(frozen=True)
class Guard:
    """The condition `value <relation> 0`, and the error message for when it is false."""

    value: Expr
    relation: Relation
    message: str = field(compare=False)

    def is_satisfied(self, evaluate: DimEvaluator) -> bool:
        return _compare_with_zero(evaluate(self.value), self.relation)


class NotStaticError(UnsupportedError):
    """A value that is required at compile time depends on the input data."""


@dataclass
class _GuardRecorder:
    example_bindings: DimBindings
    guards: dict[Guard, None]
    """An insertion-ordered set."""


_active_recorder: ContextVar[_GuardRecorder | None] = ContextVar("guard_recorder", default=None)


@contextmanager
def record_guards(example_bindings: DimBindings) -> Iterator[dict[Guard, None]]:
    """Collect the guards created in the block. `specialize_*` follows `example_bindings`."""
    recorder = _GuardRecorder(example_bindings, {})
    token = _active_recorder.set(recorder)
    try:
        yield recorder.guards
    finally:
        _active_recorder.reset(token)


def require_equal(left: Dim, right: Dim, message: str) -> Dim:
    """Require `left == right`, and return the simpler one: a static one, or one not clamped."""
    _require(left - right, "==", message)
    return right if isinstance(right, int) or is_clamp_of(left, right) else left


def require_at_least(dim: Dim, minimum: Dim, message: str) -> None:
    """Require `dim >= minimum`."""
    if not is_nonnegative(dim - minimum):
        _require(dim - minimum, ">=", message)


def specialize_condition(left: Dim, relation: Literal["==", ">="], right: Dim) -> bool:
    """Evaluate `left <relation> right` on the example bindings, and guard on the result."""
    difference = left - right
    if relation == ">=" and is_nonnegative(difference):
        return True
    if is_nonnegative(-difference - 1) or (relation == "==" and is_nonnegative(difference - 1)):
        return False
    is_true = _compare_with_zero(_require_example_value(difference), relation)
    if is_true:
        _require(difference, relation, f"{left} {relation} {right} was assumed")
    elif relation == ">=":
        _require(-difference - 1, ">=", f"{left} < {right} was assumed")
    else:
        _require(difference, "!=", f"{left} != {right} was assumed")
    return is_true


def specialize_dim(dim: Dim) -> int:
    """Return the example value of `dim`, and guard on it. Another value is compiled separately."""
    value = _require_example_value(dim)
    require_equal(dim, value, f"{dim} was assumed to be {value}")
    return value


def get_example_value(dim: Dim) -> int | None:
    """Return the value of `dim` under the example bindings, or `None` if it has none.

    No guard is recorded, so the caller may use the value only to choose which guard to record.
    """
    if isinstance(dim, int):
        return dim
    recorder = _active_recorder.get()
    if recorder is None:
        return None
    if any(symbol.name not in recorder.example_bindings for symbol in dim.symbols):
        return None
    return DimEvaluator(recorder.example_bindings)(dim)


def _require_example_value(dim: Dim) -> int:
    value = get_example_value(dim)
    if value is None:
        raise NotStaticError(f"the size {dim} is not known until the model runs")
    return value


def _compare_with_zero(value: int, relation: Relation) -> bool:
    if relation == ">=":
        return value >= 0
    return value == 0 if relation == "==" else value != 0


def _require(value: Dim, relation: Relation, message: str) -> None:
    if isinstance(value, int):
        if not _compare_with_zero(value, relation):
            raise ShapeError(message)
    elif recorder := _active_recorder.get():
        recorder.guards[Guard(value, relation, message)] = None
    else:
        raise RuntimeError(f"the guard {value} {relation} 0 is created outside `record_guards`")
