"""Lowers a transposed convolution to ordinary convolutions whose outputs are interleaved.

Along each axis, output `cell * stride + phase` sums the taps whose dilated position is
`offset * stride + phase`, each times input `cell - offset`. So each phase is a convolution.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulna._limits import limits
from ulna.ir.dims import Dim, ceil_div, maximum
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import Array
from ulna.ops import build
from ulna.ops.linear import Conv, ConvTranspose
from ulna.ops.movement import Broadcast, Concat, Slice
from ulna.ops.window import Window


class _PhaseGroup(NamedTuple):
    """Consecutive phases of one axis that have taps at the same offsets."""

    phases: Sequence[int]
    offsets: Sequence[int]


def lower_transposed_conv(node: Node, uses: UseCounts) -> Node | None:
    """Rewrite a `ConvTranspose` to one convolution per phase group, with interleaved results."""
    match node:
        case Node(ConvTranspose(window) as op, [x, Constant(weights), Constant(bias)]):
            rank = len(window.kernel)
        case _:
            return None
    split_weights = _split_weights(weights, window)
    # The padding after the image that reaches the end of the result, output padding included.
    overhangs = [
        maximum(ceil_div(size + sum(pads), stride) - input_size, 0)
        for size, pads, stride, input_size in zip(
            node.shape[1:-1], window.pads, window.strides, x.shape[1:-1], strict=True
        )
    ]

    def build_phases(outer_groups: list[_PhaseGroup]) -> Node:
        axis = len(outer_groups)
        if axis == rank:
            return _build_conv(op, x, split_weights, bias, outer_groups, overhangs)
        groups = _group_phases(window, axis, is_float=node.dtype.kind == "f")
        operands = [build_phases([*outer_groups, group]) for group in groups]
        return Concat(2 + rank + axis)(*operands) if len(operands) > 1 else operands[0]

    y = _interleave_phases(build_phases([]), window.strides)
    for axis, (before, _) in enumerate(window.pads, 1):
        if (before, node.shape[axis]) != (0, y.shape[axis]):
            y = Slice(axis, before, node.shape[axis])(y)
    return y


def _split_weights(weights: Array, window: Window) -> Array:
    """Return `[filter, offset, phase, offset, phase, ..., channel]`, with zeros between taps."""
    axes = zip(window.spans, window.strides, strict=True)
    split_sizes = [(-(-span // stride), stride) for span, stride in axes]
    shape = len(weights), *map(math.prod, split_sizes), weights.shape[-1]
    limits.enforce(
        "memory",
        math.prod(shape) * weights.itemsize,
        "the size of a transposed convolution's filters",
    )
    dilated = np.zeros(shape, weights.dtype)
    taps = (slice(0, span, step) for span, step in zip(window.spans, window.dilations, strict=True))
    dilated[:, *taps] = weights
    return dilated.reshape(len(weights), *itertools.chain(*split_sizes), weights.shape[-1])


def _group_phases(window: Window, axis: int, *, is_float: bool) -> list[_PhaseGroup]:
    """Integer phases share one window, filled with zeros. In floats, `0 * inf` would be NaN."""
    stride = window.strides[axis]
    span = window.spans[axis]
    if not is_float:
        return [_PhaseGroup(range(stride), range(-(-span // stride)))]
    offsets_by_phase: list[list[int]] = [[] for _ in range(stride)]
    for position in range(0, span, window.dilations[axis]):
        offsets_by_phase[position % stride].append(position // stride)
    groups = itertools.groupby(range(stride), offsets_by_phase.__getitem__)
    return [_PhaseGroup(list(phases), offsets) for offsets, phases in groups]


def _build_conv(
    op: ConvTranspose,
    x: Node,
    split_weights: Array,
    bias: Array,
    phase_groups: Sequence[_PhaseGroup],
    overhangs: Sequence[Dim],
) -> Node:
    """Compute one phase group of each axis, as `[batch, *cells, group, *phases, filter]`."""
    phase_counts = [len(group.phases) for group in phase_groups]
    cell_counts = [size + extra for size, extra in zip(x.shape[1:-1], overhangs, strict=True)]
    shape = x.shape[0], *cell_counts, op.groups, *phase_counts, len(bias) // op.groups
    biases = np.tile(bias.reshape(op.groups, 1, -1), (1, math.prod(phase_counts), 1))
    offsets = [group.offsets for group in phase_groups]
    if not all(offsets):
        return Broadcast(shape)(Constant(biases.reshape(op.groups, *phase_counts, -1)))

    weights = split_weights
    for axis, group in enumerate(phase_groups):
        weights = weights.take(group.offsets[::-1], 1 + 2 * axis).take(group.phases, 2 + 2 * axis)
    weights = weights.reshape(op.groups, -1, *weights.shape[1:])
    tap_axes = range(2, weights.ndim - 1, 2)
    phase_axes = range(3, weights.ndim - 1, 2)
    kernel = [*map(len, offsets)]
    weights = weights.transpose(0, *phase_axes, 1, *tap_axes, -1)
    window = Window.create(
        kernel,
        dilations=[taps[1] - taps[0] if len(taps) > 1 else 1 for taps in offsets],
        pads=[(taps[-1], extra - taps[0]) for taps, extra in zip(offsets, overhangs, strict=True)],
    )
    filters = Constant(weights.reshape(-1, *kernel, weights.shape[-1]))
    y = Conv(window, op.groups, op.zero_point)(x, filters, Constant(biases.ravel()))
    return build.reshape(y, *shape)


def _interleave_phases(y: Node, strides: Sequence[int]) -> Node:
    """`[batch, *cells, group, *phases, filter]`  ->  `[batch, *(cells * phases), channel]`."""
    rank = len(strides)
    batch, *cell_counts, group_count = y.shape[: rank + 2]
    spatial_axes = (n for axis in range(rank) for n in (1 + axis, 2 + rank + axis))
    sizes = (count * stride for count, stride in zip(cell_counts, strides, strict=True))
    interleaved = build.transpose(y, 0, *spatial_axes, 1 + rank, y.rank - 1)
    return build.reshape(interleaved, batch, *sizes, group_count * y.shape[-1])
