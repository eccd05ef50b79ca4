"""Lowering rules that the cpu and gpu backends share. Each rewrites an op into simpler ones."""

import dataclasses
import math
from typing import Final

from ulna.ir.dims import get_size_hint, is_static, require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ops import build
from ulna.ops.elementwise import Add
from ulna.ops.folding import ConstantFolder
from ulna.ops.generators import PadSourceIndices
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, ConvTranspose
from ulna.ops.movement import Broadcast, Concat, Pad, Slice
from ulna.ops.pooling import Pool
from ulna.ops.reduction import Softmax
from ulna.ops.window import Window

_MAX_EXPANSION_BYTES: Final = 64 << 20
_MAX_EXPANSION_FACTOR: Final = 16


def get_excessive_expansion_reason(conv: Node) -> str | None:
    """Explain why a convolution's padded input or dilated weights must not be materialized."""
    image, weights, _ = conv.inputs
    if isinstance(conv.op, ConvTranspose):
        extents = zip(conv.op.window.spans, conv.op.window.strides, strict=True)
        tap_count = math.prod(max(span, stride) for span, stride in extents)
        name = "dilated weights"
        element_count = weights.shape[0] * tap_count * weights.shape[-1]
    else:
        assert isinstance(conv.op, Conv)
        axes = zip(image.shape[1:-1], conv.op.window.pads, strict=True)
        pixel_count = math.prod(get_size_hint(size + sum(pads)) for size, pads in axes)
        name = "padded input"
        element_count = image.shape[0] * pixel_count * image.shape[-1]
    expanded_bytes = get_size_hint(element_count) * conv.dtype.itemsize
    operand_bytes = sum(get_size_hint(tensor.type.nbytes) for tensor in (conv, image, weights))
    if expanded_bytes > max(_MAX_EXPANSION_BYTES, _MAX_EXPANSION_FACTOR * operand_bytes):
        return f"the {name} would take {expanded_bytes:,} bytes"
    return None


def lower_window_to_2d(node: Node, uses: UseCounts) -> Node | None:
    """Rewrite a convolution or a pool with a 1-D or a 3-D window to ones with 2-D windows."""
    match node.op, node.rank:
        case Conv() | Pool() as op, 3:
            return _lower_1d_window(node, op)
        case Conv() as op, 5:
            return _lower_3d_conv(node, op)
        case Pool() as op, 5:
            return _lower_3d_pool(node, op)
    return None


def _lower_1d_window(node: Node, op: Conv | Pool) -> Node:
    """Treat the signal as an image with one row."""
    operands = [
        fold_constant(build.unsqueeze(operand, [1])) if operand.rank == 3 else operand
        for operand in node.inputs
    ]
    op_2d = dataclasses.replace(op, window=extract_window_axis(op.window, 0, target_axis=1))
    return build.reshape(op_2d(*operands), *node.shape)


def _lower_3d_pool(node: Node, op: Pool) -> Node:
    """Pool each depth plane, and then pool along the depth."""
    (volume,) = node.inputs
    batch, depth, height, width, channels = volume.shape
    plane_pool = dataclasses.replace(op, window=_drop_depth_axis(op.window))
    planes = plane_pool(build.reshape(volume, batch * depth, height, width, channels))
    flat_planes = build.reshape(planes, batch, depth, planes.shape[1] * planes.shape[2], channels)
    depth_pool = dataclasses.replace(op, window=extract_window_axis(op.window, 0, target_axis=0))
    return build.reshape(depth_pool(flat_planes), *node.shape)


def _lower_3d_conv(node: Node, op: Conv) -> Node:
    """Sum one 2-D convolution for each tap along the depth."""
    volume, weights, bias = node.inputs
    batch, _, *plane_shape = volume.shape
    output_depth = node.shape[1]
    window = op.window
    plane_conv = dataclasses.replace(op, window=_drop_depth_axis(window))
    pads = ((0, 0), window.pads[0], (0, 0), (0, 0), (0, 0))
    padded = Pad(pads)(volume, build.make_constant_like(volume, op.zero_point))
    accumulator = None
    for tap in range(window.kernel[0]):
        planes = Slice(1, tap * window.dilations[0], output_depth, window.strides[0])(padded)
        images = build.reshape(planes, batch * output_depth, *plane_shape)
        tap_weights = fold_constant(build.squeeze(Slice(1, tap, 1)(weights), [1]))
        tap_bias = bias if tap == 0 else build.make_zeros(bias, bias.shape[0])
        term = plane_conv(images, tap_weights, tap_bias)
        accumulator = Add()(term, accumulator) if accumulator else term
    assert accumulator is not None
    return build.reshape(accumulator, *node.shape)


def _drop_depth_axis(window: Window) -> Window:
    return Window(window.kernel[1:], window.strides[1:], window.dilations[1:], window.pads[1:])


def lower_pad(node: Node, uses: UseCounts) -> Node | None:
    """Rewrite a `Pad` axis by axis: to a `Concat` in constant mode, and otherwise to a `Gather`.

    Buffer assignment then writes the operand of a constant `Pad` in place.
    """
    if not isinstance(node.op, Pad):
        return None
    x, fill = node.inputs
    for axis, (before, after) in reversed(list(enumerate(node.op.pads))):
        if (before, after) == (0, 0):
            continue
        if node.op.mode == "constant":
            operands = [x]
            if before != 0:
                operands.insert(0, Broadcast(x.type.with_axis(axis, before).shape)(fill))
            if after != 0:
                operands.append(Broadcast(x.type.with_axis(axis, after).shape)(fill))
            x = Concat(axis)(*operands)
        else:
            x = Gather(axis)(x, PadSourceIndices(x.shape[axis], before, after, node.op.mode)())
    return x


def flatten_gather_indices(node: Node, uses: UseCounts) -> Node | None:
    """Rewrite a `Gather` to take 1-D indices, or to a `Slice` if its one index is a constant."""
    if not isinstance(node.op, Gather):
        return None
    x, indices = node.inputs
    axis = node.op.axis
    if isinstance(indices, Constant) and indices.value.size == 1 and is_static([x.shape[axis]]):
        (size,) = require_static([x.shape[axis]])
        index = indices.value.item()
        min_index = -size if node.op.allow_negative else 0
        if min_index <= index < size:
            return build.reshape(Slice(axis, index % size, 1)(x), *node.shape)
    if isinstance(indices.op, Broadcast):  # Each distinct index is gathered once.
        distinct_indices = build.expand_to_rank(indices.inputs[0], indices.rank)
        return Broadcast(node.shape)(node.op(x, distinct_indices))
    if indices.rank == 1:
        return None
    flat_indices = fold_constant(build.reshape(indices, indices.type.size))
    return build.reshape(node.op(x, flat_indices), *node.shape)


def move_softmax_axis_last(node: Node, uses: UseCounts) -> Node | None:
    """Rewrite a `Softmax` along another axis to one along the last, between two transposes."""
    match node:
        case Node(Softmax(axis), [x]) if axis != x.rank - 1:
            return build.move_axis(Softmax(x.rank - 1)(build.move_axis(x, axis, -1)), -1, axis)
    return None


def extract_window_axis(window: Window, axis: int, target_axis: int) -> Window:
    """Return a 2-D window with `axis` of `window` as its `target_axis`, and size 1 in the other."""
    extracted = window.kernel[axis], window.strides[axis], window.dilations[axis], window.pads[axis]
    identity = 1, 1, 1, (0, 0)
    axes = (extracted, identity) if target_axis == 0 else (identity, extracted)
    return Window(*zip(*axes, strict=True))


def fold_constant(node: Node) -> Node:
    """Fold a chain of unary ops on a constant, so that a kernel can pack the result as weights."""
    root = node
    while len(root.inputs) == 1 and not root.op.get_dynamic_dims():
        root = root.inputs[0]
    return Constant(ConstantFolder().fold_to_array(node)) if isinstance(root, Constant) else node
