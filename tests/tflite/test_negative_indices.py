"""A negative index is an error in LiteRT. It does not count from the end, as it does in ONNX."""

import numpy as np
import pytest

import ulna
from tests import data
from tests.tflite import make, oracle
from tests.tflite.make import make_op
from tests.tflite.tensors import FLOAT, INT8
from ulna.backends.gpu import adapters

TABLE = FLOAT.make_input(4, 3)
QUANTIZED_TABLE = INT8.make_weights(4, 3)

# Each case has a function from its index tensor to its output, and indices with a single 0.
CASES = {
    "gather": (lambda indices: make_op("GATHER", TABLE, indices), [2, 0]),
    "gather scalar": (lambda indices: make_op("GATHER", TABLE, indices, axis=1), 0),
    "gather matrix": (lambda indices: make_op("GATHER", TABLE, indices), [[1, 0], [2, 3]]),
    "gather batched": (
        lambda indices: make_op("GATHER", TABLE, indices, axis=1, batchDims=1),
        [[1], [2], [0], [1]],
    ),
    "gather_nd": (lambda indices: make_op("GATHER_ND", TABLE, indices), [[0, 1], [3, 2]]),
    "embedding": (
        lambda indices: make_op("EMBEDDING_LOOKUP", indices, TABLE, out=np.float32),
        [0, 3],
    ),
    "embedding quantized": (
        lambda indices: make_op("EMBEDDING_LOOKUP", indices, QUANTIZED_TABLE, out=np.float32),
        [0, 3],
    ),
    "scatter_nd": (
        lambda indices: make_op("SCATTER_ND", indices, TABLE, [6, 3], out=np.float32),
        [[0], [1], [4], [2]],
    ),
    "slice": (lambda indices: make_op("SLICE", TABLE, indices, [2, 2]), [0, 1]),
    "slice of a full axis": (lambda indices: make_op("SLICE", TABLE, indices, [2, 3]), [1, 0]),
    "slice of a full vector": (
        lambda indices: make_op("SLICE", FLOAT.make_input(3), indices, [3]),
        [0],
    ),
    "slice to the end": (lambda indices: make_op("SLICE", TABLE, indices, [-1, 2]), [0, 1]),
}


@pytest.fixture(params=["reference", "cpu", "gpu"])
def backend(request):
    if request.param == "gpu":
        try:
            adapters()
        except ulna.BackendError as error:
            data.require(None, str(error))
    return request.param


def build_model(make_output, make_tensor, indices):
    subgraph = make.Subgraph([make_output(make_tensor(indices))])
    return make.make_file(subgraph), [tensor.value for tensor in subgraph.inputs]


@pytest.mark.parametrize("make_tensor", [make.Constant, make.Input])
@pytest.mark.parametrize("name", CASES)
def test_negative_index_is_an_error(name, make_tensor, backend):
    make_output, indices = CASES[name]
    content, inputs = build_model(make_output, make_tensor, indices)
    (expected,) = oracle.run_interpreter(oracle.make_interpreter(content), inputs)
    oracle.assert_arrays_match(ulna.load(content, backend=backend)(*inputs), expected)

    negative_indices = np.where(np.equal(indices, 0), -1, indices).astype(np.int32)
    content, inputs = build_model(make_output, make_tensor, negative_indices)
    with pytest.raises((RuntimeError, ValueError)):
        oracle.run_interpreter(oracle.make_interpreter(content), inputs)
    with pytest.raises(ulna.UlnaError, match=r"-1.* is outside"):
        ulna.load(content, backend=backend)(*inputs)
