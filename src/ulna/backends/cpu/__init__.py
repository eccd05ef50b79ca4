"""The CPU backend: generates vector kernels, and runs a graph as one native call."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

from ulna.backends.cpu.runtime.executable import ArenaPool, CpuExecutable
from ulna.backends.cpu.runtime.program import Program
from ulna.backends.cpu.runtime.thread_pool import DISPATCHER_ABI_VERSION, MAX_THREADS
from ulna.backends.protocol import FieldOverrides, Options
from ulna.platform import cpu_info
from ulna.platform.executable_memory import check_executable_memory
from ulna.platform.threads import count_available_cores

if TYPE_CHECKING:
    from ulna.backends.cpu.compiler.driver import CpuCompiler, CpuPlan
    from ulna.backends.peak_throughput import PeakThroughput
    from ulna.codegen.llvm.target import Target
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Node


class CpuBackend:
    """Implements `Backend`. The compiler is imported on first use: a cached model needs none."""

    name = "cpu"
    abi_version = DISPATCHER_ABI_VERSION

    def __init__(self, options: Options, target: Target | None = None) -> None:
        """`target` defaults to the one that `ULNA_TARGET` names, or else to the host's best."""
        self._options = options
        self._target = target
        self._thread_count = min(options.threads, MAX_THREADS)
        self.pinned_target_name = os.environ.get("ULNA_TARGET") or None
        if self.pinned_target_name is None:
            host_fingerprint = cpu_info.compute_fingerprint()
        else:
            host_fingerprint = cpu_info.get_architecture()
        self.fingerprint: str | None = f"{host_fingerprint} {target} {self.pinned_target_name}"
        self._arena_pool = ArenaPool()
        if not options.is_only_backend:  # Fail now, while another backend can still take the model.
            check_executable_memory()

    @cached_property
    def compiler(self) -> CpuCompiler:
        from ulna.backends.cpu.compiler.driver import CpuCompiler
        from ulna.backends.cpu.targets import registry

        target = self._target or registry.select_host_target(self.pinned_target_name)
        return CpuCompiler(
            target=target.apply_precision(self._options.precision),
            threads=self._thread_count,
            use_float16_storage=self._options.precision == "float16",
        )

    def validate(self, node: Node) -> str | None:
        return self.compiler.validate(node)

    def configure(self, graph: Graph) -> CpuPlan:
        return self.compiler.configure(graph)

    def prepare(self, plan: CpuPlan) -> CpuExecutable:
        return CpuExecutable(plan.compile(), self._arena_pool)

    def list_required_features(self) -> tuple[str, ...]:
        return self.compiler.target.features

    def get_field_overrides(self) -> FieldOverrides:
        return {Program: {"threads": self._thread_count}}

    def measure_peak(self) -> PeakThroughput:
        """Measure the arithmetic and memory throughput of the threads that a model can use."""
        from ulna.backends.cpu.peak import measure_peak

        thread_count = min(self.compiler.threads, count_available_cores())
        return measure_peak(self.compiler.target, thread_count)
