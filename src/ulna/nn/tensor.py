"""Tensors of a network under construction."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.errors import InputError
from ulna.ir import nodes
from ulna.ir.dims import make_symbol
from ulna.ir.guards import record_guards
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, DType, Quantization, TensorSpec, TensorType
from ulna.nn.builders import BUILDERS
from ulna.ops.quantization import dequantize, quantize

_serial_numbers: Final = itertools.count()


@dataclass(frozen=True)
class Layer:
    """A recorded layer call, which a network replays to build the graph of each specialization."""

    name: str
    attributes: Mapping[str, Any]
    operand_quantizations: tuple[Quantization | None, ...]
    result_quantization: tuple[Quantization, DType] | None

    def __call__(self, *operands: Node) -> Node:
        dequantized = (
            dequantize(operand, quantization) if quantization else operand
            for operand, quantization in zip(operands, self.operand_quantizations, strict=True)
        )
        node = BUILDERS[self.name](*dequantized, **self.attributes)
        return quantize(node, *self.result_quantization) if self.result_quantization else node


class Tensor:
    """The result of a layer. It has a `shape`, a `dtype`, and `+`, `-`, `*` and `/`."""

    __array_ufunc__ = None  # Makes NumPy defer `array * tensor` to `__rmul__`.

    def __init__(
        self,
        node: Node,
        quantization: Quantization | None,
        layer: Layer | None = None,
        operands: Sequence[Tensor] = (),
    ) -> None:
        if quantization:
            quantization.to_arrays(node.type)  # Validates it against the shape and the dtype.
        self.node = node
        self.quantization = quantization
        self.layer = layer
        self.operands = operands
        self.serial_number = next(_serial_numbers)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(size if isinstance(size, int) else None for size in self.node.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Tensor:
        return apply_binary_layer("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply_binary_layer("subtract", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return apply_binary_layer("multiply", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return apply_binary_layer("divide", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return apply_binary_layer("subtract", other, self)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return apply_binary_layer("divide", other, self)


Operand = Tensor | ArrayLike


class Input(Tensor):
    """An input of the network. A size of `None` or a name declares a dynamic dimension."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int | str | None],
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
    ) -> None:
        sizes: list[int | str | None] = []
        for size in shape:
            if size is None or isinstance(size, str):
                sizes.append(size)
            elif isinstance(size, Integral) and size >= 0:
                sizes.append(int(size))
            else:
                raise InputError(
                    f"input {name!r} has the shape {shape};"
                    " each size must be a non-negative integer, a name or None"
                )
        try:
            self.spec = TensorSpec(name, tuple(sizes), np.dtype(dtype), quantization)
        except TypeError as error:
            raise InputError(f"input {name!r} has no valid type: {error}") from error
        dims = (
            size if isinstance(size, int) else make_symbol(size or f"{name}_{axis}", 1)
            for axis, size in enumerate(self.spec.shape)
        )
        super().__init__(nodes.Input(name, TensorType(tuple(dims), self.spec.dtype)), quantization)


def constant(values: ArrayLike, quantization: Quantization | None = None) -> Tensor:
    """Return a tensor with a copy of `values`. Use it to give weights a quantization."""
    array = np.array(values)
    return Tensor(Constant(array.astype(array.dtype.newbyteorder("="), copy=False)), quantization)


def convert_to_tensor(operand: Operand, other_operand: Tensor) -> Tensor:
    """Convert an array or a scalar to a constant of the dtype that `other_operand` computes in."""
    if isinstance(operand, Tensor):
        return operand
    array = np.asarray(operand)
    dtype = FLOAT32 if other_operand.quantization else other_operand.dtype
    if array.dtype.kind not in "biuf" or (
        dtype.kind != "f" and np.any(array.astype(dtype) != array)
    ):
        raise InputError(f"values of type {array.dtype} cannot be converted exactly to {dtype}")
    return constant(array.astype(dtype))


def apply_layer(
    name: str,
    operands: Sequence[Tensor],
    quantization: Quantization | None = None,
    dtype: DTypeLike | None = None,
    **attributes: Any,
) -> Tensor:
    """Apply layer `name` to the dequantized operands, and quantize the result if requested."""
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise InputError(
                f"{name} takes a tensor, such as a ulna.Input, not {type(operand).__name__}"
            )
    result_quantization = None
    if quantization:
        quantized_dtype = dtype or next((x.dtype for x in operands if x.quantization), np.int8)
        result_quantization = quantization, np.dtype(quantized_dtype)
    layer = Layer(name, attributes, tuple(x.quantization for x in operands), result_quantization)
    # This node only infers the type. Compilation applies `layer` again and keeps its guards.
    with record_guards({}):
        node = layer(*(x.node for x in operands))
    return Tensor(node, quantization, layer, operands)


def apply_binary_layer(
    name: str,
    x: Operand,
    y: Operand,
    quantization: Quantization | None = None,
) -> Tensor:
    """Apply layer `name` to two operands, of which either may be an array or a scalar."""
    tensors = [operand for operand in (x, y) if isinstance(operand, Tensor)]
    other_operand = tensors[0] if tensors else constant(np.float32(0))
    return apply_layer(
        name,
        [convert_to_tensor(x, other_operand), convert_to_tensor(y, other_operand)],
        quantization,
    )
