"""RNN, GRU and LSTM: a `Dense` input projection for all time steps, followed by a recurrence."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import Final, Literal, NamedTuple

from ulna._limits import limits
from ulna.errors import ShapeError, UnsupportedError
from ulna.formats.onnx.node_context import NodeContext, Reader, ReaderTable
from ulna.formats.onnx.readers.quantization import decode_weights
from ulna.ir.dims import is_static
from ulna.ir.guards import specialize_dim
from ulna.ir.nodes import Constant, Node, Op
from ulna.ir.types import INT64
from ulna.ops import build, decompositions
from ulna.ops.elementwise import Cast, Compare, Sub, Where
from ulna.ops.linear import Dense
from ulna.ops.movement import Broadcast, Concat, Reshape, Slice
from ulna.ops.recurrent import GruCell, LstmCell, Recurrence, RnnCell
from ulna.ops.recurrent_variants import (
    GATE_ACTIVATION_PARAMETERS,
    GateActivation,
    GeneralLstmCell,
    ResetFirstGru,
)

type _CellType = Literal["RNN", "GRU", "LSTM"]

_REVERSAL_BY_DIRECTION: Final = {
    "forward": [False],
    "reverse": [True],
    "bidirectional": [False, True],
}
_DEFAULT_ACTIVATIONS: Final[Mapping[_CellType, list[str]]] = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}


class _Direction(NamedTuple):
    """The operands of one direction. Each initial state is `[batch, hidden_size]`."""

    is_reversed: bool
    input_weights: Node
    recurrent_weights: Node
    bias: Node | None
    initial_states: Sequence[Node | None]
    peepholes: Node | None
    activations: Sequence[GateActivation]


def _read_activations(
    context: NodeContext, cell_type: _CellType, direction_count: int
) -> list[list[GateActivation]]:
    """Return the activations of each direction. Each consumes an alpha and a beta if it has one."""
    alphas = iter(context.get_floats("activation_alpha"))
    betas = iter(context.get_floats("activation_beta"))
    default_names = _DEFAULT_ACTIVATIONS[cell_type]
    activations = []
    for name in context.get_strings("activations") or default_names * direction_count:
        if name.lower() not in GATE_ACTIVATION_PARAMETERS:
            raise UnsupportedError(f"{context.op_type} with the activation {name!r}")
        defaults = GATE_ACTIVATION_PARAMETERS[name.lower()]
        parameters = tuple(map(next, (alphas, betas), defaults, strict=False))
        activations.append(GateActivation(name.lower(), parameters, context.get_float("clip", inf)))
    count = len(default_names)
    required_count = count * direction_count
    if len(activations) < required_count:
        raise ShapeError(
            f"activations has {len(activations)} values, but must have {required_count}"
        )
    return [activations[start : start + count] for start in range(0, required_count, count)]


def _make_recurrence(context: NodeContext, cell_type: _CellType, direction: _Direction) -> Op:
    activations = direction.activations
    is_default = list(activations) == [
        GateActivation(name) for name in _DEFAULT_ACTIVATIONS[cell_type]
    ]
    if cell_type == "RNN":
        return Recurrence(RnnCell() if is_default else RnnCell(*activations))
    if cell_type == "GRU":
        if not context.get_bool("linear_before_reset"):
            return ResetFirstGru(*activations)
        return Recurrence(GruCell() if is_default else GruCell(*activations))
    is_coupled = context.get_bool("input_forget")
    if is_default and not is_coupled and not direction.peepholes:
        return Recurrence(LstmCell())
    return Recurrence(GeneralLstmCell(activations[0], activations[1], activations[2], is_coupled))


def _compute_state_history(op: Op, x: Node, direction: _Direction) -> Node:
    """Return the states after each step, as `[time, batch, state_count, hidden_size]`."""
    gate_size, hidden_size = map(specialize_dim, direction.recurrent_weights.shape)
    bias = direction.bias or build.make_zeros(x, 2 * gate_size)
    input_bias, recurrent_bias = build.split(bias, 0, [gate_size, gate_size])
    state_shape = (x.shape[1], hidden_size)
    zero = build.make_constant_like(x, 0)
    states = [
        build.reshape(state, *state_shape) if state else zero for state in direction.initial_states
    ]
    if isinstance(op, Recurrence) and isinstance(op.cell, GeneralLstmCell):
        # The cell carries its three peephole vectors as further states.
        peepholes = direction.peepholes
        states += build.split(peepholes, 0, [hidden_size] * 3) if peepholes else [zero] * 3
    initial_state = Concat(1)(
        *(build.unsqueeze(Broadcast(state_shape)(state), [1]) for state in states)
    )
    input_projection = Dense()(x, direction.input_weights, input_bias)
    return op(input_projection, direction.recurrent_weights, recurrent_bias, initial_state)


def _build_direction(op: Op, x: Node, lengths: Node | None, direction: _Direction) -> list[Node]:
    """Return the `[time, 1, batch, hidden_size]` outputs, followed by each final state."""

    def apply_direction(sequence: Node) -> Node:
        if not direction.is_reversed:
            return sequence
        if lengths:
            return decompositions.reverse_sequences(sequence, lengths)
        return build.slice_axis(sequence, 0, None, None, -1)

    history = _compute_state_history(op, apply_direction(x), direction)
    step_count, batch, *state_shape = history.shape
    outputs = build.squeeze(Slice(2, 0, 1)(history), [2])
    if lengths:  # The steps past the end of a sequence are computed too, and then masked.
        zero = build.make_constant_like(x, 0)
        steps = build.make_axis_indices((step_count, batch, 1), 0)
        outputs = Where()(Compare("<")(steps, build.reshape(lengths, batch, 1)), outputs, zero)
        last_steps = build.reshape(Sub()(lengths, Constant(1)), 1, batch, 1, 1)
        indices = Broadcast((1, batch, *state_shape))(last_steps)
        stacked_states = build.gather_elements(history, indices, 0)
        stacked_states = Where()(Compare(">=")(last_steps, Constant(0)), stacked_states, zero)
    else:
        stacked_states = Slice(0, step_count - 1, 1)(history)
    final_states = [
        build.squeeze(Slice(2, index, 1)(stacked_states), [2])
        for index in range(len(direction.initial_states))
    ]
    return [build.unsqueeze(apply_direction(outputs), [1]), *final_states]


def _read_sequence_lengths(context: NodeContext, x: Node) -> Node | None:
    """Return `sequence_lens`, or `None` if all sequences have full length, as in most exports."""
    lengths = context.get_optional_input(4)
    if lengths is None:
        return None
    source = lengths
    while isinstance(source.op, Broadcast | Cast | Reshape):
        source = source.inputs[0]
    if is_static(source.shape) and specialize_dim(source.type.size) <= limits.rank:
        if set(context.get_partial_dims(source)) == {x.shape[0]}:
            return None
    return build.cast(lengths, INT64)


def _read_directions(
    context: NodeContext, cell_type: _CellType, input_weights: Node, recurrent_weights: Node
) -> Iterator[_Direction]:
    reversals = context.get_choice("direction", "forward", _REVERSAL_BY_DIRECTION)
    activations = _read_activations(context, cell_type, len(reversals))
    bias = context.get_optional_input(3)
    peepholes = context.get_optional_input(7)
    states = [context.get_optional_input(5)]
    if cell_type == "LSTM":
        states.append(context.get_optional_input(6))
    state_axis = 1 if context.get_bool("layout") else 0

    def select_direction(x: Node, index: int, axis: int = 0) -> Node:
        return build.squeeze(build.split(x, axis, [1] * len(reversals))[index], [axis])

    for index, is_reversed in enumerate(reversals):
        yield _Direction(
            is_reversed=is_reversed,
            input_weights=select_direction(input_weights, index),
            recurrent_weights=select_direction(recurrent_weights, index),
            bias=bias and select_direction(bias, index),
            initial_states=[
                state and select_direction(state, index, state_axis) for state in states
            ],
            peepholes=peepholes and select_direction(peepholes, index),
            activations=activations[index],
        )


def _build_recurrent_layer(
    context: NodeContext, cell_type: _CellType, input_weights: Node, recurrent_weights: Node
) -> list[Node]:
    hidden_size = context.get_int("hidden_size", specialize_dim(recurrent_weights.shape[-1]))
    if hidden_size != recurrent_weights.shape[-1]:
        raise ShapeError(
            f"hidden_size is {hidden_size}, but the recurrent weights are {recurrent_weights.type}"
        )
    is_batch_first = context.get_bool("layout")
    x = build.move_axis(context.get_input(0), 1 if is_batch_first else 0, 0)
    x = build.reshape(x, x.shape[0], x.shape[1], input_weights.shape[-1])
    lengths = _read_sequence_lengths(context, x)
    results_by_direction = [
        _build_direction(_make_recurrence(context, cell_type, direction), x, lengths, direction)
        for direction in _read_directions(context, cell_type, input_weights, recurrent_weights)
    ]
    outputs, *final_states = zip(*results_by_direction, strict=True)
    results = [Concat(1)(*outputs), *(Concat(0)(*states) for states in final_states)]
    return [build.move_axis(y, -2, 0) if is_batch_first else y for y in results]


def _make_recurrent_reader(cell_type: _CellType) -> Reader:
    def read_recurrent_layer(context: NodeContext) -> list[Node]:
        return _build_recurrent_layer(
            context, cell_type, context.get_input(1), context.get_input(2)
        )

    return read_recurrent_layer


def read_dynamic_quantize_lstm(context: NodeContext) -> list[Node]:
    """Dequantize the weights, which are stored transposed, and compute in floating point."""

    def dequantize_weights(index: int, scale_index: int) -> Node:
        weights = build.move_axis(context.get_input(index), -1, -2)
        scale = build.reshape(context.get_input(scale_index), weights.shape[0], -1, 1)
        zero_point = build.reshape(context.get_input(scale_index + 1), weights.shape[0], -1, 1)
        return decode_weights(weights, scale, zero_point)

    input_weights = dequantize_weights(1, scale_index=8)
    recurrent_weights = dequantize_weights(2, scale_index=10)
    return _build_recurrent_layer(context, "LSTM", input_weights, recurrent_weights)


READERS: Final[ReaderTable] = {
    "GRU": _make_recurrent_reader("GRU"),
    "LSTM": _make_recurrent_reader("LSTM"),
    "RNN": _make_recurrent_reader("RNN"),
    "com.microsoft::DynamicQuantizeLSTM": read_dynamic_quantize_lstm,
}
