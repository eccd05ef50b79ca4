"""What a model keeps alive: its source bytes, intermediate results and arenas."""

import pickle
import sys
import weakref

import numpy as np
import onnx
import pytest

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_node, make_random_array
from tests.tflite import make as make_tflite
from ulna.backends.cpu.runtime.executable import CpuExecutable
from ulna.formats import custom
from ulna.formats.file import ModelFile
from ulna.runtime import disk_cache, snapshots

X = make_random_array(2, 8)


@pytest.fixture(autouse=True)
def _snapshot_every_model(cache_directory, monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_SNAPSHOT_BYTES", 0)


def save_model(directory, seed=0):
    """Save a model with external data, some of which each branch of an If uses."""
    branches = {
        name: make.make_graph(
            [make_node("MatMul", "hidden w", "product")],
            {"w": make_constant(make_random_array(8, 8, seed=seed + index))},
            ["product"],
        )
        for index, name in enumerate(["then_branch", "else_branch"])
    }
    nodes = [make_node("Add", "x bias", "hidden"), make_node("If", "flag", "y", **branches)]
    operands = {
        "x": X,
        "flag": np.array(True),
        "bias": make_constant(make_random_array(8, seed=seed)),
    }
    proto = make.make_proto(nodes, operands, ["y"])
    session = oracle.create_session(proto.SerializeToString())
    (directory / "weights").write_bytes(b"")
    path = directory / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path, session


def assert_model_is_intact(model, session):
    for candidate in pickle.loads(pickle.dumps(model)), model:
        for flag in True, False:
            feed = {"x": X, "flag": np.array(flag)}
            oracle.assert_agrees([candidate.run(feed)["y"]], session.run(None, feed))
        np.testing.assert_array_equal(
            candidate.run(feed, ["hidden"])["hidden"], X + make_random_array(8)
        )


def find_snapshots():
    return [path for path in disk_cache.list_entries() if path.name.startswith("source-")]


@pytest.mark.parametrize("start", ["cold", "warm", "uncached"])
@pytest.mark.parametrize("change", ["delete", "truncate", "overwrite"])
def test_model_outlives_its_files(tmp_path, start, change):
    path, session = save_model(tmp_path)
    if start == "warm":
        ulna.load(path, backend="reference")
    model = ulna.load(path, backend="reference", cache=start != "uncached")
    assert len(find_snapshots()) == (0 if start == "uncached" else 1)
    assert bool(model.engine.file.get_resident_parts()) == (start == "uncached")
    disk_cache.clear_entries()
    if change == "overwrite":
        save_model(tmp_path, seed=5)
    elif change == "delete":
        path.unlink()
        (tmp_path / "weights").unlink()
    else:
        path.write_bytes(b"")
        (tmp_path / "weights").write_bytes(b"")
    assert_model_is_intact(model, session)


def test_changed_external_data_invalidates_the_entry(tmp_path):
    ulna.load(save_model(tmp_path, seed=5)[0], backend="reference")
    path, session = save_model(tmp_path)
    assert_model_is_intact(ulna.load(path, backend="reference"), session)


def test_damaged_snapshot_is_detected_and_replaced(tmp_path):
    path, session = save_model(tmp_path)
    model = ulna.load(path, backend="reference")
    (snapshot,) = find_snapshots()
    snapshot.write_bytes(snapshot.read_bytes()[::-1])
    with pytest.raises(ulna.ModelError, match="damaged after the model was loaded"):
        pickle.dumps(model)
    assert_model_is_intact(ulna.load(path, backend="reference"), session)


def test_entries_may_exceed_the_size_limit_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 100)
    path, session = save_model(tmp_path)
    ulna.load(path, backend="reference")
    model = ulna.load(path, backend="reference")
    assert "cache" in model.engine.load_seconds
    assert len(find_snapshots()) == 1
    assert_model_is_intact(model, session)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_no_constant_refers_to_the_file(tmp_path, monkeypatch, backend):
    y = make_tflite.make_op(
        "FULLY_CONNECTED", make_tflite.Input(X), make_random_array(4, 8), make_random_array(4)
    )
    (path := tmp_path / "model.tflite").write_bytes(make_tflite.make_file(y))
    file = ModelFile.open(path)
    content = file.content
    monkeypatch.setattr(ModelFile, "open", lambda *_: file)
    model = ulna.load(path, backend=backend)
    unreferenced = bytearray()
    assert sys.getrefcount(content) == sys.getrefcount(unreferenced)
    oracle.assert_agrees([model(X)], [X @ make_random_array(4, 8).T + make_random_array(4)])


def make_alternating_layers(op_type, layer_count):
    """Return a chain of layers, each of which has a step on `cpu` and one on `reference`."""
    nodes = []
    for index in range(layer_count):
        nodes.append(make_node("Softmax", f"h{index}", f"s{index}"))
        nodes.append(make_node(op_type, f"s{index}", f"h{index + 1}"))
    return make.make_model(nodes, {"h0": X}, [f"h{layer_count}"]).content


def test_intermediate_results_are_freed_between_partitions(monkeypatch):
    operands = []
    live_counts = []

    def count_live_operands(x):
        operands.append(weakref.ref(x.base))
        live_counts.append(sum(operand() is not None for operand in operands))
        return x

    monkeypatch.setattr(custom, "_registered", {})
    ulna.register_op("Count", count_live_operands, infer=lambda x: [(x.shape, x.dtype)])
    ulna.load(make_alternating_layers("test::Count", 5))(X)
    assert live_counts == [1] * 5


def test_partitions_share_one_arena_cold_and_warm():
    content = make_alternating_layers("Tan", 3)
    for _ in range(2):
        model = ulna.load(content, cache=True)
        model(X)
        executables = [
            partition.executable for partition in model.engine.get_specialization([X])[0].partitions
        ]
        pools = [
            executable.arena_pool
            for executable in executables
            if isinstance(executable, CpuExecutable)
        ]
        assert len(pools) == 3
        assert [len(pool.arenas) for pool in set(pools)] == [1]
