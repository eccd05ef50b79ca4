"""An open GPU, which all models of a process share, one call at a time."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final, cast

import numpy as np
import wgpu

from ulna._diagnostics import write_dump
from ulna.backends.gpu.runtime.discovery import INSTANCE, SUBGROUP_FEATURE, Adapter
from ulna.backends.gpu.target import REQUIRED_LIMITS, STORAGE_BUFFER_LIMIT
from ulna.errors import BackendError
from ulna.ir.types import UINT8, Array

BUFFER_ALIGNMENT_BYTES: Final = 16
_WORD_BYTES: Final = 4
_TIMESTAMP_FEATURE: Final = "timestamp-query"
_open_devices: Final[dict[Adapter, Device]] = {}
_open_devices_lock: Final = threading.Lock()


def open_device(adapter: Adapter) -> Device:
    """Return the device of `adapter`. Open a new one if there is none, or if it has been lost."""
    with _open_devices_lock:
        if adapter not in _open_devices or _open_devices[adapter].is_lost:
            _open_devices[adapter] = Device(adapter)
        return _open_devices[adapter]


class Device:
    """Every use of the device, even the release of a buffer, must be within `acquire`.

    wgpu aborts the process if one thread waits too long for another to leave an OpenGL context.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.name = adapter.name
        self.is_lost = False
        features = adapter.handle.features & {_TIMESTAMP_FEATURE, SUBGROUP_FEATURE}
        self.has_timestamps = INSTANCE.has_nanosecond_timestamps and _TIMESTAMP_FEATURE in features
        self._lock = threading.Lock()
        self._pipelines = weakref.WeakValueDictionary[str, wgpu.GPUComputePipeline]()
        self._retained_resources: dict[int, object] = {}
        self._pending_releases: list[int] = []
        with self.acquire():
            self.handle = adapter.handle.request_device_sync(
                required_features=sorted(features),
                required_limits={
                    **REQUIRED_LIMITS,
                    STORAGE_BUFFER_LIMIT: adapter.target.max_storage_buffers,
                },
            )

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the device's lock, and convert wgpu's errors to `BackendError`."""
        INSTANCE.check_not_forked()
        with self._lock:
            try:
                yield
            except (wgpu.GPUError, RuntimeError) as error:
                raise self._convert_error(error) from error
            finally:
                self._release_pending()

    def retain_resources[T](self, resources: T, owner: object) -> T:
        """Keep `resources` while `owner` lives, and return a weak proxy of them for `owner`."""
        self._retained_resources[id(resources)] = resources
        weakref.finalize(owner, self._schedule_release, id(resources)).atexit = False
        return cast(T, weakref.proxy(resources))

    def get_pipeline(self, source: str) -> wgpu.GPUComputePipeline:
        """Compile the WGSL `source`, unless a live pipeline has the same source."""
        write_dump("shader.wgsl", lambda: source)
        pipeline = self._pipelines.get(source)
        if pipeline is None:
            module = self.handle.create_shader_module(code=source)
            pipeline = self.handle.create_compute_pipeline(
                layout="auto", compute={"module": module}
            )
            self._pipelines[source] = pipeline
        return pipeline

    def create_buffer(self, size: int, usage: str) -> wgpu.GPUBuffer:
        aligned_size = max(size + -size % BUFFER_ALIGNMENT_BYTES, BUFFER_ALIGNMENT_BYTES)
        return self.handle.create_buffer(size=aligned_size, usage=usage)

    def upload_arrays(self, arrays: Sequence[Array], usage: str) -> wgpu.GPUBuffer:
        """Create a buffer that holds the concatenation of `arrays`, which consist of words."""
        buffer = self.create_buffer(sum(array.nbytes for array in arrays), f"{usage}|COPY_DST")
        offset = 0
        for array in arrays:
            self.write_array(buffer, array, offset)
            offset += array.nbytes
        return buffer

    def write_array(self, buffer: wgpu.GPUBuffer, array: Array, offset: int = 0) -> None:
        content = array.reshape(-1).view(UINT8)
        if padding := -content.size % _WORD_BYTES:
            content = np.pad(content, (0, padding))
        if content.size:
            self.handle.queue.write_buffer(buffer, offset, content)

    def _convert_error(self, error: Exception) -> BackendError:
        message = " ".join(str(error).split())
        self.is_lost |= "lost" in message.lower()
        if self.is_lost:
            return BackendError(f"the GPU {self.name} was lost\n  help: load the model again")
        return BackendError(f"the GPU {self.name} failed: {message}")

    def _schedule_release(self, resources_id: int) -> None:
        """Release the resources now or, if the lock is held, when its holder leaves `acquire`."""
        self._pending_releases.append(resources_id)
        if INSTANCE.process_id == os.getpid() and self._lock.acquire(blocking=False):
            try:
                self._release_pending()
            finally:
                self._lock.release()

    def _release_pending(self) -> None:
        while self._pending_releases:
            del self._retained_resources[self._pending_releases.pop()]


def _leak_open_devices() -> None:
    """A forked child lacks the driver's threads, and would wait for them in a device's release."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_open_devices.values())))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_open_devices)
