"""The default thread count and the cache sizes, from a mock of Linux's description of the CPUs."""

import os
import sys

import pytest

from ulna.platform.threads import get_default_thread_count
from ulna.platform.topology import detect_cache_sizes, has_slow_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests mock sysfs")


def write_cpu_files(root, files):
    for name, value in files.items():
        path = root / "sys/devices/system/cpu" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")


@pytest.mark.parametrize(
    ("affinity", "variable", "expected"),
    [
        (range(8), "", 4),
        ([0, 4], "", 1),
        ([0, 5], "", 2),
        (range(9), "", 9),  # The last CPU has no topology.
        (range(8), "6", 6),
        (range(8), " 3,2", 3),
        (range(8), "0", 4),
        (range(8), "many", 4),
    ],
)
def test_default_thread_count(tmp_path, monkeypatch, affinity, variable, expected):
    siblings = {
        f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    write_cpu_files(tmp_path, siblings)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinity)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert get_default_thread_count(tmp_path) == expected


def test_cache_sizes_are_those_of_the_fastest_cluster(tmp_path):
    for cpu, (capacity, l1_kib, l2_kib) in enumerate([(400, 32, 128), (1024, 64, 512)]):
        files = {f"cpu{cpu}/cpu_capacity": capacity}
        caches = [(1, "Data", l1_kib), (1, "Instruction", 16), (2, "Unified", l2_kib)]
        for index, (level, cache_type, size) in enumerate(caches):
            fields = {"level": level, "type": cache_type, "size": f"{size}K"}
            files |= {f"cpu{cpu}/cache/index{index}/{key}": value for key, value in fields.items()}
        write_cpu_files(tmp_path, files)
    assert detect_cache_sizes(tmp_path) == {"l1_bytes": 64 << 10, "l2_bytes": 512 << 10}
    assert has_slow_cores(tmp_path)
    assert not has_slow_cores(tmp_path / "empty")
