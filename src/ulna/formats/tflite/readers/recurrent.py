"""Readers of recurrent layers, whose state is in variable tensors that persist across calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Final

import numpy as np
import tflite

from ulna._limits import limits
from ulna.errors import ShapeError, UnsupportedError
from ulna.formats.tflite.context import NodeContext, Reader, apply_fused_activation, get_activation
from ulna.formats.tflite.flatbuffer import Table
from ulna.ir.guards import require_at_least, specialize_dim
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.activation import Clip, Sigmoid
from ulna.ops.elementwise import Add, Mul, Neg, Sub
from ulna.ops.linear import Dense
from ulna.ops.movement import Concat, Slice
from ulna.ops.recurrent import Cell, LstmCell, Recurrence, RnnCell
from ulna.ops.reduction import Reduce

type Direction = Callable[[Node], Node]
"""Maps a `[time, batch, features]` sequence to another, and updates the state variables."""


class _Gate(IntEnum):
    """The gates of an LSTM, in the order of their operands."""

    INPUT = 0
    FORGET = 1
    CELL = 2
    OUTPUT = 3


# Offsets from the first weight operand of an LSTM direction. The first three are per gate.
_INPUT_WEIGHTS: Final = 0
_RECURRENT_WEIGHTS: Final = 4
_BIASES: Final = 11
_PEEPHOLE_WEIGHTS: Final = {_Gate.INPUT: 8, _Gate.FORGET: 9, _Gate.OUTPUT: 10}
_PROJECTION_WEIGHTS: Final = 15
_PROJECTION_BIAS: Final = 16

_LAYER_NORM_EPSILON: Final = 1e-8
_NODES_PER_UNROLLED_STEP: Final = 100


@dataclass(frozen=True)
class _LstmDirection:
    """One `Direction` of an LSTM. Each index is that of the first operand in a group."""

    context: NodeContext
    options: Table
    weights_index: int = 1
    state_index: int = 18
    """The hidden state, which is followed by the cell state."""
    layer_norm_index: int | None = 20

    def __call__(self, x: Node) -> Node:
        state_indices = (self.state_index, self.state_index + 1)
        state = [self.context.get_state(index, batch=x.shape[1]) for index in state_indices]
        if self._is_standard_cell:
            input_weights = self._concatenate_gates(_INPUT_WEIGHTS, rank=2)
            recurrent_weights = self._concatenate_gates(_RECURRENT_WEIGHTS, rank=2)
            bias = self._concatenate_gates(_BIASES, rank=1)
            cell = LstmCell(self._make_cell_clip())
            input_projection = Dense()(x, input_weights, bias)
            outputs, state = _build_recurrence(cell, input_projection, recurrent_weights, state)
        else:
            outputs, state = self._unroll_sequence(x, state)
        for index, value in zip(state_indices, state, strict=True):
            self.context.update_state(index, value)
        return outputs

    @property
    def _is_standard_cell(self) -> bool:
        """Whether `LstmCell` applies, which has no peepholes, projection or layer normalization."""
        optional_offsets = (*_PEEPHOLE_WEIGHTS.values(), _PROJECTION_WEIGHTS)
        if any(map(self._has_weights, optional_offsets)) or self._has_layer_norm:
            return False
        return bool(self.options.FusedActivationFunction() == tflite.ActivationFunctionType.TANH)

    @property
    def _has_layer_norm(self) -> bool:
        index = self.layer_norm_index
        return index is not None and self.context.has_operand(index + _Gate.FORGET)

    @property
    def _has_coupled_gates(self) -> bool:
        """Whether the input gate is omitted, and computed as 1 minus the forget gate (CIFG)."""
        return not self._has_weights(_INPUT_WEIGHTS + _Gate.INPUT)

    def _has_weights(self, offset: int) -> bool:
        return self.context.has_operand(self.weights_index + offset)

    def _get_weights(self, offset: int, rank: int) -> Node:
        return self.context.get_weights(self.weights_index + offset, rank)

    def _make_cell_clip(self) -> Clip:
        """Return the clip to `cell_clip`, and to the range of a quantized cell state."""
        cell_state = self.context.get_tensor(self.state_index + 1)
        bound = self.options.CellClip() or np.inf
        if cell_state.is_quantized:
            bound = min(bound, np.iinfo(cell_state.dtype).max * float(cell_state.scales[0]))
        return _make_symmetric_clip(bound)

    def _concatenate_gates(self, offset: int, rank: int) -> Node:
        """Concatenate the weights or biases of the four gates, in the order of `LstmCell`."""
        output_gate = self._get_weights(offset + _Gate.OUTPUT, rank)
        forget_gate = self._get_weights(offset + _Gate.FORGET, rank)
        cell_gate = self._get_weights(offset + _Gate.CELL, rank)
        if self._has_coupled_gates:
            input_gate = Neg()(forget_gate)  # sigmoid(-x) equals 1 - sigmoid(x).
        else:
            input_gate = self._get_weights(offset + _Gate.INPUT, rank)
        return Concat(0)(input_gate, output_gate, forget_gate, cell_gate)

    def _unroll_sequence(self, x: Node, state: list[Node]) -> tuple[Node, list[Node]]:
        """Build separate nodes for each time step. Return the outputs and the final state."""
        step_count = specialize_dim(x.shape[0])
        node_count = step_count * _NODES_PER_UNROLLED_STEP
        limits.enforce("nodes", node_count, "the size of an unrolled LSTM")
        outputs = []
        for step in range(step_count):
            state = self._build_step(build.squeeze(Slice(0, step, 1)(x), [0]), *state)
            outputs.append(build.unsqueeze(state[0], [0]))
        return Concat(0)(*outputs), state

    def _build_step(self, x: Node, hidden_state: Node, cell_state: Node) -> list[Node]:
        """Return the next hidden state and the next cell state."""
        build_gate = partial(self._build_gate_preactivation, x, hidden_state)
        forget_gate = Sigmoid()(build_gate(_Gate.FORGET, cell_state))
        if self._has_coupled_gates:
            input_gate = Sub()(build.make_constant_like(forget_gate, 1), forget_gate)
        else:
            input_gate = Sigmoid()(build_gate(_Gate.INPUT, cell_state))
        candidate = apply_fused_activation(build_gate(_Gate.CELL, cell_state), self.options)
        cell_state = Add()(Mul()(forget_gate, cell_state), Mul()(input_gate, candidate))
        cell_state = self._make_cell_clip()(cell_state)
        output_gate = Sigmoid()(build_gate(_Gate.OUTPUT, cell_state))
        output = Mul()(output_gate, apply_fused_activation(cell_state, self.options))
        if self._has_weights(_PROJECTION_WEIGHTS):
            has_bias = self._has_weights(_PROJECTION_BIAS)
            bias = self._get_weights(_PROJECTION_BIAS, rank=1) if has_bias else None
            output = _build_dense(output, self._get_weights(_PROJECTION_WEIGHTS, rank=2), bias)
            output = _make_symmetric_clip(self.options.ProjClip())(output)
        return [output, cell_state]

    def _build_gate_preactivation(
        self, x: Node, hidden_state: Node, gate: _Gate, cell_state: Node
    ) -> Node:
        input_weights = self._get_weights(_INPUT_WEIGHTS + gate, rank=2)
        recurrent_weights = self._get_weights(_RECURRENT_WEIGHTS + gate, rank=2)
        input_projection = _build_dense(x, input_weights)
        result = Add()(input_projection, _build_dense(hidden_state, recurrent_weights))
        if gate in _PEEPHOLE_WEIGHTS and self._has_weights(_PEEPHOLE_WEIGHTS[gate]):
            peephole_weights = self._get_weights(_PEEPHOLE_WEIGHTS[gate], rank=1)
            result = Add()(result, Mul()(cell_state, peephole_weights))
        if self.layer_norm_index is not None and self._has_layer_norm:
            normalized = build.standardize(result, [1], _LAYER_NORM_EPSILON)
            result = Mul()(normalized, self.context.get_float(self.layer_norm_index + gate))
        return Add()(result, self._get_weights(_BIASES + gate, rank=1))


@dataclass(frozen=True)
class _RnnDirection:
    """One `Direction` of a simple RNN."""

    context: NodeContext
    options: Table
    weights_index: int = 1
    """The input weights, which are followed by the recurrent weights, the bias and the state."""

    def __call__(self, x: Node) -> Node:
        context = self.context
        state_index = self.weights_index + 3
        input_weights = context.get_weights(self.weights_index, rank=2)
        input_projection = Dense()(x, input_weights, context.get_float(self.weights_index + 2))
        cell = RnnCell(get_activation(self.options.FusedActivationFunction()))
        state = [context.get_state(state_index, batch=x.shape[1])]
        recurrent_weights = context.get_weights(self.weights_index + 1, rank=2)
        outputs, state = _build_recurrence(cell, input_projection, recurrent_weights, state)
        context.update_state(state_index, state[0])
        return outputs


def read_lstm(context: NodeContext) -> Node:
    options = context.get_options(tflite.LSTMOptions)
    if options.KernelType() != tflite.LSTMKernelType.FULL:
        raise UnsupportedError("kernel_type=BASIC is not supported, only FULL")
    return _apply_direction(context, _LstmDirection(context, options), is_time_major=True)


def read_unidirectional_sequence_lstm(context: NodeContext) -> Node:
    options = context.get_options(tflite.UnidirectionalSequenceLSTMOptions)
    if options.DiagonalRecurrentTensors():
        raise UnsupportedError("diagonal_recurrent_tensors=true is not supported")
    direction = _LstmDirection(context, options)
    return _apply_direction(context, direction, is_time_major=options.TimeMajor())


def read_bidirectional_sequence_lstm(context: NodeContext) -> list[Node]:
    options = context.get_options(tflite.BidirectionalSequenceLSTMOptions)
    make_direction = partial(_LstmDirection, context, options, layer_norm_index=None)
    forward = make_direction(weights_index=1, state_index=35)
    backward = make_direction(weights_index=18, state_index=37)
    return _apply_both_directions(context, options, forward, backward, auxiliary_index=39)


def read_rnn(context: NodeContext) -> Node:
    direction = _RnnDirection(context, context.get_options(tflite.RNNOptions))
    return _apply_direction(context, direction, is_time_major=True)


def read_unidirectional_sequence_rnn(context: NodeContext) -> Node:
    options = context.get_options(tflite.SequenceRNNOptions)
    direction = _RnnDirection(context, options)
    return _apply_direction(context, direction, is_time_major=options.TimeMajor())


def read_bidirectional_sequence_rnn(context: NodeContext) -> list[Node]:
    options = context.get_options(tflite.BidirectionalSequenceRNNOptions)
    forward = _RnnDirection(context, options, weights_index=1)
    backward = _RnnDirection(context, options, weights_index=5)
    return _apply_both_directions(context, options, forward, backward, auxiliary_index=9)


def read_svdf(context: NodeContext) -> Node:
    """Each filter is a weighted sum of its recent features, and each unit sums `rank` filters."""
    options = context.get_options(tflite.SVDFOptions)
    x = context.get_float(0, rank=2)
    features = _build_dense(x, context.get_weights(1, rank=2))
    time_weights = context.get_weights(2, rank=2)
    batch = x.shape[0]
    history = build.reshape(context.get_state(4, batch), batch, *time_weights.shape)
    history = Concat(2)(build.slice_axis(history, 2, 1, None), build.unsqueeze(features, [2]))
    context.update_state(4, history)
    terms_per_unit = options.Rank() * time_weights.shape[1]
    terms = build.reshape(Mul()(history, time_weights), batch, -1, terms_per_unit)
    result = build.squeeze(Reduce("sum", (2,))(terms), [2])
    if context.has_operand(3):
        result = Add()(result, context.get_float(3))
    return apply_fused_activation(result, options)


def _apply_direction(context: NodeContext, direction: Direction, *, is_time_major: bool) -> Node:
    """Apply `direction` to operand 0. An input without a time axis is a single step."""
    x = context.get_float(0)
    if x.rank == 2:
        return build.squeeze(direction(build.unsqueeze(x, [0])), [0])
    if x.rank != 3:
        raise ShapeError(f"input 0 must have 2 or 3 axes, but is {x.type}")
    permutation = (0, 1, 2) if is_time_major else (1, 0, 2)
    return build.transpose(direction(build.transpose(x, *permutation)), *permutation)


def _apply_both_directions(
    context: NodeContext,
    options: Table,
    forward: Direction,
    backward: Direction,
    *,
    auxiliary_index: int,
) -> list[Node]:
    if context.has_operand(auxiliary_index):
        raise UnsupportedError(f"input {auxiliary_index}, an auxiliary input, is not supported")

    def apply_in_reverse(x: Node) -> Node:
        return _reverse_time(backward(_reverse_time(x)))

    outputs = [
        _apply_direction(context, direction, is_time_major=options.TimeMajor())
        for direction in (forward, apply_in_reverse)
    ]
    return [Concat(2)(*outputs)] if options.MergeOutputs() else outputs


def _reverse_time(x: Node) -> Node:
    return build.slice_axis(x, 0, None, None, -1)


def _build_recurrence(
    cell: Cell, input_projection: Node, recurrent_weights: Node, state: list[Node]
) -> tuple[Node, list[Node]]:
    """Return the hidden state of every time step, and the final state."""
    step_count = input_projection.shape[0]
    require_at_least(step_count, 1, "the sequence is empty, but must have at least 1 time step")
    initial_state = Concat(1)(*(build.unsqueeze(component, [1]) for component in state))
    bias = build.make_zeros(input_projection, recurrent_weights.shape[0])
    states = Recurrence(cell)(input_projection, recurrent_weights, bias, initial_state)
    components = [
        build.squeeze(component, [2])
        for component in build.split(states, 2, [1] * cell.state_count)
    ]
    return components[0], [Slice(0, step_count - 1, 1)(component) for component in components]


def _build_dense(x: Node, weights: Node, bias: Node | None = None) -> Node:
    return Dense()(x, weights, bias or build.make_zeros(x, weights.shape[0]))


def _make_symmetric_clip(bound: float) -> Clip:
    """A `bound` of 0 disables clipping."""
    return Clip(-bound, bound) if bound > 0 else Clip()


READERS: Final[Mapping[str, Reader]] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": read_bidirectional_sequence_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": read_bidirectional_sequence_rnn,
    "LSTM": read_lstm,
    "RNN": read_rnn,
    "SVDF": read_svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": read_unidirectional_sequence_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": read_unidirectional_sequence_rnn,
}
