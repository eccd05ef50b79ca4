"""Recurrent layers with configurable activations, peepholes and other uncommon options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Final

import numpy as np

from ulna.ir.dims import Dim
from ulna.ir.nodes import Node, Op
from ulna.ir.types import Array, TensorType
from ulna.ops.activation import RELU, Clip, Elu, HardSigmoid, PRelu, Sigmoid, Softplus
from ulna.ops.elementwise import Elementwise
from ulna.ops.math import NUMPY, Math, Number
from ulna.ops.recurrent import Cell, GruCell, Recurrence

GATE_ACTIVATION_PARAMETERS: Final[Mapping[str, tuple[float, ...]]] = {
    "affine": (1, 0),
    "elu": (1,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "relu": (),
    "scaledtanh": (1, 1),
    "sigmoid": (),
    "softplus": (),
    "softsign": (),
    "tanh": (),
    "thresholdedrelu": (1,),
}
"""The activation functions of a gate, with the default values of their parameters."""


@dataclass(frozen=True)
class GateActivation(Elementwise):
    """A gate's activation function. Its argument is first clamped to `[-clip, clip]`."""

    name: str
    parameters: tuple[float, ...] = ()
    clip: float = inf

    def formula(self, math: Math, x: Number) -> Number:
        x = Clip(-self.clip, self.clip).formula(math, x)
        alpha, beta, *_ = *self.parameters, 0, 0
        match self.name:
            case "affine":
                return math.multiply_add(x, alpha, beta)
            case "leakyrelu":
                return PRelu().formula(math, x, alpha)
            case "scaledtanh":
                return math.call("tanh", x * beta) * alpha
            case "softsign":
                return x / (math.call("abs", x) + 1)
            case "thresholdedrelu":
                return math.where(x > alpha, x, 0)
            case "tanh":
                return math.call("tanh", x)
        activations: dict[str, Elementwise] = {
            "elu": Elu(alpha),
            "hardsigmoid": HardSigmoid(alpha, beta),
            "relu": RELU,
            "sigmoid": Sigmoid(),
            "softplus": Softplus(),
        }
        return activations[self.name].formula(math, x)


@dataclass(frozen=True)
class GeneralLstmCell(Cell):
    """An `LstmCell` with any activations. Three additional, constant states are the peepholes."""

    gate: GateActivation
    candidate: GateActivation
    output: GateActivation
    coupled: bool
    """Whether the forget gate is 1 minus the input gate."""
    gate_count = 4
    state_count = 5

    def compute_step(
        self,
        math: Math,
        input_projections: Sequence[Number],
        recurrent_projections: Sequence[Number],
        state: Sequence[Number],
    ) -> list[Number]:
        preactivations = [
            x + y for x, y in zip(input_projections, recurrent_projections, strict=True)
        ]
        _, cell_state, *peepholes = state

        def compute_gate(index: int, cell_state: Number) -> Number:
            preactivation = math.multiply_add(peepholes[index], cell_state, preactivations[index])
            return self.gate.formula(math, preactivation)

        input_gate = compute_gate(0, cell_state)
        forget_gate = 1 - input_gate if self.coupled else compute_gate(2, cell_state)
        cell_update = input_gate * self.candidate.formula(math, preactivations[3])
        cell_state = math.multiply_add(forget_gate, cell_state, cell_update)
        activated_state = replace(self.output, clip=inf).formula(math, cell_state)
        return [compute_gate(1, cell_state) * activated_state, cell_state, *peepholes]


@dataclass(frozen=True)
class ResetFirstGru(Op):
    """A `Recurrence` of a GRU whose reset gate is applied before the recurrent projection."""

    gate: GateActivation
    candidate: GateActivation

    def infer(self, *operands: TensorType) -> TensorType:
        return Recurrence(GruCell()).infer(*operands)

    def evaluate(
        self, input_projections: Array, weights: Array, bias: Array, state: Array
    ) -> Array:
        states = np.empty((len(input_projections), *state.shape), state.dtype)
        hidden_state = state[:, 0]
        gate_size = 2 * weights.shape[1]
        for step, projection in enumerate(input_projections + bias):
            preactivations = projection[:, :gate_size] + hidden_state @ weights[:gate_size].T
            update_gate, reset_gate = np.split(self.gate.formula(NUMPY, preactivations), 2, -1)
            recurrent_projection = (reset_gate * hidden_state) @ weights[gate_size:].T
            preactivation = projection[:, gate_size:] + recurrent_projection
            candidate = self.candidate.formula(NUMPY, preactivation)
            hidden_state = update_gate * (hidden_state - candidate) + candidate
            states[step, :, 0] = hidden_state
        return states

    def count_macs(self, node: Node) -> Dim:
        return Recurrence(GruCell()).count_macs(node)
