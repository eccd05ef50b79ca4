"""Ops, and the nodes that apply them to other nodes. A node's op and operands are immutable."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Final, NamedTuple, Self, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna._limits import limits
from ulna.ir.dims import Dim, Expr
from ulna.ir.types import Array, TensorType, TupleType


class SourceLocation(NamedTuple):
    """Identifies a node of the model file."""

    node_index: int
    op_type: str
    name: str
    output_name: str
    """The name of the node's first output."""


class Op(ABC):
    """The semantics of a node. Subclasses are frozen dataclasses, with a field per attribute.

    Each op declares its own operands, so `infer` and `evaluate` have an open signature here.
    """

    label: ClassVar[str]
    """The public name in `step.kernel`: the class name, unless the class body sets another."""
    foldable: ClassVar[bool] = True
    """Whether the op may be evaluated at compile time, or once for two identical nodes."""
    is_layout_transform: ClassVar[bool] = False
    """Whether the op only permutes the axes."""
    accepts_shared_sequences: ClassVar[bool] = False
    """Whether `evaluate` takes a sequence as a `SharedSequence` too, and not only as a list."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "label" not in vars(cls):
            cls.label = cls.__name__

    @abstractmethod
    def infer(self, *args: Any, **kwargs: Any) -> TensorType:
        """Validate the operand types, and return the result type. Kernels rely on these checks."""

    @abstractmethod
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the result from the operand arrays in NumPy. This defines the op."""

    def count_macs(self, node: Node) -> Dim:
        """Return the number of multiply-accumulate operations that `node` performs."""
        return 0

    def __call__(self, *inputs: Node) -> Node:
        return Node(self, inputs)

    def resolve_dims(self, evaluate: Callable[[Dim], Dim]) -> Self:
        """Return this op with `evaluate` applied to each dynamic dimension in its attributes."""
        resolved: Self = _resolve_attribute(self, evaluate)
        return resolved

    def get_dynamic_dims(self) -> list[Dim]:
        """Return the dynamic dimensions in the attributes."""
        dynamic_dims: list[Dim] = []

        def record_dim(dim: Dim) -> Dim:
            dynamic_dims.append(dim)
            return dim

        self.resolve_dims(record_dim)
        return dynamic_dims


def _resolve_attribute(attribute: Any, evaluate: Callable[[Dim], Dim]) -> Any:
    if isinstance(attribute, Expr):
        return evaluate(attribute)
    if type(attribute) is tuple:
        return tuple(_resolve_attribute(item, evaluate) for item in attribute)
    if dataclasses.is_dataclass(attribute) and not isinstance(attribute, type | TensorType):
        fields = {
            field.name: getattr(attribute, field.name) for field in dataclasses.fields(attribute)
        }
        resolved = {name: _resolve_attribute(value, evaluate) for name, value in fields.items()}
        return attribute if resolved == fields else type(attribute)(**resolved)
    return attribute


class Node[OpT: Op = Op]:
    """The result of applying `op` to `inputs`. `has_op` narrows a `Node` to a `Node[OpT]`.

    `source_locations` lists the nodes of the model file that this node implements.
    """

    __match_args__ = ("op", "inputs")
    __slots__ = ("inputs", "op", "source_locations", "type")

    def __init__(self, op: OpT, inputs: Iterable[Node] = ()) -> None:
        self.op: Final = op
        self.inputs = tuple(inputs)
        self.type: TensorType = op.infer(*(operand.type for operand in self.inputs))
        self.source_locations: tuple[SourceLocation, ...] = ()
        limits.enforce("rank", self.rank, "a tensor's rank")
        # Skip zero sizes: the other sizes of an empty tensor still determine its strides.
        element_count = math.prod(size for size in self.shape if isinstance(size, int) and size)
        limits.enforce("memory", element_count * self.dtype.itemsize, "a tensor's size in bytes")

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def with_inputs(self, inputs: Iterable[Node]) -> Node[OpT]:
        """Return a node with the same op and source locations, applied to `inputs`."""
        inputs = tuple(inputs)
        if inputs == self.inputs:
            return self
        node = Node(self.op, inputs)
        node.source_locations = self.source_locations
        return node

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__}: {self.type}>"


def has_op[OpT: Op](node: Node, op_type: type[OpT]) -> TypeGuard[Node[OpT]]:
    """Return whether the op of `node` is an instance of `op_type`."""
    return isinstance(node.op, op_type)


@dataclass(frozen=True)
class Placeholder(Op):
    """The op of a node whose value is provided and not computed: an input or a constant."""

    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def evaluate(self) -> Array:
        raise TypeError("a Placeholder has no computation; read the input or the constant instead")


class Input(Node):
    """A tensor that the caller provides."""

    __match_args__ = ("name",)
    __slots__ = ("name",)

    def __init__(self, name: str, type: TensorType) -> None:
        super().__init__(Placeholder(type))
        self.name = name


class Constant(Node):
    """A tensor whose value is available at compile time."""

    __match_args__ = ("value",)
    __slots__ = ("value",)

    def __init__(self, value: ArrayLike, dtype: DTypeLike | None = None) -> None:
        self.value: Array = np.asarray(value, dtype)
        super().__init__(Placeholder(TensorType(self.value.shape, self.value.dtype)))


@dataclass(frozen=True)
class TupleGetItem(Op):
    """Select result `index` of a node of `TupleType`."""

    index: int

    def infer(self, tuple_type: TupleType) -> TensorType:
        return tuple_type.members[self.index]

    def evaluate(self, results: tuple[Any, ...]) -> Any:
        return results[self.index]


def unpack_tuple(node: Node) -> list[Node]:
    """Return a node for each result of `node`."""
    if isinstance(node.type, TupleType):
        return [TupleGetItem(index)(node) for index in range(len(node.type.members))]
    return [node]
