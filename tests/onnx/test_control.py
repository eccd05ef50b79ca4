"""Branches, loops, functions and data-dependent shapes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import AttributeProto, TensorProto, helper

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_node,
    make_random_array,
    make_value_info,
)

X = make_random_array(4, 3)
COUNTER = np.array(0)
CONDITION = np.array(True)


def make_branch(*nodes):
    return make.make_graph(nodes, {}, [nodes[-1].output[0]])


def make_if(condition, then_node, else_node):
    return make_node(
        "If", condition, "y", then_branch=make_branch(then_node), else_branch=make_branch(else_node)
    )


NEGATE_OR_ABS = make_if("c", make_node("Neg", "x", "a"), make_node("Abs", "x", "b"))


def get_kernel_labels(model):
    return {step.kernel for step in model.steps}


def test_branch_on_a_size_is_inlined(backend):
    nodes = [make_node("Size", "x", "n"), make_node("Greater", "n six", "c"), NEGATE_OR_ABS]
    case = make.make_model(nodes, {"x": make_dynamic(X), "six": make_constant(6)}, ["y"])
    model = ulna.load(case.content, backend=backend)
    for x, expected in (X, -X), (X[:2], abs(X[:2])), (X[:3], -X[:3]):
        assert_array_equal(model(x), expected)
    assert "If" not in get_kernel_labels(model)


def test_branch_on_an_integer_input_is_inlined(backend):
    nodes = [make_node("Less", "k zero", "c"), NEGATE_OR_ABS]
    case = make.make_model(nodes, {"x": X, "k": COUNTER, "zero": make_constant(0)}, ["y"])
    model = ulna.load(case.content, backend=backend)
    for k in 3, -1, 0, -7:
        assert_array_equal(model(X, k), -X if k < 0 else abs(X))
    assert "If" not in get_kernel_labels(model)


def test_branch_with_invalid_shapes_fails_only_when_taken(backend):
    nodes = [make_if("c", make_node("MatMul", "x x", "a"), make_node("Abs", "x", "b"))]
    model = ulna.load(
        make.make_model(nodes, {"x": X, "c": CONDITION}, ["y"]).content, backend=backend
    )
    assert_array_equal(model(X, False), abs(X))
    with pytest.raises(ulna.InputError, match="MatMul"):
        model(X, True)


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_on_data_may_differ_in_shape(sign):
    nodes = [
        make_node("ReduceSum", "x", "accumulator", keepdims=0),
        make_node("Greater", "accumulator zero", "c"),
        make_if("c", make_node("MatMul", "x w", "a"), make_node("Concat", "x x", "b", axis=0)),
        make_node("Relu", "y", "z"),
    ]
    operands = {
        "x": make_dynamic(sign * X),
        "zero": make_constant(0, np.float32),
        "w": make_constant(make_random_array(3, 5)),
    }
    oracle.assert_matches_onnxruntime(make.make_model(nodes, operands, ["z"]))


def make_growing_loop(trip_count):
    """Return a loop that carries a tensor that grows, and stacks one of constant shape."""
    nodes = [
        make_node("Concat", "carried x", "longer", axis=0),
        make_node("Cast", "i", "f", to=TensorProto.FLOAT),
        make_node("Mul", "x f", "scan_output"),
        make_node("Identity", "condition", "next_condition"),
    ]
    inputs = {"i": COUNTER, "condition": CONDITION, "carried": make_dynamic(X)}
    body = make.make_graph(
        nodes,
        inputs,
        ["next_condition", "longer", make_value_info("scan_output", np.float32, X.shape)],
    )
    nodes = [
        make_node("Loop", "trip_count _ x", "last all", body=body),
        make_node("Neg", "last", "y"),
    ]
    return make.make_model(nodes, {"x": X, "trip_count": np.array(trip_count)}, ["y", "all"])


@pytest.mark.parametrize("trip_count", [0, 1, 4])
def test_loop_matches_onnxruntime(trip_count):
    oracle.assert_matches_onnxruntime(make_growing_loop(trip_count))


def test_loop_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(ulna.limits, "loop_trips", 20)
    with pytest.raises(ulna.LimitError, match="loop_trips"):
        oracle.run_ulna(make_growing_loop(2**62))


def test_scan_along_other_axes_and_backwards():
    nodes = [make_node("Add", "accumulator item", "next"), make_node("Neg", "next", "scan_output")]
    body = make.make_graph(
        nodes, {"accumulator": X[:, 0], "item": X[:, 0]}, ["next", "scan_output"]
    )
    scan_attributes = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [-1],
    }
    case = make.make_single_node_model(
        "Scan",
        X[:, 0],
        make_dynamic(X, 4, None),
        outputs=2,
        body=body,
        num_scan_inputs=1,
        **scan_attributes,
    )
    oracle.assert_matches_onnxruntime(case)


def test_sequence_that_a_loop_fills_keeps_its_rank():
    nodes = [
        make_node("SequenceInsert", "items x", "more"),
        make_node("Identity", "condition", "next_condition"),
    ]
    body = make.make_graph(
        nodes, {"i": COUNTER, "condition": CONDITION}, ["next_condition", "more"]
    )
    body.input.append(helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, None))
    nodes = [
        make_node("SequenceEmpty", "", "none"),
        make_node("Loop", "trip_count _ none", "all", body=body),
        make_node("ConcatFromSequence", "all", "joined", axis=0),
        make_node("MatMul", "joined w", "y"),
    ]
    case = make.make_model(
        nodes,
        {"x": X, "trip_count": np.array(3), "w": make_constant(make_random_array(3, 2))},
        ["y"],
    )
    oracle.assert_matches_onnxruntime(case)
    assert ulna.load(case.content).steps[-1].backend == "cpu"


def test_sequence_of_known_items_leaves_no_step():
    nodes = [
        make_node("SplitToSequence", "x", "rows", keepdims=0),
        make_node("SequenceAt", "rows last", "row"),
        make_node("SequenceErase", "rows", "fewer"),
        make_node("SequenceInsert", "fewer row last", "swapped"),
        make_node("ConcatFromSequence", "swapped", "y", axis=-1, new_axis=1),
    ]
    case = make.make_model(nodes, {"x": X, "last": make_constant(-1)}, ["y"])
    oracle.assert_matches_onnxruntime(case)
    assert {step.backend for step in ulna.load(case.content).steps} == {"cpu"}


def make_function(name, nodes, inputs, **defaults):
    attributes = [helper.make_attribute(*pair) for pair in defaults.items()]
    opsets = [helper.make_opsetid("", make.OPSET), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["y"], nodes, opsets, None, attributes)


def test_local_functions_with_attributes_and_optional_inputs():
    leaky = make_node("LeakyRelu", "x", "a")
    leaky.attribute.append(helper.make_attribute_ref("alpha", AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    inner = make_function(
        "Inner", [leaky, make_node("Clip", "a low", "y")], ["x", "low"], slope=0.5
    )
    outer = make_function("Outer", [make_node("local::Inner", "x", "y", slope=2.0)], ["x"])
    nodes = [make_node("local::Outer", "x", "a"), make_node("local::Inner", "a low", "y")]
    operands = {"x": X, "low": make_constant(-1, np.float32)}
    (y,) = oracle.run_ulna(make.make_model(nodes, operands, ["y"], functions=[outer, inner]))
    assert_array_equal(y, np.maximum(X, -1))


def test_recursive_function_exceeds_the_nesting_limit():
    recursive = make_function("F", [make_node("local::F", "x", "y")], ["x"])
    with pytest.raises(ulna.LimitError, match="nesting"):
        oracle.run_ulna(
            make.make_model(list(recursive.node), {"x": X}, ["y"], functions=[recursive])
        )


def test_exponential_function_expansion_exceeds_the_node_limit():
    calls = [
        [make_node(f"local::F{n}", "x", "a"), make_node(f"local::F{n}", "a", "y")]
        for n in range(30)
    ]
    bodies = [[make_node("Neg", "x", "y")], *calls]
    functions = [make_function(f"F{n}", body, ["x"]) for n, body in enumerate(bodies)]
    with pytest.raises(ulna.LimitError, match="number of nodes"):
        oracle.run_ulna(make.make_model(calls[-1], {"x": X}, ["y"], functions=functions))


@pytest.mark.parametrize("length", [0, 1, 9])
def test_data_dependent_dim_is_available_when_its_tensor_is_unused(length):
    nodes = [
        make_node("Range", "zero length one", "steps"),
        make_node("Shape", "steps", "n"),
        make_node("Concat", "n row", "shape", axis=0),
        make_node("Expand", "x shape", "rows"),
        make_node("MatMul", "rows w", "y"),
    ]
    constants = {"zero": make_constant(0), "one": make_constant(1), "row": make_constant([3])}
    operands = {
        "x": X[0],
        "length": np.array(length),
        "w": make_constant(make_random_array(3, 2)),
        **constants,
    }
    case = make.make_model(nodes, operands, ["y"])
    oracle.assert_matches_onnxruntime(case)
    assert [x.backend for x in ulna.load(case.content).steps if "MatMul" in x.ops] == ["cpu"]


@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1), (2, 2), (0, 1)])
def test_data_dependent_dims_broadcast(first, second):
    nodes = [
        make_node("Slice", "x start m", "a"),
        make_node("Slice", "x start n", "b"),
        make_node("Sub", "a b", "y"),
    ]
    operands = {
        "x": X,
        "start": make_constant([0]),
        "m": np.array([first]),
        "n": np.array([second]),
    }
    oracle.assert_matches_onnxruntime(make.make_model(nodes, operands, ["y"]))


@pytest.mark.parametrize("threshold", [0.2, 9])
def test_ops_after_non_max_suppression_accept_any_box_count(threshold):
    nodes = [
        make_node(
            "NonMaxSuppression", "boxes scores max_count iou_threshold score_threshold", "rows"
        ),
        make_node("Gather", "rows last", "kept", axis=1),
        make_node("Gather", "boxes kept", "selected_boxes", axis=1),
        make_node("Sigmoid", "selected_boxes", "y"),
    ]
    bounds = {
        "max_count": make_constant([5]),
        "iou_threshold": make_constant([0.1], np.float32),
        "last": make_constant(2),
    }
    operands = {
        "boxes": make_random_array(1, 30, 4),
        "scores": make_random_array(1, 2, 30),
        "score_threshold": np.float32([threshold]),
    }
    oracle.assert_matches_onnxruntime(make.make_model(nodes, operands | bounds, ["y"]))


def test_shape_input_with_the_wrong_size_is_an_input_error():
    with pytest.raises(ulna.InputError, match=r"Reshape.*cannot be reshaped"):
        oracle.run_ulna(make.make_single_node_model("Reshape", X, np.array([5, 5])))


def test_resize_by_any_scale_keeps_dims_dynamic():
    scales = make_constant([1, 1, 0.7, 1.3], np.float32)
    case = make.make_single_node_model(
        "Resize", make_dynamic(make_random_array(1, 1, 9, 9), 1, 1, None, None), None, scales
    )
    model = ulna.load(case.content)
    session = oracle.create_session(case.content)
    images = [make_random_array(1, 1, size, size) for size in range(4, 60)]
    for x in images:
        assert_array_equal(model(x), session.run(None, {"x0": x})[0])
    assert len({id(model.engine.get_specialization([x])[0]) for x in images}) == 1
