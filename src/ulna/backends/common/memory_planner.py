"""Assigns arena offsets to buffers, reusing the memory of buffers that are no longer live."""

from bisect import bisect_left
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import NamedTuple


class Lifetime(NamedTuple):
    """A buffer of `size` bytes that is live from step `first` through step `last`."""

    first: int
    last: int
    size: int


def assign_offsets(
    lifetimes: Iterable[tuple[int, int, int]], start: int = 0
) -> tuple[list[int], int]:
    """Return an offset of at least `start` for each buffer, and the end offset of the arena.

    `lifetimes` have the fields of `Lifetime`, and must be sorted by `first`.
    """
    live_ranges: list[tuple[int, int, int]] = []  # A heap of (last step, start offset, end offset).
    free_list = _FreeList(start)
    offsets = []
    arena_end = start
    for first, last, size in lifetimes:
        while live_ranges and live_ranges[0][0] < first:
            _, range_start, range_end = heappop(live_ranges)
            free_list.release_range(range_start, range_end)
        offset = free_list.allocate_range(size)
        heappush(live_ranges, (last, offset, offset + size))
        offsets.append(offset)
        arena_end = max(arena_end, offset + size)
    return offsets, arena_end


class _FreeList:
    """A first-fit allocator. Its cost depends on the number of gaps, not of live buffers."""

    def __init__(self, start: int) -> None:
        self._gaps: list[tuple[int, int]] = []  # Sorted (start, end) ranges below `_top`.
        self._top = start

    def allocate_range(self, size: int) -> int:
        """Return the start offset of `size` unused bytes."""
        for index, (start, end) in enumerate(self._gaps):
            if start + size == end:
                del self._gaps[index]
                return start
            if start + size < end:
                self._gaps[index] = (start + size, end)
                return start
        start = self._top
        self._top += size
        return start

    def release_range(self, start: int, end: int) -> None:
        """Free the bytes from `start` to `end`, and merge them with the adjacent gaps."""
        if start == end:
            return
        index = bisect_left(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            _, end = self._gaps.pop(index)
        if index > 0 and self._gaps[index - 1][1] == start:
            index -= 1
            start, _ = self._gaps.pop(index)
        if end == self._top:
            self._top = start
        else:
            self._gaps.insert(index, (start, end))
