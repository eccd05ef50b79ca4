"""Support for nodes whose shape, axis or count is known only at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ulna.errors import InputError, ModelError
from ulna.formats.custom import validate_results
from ulna.formats.error_context import locate_errors
from ulna.ir.dims import Symbol, collect_symbols, depends_on_data
from ulna.ir.guards import record_guards
from ulna.ir.nodes import Node, Op
from ulna.ir.types import TensorType


def import_at_run_time(
    name: str, import_and_fold: Callable[[], Sequence[Any]], result_types: Sequence[TensorType]
) -> tuple[Any, ...]:
    """Call `import_and_fold`, which imports a node with its run-time operands as constants.

    A failure is caused by the values of those operands, so it is reported as an `InputError`.
    """
    try:
        # The operands are constants, so evaluating each op checks what a guard would.
        with locate_errors(name), record_guards({}):
            results = import_and_fold()
    except ModelError as error:
        raise InputError(f"the model cannot take these inputs: {error}") from error
    return validate_results(name, results, result_types)


class ShapeDependencies:
    """Keeps the producer of a data-dependent dimension in the graph while the dimension is used."""

    def __init__(self) -> None:
        self._producers: dict[Symbol, Node] = {}
        self._required_producers: dict[Node, None] = {}

    def record_producer(self, result: Node) -> None:
        """Record `result` as the producer of each data-dependent dimension that is new."""
        if depends_on_data(result.shape):
            for symbol in collect_symbols(result.shape):
                self._producers.setdefault(symbol, result)

    def record_shape_use(self, node: Node) -> None:
        """Record that the shape of `node` is used, although its elements may not be."""
        for symbol in sorted(collect_symbols(node.shape) & self._producers.keys(), key=str):
            self._required_producers[self._producers[symbol]] = None

    def attach_to_outputs(self, outputs: list[Node]) -> list[Node]:
        """Return `outputs`, the first of which now depends on all required producers."""
        if not self._required_producers or not outputs:
            return outputs
        return [ControlDependency()(outputs[0], *self._required_producers), *outputs[1:]]


@dataclass(frozen=True)
class ControlDependency(Op):
    """Return the first operand. The other operands are computed because their shapes are used."""

    foldable = False
    accepts_shared_sequences = True

    def infer(self, x: TensorType, *dependencies: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Any, *dependencies: Any) -> Any:
        return x
