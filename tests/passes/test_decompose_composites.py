"""A composite op is kept if a backend has a kernel for it, and is decomposed otherwise."""

from dataclasses import dataclass

import numpy as np

from tests.passes.support import IMAGE, make_float, optimize_and_compare
from ulna.ir.composite_op import CompositeOp
from ulna.ir.graph import Graph, assign_source_location
from ulna.ir.nodes import Input, SourceLocation, unpack_tuple
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.elementwise import Add, Div, Function, Mul
from ulna.ops.reduction import Reduce
from ulna.passes import optimize

X = Input("x", TensorType(IMAGE.shape, FLOAT32))


@dataclass(frozen=True)
class RmsNorm(CompositeOp):
    epsilon: float = 1e-3

    def decompose(self, x):
        mean_square = Reduce("mean", (x.rank - 1,))(Function("power")(x, make_float(2)))
        return Div()(x, Function("sqrt")(Add()(mean_square, make_float(self.epsilon))))


@dataclass(frozen=True)
class ResidualRmsNorm(CompositeOp):
    """Has two results, and contains another composite op."""

    def decompose(self, x, residual):
        hidden_state = Add()(x, residual)
        return RmsNorm()(hidden_state), hidden_state


def compute_rms_norm(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-3)


def list_op_labels(graph):
    return [node.op.label for node in graph.nodes]


def test_type_and_value_come_from_the_decomposition():
    assert RmsNorm()(X).type == X.type
    np.testing.assert_allclose(RmsNorm().evaluate(IMAGE), compute_rms_norm(IMAGE), rtol=1e-6)

    normalized, hidden_state = ResidualRmsNorm().evaluate(IMAGE, IMAGE)
    np.testing.assert_allclose(normalized, compute_rms_norm(2 * IMAGE), rtol=1e-6)
    np.testing.assert_array_equal(hidden_state, 2 * IMAGE)


def test_decomposition_is_optimized():
    assert optimize_and_compare(RmsNorm()).op_labels == "Mul Reduce Add Function Div"


def test_nested_composite_with_two_results_is_decomposed():
    result = optimize_and_compare(lambda x: Mul()(*unpack_tuple(ResidualRmsNorm()(x, x))))
    assert result.op_labels == "Add Mul Reduce Add Function Div Mul"


def test_only_nodes_without_a_kernel_are_decomposed():
    graph = Graph([X], unpack_tuple(ResidualRmsNorm()(X, X)))
    optimized = optimize(graph, has_kernel=lambda node: isinstance(node.op, RmsNorm))
    assert list_op_labels(optimized) == ["Add", "RmsNorm"]


def test_decomposition_keeps_the_source_location():
    location = SourceLocation(0, "RMSNormalization", "norm", "y")
    output = RmsNorm()(X)
    assign_source_location([output], [X], location)
    optimized = optimize(Graph([X], [output]))
    assert {node.source_locations for node in optimized.nodes} == {(location,)}
