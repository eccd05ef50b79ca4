"""Blockwise-quantized weights, against LiteRT and NumPy."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests.data import assert_close
from tests.tflite import make, oracle

ROW_COUNT = 6
COLUMN_COUNT = 64
BLOCK_SIZE = 32
GENERATOR = np.random.default_rng(0)
CODES = GENERATOR.integers(-8, 8, (ROW_COUNT, COLUMN_COUNT), np.int8)
SCALES = (GENERATOR.integers(1, 64, (ROW_COUNT, COLUMN_COUNT // BLOCK_SIZE)) / 64).astype("f2")
WEIGHTS = CODES * SCALES.astype(np.float32).repeat(BLOCK_SIZE, axis=1)


def make_blockwise_file(op, x, block_size=BLOCK_SIZE):
    """Return a file with one `op` on `x` and on `CODES`, which are stored in 4 bits."""
    nibbles = CODES.view(np.uint8) & 0xF
    data = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    weights = make.Constant(data, shape=CODES.shape, fields={"type": schema.TensorType.INT4})
    bias = [None] if op == "FULLY_CONNECTED" else []
    model = make.make_model(make.make_op(op, make.Input(x), weights, *bias, out=np.float32))
    tensors = model.subgraphs[0].tensors
    (weight_tensor,) = [tensor for tensor in tensors if tensor.type == schema.TensorType.INT4]
    weight_tensor.quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(len(tensors), -1, block_size),
    )
    scale_type = schema.TensorType.FLOAT16
    tensors.append(schema.TensorT(shape=SCALES.shape, type=scale_type, buffer=len(model.buffers)))
    model.buffers.append(schema.BufferT(data=SCALES.ravel().view(np.uint8)))
    return make.serialize_model(model)


def test_fully_connected_stays_packed():
    x = np.random.default_rng(1).standard_normal((3, COLUMN_COUNT), np.float32)
    content = make_blockwise_file("FULLY_CONNECTED", x)
    model = ulna.load(content, threads=1)
    assert [step.kernel for step in model.steps] == ["block matmul"]
    assert_close(model(x), x @ WEIGHTS.T)
    # LiteRT rounds the activations to int8.
    (expected,) = oracle.run_interpreter(oracle.make_interpreter(content), [x])
    np.testing.assert_allclose(model(x), expected, atol=0.02 * np.abs(expected).max())


def test_embedding_lookup_matches_litert():
    indices = np.array([5, 0, 2], np.int32)
    content = make_blockwise_file("EMBEDDING_LOOKUP", indices)
    (expected,) = oracle.run_interpreter(oracle.make_interpreter(content), [indices])
    np.testing.assert_array_equal(ulna.load(content, threads=1)(indices), expected, strict=True)


@pytest.mark.parametrize(
    ("block_size", "message"), [(0, "do not divide"), (24, "do not divide"), (16, r"\[6, 4\]")]
)
def test_inconsistent_block_size_is_rejected(block_size, message):
    content = make_blockwise_file("EMBEDDING_LOOKUP", np.array([0], np.int32), block_size)
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(content)
