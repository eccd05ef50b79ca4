"""Enumerates the machine's GPU adapters through wgpu."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Final, NamedTuple

from ulna.backends.gpu.target import REQUIRED_LIMITS, STORAGE_BUFFER_LIMIT, Target
from ulna.errors import BackendError

if TYPE_CHECKING:
    import wgpu


class _ApiNames(NamedTuple):
    instance_backend: str
    """The name by which a wgpu instance enables the API."""
    backend_type_prefix: str
    """The start of the `backend_type` of the API's adapters."""


SUBGROUP_FEATURE: Final = "subgroup"
_APIS: Final = {
    "vulkan": _ApiNames("Vulkan", "Vulkan"),
    "metal": _ApiNames("Metal", "Metal"),
    "dx12": _ApiNames("DX12", "D3D12"),
    "gles": _ApiNames("GL", "OpenGL"),
}
"""The values of `ULNA_GPU`, in order of preference."""
_MAX_STORAGE_BUFFERS: Final = 8
_MAX_BUFFER_BYTES: Final = 1 << 30
"""Shaders index elements in int32, and compute indices slightly beyond the end of a tensor."""


@dataclass(frozen=True)
class Adapter:
    """One GPU, through one API."""

    name: str
    api: str
    """A value of `ULNA_GPU`."""
    driver: str
    software: bool
    discrete: bool
    handle: wgpu.GPUAdapter = field(repr=False)

    @property
    def target(self) -> Target:
        """The adapter's limits and features, with estimates of its size by device class."""
        limits = self.handle.limits
        max_buffer_bytes = min(
            limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _MAX_BUFFER_BYTES
        )
        max_submission_operations: int | None
        if self.software:
            accumulator_count = 16
            min_invocation_count = 64
            max_submission_operations = None
        elif self.discrete:
            accumulator_count = 16
            min_invocation_count = 16384
            max_submission_operations = 1 << 35
        else:  # This class includes the GPUs of phones and single-board computers.
            accumulator_count = 8
            min_invocation_count = 2048
            max_submission_operations = 1 << 29
        return Target(
            max_buffer_bytes=max_buffer_bytes,
            accumulator_count=accumulator_count,
            min_invocation_count=min_invocation_count,
            max_submission_operations=max_submission_operations,
            has_subgroups=SUBGROUP_FEATURE in self.handle.features,
            max_storage_buffers=min(limits[STORAGE_BUFFER_LIMIT], _MAX_STORAGE_BUFFERS),
        )


class _Instance:
    """The process's wgpu instance, whose APIs are chosen once, at its initialization."""

    def __init__(self) -> None:
        self.process_id: int | None = None
        self.has_nanosecond_timestamps = False
        self._lock = threading.Lock()
        self._api: str | None = None
        self._adapters: list[Adapter] | None = None

    def list_adapters(self, api: str | None) -> list[Adapter]:
        """List the usable adapters of `api`, or of all APIs if it is `None`."""
        self.check_not_forked()
        self.process_id = os.getpid()
        with self._lock:
            if self._adapters is None:
                self._adapters = self._initialize(api)
                self._api = api
        if api and self._api not in (None, api):
            raise BackendError(f"this process already uses {self._api}, and cannot change to {api}")
        return [adapter for adapter in self._adapters if api in (None, adapter.api)]

    def check_not_forked(self) -> None:
        if self.process_id not in (None, os.getpid()):
            raise BackendError(
                "the GPU cannot be used in a process forked from one that had opened it\n"
                "  help: start workers with 'spawn', or load the model only after the fork"
            )

    def _initialize(self, api: str | None) -> list[Adapter]:
        try:
            import wgpu
            from wgpu.backends.wgpu_native.extras import set_instance_extras
        except (ImportError, OSError) as error:
            self.process_id = None
            raise BackendError(
                f"wgpu cannot be imported: {error}\n  help: pip install 'ulna[gpu]'"
            ) from error
        with suppress(RuntimeError):  # The application may have initialized wgpu already.
            backends = [_APIS[api].instance_backend if api else "All"]
            set_instance_extras(backends, ["Default", "AutomaticTimestampNormalization"])
            self.has_nanosecond_timestamps = True
        usable_adapters = filter(None, map(_describe_adapter, wgpu.gpu.enumerate_adapters_sync()))
        return sorted(usable_adapters, key=_rank_adapter)


INSTANCE: Final = _Instance()


def get_requested_api() -> str | None:
    """Return the API that `ULNA_GPU` names, if it is set."""
    api = os.environ.get("ULNA_GPU", "").strip().lower()
    if api and api not in _APIS:
        raise BackendError(f"ULNA_GPU must be one of {', '.join(_APIS)}, not {api!r}")
    return api or None


def adapters() -> list[Adapter]:
    """Return the usable adapters in order of preference. Raise `BackendError` if there is none."""
    api = get_requested_api()
    if usable_adapters := INSTANCE.list_adapters(api):
        return usable_adapters
    raise BackendError(
        f"no GPU with compute shaders was found{f' through {api}' if api else ''}\n"
        "  help: install the GPU's driver for Vulkan or for OpenGL ES 3.1, or use backend='cpu'"
    )


def _rank_adapter(adapter: Adapter) -> tuple[bool, bool, int]:
    return adapter.software, not adapter.discrete, list(_APIS).index(adapter.api)


def _describe_adapter(handle: wgpu.GPUAdapter) -> Adapter | None:
    """Return `None` for an unusable adapter, such as OpenGL before 4.3 or OpenGL ES before 3.1."""
    info = handle.info
    apis = [
        api
        for api, names in _APIS.items()
        if info["backend_type"].startswith(names.backend_type_prefix)
    ]
    if not apis or any(handle.limits[name] < minimum for name, minimum in REQUIRED_LIMITS.items()):
        return None
    return Adapter(
        name=info["device"],
        api=apis[0],
        driver=info["description"],
        software=info["adapter_type"] == "CPU",
        discrete=info["adapter_type"] == "DiscreteGPU",
        handle=handle,
    )
