"""The attention and rotary embedding ops, against ONNX Runtime."""

import numpy as np
import pytest

import ulna
from tests.onnx import oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_model,
    make_node,
    make_random_array,
    make_single_node_model,
)

HEAD_SIZE = 16
ANGLES = make_random_array(40, HEAD_SIZE // 2)
TABLES = {"cos": make_constant(np.cos(ANGLES)), "sin": make_constant(np.sin(ANGLES))}


def make_decoder_layer(query_count, past_length, lengths, is_packed=True, extra=None, **options):
    """Return `GroupQueryAttention` with its lengths from a mask, as onnxruntime-genai writes it."""
    batch = len(lengths)
    total_length = max(lengths)
    head_counts = {"query": 8} if is_packed else {"query": 4, "key": 2, "value": 2}
    operands = {
        name: make_dynamic(
            make_random_array(batch, query_count, count * HEAD_SIZE, seed=seed),
            *("batch", "length", count * HEAD_SIZE),
        )
        for seed, (name, count) in enumerate(head_counts.items())
    }
    for seed, name in enumerate(["past_key", "past_value"]):
        past = make_random_array(batch, 2, past_length, HEAD_SIZE, seed=seed)
        operands[name] = make_dynamic(past, "batch", 2, "past", "size")
    mask = (np.arange(total_length) < np.array(lengths)[:, None]).astype(np.int64)
    operands |= {"mask": make_dynamic(mask, "batch", "total"), **TABLES, **(extra or {})}
    operands |= {"one": make_constant(1), "axes": make_constant([1])}
    projections = "query _ _" if is_packed else "query key value"
    optional_inputs = " ".join(name if name in operands else "_" for name in ("positions", "bias"))
    nodes = [
        make_node("ReduceSum", "mask axes", "lengths", keepdims=0),
        make_node("Sub", "lengths one", "last64"),
        make_node("Cast", "last64", "last", to=6),
        make_node("Shape", "mask", "shape"),
        make_node("Gather", "shape one", "total64"),
        make_node("Cast", "total64", "total", to=6),
        make_node(
            "com.microsoft::GroupQueryAttention",
            f"{projections} past_key past_value last total cos sin {optional_inputs}",
            "y present_key present_value",
            **{"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1} | options,
        ),
    ]
    return make_model(nodes, operands, ["y", "present_key", "present_value"])


def compare_caches(cases, count_valid_rows=lambda length: length):
    """Compare the output and the valid rows of the caches, for `cases` of one model."""
    session = oracle.create_session(cases[0].content)
    for backend in oracle.BACKENDS:
        model = ulna.load(cases[0].content, backend=backend, threads=1)
        for case in cases:
            expected_output, *expected_caches = session.run(None, case.feed)
            output, *caches = model.run(case.feed).values()
            oracle.assert_agrees(output, expected_output)
            for cache, expected in zip(caches, expected_caches, strict=True):
                assert cache.shape == expected.shape
                for item, length in enumerate(case.feed["mask"].sum(1)):
                    rows = slice(count_valid_rows(length))
                    oracle.assert_agrees(cache[item, :, rows], expected[item, :, rows])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_packed": False, "do_rotary": 0, "scale": 0.1},
        {"local_window_size": 5, "softcap": 1.5, "rotary_interleaved": 1},
        {"causal": 0},
    ],
    ids=str,
)
def test_group_query_attention(options):
    shapes = (20, 0), (1, 7), (3, 30)
    compare_caches([make_decoder_layer(new, past, [past + new], **options) for new, past in shapes])


@pytest.mark.parametrize(("query_count", "past_length"), [(6, 0), (2, 4)])
def test_group_query_attention_with_positions_and_bias(query_count, past_length):
    positions = 2 * np.arange(query_count)[None] + 3
    extra = {"positions": positions, "bias": make_random_array(1, 4, query_count, 6)}
    case = make_decoder_layer(query_count, past_length, [6], extra=extra)
    oracle.assert_matches_onnxruntime(case)


def test_group_query_attention_with_spare_capacity():
    compare_caches([make_decoder_layer(1, 20, [4, 9])])


def test_group_query_attention_with_sliding_cache():
    options = {"local_window_size": 5, "sliding_window_cache": 1}
    shapes = (3, 3), (1, 9), (1, 12), (12, 12), (4, 21)
    cases = [make_decoder_layer(new, 8, [length], **options) for new, length in shapes]
    compare_caches(cases, lambda length: length if length <= 8 else 5 + (length - 5) % 4)


def test_group_query_attention_with_total_length_as_input():
    pasts = [make_random_array(1, 2, 5, HEAD_SIZE, seed=seed) for seed in range(2)]
    lengths = np.array([5], np.int32), np.array([6], np.int32)
    operands = make_random_array(1, 1, 8 * HEAD_SIZE), None, None, *pasts, *lengths
    op = "com.microsoft::GroupQueryAttention"
    case = make_single_node_model(op, *operands, outputs=3, num_heads=4, kv_num_heads=2)
    oracle.assert_matches_onnxruntime(case)


@pytest.mark.parametrize("backend", oracle.BACKENDS)
def test_length_past_the_capacity_is_an_error(backend):
    case = make_decoder_layer(1, 3, [4])
    case.feed["mask"] *= 2
    with pytest.raises(ulna.InputError, match="index 7 is outside an axis of size 4"):
        oracle.run_ulna(case, backend)


@pytest.mark.parametrize(
    ("shape", "positions", "size", "interleaved"),
    [
        ((2, 5, 3 * HEAD_SIZE), [4], HEAD_SIZE, 0),
        ((2, 5, 3 * HEAD_SIZE), np.arange(10).reshape(2, 5), 6, 1),
        ((2, 3, 5, HEAD_SIZE), [4], HEAD_SIZE, 1),
        ((2, 3, 5, HEAD_SIZE), np.arange(10).reshape(2, 5), 6, 0),
    ],
)
def test_rotary_embedding(shape, positions, size, interleaved):
    tables = [make_constant(table.value[:, : size // 2]) for table in TABLES.values()]
    operands = make_random_array(*shape), np.array(positions), *tables
    options = {"num_heads": 3, "rotary_embedding_dim": size, "interleaved": interleaved}
    case = make_single_node_model("com.microsoft::RotaryEmbedding", *operands, **options)
    oracle.assert_matches_onnxruntime(case)


def test_attention_with_start_and_end_indices():
    parameters = make_constant(make_random_array(8, 24)), make_constant(make_random_array(24))
    operands = make_random_array(2, 5, 8), *parameters, np.array([5, 4, 2, 1], np.int32)
    case = make_single_node_model("com.microsoft::Attention", *operands, num_heads=2)
    oracle.assert_matches_onnxruntime(case)


@pytest.mark.parametrize("packed_count", [2, 3])
def test_packed_multi_head_attention(packed_count):
    """ONNX Runtime has no CPU kernel for packed inputs, so it runs the separate ones."""
    op = "com.microsoft::MultiHeadAttention"
    projections = [make_random_array(2, 5, 8, seed=seed) for seed in range(3)]
    packed = np.stack([x.reshape(2, 5, 2, 4) for x in projections[-packed_count:]], axis=3)
    case = make_single_node_model(op, *projections[:-packed_count], packed, num_heads=2)
    expected = oracle.run_onnxruntime(make_single_node_model(op, *projections, num_heads=2))
    oracle.assert_agrees(oracle.run_ulna(case, "cpu"), expected)
