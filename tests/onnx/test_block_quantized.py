"""Block-quantized weights, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import ulna
from tests.data import assert_close
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_model,
    make_node,
    make_random_array,
    make_single_node_model,
)
from tests.onnx.oracle import BACKENDS, assert_matches_onnxruntime, run_ulna

N_SIZE = 20


def make_random_constant(*shape, dtype=np.float32):
    return make_constant(make_random_array(*shape, dtype=dtype))


def make_matmul_nbits(
    x, bits=4, block_size=32, zero_point_dtype=None, group_indices=None, **attributes
):
    k_size = getattr(x, "value", x).shape[-1]
    block_count = -(-k_size // block_size)
    zero_points = None
    if zero_point_dtype == np.uint8:
        zero_points = make_random_constant(N_SIZE, -(-block_count * bits // 8), dtype=np.uint8)
    elif zero_point_dtype:
        zero_points = make_constant(make_random_array(N_SIZE, block_count, seed=1) + 8)
    return make_single_node_model(
        "com.microsoft::MatMulNBits",
        x,
        make_random_constant(N_SIZE, block_count, block_size * bits // 8, dtype=np.uint8),
        make_random_constant(N_SIZE, block_count),
        zero_points,
        group_indices,
        make_random_constant(N_SIZE),
        K=k_size,
        N=N_SIZE,
        bits=bits,
        block_size=block_size,
        **attributes,
    )


def list_kernels(case):
    return [step.kernel for step in ulna.load(case.content, threads=1).steps]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 96), {}),
        ((96,), {"zero_point_dtype": np.uint8}),
        ((2, 1, 3, 40), {"block_size": 16, "zero_point_dtype": np.float32}),
        ((5, 200), {"bits": 8, "block_size": 128, "zero_point_dtype": np.uint8}),
        ((5, 96), {"bits": 2, "zero_point_dtype": np.uint8}),
        ((5, 96), {"accuracy_level": 4}),
        ((5, 64), {"group_indices": make_constant(np.arange(64) // 32, np.int32)}),
    ],
)
def test_matmul_nbits_stays_packed(shape, options):
    case = make_matmul_nbits(make_random_array(*shape), **options)
    assert_matches_onnxruntime(case)
    assert "block matmul" in list_kernels(case)


def test_matmul_nbits_with_reordered_groups():
    group_indices = make_constant(np.arange(96) % 3, np.int32)
    x = make_dynamic(make_random_array(5, 96), "rows", 96)
    # With `g_idx`, ONNX Runtime ignores zero points that are packed.
    case = make_matmul_nbits(x, zero_point_dtype=np.float32, group_indices=group_indices)
    assert_matches_onnxruntime(case)


@pytest.mark.parametrize("backend", BACKENDS)
def test_int8_activations_keep_rows_independent(backend):
    x = make_random_array(4, 64)
    (expected,) = run_ulna(make_matmul_nbits(x, accuracy_level=4), backend)
    x[0, 5] = np.nan
    x[1] = 0
    (actual,) = run_ulna(make_matmul_nbits(x, accuracy_level=4), backend)
    assert np.isnan(actual[0]).all()
    np.testing.assert_array_equal(actual[1], make_random_array(N_SIZE))
    np.testing.assert_array_equal(actual[2:], expected[2:])


def test_matmul_nbits_rejects_weights_of_another_size():
    case = make_single_node_model(
        "com.microsoft::MatMulNBits",
        make_random_array(2, 64),
        make_random_constant(4, 1, 16, dtype=np.uint8),
        make_random_constant(4, 2),
        K=64,
        N=4,
        block_size=32,
    )
    with pytest.raises(ulna.ModelError, match=r"cannot be reshaped to \[4, 2, 16\]"):
        ulna.load(case.content)


def make_sub_byte_constant(*shape, dtype):
    bounds = ml_dtypes.iinfo(dtype)
    values = np.random.default_rng(0).integers(bounds.min, bounds.max, shape, endpoint=True)
    return make_constant(values.astype(dtype))


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "row_size"),
    [(np.uint8, 4, 20), (np.uint8, 8, 48), (ml_dtypes.int4, 4, 40), (ml_dtypes.uint4, 4, 48)],
)
def test_gather_block_quantized(dtype, bits, row_size, has_zero_points):
    zero_point_count = 2 if (dtype, bits) == (np.uint8, 4) else 3
    case = make_single_node_model(
        "com.microsoft::GatherBlockQuantized",
        make_sub_byte_constant(7, row_size, dtype=dtype),
        np.array([[6, 0, -2], [3, 7, -8]]),
        make_random_constant(7, 3),
        make_sub_byte_constant(7, zero_point_count, dtype=dtype) if has_zero_points else None,
        bits=bits,
        block_size=16,
    )
    assert_matches_onnxruntime(case)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize(("op", "axis"), [("MatMul", 0), ("Gemm", 1)])
def test_blocked_dequantize_linear_stays_packed(op, axis, dtype):
    order = slice(None, None, -1 if axis else 1)
    operands = {
        "x": make_random_array(3, 40),
        "codes": make_sub_byte_constant(*(40, N_SIZE)[order], dtype=dtype),
        "scales": make_random_constant(*(3, N_SIZE)[order]),
        "zero_points": make_sub_byte_constant(*(3, N_SIZE)[order], dtype=dtype),
    }
    nodes = [
        make_node("DequantizeLinear", "codes scales zero_points", "w", axis=axis, block_size=16),
        make_node(op, "x w", "y", **({"transB": 1} if axis else {})),
    ]
    case = make_model(nodes, operands, ["y"])
    codes, scales, zero_points = (x.value.astype(np.float32).T for x in [*operands.values()][1:])
    if axis:
        codes, scales, zero_points = codes.T, scales.T, zero_points.T
    block_indices = np.arange(40) // 16
    weights = (codes - zero_points[:, block_indices]) * scales[:, block_indices]
    for backend in BACKENDS:
        assert_close(run_ulna(case, backend)[0], operands["x"] @ weights.T)
    assert "block matmul" in list_kernels(case)
