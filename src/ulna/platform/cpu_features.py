"""Tests the host for the instruction set features of stored code, without loading LLVM."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

import numpy as np

from ulna.platform import cpu_info

_NUMPY_NAMES: Final = {"fma": "FMA3"}
"""NumPy's names for x86 features, where they are not LLVM's in upper case."""


def find_missing_features(features: Iterable[str]) -> list[str]:
    """Return those of `features`, which are LLVM's names, that the host is not known to have."""
    if cpu_info.get_architecture() == "aarch64":
        host_features = cpu_info.detect_arm_features()
        return [name for name in features if name not in host_features]
    return [name for name in features if not _has_x86_feature(name)]


def _has_x86_feature(name: str) -> bool:
    # NumPy executes CPUID, so unlike /proc/cpuinfo it is also correct under emulation.
    numpy_features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    numpy_name = _NUMPY_NAMES.get(name, name.upper())
    if numpy_name in numpy_features:
        return bool(numpy_features[numpy_name])
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), "")
        return name in flags.replace("_", "").split()
    return False
