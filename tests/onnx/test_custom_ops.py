"""Ops that users register."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import make_dynamic, make_node, make_random_array, make_value_info
from ulna.formats import custom

X = make_random_array(2, 3)


@pytest.fixture(autouse=True)
def clear_registered_ops(monkeypatch):
    monkeypatch.setattr(custom, "_registered", {})


def infer_input_type(x, *others, **attributes):
    return [(x.shape, x.dtype)]


def make_custom_op_model(inputs="a", **attributes):
    nodes = [
        make_node("Neg", "x", "a"),
        make_node("acme::Op", inputs, "b", **attributes),
        make_node("Abs", "b", "y"),
    ]
    return make.make_model(nodes, {"x": make_dynamic(X)}, ["y"])


@pytest.mark.parametrize("name", ["acme::Op", "Op"])
def test_op_gets_its_operands_and_attributes(name):
    def apply_shift(x, absent, y, *, by, table, label):
        assert (absent, label) == (None, "é")
        return x * y + by + table

    ulna.register_op(name, apply_shift, infer=infer_input_type)
    case = make_custom_op_model("a _ x", by=2.0, table=X[0], label="é")
    model = ulna.load(case.content)

    assert_array_equal(model(X), abs(-X * X + 2 + X[0]))
    assert [step.backend for step in model.steps] == ["cpu", "reference", "cpu"]


def test_declared_types_apply_without_an_infer_function(backend):
    ulna.register_op("Op", lambda x: (x[x > 0], np.array(x.size)))
    outputs = [make_value_info("a", np.float32, [None]), "b"]
    case = make.make_model([make_node("acme::Op", "x", "a b")], {"x": X}, outputs)
    positive, size = oracle.run_ulna(case, backend)
    assert (positive.tolist(), size) == (X[X > 0].tolist(), 6)


def test_result_of_no_declared_type_feeds_other_layers(backend):
    ulna.register_op("Op", np.transpose)
    assert_array_equal(oracle.run_ulna(make_custom_op_model(), backend)[0], abs(X.T))


def test_infer_may_return_a_data_dependent_dim(backend):
    ulna.register_op("Op", lambda x: x[x > 0], infer=lambda x: [([None], x.dtype)])
    assert_array_equal(oracle.run_ulna(make_custom_op_model(), backend)[0], -X[X < 0])


def test_registering_again_applies_to_later_loads():
    for factor in 2, 3:
        ulna.register_op("Op", lambda x, factor=factor: x * factor, infer=infer_input_type)
        assert_array_equal(oracle.run_ulna(make_custom_op_model(), "cpu")[0], abs(X) * factor)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(np.float64), r"gave float64\[2, 3\], where float32"),
        (lambda x: x[0], r"gave float32\[3\]"),
        (lambda x: x[:1], r"\[1, 3\]"),
        (lambda x: (x, x), "gave 2 results"),
        (lambda x: None, "gave a NoneType"),
        (lambda x: 1 / 0, "custom op Op failed: ZeroDivisionError"),
        (lambda x: x.fill(0), "read-only"),
    ],
)
def test_invalid_result_is_a_model_error(function, message, backend):
    ulna.register_op("Op", function, infer=infer_input_type)
    with pytest.raises(ulna.ModelError, match=message):
        oracle.run_ulna(make_custom_op_model(), backend)


@pytest.mark.parametrize("types", [[], [((-1,), "float32")], [((1,), "nonsense")], None])
def test_invalid_inferred_types_are_a_model_error(types):
    ulna.register_op("Op", abs, infer=lambda x: types)
    with pytest.raises(ulna.ModelError, match="infer"):
        ulna.load(make_custom_op_model().content)
