"""Descriptions of devices and allocators. Any device can be described, but tensors are on `cpu`."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Final, Self

from ulna.compat.errors import CompatRuntimeError, CompatValueError

_DEVICE_TYPES: Final = {"cpu": 0, "cuda": 1, "dml": 1, "gpu": 1, "webgpu": 1, "cann": 3, "npu": 3}
"""The values of `OrtDevice::DeviceType`, by device name."""
_DEFAULT_MEMORY: Final = 0


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = CPU_OUTPUT
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Identifies an allocator. `name` is that of its device, such as `Cpu`."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """The configuration of an arena. It has no effect, since Ulna plans memory at compile time."""

    def __init__(self, *parameters: object) -> None:
        self.parameters = parameters


class OrtDevice:
    """Implements both `onnxruntime.OrtDevice` and the class of that name in `onnxruntime.capi`."""

    def __init__(self, device_type: int, mem_type: int, device_id: int) -> None:
        self._device_type = device_type
        self._mem_type = mem_type
        self._device_id = device_id

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        if ort_device_name not in _DEVICE_TYPES:
            raise CompatValueError(
                f"the device name must be one of {list(_DEVICE_TYPES)}, not {ort_device_name!r}"
            )
        return cls(_DEVICE_TYPES[ort_device_name], _DEFAULT_MEMORY, device_id)

    @staticmethod
    def cpu() -> int:
        return _DEVICE_TYPES["cpu"]

    @staticmethod
    def cuda() -> int:
        return _DEVICE_TYPES["cuda"]

    @staticmethod
    def default_memory() -> int:
        return _DEFAULT_MEMORY

    def device_type(self) -> int:
        return self._device_type

    def device_id(self) -> int:
        return self._device_id

    def device_mem_type(self) -> int:
        return self._mem_type

    def _get_c_device(self) -> Self:
        return self


def require_cpu_device(device: str | OrtDevice) -> None:
    """Raise unless `device`, which may be a device's name, is the CPU."""
    if isinstance(device, OrtDevice):
        if device.device_type() != OrtDevice.cpu():
            raise CompatRuntimeError(
                f"tensors must be on 'cpu', not on a device of type {device.device_type()}"
            )
    elif device.lower() != "cpu":
        raise CompatRuntimeError(f"tensors must be on 'cpu', not on {device!r}")
