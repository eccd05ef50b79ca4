"""Large cache entries are mapped and sealed, and a manifest replaces reading the model's files."""

import os
import pickle
import threading

import numpy as np
import pytest

import ulna
from tests.aot import models
from tests.runtime import test_memory
from ulna.formats import file_version
from ulna.formats.file import ModelFile
from ulna.runtime import container, disk_cache, snapshots

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no manifests")

CASE = models.make_dense_model(300)
WEIGHT_BYTES = 300 * 300 * 4


@pytest.fixture(autouse=True)
def _treat_every_model_as_large(cache_directory, monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_SNAPSHOT_BYTES", 0)
    monkeypatch.setattr(disk_cache, "MIN_MAPPED_BYTES", 0)
    monkeypatch.setattr(file_version, "_MIN_AGE_NS", 0)


@pytest.fixture
def model_path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(CASE.content)
    return tmp_path / "model.onnx"


def load_and_wait(path):
    """Load `path` on `reference`, and wait until its entries are sealed."""
    model = ulna.load(path, backend="reference")
    for thread in threading.enumerate():
        if thread.name == "ulna-background":
            thread.join()
    return model


def find_model_entry():
    entries = set(disk_cache.list_entries()) - set(test_memory.find_snapshots())
    return max(entries, key=lambda path: path.stat().st_size)


def test_warm_start_reads_neither_the_source_nor_the_weights(model_path, monkeypatch):
    expected = load_and_wait(model_path).run(CASE.feed)["y"]
    verified_sizes = []
    monkeypatch.setattr(container, "_verify_blob", lambda _, blob: verified_sizes.append(blob.size))
    monkeypatch.setattr(ModelFile, "open", None)
    model = load_and_wait(model_path)
    assert 0 < sum(verified_sizes) < WEIGHT_BYTES / 10
    np.testing.assert_array_equal(model.run(CASE.feed)["y"], expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).run(CASE.feed)["y"], expected)


@pytest.mark.parametrize("damage", ["torn", "truncated"])
def test_damaged_entry_fails_a_loaded_model_and_is_then_a_miss(model_path, damage):
    expected = load_and_wait(model_path).run(CASE.feed)["y"]
    model = load_and_wait(model_path)
    with find_model_entry().open("r+b") as stream:
        stream.seek(8192)
        stream.write(bytes(4096)) if damage == "torn" else stream.truncate()
    with pytest.raises(ulna.ModelError, match="overwritten after it was loaded"):
        model.run(CASE.feed)
    model = load_and_wait(model_path)
    assert "cache" not in model.engine.load_seconds
    np.testing.assert_array_equal(model.run(CASE.feed)["y"], expected)


def test_copied_entry_is_verified_and_sealed_again(model_path):
    load_and_wait(model_path)
    entry = find_model_entry()
    seal_ns = entry.stat().st_mtime_ns
    entry.write_bytes(entry.read_bytes())
    assert entry.stat().st_mtime_ns != seal_ns
    model = load_and_wait(model_path)
    assert "cache" in model.engine.load_seconds
    assert entry.stat().st_mtime_ns == seal_ns
    disk_cache.clear_entries()
    assert model.run(CASE.feed)["y"].shape == (2, 300)


def test_source_that_keeps_its_size_and_modification_time_is_read_again(model_path):
    first = load_and_wait(model_path).run(CASE.feed)["y"]
    status = model_path.stat()
    content = bytearray(CASE.content)
    content[5000:5008] = bytes(8)  # Between the samples of the content.
    model_path.write_bytes(content)
    os.utime(model_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(load_and_wait(model_path).run(CASE.feed)["y"], first)


def test_changed_external_data_invalidates_the_manifest(tmp_path):
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    _, session = test_memory.save_model(other_directory)
    path, _ = test_memory.save_model(tmp_path, seed=5)
    load_and_wait(path)
    (other_directory / "weights").replace(tmp_path / "weights")
    for _ in "read", "from the manifest":
        test_memory.assert_model_is_intact(load_and_wait(path), session)


def test_recently_written_file_has_no_version(model_path, monkeypatch):
    assert file_version.find_version(model_path) is not None
    monkeypatch.setattr(file_version, "_MIN_AGE_NS", 3600 * 10**9)
    assert file_version.find_version(model_path) is None
