"""The CPUs that the process may use, according to its affinity mask and cgroup quotas."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from ulna.platform.topology import count_physical_cores

_QUOTA_FILES: Final = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""The files that hold the quota and the period, by controller directory, in cgroup v2 and v1."""


def get_default_thread_count(root: Path = Path("/")) -> int:
    """Return `OMP_NUM_THREADS` if it is valid, and otherwise the available physical core count."""
    # OpenMP reads the variable as a list, with one count per level of nested parallelism.
    outer_count, *_ = os.environ.get("OMP_NUM_THREADS", "").split(",")
    with suppress(ValueError):
        if int(outer_count) > 0:
            return int(outer_count)
    core_count = count_available_cores(root)
    return min(core_count, count_physical_cores(root) or core_count)


def count_available_cores(root: Path = Path("/")) -> int:
    """Return the core count that the affinity mask and the cgroup quotas under `root` allow."""
    if hasattr(os, "sched_getaffinity"):
        # `os.process_cpu_count` would use the calling thread's mask, and that thread may be pinned.
        core_count = len(os.sched_getaffinity(os.getpid()))
    else:
        core_count = os.process_cpu_count() or 1
    return max(1, min([core_count, *map(math.ceil, _read_cpu_quotas(root))]))


def reset_thread_affinity() -> None:
    """Give the calling thread the process's affinity mask, instead of its creator's."""
    with suppress(AttributeError, OSError):  # Only Linux has the call, and a sandbox may deny it.
        os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in cores, of each cgroup that has one."""
    for cgroup in _list_cgroups(root):
        for controller, file_names in _QUOTA_FILES.items():
            directory = root / "sys/fs/cgroup" / controller / cgroup.relative_to("/")
            with suppress(OSError, ValueError):  # The cgroup is absent, or its quota is "max".
                text = " ".join((directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def _list_cgroups(root: Path) -> set[Path]:
    """Return the process's CPU cgroups and their ancestors."""
    cgroups = {Path("/")}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                cgroups.update([Path(path), *Path(path).parents])
    return cgroups
