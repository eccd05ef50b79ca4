"""Rewrites reductions to forms that use every vector lane and make fewer passes over memory."""

import functools
from typing import Final

from ulna.backends.cpu.kernels.reduction import Variance, WideSum
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import FLOAT32
from ulna.ops.elementwise import Add, Cast, Div, Function, Max, Min, Mul, Sub
from ulna.ops.movement import Slice
from ulna.ops.reduction import Reduce, Softmax

_MAX_UNROLLED_CHANNELS: Final = 6
_MIN_UNROLLED_PIXELS: Final = 256
_MIN_SPLIT_SIDE_PIXELS: Final = 7
_MAX_SUMMED_BYTES: Final = (1 << 23) - 1
"""The sum of this many 8-bit integers fits in an int32."""
_BINARY_OPS: Final = {"sum": Add(), "max": Max(), "min": Min()}


def fuse_variance(node: Node, uses: UseCounts) -> Node | None:
    """mean((x - center) ** 2)  ->  Variance(x, center), which stores no intermediate tensor."""
    match node:
        case Node(Reduce("mean", axes), [Node(Mul(), [Node(Sub(), [x, center]) as left, right])]):
            is_variance = left is right and x.type == left.type and center.type == node.type
            if is_variance and node.dtype == FLOAT32:
                return Variance(axes)(x, center)
    return None


def split_spatial_reduction(node: Node, uses: UseCounts) -> Node | None:
    """Reduce an image along its width first, which can be pipelined with the image's producer."""
    match node:
        case Node(Reduce("mean", (1, 2)) | Variance((1, 2)), [x, *center]) if x.rank == 4:
            _, height, width, _ = x.shape
        case _:
            return None
    if min(get_size_hint(height), get_size_hint(width)) < _MIN_SPLIT_SIDE_PIXELS:
        return None
    if x.dtype == FLOAT32:
        row_reduction = Variance((2,)) if center else Reduce("mean", (2,))
        return Reduce("mean", (1,))(row_reduction(x, *center))
    pixel_count = height * width
    if x.dtype.itemsize == 1 and isinstance(pixel_count, int) and pixel_count <= _MAX_SUMMED_BYTES:
        integer_sum = Reduce("sum", (1,))(WideSum("sum", (2,))(x))
        return Div()(Cast(FLOAT32)(integer_sum), Constant(pixel_count, FLOAT32))
    return None


def unroll_channel_reduction(node: Node, uses: UseCounts) -> Node | None:
    """Rewrite a reduction over a few channels to elementwise ops, which vectorize over pixels."""
    match node:
        case Node(Softmax(axis), [x]) if _is_over_few_channels(x, (axis,)):
            exponentials = Function("exp")(Sub()(x, Reduce("max", (axis,))(x)))
            return Div()(exponentials, Reduce("sum", (axis,))(exponentials))
        case Node(Reduce(name, axes), [x]) if name in _BINARY_OPS:
            if _is_over_few_channels(x, axes):
                indices = range(get_size_hint(x.shape[-1]))
                channels = (Slice(x.rank - 1, index, 1)(x) for index in indices)
                return functools.reduce(_BINARY_OPS[name], channels)
    return None


def _is_over_few_channels(x: Node, axes: tuple[int, ...]) -> bool:
    if x.rank < 4 or axes != (x.rank - 1,):
        return False
    channel_count = x.shape[-1]
    return (
        isinstance(channel_count, int)
        and 1 < channel_count <= _MAX_UNROLLED_CHANNELS
        and get_size_hint(x.type.size) >= _MIN_UNROLLED_PIXELS * channel_count
    )
