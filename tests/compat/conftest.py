"""Fixtures for contract tests, which run on both the original and the compatibility layer."""

from importlib import import_module

import pytest

from ulna.compiler.pipeline import Compilation


@pytest.fixture(params=["onnxruntime", "ulna.compat.onnxruntime"])
def ort(request):
    return import_module(request.param)


@pytest.fixture
def capi(ort):
    """The module of `ort` that has its exceptions and its C++ classes."""
    return import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")


@pytest.fixture(params=["ai_edge_litert", "ulna.compat.litert"])
def litert_package_name(request):
    return request.param


@pytest.fixture
def litert(litert_package_name):
    return import_module(f"{litert_package_name}.interpreter")


@pytest.fixture
def specializations(monkeypatch, tmp_path):
    """The list of all specializations that the test compiles, starting from an empty cache."""
    compiled = []
    finish = Compilation.finish

    def finish_and_record(*arguments):
        compiled.append(finish(*arguments))
        return compiled[-1]

    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Compilation, "finish", finish_and_record)
    return compiled
