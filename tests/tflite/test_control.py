"""Control-flow operators and resource variables, compared with LiteRT."""

import pickle

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ulna
from tests.tflite import make
from tests.tflite.make import Input, Subgraph, make_op
from tests.tflite.oracle import assert_matches_litert
from tests.tflite.samples import (
    make_assignment,
    make_branch,
    make_dense_step,
    make_initializer,
    make_loop,
    make_scalar_input,
    make_variable_read,
)
from tests.tflite.tensors import FLOAT, draw_uniform


def get_kernel_labels(model):
    return {step.kernel for step in model.steps}


def make_if(condition, x, then_branch, else_branch):
    branches = {"thenSubgraphIndex": then_branch, "elseSubgraphIndex": else_branch}
    return make_op("IF", condition, x, out=np.float32, **branches)


def make_concatenation_step(x, weights, index):
    return make_op("CONCATENATION", x, weights)


def make_row_update_step(rows, table, index):
    """Return the converter's lowering of `rows[index] = table[index]`."""
    prefix_size = make_op("CONCATENATION", make_op("RESHAPE", index, [1]), [-1])
    prefix = make_op("SLICE", rows, [0, 0], prefix_size)
    next_index = make_op("RESHAPE", make_op("ADD", index, 1), [1])
    suffix = make_op("SLICE", rows, make_op("CONCATENATION", next_index, [0]), [-1, -1])
    for tensor in prefix, suffix:
        tensor.shape = (1, 3)
        tensor.fields["shapeSignature"] = (-1, 3)
    row = make_op("RESHAPE", make_op("GATHER", table, index), [1, 3])
    return make_op("CONCATENATION", prefix, row, suffix)


def test_if_with_a_data_dependent_condition():
    condition = Input(np.array([True]))
    x = FLOAT.make_input(2, 3)
    y = make_op("ABS", make_if(condition, x, make_branch("TANH"), make_branch("TILE", [2, 1])))
    assert_matches_litert(y, calls=[[np.array([flag]), x.value] for flag in (True, False)])


def test_if_on_a_dimension_is_inlined():
    x = FLOAT.make_input(4, dynamic_axes=[0])
    y = FLOAT.make_input(2, 3)
    is_long = make_op("GREATER", make_op("SHAPE", x, out=np.int32, outType=2), [3], out=bool)
    result = make_if(is_long, y, make_branch("TANH"), make_branch("NEG"))
    calls = [[draw_uniform(length), y.value] for length in (5, 2)]
    assert "If" not in get_kernel_labels(assert_matches_litert(result, calls=calls))


@pytest.mark.parametrize(("trip_count", "is_unrolled"), [(0, True), (6, True), (3000, False)])
def test_while_with_a_static_trip_count(trip_count, is_unrolled):
    weights = draw_uniform(3, 3, low=-0.4, high=0.4)
    y = make_loop(trip_count, FLOAT.make_input(2, 3), weights, make_dense_step)
    model = assert_matches_litert(y)
    assert ("While" not in get_kernel_labels(model)) == is_unrolled


@pytest.mark.parametrize("make_step", [make_dense_step, make_concatenation_step])
def test_while_with_a_data_dependent_trip_count(make_step):
    trip_count = make_scalar_input()
    x = FLOAT.make_input(2, 3)
    y = make_op("NEG", make_loop(trip_count, x, draw_uniform(3, 3), make_step))
    assert_matches_litert(y, calls=[[np.array(count, np.int32), x.value] for count in (4, 0, 1)])


def test_tensor_list_update_needs_no_run_time_import(monkeypatch):
    monkeypatch.delattr("ulna.formats.tflite.subgraph.import_at_run_time")
    trip_count = Input(np.array(3, np.int32))
    y = make_loop(trip_count, FLOAT.make_input(5, 3), draw_uniform(4, 3), make_row_update_step)
    assert_matches_litert(y)


def test_loop_stops_at_the_trip_limit(monkeypatch):
    monkeypatch.setattr(ulna.limits, "loop_trips", 50)
    trip_count = make_scalar_input()
    x = FLOAT.make_input(2, 3)
    model = ulna.load(make.make_file(make_loop(trip_count, x, draw_uniform(3, 3), make_dense_step)))
    with pytest.raises(ulna.LimitError, match="loop_trips"):
        model(np.array(10**9, np.int32), x.value)


def test_composite_is_replaced_by_its_decomposition():
    y = make_op(
        "STABLEHLO_COMPOSITE",
        FLOAT.make_input(2, 3),
        name="odml.tanh",
        decompositionSubgraphIndex=make_branch("TANH"),
        compositeAttributes=list(flexbuffers.Dumps({})),
    )
    model = assert_matches_litert(y)
    assert [step.backend for step in model.steps] == ["cpu"]


def test_resource_variables_persist_across_calls():
    initializer = make_initializer()
    x = FLOAT.make_input(2, 3)
    before = make_op("NEG", make_variable_read("accumulator"))
    increment = make_op("MUL", x, make_variable_read("gain"))
    new_value = make_op("ADD", make_variable_read("accumulator"), increment)
    update = make_assignment("accumulator", new_value)
    after = make_op("NEG", make_variable_read("accumulator"))
    subgraph = Subgraph([before, after], effects=(initializer, update))

    model = assert_matches_litert(subgraph, calls=[[x.value]] * 3)

    assert len(model.engine.signature.state) == 1  # `gain` is never modified, so it is a constant.
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x.value), model(x.value))
    model.reset()
    np.testing.assert_array_equal(model(x.value)[0], -draw_uniform(2, 3, seed=1))


def test_branch_assigns_a_variable():
    initializer = make_initializer()
    condition = Input(np.array([True]))
    x = FLOAT.make_input(2, 3)
    increment = FLOAT.make_input(2, 3)
    new_value = make_op("ADD", make_variable_read("accumulator"), increment)
    update = make_assignment("accumulator", new_value)
    then_branch = Subgraph([make_op("NEG", increment)], effects=[update])
    conditional = make_if(condition, x, then_branch, make_branch("ABS"))
    output = make_op("NEG", make_variable_read("accumulator"))
    calls = [[np.array([flag]), x.value] for flag in (True, False, True)]
    assert_matches_litert(Subgraph([output], effects=(initializer, conditional)), calls=calls)


@pytest.mark.parametrize("make_shape", [make.Constant, Input])
def test_variable_cannot_change_its_shape(make_shape):
    initializer = make_initializer()
    x = FLOAT.make_input(2, 3)
    update = make_assignment("accumulator", make_op("RESHAPE", x, make_shape([6])))
    with pytest.raises(ulna.ModelError, match="a variable cannot change"):
        ulna.load(make.make_file(Subgraph([make_op("NEG", x)], effects=(initializer, update))))
