"""Elementwise ops. Each has one formula, from which every backend generates its code."""

import operator
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Final

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.dims import Shape
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import BOOL, Array, DType, TensorType
from ulna.ops.math import NUMPY, Math, Number


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Apply NumPy's broadcasting rule. A dynamic dimension is guarded to equal the other sizes."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        size = sizes.pop() if sizes else 1
        for other_size in sizes:
            if other_size != size:
                size = require_equal(size, other_size, f"the shapes {shapes} do not broadcast")
        result.append(size)
    return tuple(result)


def require_same_dtype(*dtypes: DType) -> DType:
    """Return the common dtype. Raise `ShapeError` if `dtypes` differ."""
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise ShapeError(f"the operands differ in type: {', '.join(map(str, dtypes))}")
    return dtypes[0]


class Elementwise(Op):
    """An op that computes each result element from the same element of its broadcast operands."""

    @abstractmethod
    def formula(self, math: Math, *args: Any, **kwargs: Any) -> Number:
        """Compute one element from the operands, using only Python's operators and `math`."""

    def result_dtype(self, *dtypes: DType) -> DType:
        return require_same_dtype(*dtypes)

    def infer(self, *operands: TensorType) -> TensorType:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return TensorType(shape, self.result_dtype(*(operand.dtype for operand in operands)))

    def evaluate(self, *operands: Array) -> Array:
        dtype = self.result_dtype(*(operand.dtype for operand in operands))
        return np.asarray(self.formula(NUMPY, *operands), dtype)


@dataclass(frozen=True)
class Copy(Elementwise):
    """The identity. It also accepts values that are not tensors."""

    accepts_shared_sequences = True

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]

    def formula(self, math: Math, x: Number) -> Number:
        return x


@dataclass(frozen=True)
class Add(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return x + y


@dataclass(frozen=True)
class Sub(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return x - y


@dataclass(frozen=True)
class Mul(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return x * y


@dataclass(frozen=True)
class Div(Elementwise):
    """Integer division truncates toward zero, and a division by zero gives zero."""

    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return math.divide(x, y)


@dataclass(frozen=True)
class FloorDiv(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        if x.dtype.kind not in "iu":
            return math.call("floor", x / y)
        quotient = math.divide(x, y)
        is_rounded_up = (quotient * y != x) & ((x < 0) ^ (y < 0)) & (y != 0)
        return math.where(is_rounded_up, quotient - 1, quotient)


@dataclass(frozen=True)
class Max(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return math.maximum(x, y)


@dataclass(frozen=True)
class Min(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return math.minimum(x, y)


@dataclass(frozen=True)
class Neg(Elementwise):
    def formula(self, math: Math, x: Number) -> Number:
        return -x


@dataclass(frozen=True)
class Function(Elementwise):
    """A function of `Math.call`: `erf`, or any NumPy ufunc such as `exp`, `sqrt` or `power`."""

    name: str
    _PREDICATES: ClassVar[frozenset[str]] = frozenset({"isnan", "isinf", "isfinite"})

    def result_dtype(self, *dtypes: DType) -> DType:
        return BOOL if self.name in self._PREDICATES else require_same_dtype(*dtypes)

    def formula(self, math: Math, *operands: Number) -> Number:
        return math.call(self.name, *operands)


_COMPARISONS: Final = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Compare(Elementwise):
    relation: str

    def result_dtype(self, *dtypes: DType) -> DType:
        require_same_dtype(*dtypes)
        return BOOL

    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return _COMPARISONS[self.relation](x, y)


@dataclass(frozen=True)
class And(Elementwise):
    """Logical on booleans and bitwise on integers, as are `Or`, `Xor` and `Not`."""

    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return x & y


@dataclass(frozen=True)
class Or(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return x | y


@dataclass(frozen=True)
class Xor(Elementwise):
    def formula(self, math: Math, x: Number, y: Number) -> Number:
        return x ^ y


@dataclass(frozen=True)
class Not(Elementwise):
    def formula(self, math: Math, x: Number) -> Number:
        return ~x


@dataclass(frozen=True)
class Where(Elementwise):
    def result_dtype(self, *dtypes: DType) -> DType:
        require_same_dtype(dtypes[0], BOOL)
        return require_same_dtype(*dtypes[1:])

    def formula(self, math: Math, condition: Number, x: Number, y: Number) -> Number:
        return math.where(condition, x, y)


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: DType

    def result_dtype(self, *dtypes: DType) -> DType:
        return self.dtype

    def formula(self, math: Math, x: Number) -> Number:
        return math.cast(x, self.dtype)
