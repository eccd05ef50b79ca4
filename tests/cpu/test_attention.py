"""The attention and cache update kernels, against the ops' decompositions in NumPy."""

import numpy as np
import pytest

from tests import harness
from ulna.backends.protocol import DonatedArray
from ulna.ir.nodes import Constant
from ulna.ops.attention import Attention, KeyWindow
from ulna.ops.cache_update import CacheUpdate
from ulna.ops.elementwise import Mul, Neg
from ulna.ops.movement import Slice, Transpose

LOWEST = float(np.finfo(np.float32).min)
TOLERANCE = 2e-5
LENGTHS = [
    *[(1, 1), (1, 127), (2, 128), (4, 129), (5, 95), (8, 96), (9, 97), (15, 15), (16, 200)],
    *[(17, 17), (32, 32), (33, 193), (130, 140), (3, 0), (20, 0), (0, 4)],
]
"""Query counts and key counts under, at and over the sizes of vectors, tiles and blocks."""
FULL_WINDOW = KeyWindow()
for_each_target = pytest.mark.parametrize("target", harness.TARGETS.values(), ids=harness.TARGETS)
for_each_path = pytest.mark.parametrize("query_count", [2, 37], ids=["decode", "prefill"])


def draw_floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def draw_projections(query_count, key_count, head_size=12, value_size=9):
    """Return a query with four heads, and a key and a value with two."""
    return [
        draw_floats(2, 4, query_count, head_size),
        draw_floats(2, 2, key_count, head_size, seed=1),
        draw_floats(2, 2, key_count, value_size, seed=2),
    ]


def make_builder(op, window=FULL_WINDOW):
    def build_attention(query, key, value, *modifiers):
        query_count = query.shape[2]
        key_count = key.shape[2]
        key_range = window.build_range(query_count, key_count, key_count - query_count)
        return op(query, key, value, *key_range, *modifiers)

    return build_attention


def compare_attention(op, arrays, window=FULL_WINDOW, target=harness.HOST_TARGET, **options):
    build = make_builder(op, window)
    steps = harness.compare_with_reference(build, arrays, target, tolerance=TOLERANCE, **options)
    assert [step.kernel for step in steps].count("attention") == 1


@for_each_target
def test_lengths_around_tile_edges(target):
    build = make_builder(Attention(0.3), KeyWindow(before=120, after=0))

    def build_with_bias(query, key, value):
        query = Transpose((0, 2, 1, 3))(query)
        column, row = (Slice(3, 0, 1)(Slice(1, 0, 1)(x)) for x in (query, key))
        return build(query, key, value, Mul()(column, Transpose((0, 1, 3, 2))(row)))

    def draw_inputs(query_count, key_count):
        query, key, value = draw_projections(query_count, key_count, head_size=19, value_size=17)
        return [query.swapaxes(1, 2).copy(), key, value]

    source = harness.FunctionSource(build_with_bias, draw_inputs(5, 5), [[1], [2], [2]])
    engine = harness.make_engine(source, target)
    reference = harness.make_engine(source)
    for query_count, key_count in LENGTHS:
        arrays = draw_inputs(query_count, key_count)
        actual = harness.run_with_guard_pages(engine, arrays)
        harness.assert_same(actual, reference.run(*arrays), TOLERANCE)


@for_each_path
@pytest.mark.parametrize(("head_size", "value_size"), [(1, 1), (64, 64), (130, 137)])
def test_head_sizes(query_count, head_size, value_size):
    arrays = draw_projections(query_count, 40, head_size, value_size)
    compare_attention(Attention(head_size**-0.5), arrays)


def test_several_query_blocks():
    arrays = [draw_floats(1, 1, 300, 128, seed=seed) for seed in range(3)]
    compare_attention(Attention(0.1), arrays, KeyWindow(before=100, after=3))


@for_each_path
@pytest.mark.parametrize("is_per_query", [False, True])
def test_modifiers_apply_in_order(query_count, is_per_query):
    row_count = query_count if is_per_query else 1
    modifiers = [
        draw_floats(1, 4, row_count, 101),
        draw_floats(2, 1, row_count, 101) > 0,
        draw_floats(1, 1, row_count, 1),
    ]
    op = Attention(0.5, softcap=2, mask_value=-3)
    compare_attention(op, [*draw_projections(query_count, 101), *modifiers])


@for_each_path
@pytest.mark.parametrize("zero_rows", ["none", "masked", "undefined"])
def test_masked_and_undefined_rows(query_count, zero_rows):
    bias = np.zeros((1, 4, 1, 110), np.float32)
    bias[0, 0] = -np.inf
    bias[0, 1] = LOWEST
    bias[0, 2, 0, 3] = np.nan
    bias[0, 3, 0, :100] = -np.inf
    arrays = [*draw_projections(query_count, 110), bias]
    compare_attention(Attention(1, zero_rows=zero_rows), arrays)


@for_each_path
@pytest.mark.parametrize("mask_value", [-np.inf, LOWEST])
def test_masked_keys_have_no_effect(query_count, mask_value):
    query, key, value = draw_projections(query_count, 120)
    mask = draw_floats(1, 1, 1, 120) > 0
    build = make_builder(Attention(1, mask_value=mask_value))
    arrays = [query, key, value, mask]
    engine = harness.make_engine(harness.FunctionSource(build, arrays), harness.HOST_TARGET)
    expected = engine.run(*arrays)

    key[:, :, ~mask.ravel()] = np.nan
    value[:, :, ~mask.ravel()] = 3e38

    harness.assert_same(engine.run(*arrays), expected)


@for_each_path
def test_result_does_not_depend_on_threads(query_count):
    arrays = draw_projections(query_count, 50)
    source = harness.FunctionSource(make_builder(Attention(1), KeyWindow(after=0)), arrays)
    expected = harness.make_engine(source, harness.HOST_TARGET).run(*arrays)
    with harness.force_threading():
        actual = harness.make_engine(source, harness.HOST_TARGET, threads=3).run(*arrays)
    harness.assert_same(actual, expected)


@for_each_path
def test_key_range_is_clamped(query_count):
    key_start = Constant(np.array([-(2**40), 7]).reshape(2, 1, 1, 1))
    key_end = Constant(np.array([2**40, 3]).reshape(2, 1, 1, 1))

    def build(*projections):
        return Neg()(Attention(1, zero_rows="masked")(*projections, key_start, key_end))

    harness.compare_with_reference(build, draw_projections(query_count, 9), tolerance=TOLERANCE)


@for_each_target
def test_cache_update(target):
    arrays = [draw_floats(4, 2, 6, 19), draw_floats(4, 2, 2, 19), np.array([0, 3, 100, -1])]
    harness.compare_with_reference(CacheUpdate(9), arrays, target)


@pytest.mark.parametrize(
    ("build", "is_donated", "is_reused"),
    [
        (CacheUpdate(6), True, True),
        (CacheUpdate(6), False, False),
        (CacheUpdate(7), True, False),
        (lambda *operands: (CacheUpdate(6)(*operands), Neg()(operands[0])), True, False),
    ],
    ids=["donated", "not_donated", "growing", "other_reader"],
)
def test_cache_is_updated_in_place_only_if_donated(build, is_donated, is_reused):
    cache, *others = arrays = [draw_floats(2, 2, 6, 8), draw_floats(2, 2, 1, 8), np.array([1, 4])]
    source = harness.FunctionSource(build, arrays)
    expected = harness.make_engine(source).run(*arrays)
    argument = cache.copy().view(DonatedArray if is_donated else np.ndarray)

    actual = harness.make_engine(source, harness.HOST_TARGET).run(argument, *others)

    harness.assert_same(actual, expected)
    assert np.shares_memory(actual[0], argument) == is_reused
    assert np.array_equal(argument, cache) != is_reused
