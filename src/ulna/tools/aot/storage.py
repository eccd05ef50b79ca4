"""Compiles to programs that are stored and not loaded, and checks that a model can be stored."""

from typing import override

import numpy as np

from ulna.backends.cpu import CpuBackend
from ulna.backends.cpu.compiler.driver import CpuPlan
from ulna.backends.cpu.runtime.executable import CpuExecutable
from ulna.compiler.specialization import Specialization
from ulna.errors import UnsupportedError
from ulna.ir.nodes import Op
from ulna.ir.types import Array
from ulna.runtime import serialization
from ulna.runtime.record_schema import StableSchema


class _UnloadedExecutable(CpuExecutable):
    """Skips loading the code, which may be for another architecture."""

    def __post_init__(self) -> None:
        pass


class ExportBackend(CpuBackend):
    @override
    def prepare(self, plan: CpuPlan) -> CpuExecutable:
        return _UnloadedExecutable(plan.compile(), self._arena_pool)


class ExportSchema(StableSchema):
    """Stores the executables of `ExportBackend` as ones that load their code when decoded."""

    @override
    def find_by_class(self, record_class: type) -> serialization.RecordType | None:
        is_unloaded = record_class is _UnloadedExecutable
        return super().find_by_class(CpuExecutable if is_unloaded else record_class)


class _DiscardingWriter:
    def add_blob(self, blob: Array) -> int:
        return 0


def validate_storable(specialization: Specialization) -> None:
    """Raise `UnsupportedError` if `specialization` has an op or a type that a file cannot hold."""
    try:
        serialization.encode(specialization, _DiscardingWriter(), ExportSchema())
    except serialization.NotSerializableError as error:
        if isinstance(error.value, np.dtype):
            message = f"a .ulna file cannot hold tensors of type {error.value}"
        elif isinstance(error.value, Op):
            message = (
                f"{_describe_layers(specialization, error.value.label)} needs the importer or a"
                " registered function at run time, so a .ulna file cannot hold it\n"
                "  help: if it depends on a dynamic dimension, pass --shape; or else load the"
                " source file"
            )
        else:
            message = f"a .ulna file cannot hold a value of type {error}"
        raise UnsupportedError(message) from error


def list_nested_specializations(specialization: Specialization) -> list[Specialization]:
    """Return `specialization`, and those of its subgraphs at any depth."""
    specializations = [specialization]
    for subgraph in specialization.subgraphs:
        if subgraph.specialization is not None:
            specializations += list_nested_specializations(subgraph.specialization)
    return specializations


def _describe_layers(specialization: Specialization, kernel: str) -> str:
    """Name the layers of the first step that runs `kernel`."""
    for nested in list_nested_specializations(specialization):
        for step in nested.steps:
            if step.kernel == kernel and step.layers:
                return f"{', '.join(dict.fromkeys(step.ops))}, at node {step.name!r},"
    return kernel
