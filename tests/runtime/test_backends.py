"""Backend selection, fallback and plug-ins."""

import sys

import numpy as np
import pytest

import ulna
from tests.harness import NATIVE_TARGETS, TARGETS
from tests.onnx import make
from tests.runtime import sample
from ulna import nn

CONTENT = sample.make_model_bytes()
IMAGE = sample.make_image()
PLUGIN_SOURCE = """
from ulna import BackendError
from ulna.backends.reference import ReferenceBackend
from ulna.ir.nodes import TupleGetItem
from ulna.ir.types import TupleType
from ulna.ops.activation import Clip

class ClipBackend(ReferenceBackend):
    name = "clip"

    def validate(self, node):
        return None if isinstance(node.op, Clip) else "only Clip is supported"

class TupleBackend(ReferenceBackend):
    name = "tuple"

    def validate(self, node):
        is_supported = isinstance(node.type, TupleType) or isinstance(node.op, TupleGetItem)
        return None if is_supported else "only tuples are supported"

class TupleProducerBackend(ReferenceBackend):
    name = "producer"

    def validate(self, node):
        return None if isinstance(node.type, TupleType) else "only tuple results are supported"

def create_unavailable_backend(options):
    raise BackendError("no device\\n  help: install a driver")
"""
ENTRY_POINTS = """
[ulna.backends]
clip = plugin:ClipBackend
tuple = plugin:TupleBackend
producer = plugin:TupleProducerBackend
unavailable = plugin:create_unavailable_backend
"""


@pytest.fixture
def _install_plugins(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    metadata_directory = tmp_path / "plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("plugin", None)


@pytest.mark.usefixtures("_install_plugins")
def test_each_layer_runs_on_the_first_backend_that_supports_it():
    model = ulna.load(CONTENT, backend=["clip", "cpu"])
    assignments = [(step.ops, step.backend, step.reason) for step in model.steps if step.ops]
    conv = (("Conv",), "cpu", "clip: only Clip is supported")
    assert assignments == [conv, (("Relu",), "clip", None), conv, conv]
    np.testing.assert_allclose(model(IMAGE), ulna.load(CONTENT)(IMAGE), atol=1e-3)


@pytest.mark.usefixtures("_install_plugins")
@pytest.mark.parametrize(("backend", "expected"), [("tuple", "tuple"), ("producer", "reference")])
def test_tuple_stays_in_the_partition_of_its_producer(backend, expected):
    x = np.float32([3, 1, 4, 2])
    nodes = [make.make_node("TopK", "x k", "values indices")]
    case = make.make_model(nodes, {"x": x, "k": make.make_constant([2])}, ["values", "indices"])
    model = ulna.load(case.content, backend=backend)
    assert [step.backend for step in model.steps if len(step.outputs) == 2] == [expected]
    assert [output.tolist() for output in model(x)] == [[4, 3], [2, 0]]


@pytest.mark.usefixtures("_install_plugins")
def test_unavailable_backend_is_an_error_only_without_an_alternative():
    with pytest.raises(ulna.BackendError, match="install a driver"):
        ulna.load(CONTENT, backend="unavailable")
    model = ulna.load(CONTENT, backend=["unavailable", "cpu"])
    assert {step.reason for step in model.steps if step.ops} == {"unavailable: no device"}


def test_error_for_an_unknown_backend_lists_the_valid_names():
    with pytest.raises(ulna.BackendError, match=r"no backend 'tpu'.*cpu"):
        ulna.load(CONTENT, backend="tpu")


def test_unsupported_layer_falls_back_to_the_reference_backend():
    model = ulna.compile(nn.relu(ulna.Input("x", (3,), "float64")))
    (step,) = model.steps
    assert (step.backend, step.reason) == ("reference", "cpu: kernels do not compute in float64")
    assert model(np.array([-1.0, 0, 1e300])).tolist() == [0, 0, 1e300]


def test_target_override_must_be_supported_by_the_host(monkeypatch):
    expected = ulna.load(CONTENT)(IMAGE)
    monkeypatch.setenv("ULNA_TARGET", next(iter(NATIVE_TARGETS)))
    np.testing.assert_allclose(ulna.load(CONTENT)(IMAGE), expected, atol=1e-3)
    monkeypatch.setenv("ULNA_TARGET", next(name for name in TARGETS if name not in NATIVE_TARGETS))
    with pytest.raises(ulna.BackendError, match="cannot run the target"):
        ulna.load(CONTENT)


def test_list_falls_back_where_executable_memory_is_denied(monkeypatch):
    expected = ulna.load(CONTENT, backend=["cpu", "reference"], cache=True)(IMAGE)

    def deny_execution(memory, code):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(
        "ulna.platform.executable_memory.ExecutableMemory._map_code", deny_execution
    )
    model = ulna.load(CONTENT, backend=["cpu", "reference"], cache=True)
    reasons = {(step.backend, step.reason) for step in model.steps}
    assert reasons == {
        ("reference", "cpu: this system denies executable memory: Operation not permitted")
    }
    np.testing.assert_allclose(model(IMAGE), expected, atol=1e-3)
    with pytest.raises(ulna.BackendError, match="denies"):
        ulna.load(CONTENT)
