"""The dumps, log messages and switches of `docs/internals/debugging.md`."""

import logging
from unittest import mock

import numpy as np
import pytest
from llvmlite import binding

import ulna
from tests.onnx import make
from tests.runtime import sample
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant
from ulna.ir.verifier import VerificationError
from ulna.passes import pipeline
from ulna.runtime import disk_cache

pytestmark = pytest.mark.usefixtures("cache_directory")

X = make.make_random_array(2, 3)
NEGATION = make.make_model(
    [make.make_node("Neg", "x", "negated"), make.make_node("Abs", "negated", "y")], {"x": X}, ["y"]
).content


def load_with_log(caplog, **options):
    caplog.clear()
    with caplog.at_level(logging.DEBUG, logger="ulna"):
        ulna.load(NEGATION, backend="reference", **options)
    return "\n".join(caplog.messages)


def read_dumps(directory):
    """Return the name and the text of each dump, in order."""
    return [(path.name.split("-", 2)[2], path.read_text()) for path in sorted(directory.iterdir())]


def test_dump_shows_every_phase_of_a_cached_model(tmp_path, monkeypatch):
    ulna.load(NEGATION, cache=True)
    monkeypatch.setenv("ULNA_DUMP", str(tmp_path / "new" / "dump"))
    ulna.load(NEGATION, cache=True)

    dumps = dict(read_dumps(tmp_path / "new" / "dump"))
    graph_names = ["import.graph.txt", *(f"{name}.graph.txt" for name, *_ in pipeline.PASSES)]
    assert list(dumps)[: len(graph_names)] == graph_names
    assert all("Neg" in dumps[name] or "neg" in dumps[name] for name in [*graph_names, "plan.txt"])
    assert "define " in dumps["module.ll"]


def test_dump_includes_wgsl(tmp_path, monkeypatch):
    monkeypatch.setenv("ULNA_DUMP", str(tmp_path / "dump"))
    ulna.load(NEGATION, backend="gpu")
    assert "@compute" in dict(read_dumps(tmp_path / "dump"))["shader.wgsl"]


def test_unwritable_dump_directory_is_reported(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ULNA_DUMP", str(tmp_path / "file"))
    with pytest.raises(ulna.InputError, match="cannot write to ULNA_DUMP"):
        ulna.load(NEGATION, backend="reference")


def test_log_reports_phases_only_on_a_cache_miss(caplog):
    cold_log = load_with_log(caplog, cache=True)
    assert "no entry has this key" in cold_log
    for phase in "parse", "import", "optimize", "partition", "configure", "compile":
        assert f"phase {phase} took" in cold_log

    warm_log = load_with_log(caplog, cache=True)
    assert "cache hit" in warm_log
    assert "phase" not in warm_log


def test_log_gives_the_reason_that_the_cache_is_not_used(caplog):
    assert "caching is disabled" in load_with_log(caplog, cache=False)
    load_with_log(caplog, cache=True)
    (entry,) = disk_cache.list_entries()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert "the file is truncated" in load_with_log(caplog, cache=True)
    entry.chmod(0o666)
    assert "only this user or root can write" in load_with_log(caplog, cache=True)


def test_log_reports_each_specialization_once(caplog):
    model = ulna.load(NEGATION, backend="reference")
    with caplog.at_level(logging.DEBUG, logger="ulna"):
        for _ in range(2):
            model(X)
            model.run({"x": X}, outputs=["negated"])
    assert sum("new specialization" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("is_enabled", [True, False])
def test_verify_switch_controls_the_graph_and_llvm_verifiers(monkeypatch, is_enabled):
    monkeypatch.setenv("ULNA_VERIFY", str(int(is_enabled)))
    with (
        mock.patch.object(pipeline, "verify_pass") as verify_pass,
        mock.patch.object(binding.ModuleRef, "verify") as verify_module,
    ):
        ulna.load(NEGATION)
    assert verify_pass.call_count == (len(pipeline.PASSES) if is_enabled else 0)
    assert verify_module.called == is_enabled


def test_verifier_names_the_pass_that_changes_an_output_type(monkeypatch):
    def drop_rows(graph, *_):

        return Graph(graph.inputs, [Constant(X[0])])

    monkeypatch.setenv("ULNA_VERIFY", "1")
    monkeypatch.setattr(pipeline, "apply_rules", drop_rows)
    with pytest.raises(VerificationError, match=pipeline.PASSES[0].name):
        ulna.load(NEGATION)


def test_disabled_names_change_the_steps_and_the_cache_key(monkeypatch):
    image = sample.make_image()
    default_model = ulna.load(sample.make_model_bytes(), cache=True)
    assert "depthwise" in {step.kernel for step in default_model.steps}

    monkeypatch.setenv("ULNA_DISABLE", "fold_affine,DepthwiseKernel")
    model = ulna.load(sample.make_model_bytes(), cache=True)
    assert "depthwise" not in {step.kernel for step in model.steps}
    np.testing.assert_allclose(model(image), default_model(image), atol=1e-3)
