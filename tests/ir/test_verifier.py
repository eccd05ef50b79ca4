"""The verifier detects each violation of the IR's invariants."""

import pytest

from ulna.ir.graph import Graph
from ulna.ir.nodes import Input
from ulna.ir.types import FLOAT32, INT32, TensorType
from ulna.ir.verifier import VerificationError, verify_graph, verify_pass
from ulna.ops.elementwise import Add, Cast, Neg
from ulna.ops.movement import Reshape

X = Input("x", TensorType((2, 3), FLOAT32))
Y = Input("y", TensorType((4,), FLOAT32))


def test_undefined_operand_is_detected():
    with pytest.raises(VerificationError, match="after my_pass: operand 'y' is not an input"):
        verify_graph(Graph([X], [Neg()(Y)]), "my_pass")


def test_stale_type_is_detected():
    node = Neg()(X)
    node.inputs = (Y,)
    with pytest.raises(VerificationError, match=r"should have the type float32\[4\]"):
        verify_graph(Graph([X, Y], [node]), "my_pass")


def test_incompatible_operands_are_detected():
    node = Add()(X, X)
    node.inputs = (X, Y)
    with pytest.raises(VerificationError, match="do not broadcast"):
        verify_graph(Graph([X, Y], [node]), "my_pass")


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (Graph([X], [Cast(INT32)(X)]), "output 0 is int32"),
        (Graph([X], [Reshape((3, 2))(X)]), r"output 0 is float32\[3, 2\]"),
        (Graph([X], [X, X]), "there are 2 outputs; expected 1"),
        (Graph([X, Y], [X]), "the inputs are"),
    ],
)
def test_changed_signature_is_detected(after, message):
    with pytest.raises(VerificationError, match=message):
        verify_pass(Graph([X], [Neg()(X)]), after, "my_pass")
