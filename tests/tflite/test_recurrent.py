"""Recurrent layers, compared with LiteRT over two calls, because their state persists."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

import ulna
from tests.tflite import make
from tests.tflite.make import Variable, make_op
from tests.tflite.oracle import assert_matches_litert
from tests.tflite.samples import (
    BATCH_SIZE,
    FEATURE_COUNT,
    STEP_COUNT,
    TANH,
    UNIT_COUNT,
    make_lstm_operands,
    make_sequence_input,
)
from tests.tflite.tensors import FLOAT, INT8, draw_uniform


def assert_two_calls_match_litert(*outputs):
    (x,) = make.make_subgraph(*outputs).inputs
    assert_matches_litert(*outputs, calls=[[x.value], [x.value[::-1].copy()]])


@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("", TANH),
        ("coupled", TANH | {"timeMajor": True, "cellClip": 0.4}),
        ("", {"fusedActivationFunction": Activation.RELU}),
        ("peepholes projection", TANH | {"projClip": 0.7}),
        ("coupled peepholes layer_norm", TANH | {"cellClip": 0.9}),
    ],
)
def test_sequence_lstm(features, options):
    weights, states, layer_norms = make_lstm_operands(features)
    x = make_sequence_input(time_major=options.get("timeMajor"))
    assert_two_calls_match_litert(
        make_op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, *layer_norms, **options)
    )


def test_single_step_lstm():
    weights, states, layer_norms = make_lstm_operands()
    assert_two_calls_match_litert(
        make_op(
            "LSTM",
            FLOAT.make_input(BATCH_SIZE, FEATURE_COUNT),
            *weights,
            *states,
            *layer_norms,
            **TANH,
        )
    )


@pytest.mark.parametrize(("merge_outputs", "time_major"), [(True, True), (False, False)])
def test_bidirectional_lstm(merge_outputs, time_major):
    """Merged batch-major outputs are not tested: LiteRT reads uninitialized memory there."""
    forward_weights, forward_states, _ = make_lstm_operands()
    backward_weights, backward_states, _ = make_lstm_operands(seed=50)
    auxiliary_operands = [None] * 9
    outputs = make_op(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        make_sequence_input(time_major=time_major),
        *forward_weights,
        *backward_weights,
        *forward_states,
        *backward_states,
        *auxiliary_operands,
        out=[np.float32] if merge_outputs else [np.float32, np.float32],
        mergeOutputs=merge_outputs,
        timeMajor=time_major,
        **TANH,
    )
    assert_two_calls_match_litert(*outputs)


def quantize_symmetrically(values, scale, dtype):
    if values is None:
        return None
    return make.Constant(np.rint(values / scale).astype(dtype), scale)


def test_quantized_lstm():
    x = make_sequence_input(time_major=False, factory=INT8)
    weights, _, layer_norms = make_lstm_operands()
    matrices = [quantize_symmetrically(values, 1 / 127, np.int8) for values in weights[:11]]
    biases = [quantize_symmetrically(values, x.scale / 127, np.int32) for values in weights[11:]]
    output = make.Tensor(np.int8, scale=1 / 140, zero_point=-5)
    hidden_state = Variable((BATCH_SIZE, UNIT_COUNT), np.int8, output.scale, output.zero_point)
    cell_state = Variable((BATCH_SIZE, UNIT_COUNT), np.int16, scale=2**-12)
    operands = x, *matrices, *biases, hidden_state, cell_state, *layer_norms
    y = make_op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, out=output, **TANH)
    gate_intermediates = [make.Tensor(np.float32) for _ in range(4)]
    y.operator.intermediates = [*gate_intermediates, make.Tensor(np.int8, y.scale, y.zero_point)]
    assert_two_calls_match_litert(y)


def make_rnn_operands(seed=0):
    """Return the input weights, the recurrent weights, the bias and the state."""
    shapes = (UNIT_COUNT, FEATURE_COUNT), (UNIT_COUNT, UNIT_COUNT), (UNIT_COUNT,)
    weights = [draw_uniform(*shape, high=1, seed=seed) for shape in shapes]
    return [*weights, Variable((BATCH_SIZE, UNIT_COUNT))]


@pytest.mark.parametrize(
    ("time_major", "activation"), [(False, Activation.TANH), (True, Activation.RELU)]
)
def test_sequence_rnns(time_major, activation):
    x = make_sequence_input(time_major=time_major)
    options = {"timeMajor": time_major, "fusedActivationFunction": activation}
    operands = *make_rnn_operands(seed=1), *make_rnn_operands(seed=2), None, None, None
    assert_two_calls_match_litert(
        make_op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *make_rnn_operands(), **options),
        *make_op("BIDIRECTIONAL_SEQUENCE_RNN", x, *operands, out=[np.float32] * 2, **options),
    )


def test_single_step_rnn_and_svdf():
    x = FLOAT.make_input(BATCH_SIZE, FEATURE_COUNT)
    filter_count = 2 * UNIT_COUNT
    memory_size = 3
    weights = (
        draw_uniform(filter_count, FEATURE_COUNT),
        draw_uniform(filter_count, memory_size),
        draw_uniform(UNIT_COUNT),
    )
    state = Variable((BATCH_SIZE, filter_count * memory_size))
    assert_two_calls_match_litert(
        make_op("RNN", x, *make_rnn_operands(), **TANH),
        make_op("SVDF", x, *weights, state, rank=2, fusedActivationFunction=Activation.RELU),
    )


def test_lstm_with_a_dynamic_length_runs_on_cpu_and_can_be_reset():
    weights, states, layer_norms = make_lstm_operands()
    x = FLOAT.make_input(BATCH_SIZE, STEP_COUNT, FEATURE_COUNT, dynamic_axes=[1])
    y = make_op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, *layer_norms, **TANH)
    model = assert_matches_litert(y, calls=[[draw_uniform(BATCH_SIZE, 9, FEATURE_COUNT)]])
    before_reset = model(x.value)
    model.reset()
    after_reset = model(x.value)

    assert {step.backend for step in model.steps} == {"cpu"}
    np.testing.assert_array_equal(after_reset, ulna.load(make.make_file(y))(x.value))
    assert np.abs(after_reset - before_reset).max() > 0.01
