"""The host CPU's architecture and instruction set features."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Final

import numpy as np

from ulna.errors import BackendError
from ulna.platform.libraries import load_system_library, read_sysctl
from ulna.platform.topology import detect_cache_sizes

_CPU_IDENTITY_FIELDS: Final = ("vendor_id", "cpu family", "model\t", "flags")
"""The flags select the instructions, and the model selects the kernels and their tuning."""

_AT_HWCAP: Final = 16
_AT_HWCAP2: Final = 26
_LINUX_ARM_FEATURES: Final = {"dotprod": (_AT_HWCAP, 1 << 20), "i8mm": (_AT_HWCAP2, 1 << 13)}
"""The auxiliary vector entry and the bit mask of each feature."""
_DARWIN_ARM_FEATURES: Final = {
    "dotprod": "hw.optional.arm.FEAT_DotProd",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
}


def get_architecture() -> str:
    """Return "x86_64" or "aarch64". Raise `BackendError` on an unsupported system."""
    if sys.platform == "win32":
        # `platform.machine` is slow there, and ignores that the interpreter may be emulated.
        machine = "amd64" if "(AMD64)" in sys.version else "unsupported"
    else:
        machine = platform.machine().lower()
    architecture = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
    if architecture not in ("x86_64", "aarch64") or sys.maxsize < 1 << 32:
        raise BackendError(
            "the cpu backend needs 64-bit Linux or macOS on x86 or Arm, or Windows on x86; this is"
            f" {platform.platform()}\n"
            "  help: install a 64-bit system and Python, or use backend='reference'"
        )
    return architecture


def detect_arm_features() -> set[str]:
    """Return the LLVM names of the host's Arm features that select kernels."""
    features = {"neon"}
    if sys.platform == "darwin":
        features.update(name for name, key in _DARWIN_ARM_FEATURES.items() if read_sysctl(key))
    else:
        libc = load_system_library()
        libc.getauxval.restype = ctypes.c_ulong
        for feature, (entry, mask) in _LINUX_ARM_FEATURES.items():
            if libc.getauxval(ctypes.c_ulong(entry)) & mask:
                features.add(feature)
    return features


def compute_fingerprint() -> str:
    """Return a string that differs between hosts that get different code, without loading LLVM."""
    architecture = get_architecture()
    components: list[object] = [architecture, detect_cache_sizes()]
    if architecture == "aarch64":
        components.append(sorted(detect_arm_features()))
    else:
        components.append(np._core._multiarray_umath.__cpu_features__)  # type: ignore[attr-defined]
        components.append(os.environ.get("PROCESSOR_IDENTIFIER"))  # Windows has no /proc.
        with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
            first_cpu_lines = takewhile(str.strip, lines)
            components += [
                line for line in first_cpu_lines if line.startswith(_CPU_IDENTITY_FIELDS)
            ]
    return repr(components)
