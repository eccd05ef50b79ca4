"""Detects the host's processor, GPU adapters and available backends."""

import os
import platform
import sysconfig
from dataclasses import dataclass

from ulna import backends
from ulna._text import format_bytes, format_key_values
from ulna.backends.cpu import CpuBackend
from ulna.backends.cpu.targets import registry
from ulna.backends.gpu import GpuBackend, adapters
from ulna.backends.protocol import Options
from ulna.codegen.llvm import jit
from ulna.errors import BackendError
from ulna.platform.threads import get_default_thread_count


@dataclass(frozen=True)
class CpuInfo:
    processor: str
    target: str
    runnable_targets: list[str]
    features: list[str]
    l1_bytes: int
    l2_bytes: int


@dataclass(frozen=True)
class GpuInfo:
    name: str
    api: str
    driver: str
    software: bool

    def __str__(self) -> str:
        suffix = ", in software" if self.software else ""
        return f"{self.name} through {self.api} ({self.driver}){suffix}"


@dataclass(frozen=True)
class BackendStatus:
    name: str
    available: bool
    reason: str | None
    """Why the backend is not available."""


@dataclass(frozen=True)
class DeviceReport:
    """The result of `ulna devices`."""

    system: str
    cores: int | None
    threads: int
    """The default thread count, within the affinity mask and the container's quota."""
    cpu: CpuInfo | None
    gpus: list[GpuInfo]
    """The `gpu` backend uses the first."""
    backends: list[BackendStatus]

    def __str__(self) -> str:
        device_rows = [
            ("system", self.system),
            ("threads", f"{self.threads}, of {self.cores} cores"),
        ]
        if cpu := self.cpu:
            caches = f"L1 {format_bytes(cpu.l1_bytes)}, L2 {format_bytes(cpu.l2_bytes)}"
            device_rows += [
                ("processor", f"{cpu.processor}, {caches}"),
                ("features", " ".join(cpu.features)),
                ("target", f"{cpu.target}, of {', '.join(cpu.runnable_targets)}"),
            ]
        device_rows += [("adapter", str(gpu)) for gpu in self.gpus]
        backend_rows = []
        for backend in self.backends:
            status = "available" if backend.available else f"not available: {backend.reason}"
            first_line, *other_lines = status.splitlines()
            backend_rows.append((backend.name, first_line))
            backend_rows += [("", line.strip()) for line in other_lines]
        return f"{format_key_values(device_rows)}\n\n{format_key_values(backend_rows)}"


def detect_devices() -> DeviceReport:
    """Create each backend, and record its devices or the reason that it is unavailable."""
    statuses = []
    cpu = None
    gpus = []
    for name in backends.list_backend_names():
        try:
            backend = backends.create_backend(name, Options())
            if isinstance(backend, CpuBackend):
                cpu = _describe_cpu(backend)
            if isinstance(backend, GpuBackend):
                gpus = [GpuInfo(gpu.name, gpu.api, gpu.driver, gpu.software) for gpu in adapters()]
            statuses.append(BackendStatus(name, available=True, reason=None))
        except BackendError as error:
            statuses.append(BackendStatus(name, available=False, reason=str(error)))
    return DeviceReport(
        system=f"{sysconfig.get_platform()}, Python {platform.python_version()}",
        cores=os.cpu_count(),
        threads=get_default_thread_count(),
        cpu=cpu,
        gpus=gpus,
        backends=statuses,
    )


def _describe_cpu(backend: CpuBackend) -> CpuInfo:
    selected_target = backend.compiler.target
    host_targets = registry.list_host_targets()
    return CpuInfo(
        processor=jit.get_host_cpu_name(),
        target=selected_target.name,
        runnable_targets=[target.name for target in host_targets],
        features=sorted({feature for target in host_targets for feature in target.features}),
        l1_bytes=selected_target.l1_bytes,
        l2_bytes=selected_target.l2_bytes,
    )
