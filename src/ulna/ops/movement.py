"""Data movement ops, which rearrange elements without arithmetic."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.dims import Dim, Shape, maximum, minimum, multiply_dims, require_static
from ulna.ir.guards import require_at_least, require_equal
from ulna.ir.nodes import Op
from ulna.ir.types import Array, TensorType
from ulna.ops.elementwise import broadcast_shapes, require_same_dtype
from ulna.ops.reduction import validate_axes


class Movement(Op):
    """Every element of the result is an element of an operand."""


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        message = f"{x} cannot be reshaped to {list(self.shape)}"
        for size in self.shape:
            require_at_least(size, 0, message)
        require_equal(x.size, multiply_dims(self.shape), message)
        return x.with_shape(*self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(require_static(self.shape))


@dataclass(frozen=True)
class Transpose(Movement):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]
    is_layout_transform = True

    @property
    def inverse(self) -> Transpose:
        return Transpose(tuple(map(self.order.index, range(len(self.order)))))

    def preserves_element_order(self, shape: Shape) -> bool:
        """Return whether only axes of size 1 move, for an operand of `shape`."""
        nonunit_axes = [axis for axis in self.order if shape[axis] != 1]
        return nonunit_axes == sorted(nonunit_axes)

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ShapeError(f"{list(self.order)} is not a permutation of the axes of {x}")
        return x.with_shape(*(x.shape[axis] for axis in self.order))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Slice(Movement):
    """Select the indices `start + i * step` along `axis`, for each `i` below `count`."""

    axis: int
    start: Dim
    count: Dim
    step: int = 1

    def infer(self, x: TensorType) -> TensorType:
        validate_axes(x, self.axis)
        message = f"{self} is outside {x}"
        if not self.step:
            raise ShapeError("a slice cannot have a step of zero")
        require_at_least(self.count, 0, message)
        for endpoint in self.start, self.start + (self.count - 1) * self.step:
            # The factor `minimum(count, 1)` exempts an empty slice from the bounds check.
            require_at_least(endpoint * minimum(self.count, 1), 0, message)
            require_at_least(
                (x.shape[self.axis] - 1 - endpoint) * minimum(self.count, 1), 0, message
            )
        return x.with_axis(self.axis, self.count)

    def evaluate(self, x: Array) -> Array:
        start, count = require_static((self.start, self.count))
        before = (slice(None),) * self.axis
        return x[*before, start :: self.step][*before, :count]


@dataclass(frozen=True)
class Broadcast(Movement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        message = f"{x} cannot be broadcast to {list(self.shape)}"
        common_shape = broadcast_shapes(x.shape, self.shape)
        if len(common_shape) != len(self.shape):
            raise ShapeError(message)
        for size, target_size in zip(common_shape, self.shape, strict=True):
            require_at_least(target_size, 0, message)
            require_equal(size, target_size, message)
        return x.with_shape(*self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, require_static(self.shape))


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        message = (
            f"{', '.join(map(str, operands[:8]))} cannot be concatenated along axis {self.axis}"
        )
        if not operands or any(operand.rank != operands[0].rank for operand in operands):
            raise ShapeError(message)
        validate_axes(operands[0], self.axis)
        shape = list(operands[0].shape)
        for operand in operands[1:]:
            for axis, size in enumerate(operand.shape):
                if axis == self.axis:
                    shape[axis] += size
                else:
                    shape[axis] = require_equal(shape[axis], size, message)
        return TensorType(
            tuple(shape), require_same_dtype(*(operand.dtype for operand in operands))
        )

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Pad(Movement):
    """Pad each axis by `(before, after)`. The second operand is the scalar fill value."""

    pads: tuple[tuple[Dim, Dim], ...]
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        if len(self.pads) != x.rank or fill.rank:
            raise ShapeError(f"{x} cannot be padded by {list(self.pads)} with {fill}")
        shape = []
        for size, (before, after) in zip(x.shape, self.pads, strict=True):
            require_at_least(minimum(before, after), 0, f"a pad is negative: {before}, {after}")
            if self.mode != "constant":
                message = f"an empty axis of {x} cannot be padded in mode {self.mode!r}"
                require_at_least(size, minimum(maximum(before, after), 1), message)
            shape.append(before + size + after)
        return TensorType(tuple(shape), require_same_dtype(x.dtype, fill.dtype))

    def evaluate(self, x: Array, fill: Array) -> Array:
        if not x.ndim:
            return x
        pads = np.array([require_static(pair) for pair in self.pads])
        if self.mode == "constant":
            return np.pad(x, pads, constant_values=fill)
        return np.pad(x, pads, self.mode)


def match_reshape_axes(
    input_shape: Shape, output_shape: Shape
) -> list[tuple[list[int], list[int]]] | None:
    """Pair each group of input axes with the group of output axes that a reshape turns it into.

    Axes of size 1 are omitted. Return `None` if some axes remain without a counterpart.
    """
    input_axes = [axis for axis, size in enumerate(input_shape) if size != 1]
    output_axes = [axis for axis, size in enumerate(output_shape) if size != 1]
    groups = []
    while input_axes and output_axes:
        matching_counts = (
            (input_count, output_count)
            for input_count in range(1, len(input_axes) + 1)
            for output_count in range(1, len(output_axes) + 1)
            if multiply_dims(input_shape[axis] for axis in input_axes[:input_count])
            == multiply_dims(output_shape[axis] for axis in output_axes[:output_count])
        )
        input_count, output_count = next(matching_counts, (len(input_axes), len(output_axes)))
        groups.append((input_axes[:input_count], output_axes[:output_count]))
        del input_axes[:input_count]
        del output_axes[:output_count]
    return None if input_axes or output_axes else groups
