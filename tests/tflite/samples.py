"""Graph fragments and small models that several test modules share."""

import itertools

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.tflite import make
from tests.tflite.make import Input, Subgraph, Tensor, Variable, make_op
from tests.tflite.tensors import FLOAT, INT8, draw_uniform

UNIT_STRIDES = {"strideH": 1, "strideW": 1}
TANH = {"fusedActivationFunction": schema.ActivationFunctionType.TANH}
BATCH_SIZE = 2
STEP_COUNT = 5
FEATURE_COUNT = 3
UNIT_COUNT = 4
_PROJECTION_SIZE = 6


def make_scalar_input():
    return Input(np.array(0, np.int32))


def make_branch(op_name, *constants):
    """Return a subgraph that applies one operator to a `[2, 3]` input."""
    return Subgraph([make_op(op_name, FLOAT.make_input(2, 3), *constants)])


def make_loop(trip_count, state, weights, make_step):
    """Return `state` after `trip_count` steps of `state = make_step(state, weights, index)`."""

    def make_inputs():
        state_input = Input(state.value, dynamic_axes=[0])
        return [make_scalar_input(), make_scalar_input(), state_input, Input(weights)]

    condition_inputs = make_inputs()
    condition = Subgraph([make_op("LESS", *condition_inputs[:2], out=bool)], condition_inputs)
    body_inputs = make_inputs()
    index, limit, x, body_weights = body_inputs
    body_outputs = [
        make_op("ADD", index, 1),
        limit,
        make_step(x, body_weights, index),
        body_weights,
    ]
    dtypes = [np.int32, np.int32, np.float32, np.float32]
    options = {
        "condSubgraphIndex": condition,
        "bodySubgraphIndex": Subgraph(body_outputs, body_inputs),
    }
    _, _, result, _ = make_op("WHILE", 0, trip_count, state, weights, out=dtypes, **options)
    return result


def make_dense_step(x, weights, index):
    return make_op("TANH", make_op("FULLY_CONNECTED", x, weights, None))


def make_variable_read(name):
    return make_op("READ_VARIABLE", _make_handle(name), out=Tensor(np.float32, shape=(2, 3)))


def make_assignment(name, value):
    return make_op("ASSIGN_VARIABLE", _make_handle(name), value, out=[])


def make_initializer():
    """Return a `CALL_ONCE` that assigns `[2, 3]` values to `accumulator` and `gain`."""
    assignments = [
        make_assignment("accumulator", draw_uniform(2, 3, seed=1)),
        make_assignment("gain", draw_uniform(2, 3, seed=2)),
    ]
    return make_op("CALL_ONCE", out=[], initSubgraphIndex=Subgraph([], effects=assignments))


def make_sequence_input(*, time_major, factory=FLOAT):
    leading_shape = (STEP_COUNT, BATCH_SIZE) if time_major else (BATCH_SIZE, STEP_COUNT)
    return factory.make_input(*leading_shape, FEATURE_COUNT)


def make_lstm_operands(features=(), seed=0):
    """Return the 17 weights, the 2 states and the 4 layer normalization coefficients.

    `features` may contain "coupled", "peepholes", "projection" and "layer_norm".
    """
    seeds = itertools.count(seed)
    has_projection = "projection" in features
    output_size = _PROJECTION_SIZE if has_projection else UNIT_COUNT

    def draw_operand(*shape, is_present=True):
        return draw_uniform(*shape, low=-1, high=1, seed=next(seeds)) if is_present else None

    def draw_gates(*shape, gate_count=4, is_present=True):
        input_gate = draw_operand(*shape, is_present=is_present and "coupled" not in features)
        other_gates = [draw_operand(*shape, is_present=is_present) for _ in range(gate_count - 1)]
        return [input_gate, *other_gates]

    weights = [
        *draw_gates(UNIT_COUNT, FEATURE_COUNT),
        *draw_gates(UNIT_COUNT, output_size),
        *draw_gates(UNIT_COUNT, gate_count=3, is_present="peepholes" in features),
        *draw_gates(UNIT_COUNT),
        draw_operand(output_size, UNIT_COUNT, is_present=has_projection),
        draw_operand(output_size, is_present=has_projection),
    ]
    states = [Variable((BATCH_SIZE, output_size)), Variable((BATCH_SIZE, UNIT_COUNT))]
    return weights, states, draw_gates(UNIT_COUNT, is_present="layer_norm" in features)


def make_sparse_constant(dense, block_shape):
    """Return the matrix `dense` in block compressed sparse row format."""
    row_count, column_count = dense.shape
    height, width = block_shape
    blocks = dense.reshape(row_count // height, height, column_count // width, width).swapaxes(1, 2)
    is_nonzero = blocks.any((2, 3))
    column_level = schema.DimensionMetadataT(
        schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Int32Vector,
        arraySegments=schema.Int32VectorT([0, *is_nonzero.sum(1).cumsum()]),
        arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
        arrayIndices=schema.Uint8VectorT(list(is_nonzero.nonzero()[1])),
    )
    block_map = [axis for axis, size in enumerate(block_shape) if size > 1]
    block_levels = [schema.DimensionMetadataT(denseSize=block_shape[axis]) for axis in block_map]
    levels = [schema.DimensionMetadataT(denseSize=len(blocks)), column_level, *block_levels]
    sparsity = schema.SparsityParametersT(list(range(len(levels))), block_map, levels)
    return make.Constant(blocks[is_nonzero], shape=dense.shape, fields={"sparsity": sparsity})


def make_conv_relu_model():
    """Return a `ModelT` whose tensors are the image, the weights, the bias and two results."""
    operands = FLOAT.make_input(1, 4, 4, 2), draw_uniform(3, 2, 2, 2), draw_uniform(3)
    return make.make_model(make_op("RELU", make_op("CONV_2D", *operands, **UNIT_STRIDES)))


def make_mixed_operator_file():
    """Return a file with quantized and float operators, a dynamic batch and a subgraph."""
    x = INT8.make_input(1, 6, 6, 2, dynamic_axes=[0])
    weights = INT8.make_weights(4, 3, 3, 2)
    bias = INT8.make_bias(4, x, weights)
    y = make_op("CONV_2D", x, weights, bias, out=INT8.make_output(-5, 5), **UNIT_STRIDES)
    y = make_op("PAD", y, [[0, 0], [1, 1], [0, 2], [0, 0]])
    y = make_op("AVERAGE_POOL_2D", y, filterHeight=2, filterWidth=2, **UNIT_STRIDES)
    y = make_op("DEQUANTIZE", make_op("RESIZE_BILINEAR", y, [5, 9]), out=np.float32)
    y = make_op("GATHER", make_op("STRIDED_SLICE", y, [0, 4], [1, 0], [1, -2]), [3, 0], axis=2)
    mean = make_op("MEAN", FLOAT.make_input(1, 2, 2, 4), [1, 2])
    callee = Subgraph([make_op("SOFTMAX", mean, beta=1)])
    return make.make_file(make_op("STABLEHLO_COMPOSITE", y, decompositionSubgraphIndex=callee))


def _make_handle(name):
    return make_op("VAR_HANDLE", out=Tensor("RESOURCE"), container="", sharedName=name)
