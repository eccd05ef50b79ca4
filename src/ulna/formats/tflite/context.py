"""The state of an import, and the view of one operator that a reader receives.

Quantization is made explicit here and nowhere else. A reader computes on dequantized operands and
returns floats, which `convert_result` quantizes. Where LiteRT's kernel only moves elements, the
reader uses the operands in their storage type, and the result passes through unchanged.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

import numpy as np
import tflite

from ulna.errors import ModelError, ShapeError, UnsupportedError
from ulna.formats import custom
from ulna.formats.deferred import ShapeDependencies
from ulna.formats.tflite.flatbuffer import Table
from ulna.formats.tflite.model import Operator, ParsedModel
from ulna.formats.tflite.tensor import Tensor
from ulna.ir.dims import Dim, Shape
from ulna.ir.guards import require_equal, specialize_dim
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT16, FLOAT32, INT8, INT64, UINT8, Array, Quantization
from ulna.ops import build
from ulna.ops.activation import RELU, RELU6, Clip
from ulna.ops.elementwise import Copy, Elementwise, Function
from ulna.ops.folding import ConstantFolder
from ulna.ops.quantization import Dequantize, dequantize, quantize

type Reader = Callable[[NodeContext], Node | Sequence[Node]]
type Variable = Tensor | str
"""A tensor with the `is_variable` flag, or the name of a resource variable."""

_ACTIVATIONS: Final = {
    tflite.ActivationFunctionType.NONE: Copy(),
    tflite.ActivationFunctionType.RELU: RELU,
    tflite.ActivationFunctionType.RELU_N1_TO_1: Clip(-1, 1),
    tflite.ActivationFunctionType.RELU6: RELU6,
    tflite.ActivationFunctionType.TANH: Function("tanh"),
}


@dataclass(frozen=True)
class OpRegistry:
    """Maps each operator to its reader. `custom_reader` reads the ops of `ulna.register_op`."""

    readers: Mapping[str, Reader]
    custom_reader: Reader

    def get_reader(self, operator: Operator) -> Reader:
        return self.readers.get(operator.name, self.custom_reader)

    def is_supported(self, operator: Operator) -> bool:
        return operator.name in self.readers or is_user_defined(operator)


@dataclass(frozen=True)
class FileContext:
    """The data that all graphs imported from one file share."""

    model: ParsedModel
    registry: OpRegistry
    constant_resources: Mapping[Variable, Array] = field(default_factory=dict)
    """The resource variables that are never assigned after their initialization."""
    is_resized: bool = False
    """Whether an input's shape differs from the declared one, so that stored shapes are stale."""


class ImportContext:
    """The mutable state of the import of one graph, into which subgraphs may be inlined.

    `state` holds the current value of each variable. Loops are unrolled while `unroll_budget`, a
    count of operators, lasts. With `is_initializer`, an assignment may create a variable.
    """

    def __init__(
        self,
        file: FileContext,
        state: Mapping[Variable, Node],
        *,
        unroll_budget: int = 0,
        is_initializer: bool = False,
    ) -> None:
        self.file = file
        self.state = dict(state)
        self.unroll_budget = unroll_budget
        self.is_initializer = is_initializer
        self.folder = ConstantFolder()
        self.shape_dependencies = ShapeDependencies()

    def finalize_outputs(self, outputs: Sequence[Node]) -> list[Node]:
        """Return the graph's results: `outputs`, followed by the next value of each variable."""
        return self.shape_dependencies.attach_to_outputs([*outputs, *self.state.values()])


@dataclass(frozen=True)
class NodeContext:
    """One operator and its imported operands, of which an omitted one is `None`.

    Each accessor takes the index of an operand. With a `rank`, it also checks the operand's rank.
    """

    operator: Operator
    operands: Sequence[Node | None]
    import_context: ImportContext

    @property
    def output(self) -> Tensor:
        return self.operator.outputs[0]

    @property
    def operand_indices(self) -> range:
        return range(len(self.operands))

    def get_options(self, options_class: type) -> Table:
        return self.operator.get_options(options_class)

    def has_operand(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    def get_tensor(self, index: int) -> Tensor:
        """Return the file's description of an operand."""
        tensor = self.operator.inputs[index] if self.has_operand(index) else None
        if tensor is None:
            raise ModelError(f"the required input {index} is missing")
        return tensor

    def get_operand(self, index: int, rank: int | None = None) -> Node:
        """Return an operand in its storage type, without dequantization."""
        tensor = self.get_tensor(index)
        operand = self.operands[index]
        assert operand is not None
        if rank not in (None, operand.rank):
            raise ShapeError(
                f"input {index} {tensor.name!r} must have {rank} axes, but is {operand.type}"
            )
        return operand

    def get_operands(self) -> list[Node]:
        return [self.get_operand(index) for index in self.operand_indices]

    def get_indices(self, index: int, rank: int | None = None) -> Node:
        """Return an integer operand as int64."""
        operand = self.get_operand(index, rank)
        if operand.dtype.kind not in "iu":
            raise ShapeError(f"input {index} must be integers, but is {operand.type}")
        return build.cast(operand, INT64)

    def get_numeric(self, index: int) -> Node:
        """Return a quantized or float16 operand as float32, and any other operand unchanged."""
        tensor = self.get_tensor(index)
        is_quantized = tensor.is_quantized and tensor.dtype.itemsize <= 2
        if is_quantized or tensor.dtype == FLOAT16:
            return self.get_float(index)
        return self.get_operand(index)

    def get_float(self, index: int, rank: int | None = None) -> Node:
        """Return an operand in float32 or a wider type. An integer operand is dequantized."""
        operand = self.get_operand(index, rank)
        if operand.dtype.kind == "f":
            return build.cast(operand, FLOAT32) if operand.dtype == FLOAT16 else operand
        return dequantize(operand, self.get_tensor(index).quantization)

    def dequantize_like_output(self, index: int, rank: int | None = None) -> Node:
        """Dequantize an operand with the output's parameters.

        This matches the LiteRT kernels that average or clamp quantized values without rescaling.
        """
        operand = self.get_operand(index, rank)
        if operand.dtype.kind == "f":
            return self.get_float(index)
        return dequantize(operand, self.output.valid_quantization or Quantization(1))

    def quantize_like_output(self, result: Node) -> Node:
        """Quantize a result that was computed from `dequantize_like_output`."""
        output = self.output
        if output.dtype.kind == "f":
            return result
        return quantize(result, output.valid_quantization or Quantization(1), output.dtype)

    def get_weights(self, index: int, rank: int) -> Node:
        """Return float weights. Old converters typed the int8 weights of a float layer as UINT8."""
        weights = self.get_operand(index, rank)
        tensor = self.get_tensor(index)
        is_symmetric_uint8 = weights.dtype == UINT8 and not tensor.zero_points.any()
        if is_symmetric_uint8 and isinstance(weights, Constant) and self.output.dtype.kind == "f":
            return dequantize(Constant(weights.value.view(INT8)), tensor.quantization)
        return self.get_float(index)

    def get_bias(self, index: int, channel_count: Dim, *, input_index: int = 0) -> Node:
        """Return a float bias, or zeros if the operand is omitted.

        An integer bias has the accumulator's scale, which is the product of the scales of operand
        `input_index` and of the weights, operand 1. The bias tensor's scale is ignored.
        """
        if not self.has_operand(index):
            return build.make_zeros(self.get_float(input_index), specialize_dim(channel_count))
        bias = build.reshape(self.get_operand(index), channel_count)
        input_tensor = self.get_tensor(input_index)
        if bias.dtype.kind == "f" or not input_tensor.is_quantized:
            return build.reshape(self.get_float(index), channel_count)
        input_scale = input_tensor.quantization.scale
        weight_scale = self.get_tensor(1).quantization.scale
        scale = np.multiply(input_scale, weight_scale, dtype=FLOAT32)
        return Dequantize()(bias, Constant(scale), build.make_constant_like(bias, 0))

    def get_state(self, index: int, batch: Dim) -> Node:
        """Return the initial state of a recurrent layer as `[batch, units]`."""
        state = self.get_float(index)
        if state.rank > 1:
            message = f"the state in input {index} is {state.type}, but the batch size is {batch}"
            require_equal(state.shape[0], batch, message)
        return state if state.rank == 2 else build.reshape(state, batch, -1)

    def update_state(self, index: int, value: Node) -> None:
        """Assign the float `value` to an operand, if the operand is a variable."""
        tensor = self.get_tensor(index)
        if tensor in self.import_context.state:
            value = build.reshape(value, *self.get_operand(index).shape)
            self.import_context.state[tensor] = convert_result(value, tensor)

    def get_shape(self, index: int) -> Shape:
        """Return an operand's shape, for a result that does not depend on its elements."""
        operand = self.get_operand(index)
        self.import_context.shape_dependencies.record_shape_use(operand)
        return operand.shape

    def get_element_count(self, index: int) -> int:
        return specialize_dim(self.get_operand(index).type.size)

    def get_constant(self, index: int) -> Array:
        """Return an operand's value. Raise `NotStaticError` if the value depends on input data."""
        return self.import_context.folder.fold_to_array(self.get_operand(index))

    def get_dims(self, index: int, count: int | None = None) -> list[Dim]:
        """Return the `count` elements of an integer operand, which may be dynamic dimensions."""
        operand = self.get_operand(index)
        if operand.dtype.kind not in "iu" or count not in (None, self.get_element_count(index)):
            expected = "integers" if count is None else f"{count} integers"
            raise ShapeError(f"input {index} must be {expected}, but is {operand.type}")
        return self.import_context.folder.fold_to_dims(operand)

    def get_integers(self, index: int, count: int | None = None) -> list[int]:
        """Return the `count` elements of an integer operand, specialized to static values."""
        return [specialize_dim(dim) for dim in self.get_dims(index, count)]

    def get_axis(self, index: int, rank: int) -> int:
        """Return a one-element operand as a non-negative axis of a tensor with `rank` axes."""
        return build.normalize_axis(rank, *self.get_integers(index, 1))


def is_user_defined(operator: Operator) -> bool:
    return operator.is_custom and custom.is_registered(operator.name)


def get_activation(code: int) -> Elementwise:
    """Return the op for a value of the schema's `ActivationFunctionType`."""
    if code not in _ACTIVATIONS:
        raise UnsupportedError(f"fused_activation_function={code} is not supported")
    return _ACTIVATIONS[code]


def apply_fused_activation(x: Node, options: Table) -> Node:
    activation = get_activation(options.FusedActivationFunction())
    return x if activation == Copy() else activation(x)


def convert_result(result: Node, tensor: Tensor) -> Node:
    """Quantize or cast a reader's `result` to the storage type of `tensor`."""
    if tensor.type == "RESOURCE" or result.dtype == tensor.dtype:
        return result
    if result.dtype == FLOAT32 and tensor.dtype.kind in "iu":
        return quantize(result, tensor.quantization, tensor.dtype)
    if result.dtype == FLOAT32 and tensor.dtype == FLOAT16:
        return build.cast(result, FLOAT16)
    raise ModelError(
        f"the operator produces {result.dtype}, but its output {tensor.name!r} is {tensor.dtype}"
    )
