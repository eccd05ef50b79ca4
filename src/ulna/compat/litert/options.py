"""The options of a `CompiledModel`. Only the accelerators and `num_threads` have an effect."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Final, Self

from ulna.compat.errors import CompatRuntimeError
from ulna.compat.litert.hardware_accelerator import HardwareAccelerator

_BACKEND_NAMES: Final = {HardwareAccelerator.GPU: "gpu", HardwareAccelerator.CPU: "cpu"}
"""The backend for each accelerator, in order of preference."""


class CpuKernelMode(IntEnum):
    DELEGATE = 0
    XNNPACK = DELEGATE
    REFERENCE = 1
    BUILTIN = 2


@dataclass(slots=True)
class CpuOptions:
    num_threads: int = 0
    """The thread count. As in LiteRT, the default is one thread."""
    kernel_mode: CpuKernelMode | None = None
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


@dataclass(slots=True)
class GpuOptions:
    enforce_f32: bool = False
    constant_tensor_sharing: bool = False
    infinite_float_capping: bool = False
    benchmark_mode: bool = False
    allow_src_quantized_fc_conv_ops: bool = False
    hint_waiting_for_completion: bool = False


class Options:
    """The accelerators that a model may use, and the options of each."""

    def __init__(
        self,
        hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU,
        cpu_options: CpuOptions | None = None,
        gpu_options: GpuOptions | None = None,
    ) -> None:
        self.hardware_accelerators = hardware_accelerators
        self.cpu_options = cpu_options or CpuOptions()
        self.gpu_options = gpu_options or GpuOptions()

    @classmethod
    def create(cls) -> Self:
        return cls()

    def to_load_options(self) -> dict[str, object]:
        """Return the equivalent options of `ulna.load`."""
        accelerators = HardwareAccelerator(self.hardware_accelerators)
        backends = [name for flag, name in _BACKEND_NAMES.items() if flag in accelerators]
        if not backends:
            raise CompatRuntimeError(
                f"hardware_accelerators must include CPU or GPU, but is {accelerators!r}"
            )
        return {"backend": backends, "threads": max(self.cpu_options.num_threads, 1)}
