"""The host's physical cores and cache sizes."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

from ulna.platform.libraries import load_system_library, read_sysctl

_CPU_DIRECTORY: Final = "sys/devices/system/cpu"
_MAX_SLOW_CORE_CAPACITY: Final = 0.8
"""A core is slow if it has less than this fraction of the capacity of the fastest."""
_WINDOWS_RECORD: Final = struct.Struct("<8xI4xB3xII4x")
"""The relationship, cache level, size and type in `SYSTEM_LOGICAL_PROCESSOR_INFORMATION`."""
_RELATION_PROCESSOR_CORE: Final = 0
_RELATION_CACHE: Final = 2
_CACHE_INSTRUCTION: Final = 1


def count_physical_cores(root: Path = Path("/")) -> int | None:
    """Count the process's cores without their SMT siblings, or on macOS the performance cores."""
    if sys.platform == "darwin":
        return read_sysctl("hw.perflevel0.physicalcpu") or None
    if sys.platform == "win32":
        relationships = [record[0] for record in _list_windows_records()]
        return relationships.count(_RELATION_PROCESSOR_CORE) or None
    try:
        paths = (
            root / _CPU_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list"
            for cpu in os.sched_getaffinity(os.getpid())
        )
        return len({path.read_text() for path in paths})
    except OSError:
        return None


def detect_cache_sizes(root: Path = Path("/")) -> dict[str, int]:
    """Return the data cache sizes `l1_bytes` and `l2_bytes`, if the system reports them.

    They are those of the fastest cluster of cores, which does most of the work.
    """
    caches: list[tuple[int, int]]
    if sys.platform == "darwin":
        cores_per_l2 = max(read_sysctl("hw.perflevel0.cpusperl2"), 1)
        l2_bytes = read_sysctl("hw.perflevel0.l2cachesize") // cores_per_l2
        caches = [(1, read_sysctl("hw.perflevel0.l1dcachesize")), (2, l2_bytes)]
    elif sys.platform == "win32":
        caches = [  # The first cores are the fastest, so their records are applied last.
            (level, size)
            for relationship, level, size, cache_type in reversed(_list_windows_records())
            if relationship == _RELATION_CACHE and cache_type != _CACHE_INSTRUCTION
        ]
    else:
        capacities = _read_capacities(root)
        default_cpu = root / _CPU_DIRECTORY / "cpu0"
        fastest_cpu = max(capacities, key=capacities.__getitem__, default=default_cpu)
        caches = list(_read_linux_caches(fastest_cpu))
    sizes = {f"l{level}_bytes": size for level, size in caches if level in (1, 2) and size > 0}
    return dict(sorted(sizes.items()))


@cache
def has_slow_cores(root: Path = Path("/")) -> bool:
    """Return whether Linux reports efficiency cores besides the performance cores."""
    capacities = _read_capacities(root).values()
    if min(capacities, default=0) < _MAX_SLOW_CORE_CAPACITY * max(capacities, default=0):
        return True
    return all((root / "sys/devices" / name).exists() for name in ("cpu_atom", "cpu_core"))


@cache
def _read_capacities(root: Path) -> dict[Path, int]:
    """Return the relative speed of each CPU that reports one, by its directory."""
    capacities = {}
    for path in sorted((root / _CPU_DIRECTORY).glob("cpu[0-9]*/cpu_capacity")):
        with suppress(OSError, ValueError):
            capacities[path.parent] = int(path.read_text())
    return capacities


def _read_linux_caches(cpu_directory: Path) -> Iterator[tuple[int, int]]:
    """Yield the level and the size in bytes of each cache that holds data."""
    for directory in cpu_directory.glob("cache/index*"):
        with suppress(OSError, ValueError):
            level = int((directory / "level").read_text())
            size_kib = int((directory / "size").read_text().strip().removesuffix("K"))
            if (directory / "type").read_text().strip() != "Instruction":
                yield level, size_kib << 10


def _list_windows_records() -> list[tuple[int, ...]]:
    get_information = load_system_library().GetLogicalProcessorInformation
    size = ctypes.c_uint32()
    get_information(None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    if not get_information(records, ctypes.byref(size)):
        return []
    return list(_WINDOWS_RECORD.iter_unpack(records.raw))
