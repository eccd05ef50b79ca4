"""Branches and loop bodies are cached with their model."""

import gc
import weakref

import numpy as np
import pytest
from onnx import helper

import ulna
from tests import data
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_dynamic, make_node, make_random_array
from tests.runtime import sample
from tests.tflite import make as make_tflite
from tests.tflite import samples as tflite_samples
from tests.tflite.tensors import FLOAT, draw_uniform
from ulna.compiler.pipeline import Compilation

pytestmark = pytest.mark.usefixtures("cache_directory")

X = make_random_array(4, 3)
WEIGHTS = make_constant(make_random_array(3, 3))


def make_if(output, then_nodes, else_nodes, condition="positive"):
    branches = {
        name: make.make_graph(nodes, {}, [nodes[-1].output[0]])
        for name, nodes in (("then_branch", then_nodes), ("else_branch", else_nodes))
    }
    return make_node("If", condition, output, **branches)


def make_condition(operand):
    return [
        make_node("ReduceSum", operand, "sum", keepdims=0),
        make_node("Greater", "sum zero", "positive"),
    ]


def make_nested_onnx_model():
    """Return a model with an If inside a Loop, a Scan, and a sequence."""
    branch = make_if("next", [make_node("MatMul", "h w", "a")], [make_node("Neg", "h", "b")])
    body = make.make_graph(
        [*make_condition("h"), branch, make_node("SequenceInsert", "items next", "appended")],
        {"index": np.array(0), "running": np.array(True), "h": X},
        ["running", "next", "appended"],
    )
    body.input.append(helper.make_tensor_sequence_value_info("items", 1, None))
    scan_body = make.make_graph(
        [make_node("Tanh", "row", "activated")], {"row": X[0]}, ["activated"]
    )
    nodes = [
        make_node("SequenceEmpty", "", "empty"),
        make_node("Loop", "count true x empty", "last history", body=body),
        make_node("ConcatFromSequence", "history", "rows", axis=0),
        make_node("Scan", "rows", "y", body=scan_body, num_scan_inputs=1),
    ]
    constants = {"w": WEIGHTS, "zero": make_constant(0, np.float32), "true": make_constant(True)}
    return make.make_model(nodes, {"x": X, "count": np.array(3), **constants}, ["y"])


def run_in_new_process(path, feed, tmp_path):
    """Return the outputs, and the compiler and importer packages that were imported."""
    np.savez(tmp_path / "feed.npz", *feed.values())
    source = """if True:
        del sys.modules["onnx"]  # The sample module imports it.
        model = ulna.load(sys.argv[1])
        feed = np.load(sys.argv[2]).values()
        outputs = model.run({spec.name: array for spec, array in zip(model.inputs, feed)})
        np.savez(sys.argv[3], *outputs.values())
        packages = {"onnx", "tflite", "llvmlite", "ulna.formats.onnx", "ulna.passes"}
        print(*packages & set(sys.modules))
    """
    imported = sample.run_script(source, path, tmp_path / "feed.npz", tmp_path / "outputs.npz")
    with np.load(tmp_path / "outputs.npz") as outputs:
        return list(outputs.values()), imported.split()


def test_onnx_subgraphs_are_cached_without_having_run(tmp_path):
    case = make_nested_onnx_model()
    (path := tmp_path / "model.onnx").write_bytes(case.content)
    ulna.load(path)
    outputs, imported = run_in_new_process(path, case.feed, tmp_path)
    oracle.assert_agrees(outputs, oracle.create_session(case.content).run(None, case.feed))
    assert imported == []


def test_tflite_subgraphs_are_cached_without_having_run(tmp_path):
    x = FLOAT.make_input(2, 3)
    weights = draw_uniform(3, 3)
    trip_count = tflite_samples.make_scalar_input()
    looped = tflite_samples.make_loop(trip_count, x, weights, tflite_samples.make_dense_step)
    branches = {
        "thenSubgraphIndex": tflite_samples.make_branch("NEG"),
        "elseSubgraphIndex": tflite_samples.make_branch("ABS"),
    }
    condition = make_tflite.Input(np.array([True]))
    y = make_tflite.make_op("IF", condition, looped, out=np.float32, **branches)
    (path := tmp_path / "model.tflite").write_bytes(make_tflite.make_file(y))
    values = {"f": x.value, "i": np.int32(2), "b": condition.value}
    feed = {spec.name: values[spec.dtype.kind] for spec in ulna.load(path).inputs}
    outputs, imported = run_in_new_process(path, feed, tmp_path)
    oracle.assert_agrees(outputs, [-np.tanh(np.tanh(x.value @ weights.T) @ weights.T)])
    assert imported == []


def test_silero_starts_without_the_compiler(tmp_path):
    path = data.get_path("silero_vad.onnx")
    feed = {
        "input": make_random_array(1, 576),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": 16000,
    }
    expected = list(ulna.load(path).run(feed).values())
    outputs, imported = run_in_new_process(path, feed, tmp_path)
    oracle.assert_agrees(outputs, expected)
    assert imported == []


def make_broadcasting_branches():
    """Return a model whose four branches each need a new specialization if `z` has one row."""
    nodes = [
        *make_condition("x"),
        make_if("first", [make_node("Add", "x z", "a")], [make_node("Sub", "x z", "b")]),
        make_if("y", [make_node("Mul", "first z", "c")], [make_node("Max", "first z", "d")]),
    ]
    operands = {
        "x": make_dynamic(X, "n", 3),
        "z": make_dynamic(X, "m", 3),
        "zero": make_constant(0, np.float32),
    }
    return make.make_model(nodes, operands, ["y"]).content


def test_cached_subgraph_is_specialized_after_the_file_is_deleted(tmp_path, monkeypatch):
    content = make_broadcasting_branches()
    (path := tmp_path / "model.onnx").write_bytes(content)
    ulna.load(path)
    first_model = ulna.load(path)
    second_model = ulna.load(path)
    path.unlink()
    feeds = [{"x": sign * abs(X), "z": X[:row_count]} for sign in (1, -1) for row_count in (4, 1)]
    for model in first_model, second_model:
        for feed in feeds:
            oracle.assert_agrees(
                [model.run(feed)["y"]], oracle.create_session(content).run(None, feed)
            )
        monkeypatch.setattr(Compilation, "finish", None)  # The second finds them in the cache.


def test_closing_frees_subgraphs_without_garbage_collection():
    model = ulna.load(make_broadcasting_branches(), backend="reference")
    model(X, X)
    body = weakref.ref(model.engine.get_specialization([X, X])[0].subgraphs[0].specialization)
    gc.collect()
    gc.disable()
    try:
        model.close()
        assert body() is None
    finally:
        gc.enable()
