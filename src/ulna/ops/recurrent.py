"""Recurrent layers. A `Cell` defines one time step, and `Recurrence` iterates it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.dims import Dim
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Node, Op
from ulna.ir.types import Array, TensorType
from ulna.ops.activation import Clip, Sigmoid
from ulna.ops.elementwise import Elementwise, Function, require_same_dtype
from ulna.ops.math import NUMPY, Math, Number


class Cell(ABC):
    """The elementwise part of one time step."""

    gate_count: ClassVar[int]
    state_count: ClassVar[int]
    """The number of state vectors. The first is the hidden state, which is also the output."""

    @abstractmethod
    def compute_step(
        self,
        math: Math,
        input_projections: Sequence[Number],
        recurrent_projections: Sequence[Number],
        state: Sequence[Number],
    ) -> list[Number]:
        """Return the next state, from each gate's projections of the input and the hidden state."""


@dataclass(frozen=True)
class RnnCell(Cell):
    """An Elman cell, which has one gate."""

    activation: Elementwise = field(default_factory=lambda: Function("tanh"))
    gate_count = 1
    state_count = 1

    def compute_step(
        self,
        math: Math,
        input_projections: Sequence[Number],
        recurrent_projections: Sequence[Number],
        state: Sequence[Number],
    ) -> list[Number]:
        return [self.activation.formula(math, input_projections[0] + recurrent_projections[0])]


@dataclass(frozen=True)
class GruCell(Cell):
    """Gates: update, reset, candidate. The reset gate is applied after the recurrent projection."""

    gate: Elementwise = field(default_factory=Sigmoid)
    candidate: Elementwise = field(default_factory=lambda: Function("tanh"))
    gate_count = 3
    state_count = 1

    def compute_step(
        self,
        math: Math,
        input_projections: Sequence[Number],
        recurrent_projections: Sequence[Number],
        state: Sequence[Number],
    ) -> list[Number]:
        update_gate = self.gate.formula(math, input_projections[0] + recurrent_projections[0])
        reset_gate = self.gate.formula(math, input_projections[1] + recurrent_projections[1])
        preactivation = math.multiply_add(
            reset_gate, recurrent_projections[2], input_projections[2]
        )
        candidate = self.candidate.formula(math, preactivation)
        return [math.multiply_add(update_gate, state[0] - candidate, candidate)]


@dataclass(frozen=True)
class LstmCell(Cell):
    """Gates: input, output, forget, candidate. States: hidden state, cell state."""

    cell_clip: Clip = field(default_factory=Clip)
    gate_count = 4
    state_count = 2

    def compute_step(
        self,
        math: Math,
        input_projections: Sequence[Number],
        recurrent_projections: Sequence[Number],
        state: Sequence[Number],
    ) -> list[Number]:
        *gates, candidate = (
            x + y for x, y in zip(input_projections, recurrent_projections, strict=True)
        )
        input_gate, output_gate, forget_gate = (Sigmoid().formula(math, gate) for gate in gates)
        cell_update = input_gate * math.call("tanh", candidate)
        cell_state = math.multiply_add(forget_gate, state[1], cell_update)
        cell_state = self.cell_clip.formula(math, cell_state)
        return [output_gate * math.call("tanh", cell_state), cell_state]


@dataclass(frozen=True)
class Recurrence(Op):
    """Compute the state after each time step, as `[time, batch, states, units]`.

    Operands: the input projections `[time, batch, gates * units]`, the recurrent weights
    `[gates * units, units]`, their bias, and the initial state `[batch, states, units]`.
    """

    cell: Cell

    def infer(
        self,
        input_projections: TensorType,
        weights: TensorType,
        bias: TensorType,
        state: TensorType,
    ) -> TensorType:
        message = (
            f"a recurrent layer cannot take the input projections {input_projections},"
            f" the weights {weights}, the bias {bias} and the state {state}"
        )
        if (input_projections.rank, weights.rank, bias.rank, state.rank) != (3, 2, 1, 3):
            raise ShapeError(message)
        step_count, batch, projection_size = input_projections.shape
        unit_count = weights.shape[1]
        for size in projection_size, weights.shape[0], bias.shape[0]:
            require_equal(size, self.cell.gate_count * unit_count, message)
        state_shape = batch, self.cell.state_count, unit_count
        for size, expected_size in zip(state.shape, state_shape, strict=True):
            require_equal(size, expected_size, message)
        dtype = require_same_dtype(input_projections.dtype, weights.dtype, bias.dtype, state.dtype)
        return TensorType((step_count, *state_shape), dtype)

    def evaluate(
        self, input_projections: Array, weights: Array, bias: Array, state: Array
    ) -> Array:
        states = np.empty((len(input_projections), *state.shape), state.dtype)
        for step, input_projection in enumerate(input_projections):
            recurrent_projection = state[:, 0] @ weights.T + bias
            next_state = self.cell.compute_step(
                NUMPY,
                np.split(input_projection, self.cell.gate_count, -1),
                np.split(recurrent_projection, self.cell.gate_count, -1),
                list(state.swapaxes(0, 1)),
            )
            state = np.stack(next_state, 1)
            states[step] = state
        return states

    def count_macs(self, node: Node) -> Dim:
        return node.inputs[0].type.size * node.shape[-1]
