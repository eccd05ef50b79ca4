"""Aligned memory."""

import mmap
import sys
from contextlib import suppress
from typing import Final

import numpy as np

from ulna.errors import LimitError
from ulna.ir.types import Array

CACHE_LINE_BYTES: Final = 64
_HUGE_PAGE_BYTES: Final = 2 << 20
_MIN_MAPPED_BYTES: Final = 64 << 10
"""A smaller allocation comes from the heap, which takes no system call and no page fault."""


def allocate_aligned(size: int, *, huge_pages: bool = True) -> Array:
    """Return `size` zeroed bytes, aligned to a cache line and private to a forked child.

    With `huge_pages`, an allocation of at least half a huge page is aligned to a huge page.
    """
    use_huge_pages = huge_pages and size >= _HUGE_PAGE_BYTES // 2
    alignment = _HUGE_PAGE_BYTES if use_huge_pages else CACHE_LINE_BYTES
    rounded_size = -(-max(size, 1) // alignment) * alignment
    if size < _MIN_MAPPED_BYTES:
        return _align_array(np.zeros(rounded_size + alignment, np.uint8), alignment)[:size]
    try:
        mapping = _map_private_memory(rounded_size + alignment)
    except OSError as error:
        raise LimitError(f"cannot allocate {size:,} bytes: {error.strerror}") from error
    if use_huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # Small pages are only slower.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return _align_array(np.frombuffer(mapping, np.uint8), alignment)[:size]


def _align_array(memory: Array, alignment: int) -> Array:
    return memory[-memory.ctypes.data % alignment :]


def _map_private_memory(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
