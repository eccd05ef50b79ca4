"""The assignment of arena offsets."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from ulna.backends.common.memory_planner import Lifetime, assign_offsets

LIFETIMES = st.builds(
    lambda first, duration, size: Lifetime(first, first + duration, size),
    first=st.integers(0, 9),
    duration=st.integers(0, 5),
    size=st.integers(0, 9),
)


@given(st.lists(LIFETIMES, max_size=40).map(sorted))
def test_simultaneously_live_buffers_do_not_overlap(lifetimes):
    offsets, arena_end = assign_offsets(lifetimes, start=3)
    extents = [
        range(offset, offset + lifetime.size)
        for offset, lifetime in zip(offsets, lifetimes, strict=True)
    ]
    assert all(3 <= extent.start <= extent.stop <= arena_end for extent in extents)
    for earlier, later in combinations(range(len(lifetimes)), 2):
        if lifetimes[later].first <= lifetimes[earlier].last:
            assert set(extents[earlier]).isdisjoint(extents[later])


def test_adjacent_gaps_are_merged():
    lifetimes = [
        Lifetime(first=0, last=1, size=4),
        Lifetime(first=0, last=0, size=4),
        Lifetime(first=0, last=1, size=4),
        Lifetime(first=0, last=2, size=1),
        Lifetime(first=2, last=2, size=12),
    ]
    assert assign_offsets(lifetimes) == ([0, 4, 8, 12, 0], 13)
