"""Checks the invariants that every graph transformation must preserve."""

from ulna.errors import ModelError
from ulna.ir.graph import Graph, sort_topologically
from ulna.ir.guards import record_guards
from ulna.ir.nodes import Input, Node
from ulna.ir.types import TensorType


class VerificationError(AssertionError):
    """The compiler has produced invalid IR. This is a bug in a pass, and not in the model."""


def verify_graph(graph: Graph, pass_name: str) -> None:
    """Check that every operand is defined, and that every node has the type that its op infers."""
    declared_inputs = set(graph.inputs)
    with record_guards({}):  # The guards were already recorded when the nodes were created.
        for node in sort_topologically(graph.outputs):
            if isinstance(node, Input) and node not in declared_inputs:
                raise VerificationError(
                    f"after {pass_name}: operand {node.name!r} is not an input of the graph"
                )
            _verify_node_type(node, pass_name)


def verify_pass(before: Graph, after: Graph, pass_name: str) -> None:
    """Check that `after` is valid, and has the inputs and the output types of `before`."""
    verify_graph(after, pass_name)
    if list(after.inputs) != list(before.inputs):
        raise VerificationError(
            f"after {pass_name}: the inputs are {after.inputs}; expected {before.inputs}"
        )
    if len(after.outputs) != len(before.outputs):
        raise VerificationError(
            f"after {pass_name}: there are {len(after.outputs)} outputs;"
            f" expected {len(before.outputs)}"
        )
    for index, (actual, expected) in enumerate(zip(after.outputs, before.outputs, strict=True)):
        if not _is_compatible(actual.type, expected.type):
            raise VerificationError(
                f"after {pass_name}: output {index} is {actual.type}; expected {expected.type}"
            )


def _verify_node_type(node: Node, pass_name: str) -> None:
    try:
        inferred_type = node.op.infer(*(operand.type for operand in node.inputs))
    except ModelError as error:
        raise VerificationError(f"after {pass_name}: {node} is invalid: {error}") from error
    if not _is_compatible(node.type, inferred_type):
        raise VerificationError(f"after {pass_name}: {node} should have the type {inferred_type}")


def _is_compatible(actual: TensorType, expected: TensorType) -> bool:
    """Compare dtypes, ranks and static sizes. A guard may equate two different dynamic sizes."""
    if actual.dtype != expected.dtype or actual.rank != expected.rank:
        return False
    return all(
        actual_size == expected_size
        for actual_size, expected_size in zip(actual.shape, expected.shape, strict=True)
        if isinstance(actual_size, int) and isinstance(expected_size, int)
    )
