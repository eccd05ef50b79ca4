"""Permutations of lanes across vectors: transposes, interleaves and channel shuffles."""

from collections.abc import Callable, Sequence

from ulna.codegen.llvm.values import Value

type LaneSource = tuple[int, int]
"""The index of a source vector, and a lane of that vector."""


def permute_lanes(
    sources: Sequence[Value], permutations: Sequence[Sequence[LaneSource]], lane_count: int
) -> list[Value]:
    """Build one vector of `lane_count` lanes from `sources` for each of `permutations`.

    A shuffle instruction takes two vectors. If a result needs more, groups of sources are merged
    pairwise as in a merge sort, so a full transpose takes O(n log n) shuffles instead of O(n^2).
    """
    vectors = list(sources)
    pending = [list(permutation) for permutation in permutations]
    groups = [{index} for index in range(len(vectors))]
    while len(groups) > 2 and any(_count_sources(permutation) > 2 for permutation in pending):
        groups = [
            _merge_group(set().union(*groups[index : index + 2]), vectors, pending)
            for index in range(0, len(groups), 2)
        ]
    return [_assemble_vector(vectors, permutation, lane_count) for permutation in pending]


def transpose_vectors(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix of 32-bit lanes, whose size is a power of two of at least 4.

    Two stages transpose within each 128 bits, and the others move whole groups of 128 bits.
    """
    lane_count = len(rows)
    vectors = list(rows)
    groups = range(0, lane_count, 4)
    stages = [
        [[group + lane for group in groups for lane in pattern] for pattern in patterns]
        for patterns in (
            ((0, lane_count, 1, lane_count + 1), (2, lane_count + 2, 3, lane_count + 3)),
            ((0, 1, lane_count, lane_count + 1), (2, 3, lane_count + 2, lane_count + 3)),
        )
    ]
    even_groups = [lane for lane in range(2 * lane_count) if not lane & 4]
    stages += [[even_groups, [lane + 4 for lane in even_groups]]] * (lane_count.bit_length() - 3)
    for stage, (low_mask, high_mask) in enumerate(stages):
        distance = 1 << stage
        for index in range(lane_count):
            if not index & distance:
                left, right = vectors[index], vectors[index + distance]
                vectors[index] = left.shuffle(low_mask, right)
                vectors[index + distance] = left.shuffle(high_mask, right)
    return [vectors[group + index] for group in groups for index in (0, 2, 1, 3)]


def concatenate(vectors: Sequence[Value]) -> Value:
    """Concatenate vectors of one type. Their count must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    left = concatenate(vectors[:middle])
    right = concatenate(vectors[middle:])
    return left.shuffle(range(2 * left.lane_count), right)


def zip_lanes(left: Value, right: Value) -> Value:
    """Return `left[0], right[0], left[1], right[1]` and so on."""
    lane_count = left.lane_count
    mask = [offset + lane for lane in range(lane_count) for offset in (0, lane_count)]
    return left.shuffle(mask, right)


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce the lanes in butterfly order, which leaves the result in every lane."""
    distance = vector.lane_count // 2
    while distance:
        partners = vector.shuffle([lane ^ distance for lane in range(vector.lane_count)])
        vector = combine(vector, partners)
        distance //= 2
    return vector


def _count_sources(permutation: Sequence[LaneSource]) -> int:
    return len({source for source, _ in permutation})


def _merge_group(
    group: set[int], vectors: list[Value], permutations: list[list[LaneSource]]
) -> set[int]:
    """Pack the used lanes of the vectors in `group` into new vectors, in their order of use.

    Appends those to `vectors`, redirects `permutations` to them, and returns their indices.
    """
    uses = [
        (permutation, lane)
        for permutation in permutations
        for lane, (source, _) in enumerate(permutation)
        if source in group
    ]
    lane_count = vectors[0].lane_count
    first_new_index = len(vectors)
    for start in range(0, len(uses), lane_count):
        chunk = uses[start : start + lane_count]
        lane_sources = [permutation[lane] for permutation, lane in chunk]
        vectors.append(_assemble_vector(vectors, lane_sources, lane_count))
        for packed_lane, (permutation, lane) in enumerate(chunk):
            permutation[lane] = len(vectors) - 1, packed_lane
    return set(range(first_new_index, len(vectors)))


def _assemble_vector(
    vectors: Sequence[Value], permutation: Sequence[LaneSource], lane_count: int
) -> Value:
    """Build one vector, with a shuffle for each source after the first."""
    first_source, *other_sources = dict.fromkeys(source for source, _ in permutation)
    result = vectors[first_source]
    mask = [lane if source == first_source else None for source, lane in permutation]
    mask += [None] * (lane_count - len(permutation))
    if not other_sources:
        return result.shuffle(mask)
    for next_source in other_sources:
        for result_lane, (source, lane) in enumerate(permutation):
            if source == next_source:
                mask[result_lane] = result.lane_count + lane
        result = result.shuffle(mask, vectors[next_source].resize(result.lane_count))
        mask = [None if entry is None else lane for lane, entry in enumerate(mask)]
    return result
