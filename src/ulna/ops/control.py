"""Data-dependent branches and loops. Their subgraphs run on the same backends as the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna._limits import limits
from ulna.errors import InputError
from ulna.ir.nodes import Op
from ulna.ir.source import Subgraph
from ulna.ir.types import Array, TensorType, TupleType


@dataclass(frozen=True)
class ControlFlowOp(Op):
    """The base class of control flow ops. The runtime compiles and links each `Subgraph` field."""

    results: tuple[TensorType, ...]
    """The result types. A size that the importer cannot infer is a data-dependent dimension."""
    foldable = False
    accepts_shared_sequences = True

    def infer(self, *operands: TensorType) -> TensorType:
        return TupleType.from_members(*self.results)


@dataclass(frozen=True)
class If(ControlFlowOp):
    """Run one of two branches. Operands: the condition, followed by the inputs of the branches."""

    then_branch: Subgraph
    else_branch: Subgraph

    def evaluate(self, condition: Array, *operands: Any) -> tuple[Any, ...]:
        branch = self.then_branch if to_bool(condition) else self.else_branch
        return tuple(branch.run(*operands))


@dataclass(frozen=True)
class While(ControlFlowOp):
    """Run `body` on the loop-carried values while `condition` returns true for them."""

    condition: Subgraph
    body: Subgraph

    def evaluate(self, *values: Any) -> tuple[Any, ...]:
        iteration_count = 0
        while to_bool(self.condition.run(*values)[0]):
            iteration_count += 1
            limits.enforce("loop_trips", iteration_count, "the number of iterations of a loop")
            values = tuple(self.body.run(*values))
        return values


def to_bool(condition: Array) -> bool:
    return bool(extract_scalar(condition, "a condition"))


def extract_scalar(x: Any, description: str) -> Any:
    """Return the single element of `x`. `description` names `x` in the error message."""
    if not isinstance(x, np.ndarray | np.generic) or x.size != 1:
        actual = f"of shape {x.shape}" if isinstance(x, np.ndarray) else f"a {type(x).__name__}"
        raise InputError(f"{description} must be one value, not {actual}")
    return x.item()
