"""The debugging switches of the pass driver."""

import pytest

from tests.passes.support import optimize_and_compare
from ulna.ir.graph import Graph
from ulna.ir.nodes import Input
from ulna.ir.types import FLOAT32, INT32, TensorType
from ulna.ir.verifier import VerificationError
from ulna.ops.activation import Sigmoid
from ulna.ops.elementwise import Cast, Mul
from ulna.passes import optimize, pipeline

X = Input("x", TensorType((4,), FLOAT32))


def build_silu(x):
    return Mul()(x, Sigmoid()(x))


@pytest.mark.parametrize(
    ("disabled", "expected_ops"),
    [
        ("merge_clips", "Silu"),
        ("merge_clips, fuse_gated_activation", "Sigmoid Mul"),
        ("fuse_float_ops", "Sigmoid Mul"),
    ],
)
def test_rule_or_pass_is_disabled_by_name(monkeypatch, disabled, expected_ops):
    monkeypatch.setenv("ULNA_DISABLE", disabled)
    assert optimize_and_compare(build_silu).op_labels == expected_ops


def test_graph_is_dumped_after_each_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("ULNA_DUMP", str(tmp_path))
    optimize(Graph([X], [build_silu(X)]))

    paths = sorted(tmp_path.iterdir())
    names = ["import", *(graph_pass.name for graph_pass in pipeline.PASSES)]
    assert [path.name.split("-", 2)[2] for path in paths] == [f"{name}.graph.txt" for name in names]
    assert "Sigmoid()" in paths[0].read_text()
    assert "Silu()" in paths[-1].read_text()


def test_verifier_names_the_pass_that_changes_a_type(monkeypatch):
    def replace_sigmoid_by_cast(node, uses):
        return Cast(INT32)(*node.inputs) if node.op == Sigmoid() else None

    monkeypatch.setenv("ULNA_VERIFY", "1")
    monkeypatch.setattr(pipeline, "PASSES", [pipeline.Pass("faulty", (replace_sigmoid_by_cast,))])
    with pytest.raises(VerificationError, match="after faulty: output 0 is int32"):
        optimize(Graph([X], [Sigmoid()(X)]))
