"""The GPU backend: generates compute shaders in WGSL, and runs them through wgpu."""

import hashlib
from typing import TYPE_CHECKING

from ulna.backends.gpu.runtime.discovery import Adapter, adapters, get_requested_api
from ulna.backends.gpu.target import Target
from ulna.backends.protocol import Executable, Options
from ulna.errors import BackendError

if TYPE_CHECKING:
    from ulna.backends.gpu.compiler.plan import GpuPlan, Tuning
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Node

__all__ = ["Adapter", "GpuBackend", "adapters"]


class GpuBackend:
    """Implements `Backend`. The compiler is imported on first use: a cached model needs none."""

    name = "gpu"
    remote = True

    def __init__(self, options: Options, target: Target | None = None) -> None:
        """`target` defaults to that of the preferred adapter."""
        adapter = adapters()[0]
        if adapter.software and not (options.is_only_backend or get_requested_api()):
            raise BackendError(
                f"the only adapter, {adapter.name}, runs in software\n"
                f"  help: to use that adapter, set ULNA_GPU={adapter.api} or name only 'gpu'"
            )
        from ulna.backends.gpu.runtime.device import open_device  # It imports the optional wgpu.

        self.device = open_device(adapter)
        self.target = target or adapter.target
        self.tuning_key = f"{adapter.name} {adapter.api} {adapter.driver} {self.target}"
        self.fingerprint: str | None = self.tuning_key
        self._tuning: Tuning = {}
        self._use_float16_storage = options.precision == "float16"

    def set_tuning(self, tuning: Tuning) -> None:
        """Use the results of `ulna.tune` in all later plans."""
        self._tuning = tuning
        self.fingerprint = f"{self.tuning_key} {hashlib.sha256(repr(tuning).encode()).hexdigest()}"

    def validate(self, node: Node) -> str | None:
        from ulna.backends.gpu.compiler.support import get_unsupported_reason

        return get_unsupported_reason(node, self.target)

    def configure(self, graph: Graph) -> GpuPlan:
        from ulna.backends.gpu.compiler.plan import build_plan

        return build_plan(
            graph, self.target, use_float16_storage=self._use_float16_storage, tuning=self._tuning
        )

    def prepare(self, plan: GpuPlan) -> Executable:
        from ulna.backends.gpu.compiler.assembly import assemble_program
        from ulna.backends.gpu.runtime.executable import GpuExecutable

        assignment = plan.assignment
        input_buffers = [view.buffer for view in assignment.inputs]
        return GpuExecutable(
            assemble_program(plan.codes, input_buffers, assignment.outputs, self.target)
        )
