"""Compiles a model for any CPU target on any host, without loading the generated code."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ulna.backends.cpu import CpuBackend
from ulna.backends.cpu.compiler.driver import CpuPlan
from ulna.backends.cpu.runtime.program import Program
from ulna.backends.cpu.targets import registry
from ulna.backends.protocol import Options
from ulna.backends.reference import ReferenceBackend
from ulna.compiler.specialization import Specialization
from ulna.runtime.engine import Engine
from ulna.runtime.settings import BackendList


@dataclass
class UnloadedExecutable:
    """Replaces the executable of a partition. Its code is generated on demand, and cannot run."""

    plan: CpuPlan

    @cached_property
    def program(self) -> Program:
        return self.plan.compile()


class _CrossCompilingBackend(CpuBackend):
    """A CPU backend that bypasses the disk cache and the loader."""

    def __init__(self, options: Options, target_name: str | None) -> None:
        super().__init__(options, registry.get_target(target_name) if target_name else None)
        self.fingerprint = None

    def prepare(self, plan: CpuPlan) -> Any:
        return UnloadedExecutable(plan)


def create_engine(engine: Engine, target_name: str | None) -> Engine:
    """Return a compile-only engine for the same model. The default target is the host's."""
    options = engine.options
    backend = _CrossCompilingBackend(options, target_name)
    return engine.with_backends(BackendList(options, [backend, ReferenceBackend()], []))


def emit_assembly(specialization: Specialization) -> str:
    """Return the assembly of a specialization from an engine that `create_engine` returned."""
    executables: list[object] = [partition.executable for partition in specialization.partitions]
    return "\n".join(
        executable.plan.emit_assembly()
        for executable in executables
        if isinstance(executable, UnloadedExecutable)
    )
