"""The properties of a device that kernels may rely on."""

from dataclasses import dataclass
from typing import Final

DEFAULT_WORKGROUP_SIZE: Final = 64
"""A multiple of the subgroup size of common GPUs."""
MAX_WORKGROUP_SIZE: Final = 128
MAX_WORKGROUP_MEMORY_BYTES: Final = 16 << 10
MIN_STORAGE_BUFFERS: Final = 4
MAX_WORKGROUPS_PER_AXIS: Final = 65535
STORAGE_BUFFER_LIMIT: Final = "max-storage-buffers-per-shader-stage"
REQUIRED_LIMITS: Final = {
    "max-compute-invocations-per-workgroup": MAX_WORKGROUP_SIZE,
    "max-compute-workgroup-size-x": MAX_WORKGROUP_SIZE,
    "max-compute-workgroup-size-y": MAX_WORKGROUP_SIZE,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroup-storage-size": MAX_WORKGROUP_MEMORY_BYTES,
    "max-compute-workgroups-per-dimension": MAX_WORKGROUPS_PER_AXIS,
    STORAGE_BUFFER_LIMIT: MIN_STORAGE_BUFFERS,
    "max-uniform-buffer-binding-size": 16 << 10,
}
"""The minimums of OpenGL ES 3.1. Devices get higher limits only for their storage buffers."""


@dataclass(frozen=True)
class Target:
    """The properties that differ between devices."""

    max_buffer_bytes: int
    accumulator_count: int
    """The `vec4` accumulators that an invocation can keep in registers."""
    min_invocation_count: int
    """The invocations that a dispatch needs to occupy the whole device."""
    max_submission_operations: int | None = None
    """The shader statements that safely finish before the driver's watchdog, if it has one."""
    has_subgroups: bool = False
    max_storage_buffers: int = MIN_STORAGE_BUFFERS
