"""The disk cache's keys, integrity checks and eviction, and the in-memory caches' bounds."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import ulna
from tests import harness
from tests.runtime import sample
from ulna.platform import cpu_info
from ulna.runtime import cache_client, disk_cache, memory_caches

pytestmark = pytest.mark.usefixtures("cache_directory")

requires_mode_bits = pytest.mark.skipif(os.name == "nt", reason="Windows has no mode bits")

IMAGE = sample.make_image()
CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "modified": lambda path: path.write_bytes(path.read_bytes()[:-100] + bytes(range(100))),
    "directory": lambda path: (path.unlink(), path.mkdir()),
}
if os.name == "posix":
    CORRUPTIONS["world-writable"] = lambda path: path.chmod(0o666)


class LoadResult(NamedTuple):
    output: bytes
    is_hit: bool


def load_and_run(seed=0, **options):
    model = ulna.load(sample.make_model_bytes(seed), cache=True, **options)
    return LoadResult(model(IMAGE).tobytes(), "cache" in model.engine.load_seconds)


def test_warm_start_imports_neither_importers_nor_compiler(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(sample.make_model_bytes())
    expected = ulna.load(path)(np.ones((1, 3, 9, 11), np.float32)).sum()
    source = """if True:
        import sys, numpy, ulna
        print(ulna.load(sys.argv[1])(numpy.ones((1, 3, 9, 11), "float32")).sum())
        modules = {"onnx", "tflite", "llvmlite", "rich", "ulna.passes", "ulna.compiler.pipeline"}
        print(modules & set(sys.modules))
    """
    output = subprocess.check_output([sys.executable, "-c", source, path], text=True)
    assert output.split() == [str(expected), "set()"]


@requires_mode_bits
def test_only_the_owner_can_access_entries(cache_directory):
    load_and_run()
    paths = [cache_directory, *disk_cache.list_entries()]
    assert [path.stat().st_mode & 0o077 for path in paths] == [0, 0]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_a_miss(corruption):
    expected = load_and_run().output
    assert load_and_run() == (expected, True)
    (entry,) = disk_cache.list_entries()
    CORRUPTIONS[corruption](entry)
    assert load_and_run() == (expected, False)


def test_entry_stored_under_another_key_is_a_miss():
    expected = load_and_run(seed=0).output
    (first_entry,) = disk_cache.list_entries()
    load_and_run(seed=1)
    (second_entry,) = set(disk_cache.list_entries()) - {first_entry}
    second_entry.replace(first_entry)
    assert load_and_run(seed=0) == (expected, False)


def test_key_includes_options_host_and_source_digest(monkeypatch):
    load_and_run()
    assert not load_and_run(precision="float16").is_hit
    monkeypatch.setattr(cpu_info, "compute_fingerprint", lambda: "another processor")
    assert not load_and_run().is_hit
    monkeypatch.setattr(disk_cache, "_compute_source_digest", lambda: "another version")
    assert not load_and_run().is_hit
    assert load_and_run().is_hit


@pytest.mark.parametrize("abi", ["cpython-314t", "cpython-399"])
def test_key_includes_interpreter_abi(monkeypatch, abi):
    monkeypatch.setattr(disk_cache, "EXTENSION_SUFFIXES", [".cpython-314-x86_64-linux-gnu.so"])
    expected = load_and_run().output
    assert load_and_run() == (expected, True)
    monkeypatch.setattr(disk_cache, "EXTENSION_SUFFIXES", [f".{abi}-x86_64-linux-gnu.so"])
    assert load_and_run() == (expected, False)


def test_unwritable_directory_only_disables_caching(cache_directory):
    cache_directory.write_text("not a directory")
    expected = load_and_run().output
    assert load_and_run() == (expected, False)


def test_concurrent_writers_leave_a_valid_entry():
    source = "print(ulna.load(sample.make_model_bytes(), cache=True)(sample.make_image()).sum())"
    with ThreadPoolExecutor(2) as executor:
        first_output, second_output = executor.map(sample.run_script, [source, source])
    assert first_output == second_output
    assert load_and_run().is_hit


def test_least_recently_used_entry_is_evicted(monkeypatch):
    load_and_run(seed=0)
    load_and_run(seed=1)
    two_entries_bytes = sum(path.stat().st_size for path in disk_cache.list_entries())
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", two_entries_bytes + 999)
    monkeypatch.setattr(disk_cache, "_LARGEST_ENTRY_MULTIPLE", 1)
    for path in disk_cache.list_entries():
        os.utime(path, (1, 1))
    load_and_run(seed=0)
    load_and_run(seed=2)
    assert len(disk_cache.list_entries()) == 2
    assert load_and_run(seed=0).is_hit
    assert not load_and_run(seed=1).is_hit


def test_new_shapes_add_no_entry_and_bindings_are_bounded():
    model = ulna.load(sample.make_model_bytes(), cache=True)
    for width in range(3, memory_caches.MAX_BINDINGS + 40):
        model(sample.make_image(3, width))
    assert len(disk_cache.list_entries()) == 1
    assert len(model.engine._bindings) == memory_caches.MAX_BINDINGS


def test_specialization_cache_keeps_the_generic_and_the_newest_entries(monkeypatch):
    monkeypatch.setattr(memory_caches, "MAX_SPECIALIZATIONS", 2)
    engine = ulna.load(sample.make_model_bytes(), backend="reference").engine

    def get_specialization(output_names):
        return engine.get_specialization([IMAGE], output_names)[0]

    generic, oldest, newest = map(get_specialization, [None, ("wide",), ("positive",)])
    assert get_specialization(None) is generic
    assert get_specialization(("positive",)) is newest
    assert get_specialization(("wide",)) is not oldest


def test_close_frees_the_executable_without_garbage_collection():
    model = ulna.load(sample.make_model_bytes())
    model(IMAGE)
    executable = weakref.ref(model.engine.get_specialization([IMAGE])[0].partitions[0].executable)
    gc.disable()
    try:
        model.close()
        assert executable() is None
    finally:
        gc.enable()


def test_unusable_cache_warns_once(cache_directory, caplog):
    cache_directory.write_text("not a directory")
    for seed in range(2):
        load_and_run(seed, backend="reference")
    assert ["cannot be used" in message for message in caplog.messages] == [True]


@pytest.mark.skipif(os.name != "posix", reason="it needs user ids")
@pytest.mark.parametrize(("owner", "is_trusted"), [(0, True), (1000, True), (1001, False)])
def test_entry_must_belong_to_this_user_or_to_root(monkeypatch, owner, is_trusted):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    status = os.stat_result((0o100644, 1, 1, 1, owner, 0, 0, 0, 0, 0))
    assert disk_cache._is_trusted(status) == is_trusted


def test_clearing_keeps_files_that_are_not_entries(cache_directory):
    load_and_run(backend="reference")
    (cache_directory / "model.ulna").touch()
    disk_cache.clear_entries()
    assert [path.name for path in cache_directory.iterdir()] == ["model.ulna"]


def test_pinned_target_is_shared_between_machines_that_can_run_it(monkeypatch):
    monkeypatch.setenv("ULNA_TARGET", harness.HOST_TARGET.name)
    load_and_run(threads=1)
    expected, is_hit = load_and_run(threads=2)
    assert not is_hit
    monkeypatch.setattr(cpu_info, "compute_fingerprint", lambda: "another processor")
    assert load_and_run(threads=5) == (expected, True)
    model = ulna.load(sample.make_model_bytes(), cache=True, threads=3)
    assert model.engine.get_specialization([IMAGE])[0].partitions[0].executable.program.threads == 3
    monkeypatch.setattr(cache_client, "find_missing_features", lambda _: ["a feature"])
    assert load_and_run(threads=2) == (expected, False)
