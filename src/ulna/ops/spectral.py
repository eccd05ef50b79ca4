"""Fourier transforms. A complex value is represented as a trailing axis of two floats."""

from dataclasses import dataclass

import numpy as np

from ulna.errors import ShapeError
from ulna.ir.graph import sort_topologically, substitute_nodes
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Node, Op
from ulna.ir.types import FLOAT32, FLOAT64, Array, TensorType
from ulna.ops import build
from ulna.ops.movement import Movement, Slice


@dataclass(frozen=True)
class RealFourier(Op):
    """The transform of real values over their last `axes`, as `[..., length // 2 + 1, 2]`."""

    axes: int = 1

    def infer(self, x: TensorType) -> TensorType:
        if not 0 < self.axes <= x.rank or x.dtype not in (FLOAT32, FLOAT64):
            raise ShapeError(f"{x} has no real Fourier transform over {self.axes} axes")
        for size in x.shape[-self.axes :]:
            require_at_least(size, 1, f"an empty axis of {x} has no Fourier transform")
        return x.with_shape(*x.shape[:-1], x.shape[-1] // 2 + 1, 2)

    def evaluate(self, x: Array) -> Array:
        return AsPairs().evaluate(np.fft.rfftn(x, axes=range(-self.axes, 0)))


@dataclass(frozen=True)
class AsComplex(Op):
    """Reinterpret pairs as complex values. `split_complex` usually eliminates this op."""

    def infer(self, pairs: TensorType) -> TensorType:
        if pairs.shape[-1:] != (2,) or pairs.dtype not in (FLOAT32, FLOAT64):
            raise ShapeError(f"{pairs} does not hold real and imaginary parts")
        return TensorType(pairs.shape[:-1], np.promote_types(pairs.dtype, np.complex64))

    def evaluate(self, pairs: Array) -> Array:
        dtype = np.promote_types(pairs.dtype, np.complex64)
        return np.ascontiguousarray(pairs).view(dtype)[..., 0]


@dataclass(frozen=True)
class AsPairs(Op):
    """Reinterpret complex values as pairs of a real and an imaginary part."""

    def infer(self, z: TensorType) -> TensorType:
        if z.dtype.kind != "c":
            raise ShapeError(f"{z} is not complex")
        return TensorType((*z.shape, 2), np.finfo(z.dtype).dtype)

    def evaluate(self, z: Array) -> Array:
        return np.ascontiguousarray(z[..., None]).view(z.real.dtype)


def split_complex(z: Node) -> tuple[Node, Node]:
    """Return the real and imaginary parts. Movement ops that produce `z` are applied to each."""

    def is_source(x: Node) -> bool:
        return not isinstance(x.op, Movement) or x.dtype.kind != "c"

    movement_nodes = sort_topologically([z], skip=is_source)
    sources = [x for node in movement_nodes for x in node.inputs if is_source(x)] or [z]
    pairs = {
        x: x.inputs[0] if isinstance(x.op, AsComplex) else AsPairs()(x)
        for x in sources
        if x is z or x.dtype.kind == "c"
    }

    def build_component(index: int) -> Node:
        components = {
            x: build.squeeze(Slice(x.rank, index, 1)(pair), [-1]) for x, pair in pairs.items()
        }
        return substitute_nodes([z], {x: components.get(x, x) for x in sources})[z]

    return build_component(0), build_component(1)
