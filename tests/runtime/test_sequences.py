"""Sequences in loops: correct values, without a copy of the sequence in each iteration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_node
from ulna.ir.sequence import SharedSequence

X = np.arange(3)


@given(st.integers(0, 1100), st.lists(st.tuples(st.booleans(), st.floats(0, 1)), max_size=80))
def test_shared_sequence_behaves_like_a_list_and_never_changes(length, edits):
    versions = [(SharedSequence.from_items(range(length)), list(range(length)))]
    for item, (is_insertion, fraction) in enumerate(edits, length):
        shared = versions[-1][0]
        expected = versions[-1][1].copy()
        if is_insertion or not expected:
            index = round(fraction * len(expected))
            expected.insert(index, item)
            versions.append((shared.with_item(index, item), expected))
            assert versions[-1][0][index] == item
        else:
            index = round(fraction * (len(expected) - 1))
            del expected[index]
            versions.append((shared.without_item(index), expected))
    for shared, expected in versions:
        assert (len(shared), list(shared)) == (len(expected), expected)
    assert [shared[index] for index in range(len(shared))] == expected


def make_loop(*body_nodes):
    """Return a model whose loop makes `updated` from the sequence `items` and the tensor `item`."""
    nodes = [make_node("Add", "x index", "item"), *body_nodes]
    operands = {"index": np.array(0), "running": np.array(True), "zero": make_constant(0)}
    body = make.make_graph(nodes, operands, ["running", "updated"])
    body.input.append(helper.make_tensor_sequence_value_info("items", 7, None))
    nodes = [
        make_node("SequenceConstruct", "x", "first"),
        make_node("Loop", "count true first", "last", body=body),
        make_node("ConcatFromSequence", "last", "stacked", axis=-1, new_axis=1),
    ]
    outputs = [helper.make_tensor_sequence_value_info("last", 7, None), "stacked"]
    return make.make_model(
        nodes, {"x": X, "count": np.array(1), "true": make_constant(True)}, outputs
    )


LOOPS = {
    "append": make_loop(make_node("SequenceInsert", "items item", "updated")),
    "prepend": make_loop(make_node("SequenceInsert", "items item zero", "updated")),
    "read, erase and insert": make_loop(
        make_node("SequenceAt", "items index", "previous"),
        make_node("SequenceErase", "items", "shorter"),
        make_node("SequenceInsert", "shorter item", "restored"),
        make_node("SequenceInsert", "restored previous", "updated"),
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_matches_onnx_runtime_and_returns_independent_arrays(name):
    feed = {"x": X.copy(), "count": np.array(70)}
    expected_items, expected_stack = oracle.create_session(LOOPS[name].content).run(None, feed)
    items, stack = ulna.load(LOOPS[name].content, backend="reference").run(feed).values()
    assert type(items) is list
    np.testing.assert_array_equal(items, expected_items, strict=True)
    np.testing.assert_array_equal(stack, expected_stack, strict=True)
    assert len({array.ctypes.data for array in [feed["x"], *items]}) == len(items) + 1


@pytest.mark.parametrize("name", LOOPS)
def test_items_are_visited_a_constant_number_of_times(name, monkeypatch):
    visited_counts = []
    iterate = SharedSequence.__iter__
    from_items = SharedSequence.from_items

    def count_items(function):
        def call_and_count(items):
            visited_counts.append(len(items))
            return function(items)

        return call_and_count

    monkeypatch.setattr(SharedSequence, "__iter__", count_items(iterate))
    monkeypatch.setattr(SharedSequence, "from_items", count_items(from_items))
    ulna.load(LOOPS[name].content, backend="reference")(X, 200)
    assert 200 < sum(visited_counts) < 4 * 200
