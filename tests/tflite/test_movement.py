"""Data movement, gather and scatter operators, compared with LiteRT."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulna
from tests.tflite import make
from tests.tflite.make import Input, make_op
from tests.tflite.oracle import assert_matches_litert
from tests.tflite.tensors import FLOAT, INT8, UINT8, draw_integers, draw_uniform, parametrize_dtypes


def make_outputs_like(x, count):
    return [make.Tensor(x.dtype, x.scale, x.zero_point) for _ in range(count)]


@parametrize_dtypes()
def test_reshape_transpose_broadcast_and_reverse(factory):
    x = factory.make_input(2, 1, 3, 1, 4)
    assert_matches_litert(
        make_op("RESHAPE", x, [4, -1]),
        make_op("RESHAPE", x, newShape=[3, 8]),
        make_op("SQUEEZE", x),
        make_op("SQUEEZE", x, squeezeDims=[-2]),
        make_op("EXPAND_DIMS", x, -1),
        make_op("TRANSPOSE", x, [4, 0, -2, 2, 1]),
        make_op("BROADCAST_TO", x, [2, 2, 3, 3, 1, 4]),
        make_op("REVERSE_V2", x, [2]),
        tolerance=0,
    )


def test_reshape_to_a_scalar():
    x = FLOAT.make_input(1, 1)
    assert_matches_litert(
        make_op("RESHAPE", x, np.zeros(0, np.int32)), make_op("RESHAPE", x, newShape=[0])
    )


@parametrize_dtypes(FLOAT, INT8)
def test_concatenate_split_slice_and_tile(factory):
    x = factory.make_input(2, 6, 3)
    y = factory.make_input(2, 6, 3, seed=1)
    assert_matches_litert(
        make_op("CONCATENATION", x, y, x, axis=-2),
        make_op("PACK", x, y, valuesCount=2, axis=-1),
        *make_op("UNPACK", x, out=make_outputs_like(x, 3), num=3, axis=-1),
        *make_op("SPLIT", 1, x, out=make_outputs_like(x, 3), numSplits=3),
        *make_op("SPLIT_V", x, [1, -1, 2], -2, out=make_outputs_like(x, 3), numSplits=3),
        make_op("SLICE", x, [1, 2, 0], [1, -1, 2]),
        make_op("TILE", x, [2, 1, 3]),
        tolerance=0,
    )


def test_concatenation_requantizes_uint8():
    operands = UINT8.make_input(2, 9), UINT8.make_input(3, 9, high=7)
    assert_matches_litert(make_op("CONCATENATION", *operands, out=UINT8.make_output(-3, 5)))


def test_movement_ops_ignore_scales():
    x = INT8.make_input(2, 3)
    operands = {"RESHAPE": [6], "TRANSPOSE": [1, 0], "GATHER": [1, 1], "TILE": [1, 2]}
    outputs = [
        make_op(name, x, operand, out=make.Tensor(np.int8, scale=7, zero_point=3))
        for name, operand in operands.items()
    ]
    assert_matches_litert(*outputs, tolerance=0)


@parametrize_dtypes()
def test_padding(factory):
    x = factory.make_input(1, 3, 4, 2, low=-1, high=3)
    pads = [[0, 1], [2, 1], [0, 3], [1, 0]]
    mirror_pads = [[0, 0], [2, 1], [0, 3], [1, 0]]
    assert_matches_litert(
        make_op("PAD", x, pads),
        make_op("PADV2", x, np.int64(pads), factory.make_input(low=-1, high=3)),
        *(make_op("MIRROR_PAD", x, mirror_pads, mode=mode) for mode in (0, 1)),
        tolerance=0,
    )


slice_bounds = st.none() | st.integers(-6, 6)
index_entries = st.builds(
    slice, slice_bounds, slice_bounds, st.sampled_from([1, 2, -1, -3])
) | st.integers(-3, 2)


def make_strided_slice(x, index):
    """Return the `STRIDED_SLICE` for the NumPy expression `x[*index]`."""
    rows = []
    masks = Counter()
    for entry_index, entry in enumerate(index):
        bit = 1 << entry_index
        if isinstance(entry, slice):
            rows.append((entry.start or 0, entry.stop or 0, entry.step))
            masks["beginMask"] |= bit if entry.start is None else 0
            masks["endMask"] |= bit if entry.stop is None else 0
        elif isinstance(entry, int):
            rows.append((entry, 0, 1))
            masks["shrinkAxisMask"] |= bit
        else:
            rows.append((0, 0, 1))
            masks["newAxisMask" if entry is None else "ellipsisMask"] |= bit
    begins, ends, steps = zip(*rows, strict=True)
    return make_op("STRIDED_SLICE", x, begins, ends, steps, **masks)


@settings(max_examples=80)
@given(st.lists(index_entries, min_size=1, max_size=3), st.integers(0, 5), st.integers(0, 5))
def test_strided_slice_matches_numpy_indexing(index, ellipsis_offset, new_axis_offset):
    for offset, entry in (ellipsis_offset, ...), (new_axis_offset, None):
        if offset <= len(index):
            index = [*index[:offset], entry, *index[offset:]]
    x = FLOAT.make_input(3, 4, 5)
    y = make_strided_slice(x, index)
    expected = x.value[*index]

    np.testing.assert_array_equal(ulna.load(make.make_file(y))(x.value), expected, strict=True)
    # LiteRT misinterprets an ellipsis that is combined with a new axis.
    if expected.size and not (... in index and None in index):
        assert_matches_litert(y)


def test_strided_slice_with_ends_relative_to_begins():
    y = make_op("STRIDED_SLICE", INT8.make_input(5, 6), [1, 2], [3, 2], [1, 1], offset=True)
    assert_matches_litert(y, tolerance=0)


@parametrize_dtypes(FLOAT, INT8)
@pytest.mark.parametrize(("axis", "batch_dims"), [(0, 0), (-1, 0), (1, 1), (2, 1), (3, -1)])
def test_gather(factory, axis, batch_dims):
    x = factory.make_input(3, 4, 5, 3)
    indices = Input(draw_integers(3, 4, 2, low=0, high=3, dtype=np.int64))
    y = make_op("GATHER", x, indices, axis=axis, batchDims=batch_dims)
    assert_matches_litert(y, tolerance=0)


@parametrize_dtypes(FLOAT, INT8)
def test_gather_nd_embedding_lookup_and_top_k(factory):
    x = factory.make_input(4, 5, 3)
    coordinates = [Input(draw_integers(2, 3, rank, low=0, high=3)) for rank in (1, 2, 3)]
    row_indices = Input(draw_integers(6, low=0, high=4))
    table = factory.make_constant(4, 6)
    matrix = make_op("RESHAPE", x, [4, 15])
    assert_matches_litert(
        *(make_op("GATHER_ND", x, indices) for indices in coordinates),
        make_op("EMBEDDING_LOOKUP", row_indices, table, out=factory.make_output(-2, 2)),
        *make_op("TOPK_V2", matrix, 4, out=[factory.make_output(-2, 2), np.int32]),
        tolerance=0,
    )


@pytest.mark.parametrize("axis", [0, None])
def test_embedding_lookup_dequantizes_the_selected_rows(axis):
    rows = Input(draw_integers(7, low=0, high=5))
    assert_matches_litert(
        make_op("EMBEDDING_LOOKUP", rows, INT8.make_weights(5, 6, axis=axis), out=np.float32)
    )


def test_reverse_sequence():
    x = FLOAT.make_input(5, 2, 3)
    lengths = Input(np.int32([2, 0, 5]))
    assert_matches_litert(make_op("REVERSE_SEQUENCE", x, lengths, seqDim=0, batchDim=2))


def test_scatter_nd_accumulates_duplicate_indices():
    indices = Input([[1, 0], [2, 3], [1, 0]])
    updates = FLOAT.make_input(3, 2)
    assert_matches_litert(make_op("SCATTER_ND", indices, updates, [3, 4, 2], out=np.float32))


def test_sparse_to_dense():
    default = np.float32(-1)
    values = FLOAT.make_input(2)
    assert_matches_litert(
        make_op("SPARSE_TO_DENSE", Input([1, 4]), [6], np.float32(3), default, out=np.float32),
        make_op("SPARSE_TO_DENSE", [[0, 1], [2, 0]], [3, 2], values, default, out=np.float32),
    )


@pytest.mark.parametrize("axis", [-1, 1])
def test_one_hot(axis):
    indices = Input([[0, 2], [-1, 7]])
    y = make_op("ONE_HOT", indices, 3, np.float32(5), np.float32(-1), axis=axis, out=np.float32)
    assert_matches_litert(y)


def test_segment_reductions():
    x = FLOAT.make_input(5, 3)
    segment_ids = Input([2, 0, -1, 2, 3])
    reductions = "SUM", "PROD", "MAX", "MIN"
    assert_matches_litert(
        make_op("SEGMENT_SUM", x, Input([0, 0, 1, 2, 2])),
        *(make_op(f"UNSORTED_SEGMENT_{reduction}", x, segment_ids, 4) for reduction in reductions),
    )


@pytest.mark.parametrize("shape", [(2, 4, 1), (1, 2, 3), (5, 4, 3)])
def test_dynamic_update_slice(shape):
    x = FLOAT.make_input(5, 4, 3)
    update = FLOAT.make_input(*shape, seed=1)
    start_indices = Input(np.int32([0, 0, 0]))
    calls = [
        [x.value, update.value, np.int32(start)] for start in ([1, 1, 2], [9, 9, 9], [-1, 2, 0])
    ]
    assert_matches_litert(make_op("DYNAMIC_UPDATE_SLICE", x, update, start_indices), calls=calls)


def test_matrix_diag_and_set_diag():
    diagonal = FLOAT.make_input(2, 3)
    matrices = (FLOAT.make_input(2, *shape) for shape in [(3, 5), (4, 3)])
    assert_matches_litert(
        make_op("MATRIX_DIAG", diagonal),
        *(make_op("MATRIX_SET_DIAG", x, diagonal) for x in matrices),
    )


def test_where_and_unique():
    assert_matches_litert(
        make_op("WHERE", Input(draw_uniform(3, 4) > 0), out=np.int64),
        *make_op("UNIQUE", Input(draw_integers(12, low=0, high=5)), out=[np.int32, np.int32]),
    )


def test_shape_queries_and_generators():
    x = FLOAT.make_input(2, 1, 3)
    shape = make_op("SHAPE", x, out=np.int32, outType=2)
    assert_matches_litert(
        shape,
        make_op("RANK", x, out=np.int32),
        make_op("ZEROS_LIKE", x),
        make_op("FILL", shape, FLOAT.make_input(), out=np.float32),
        make_op("BROADCAST_ARGS", shape, Input(np.int32([4, 1]))),
        make_op("RANGE", 7, -3, -3),
        make_op("RANGE", *np.float32([0.5, 2.1, 0.25])),
    )
