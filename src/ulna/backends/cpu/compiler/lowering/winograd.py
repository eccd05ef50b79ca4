"""Rewrites float convolutions to Winograd convolutions, where the cost model prefers them."""

import math
from typing import Final

from ulna.backends.cpu.kernels.conv.winograd import select_winograd_op
from ulna.backends.cpu.kernels.gemm.strategies.scaled_int16 import estimate_cycle_ratio
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import get_size_hint, is_static, require_static
from ulna.ir.nodes import Node
from ulna.ir.switches import is_disabled
from ulna.ir.types import FLOAT32
from ulna.ops import build, decompositions
from ulna.ops.linear import Conv
from ulna.ops.movement import Pad, Slice
from ulna.ops.window import Window

_MAX_DILATION: Final = 16


def rewrite_conv(node: Node, target: Target) -> Node | None:
    """Return `node` as a Winograd convolution, or `None` if that is not faster on `target`."""
    if not isinstance(node.op, Conv) or node.op.groups != 1 or node.dtype != FLOAT32:
        return None
    if is_disabled("WinogradKernel"):
        return None
    macs_per_cycle = target.costs.multiplies_per_cycle * target.lane_count
    direct_cycles = get_size_hint(node.op.count_macs(node)) / macs_per_cycle
    if target.use_mixed16:
        filter_count, *filter_shape = require_static(node.inputs[1].shape)
        direct_cycles *= min(estimate_cycle_ratio(math.prod(filter_shape), filter_count, target), 1)
    if node.op.window.dilations != (1, 1):
        return _rewrite_dilated_conv(node, node.op.window, target, direct_cycles)
    winograd_op = select_winograd_op(node, target, direct_cycles)
    return winograd_op(*node.inputs) if winograd_op else None


def _rewrite_dilated_conv(
    node: Node, window: Window, target: Target, direct_cycles: float
) -> Node | None:
    """A dilated window reads one phase of the image, so convolve each phase without dilation."""
    dilations = window.dilations
    has_static_pads = is_static([*window.pads[0], *window.pads[1]])
    if window.strides != (1, 1) or max(dilations) > _MAX_DILATION or not has_static_pads:
        return None
    image, weights, bias = node.inputs
    image_pads = []  # These align the padded image to a multiple of the dilation.
    phase_pads = []
    for size, dilation, pads in zip(image.shape[1:3], dilations, window.pads, strict=True):
        before, after = require_static(pads)
        image_pads.append((before % dilation, -(size + before) % dilation))
        phase_pads.append((before // dilation, -(-after // dilation)))
    padded = Pad(((0, 0), *image_pads, (0, 0)))(image, build.make_constant_like(image, 0))
    is_column = padded.shape[2] == 1 and phase_pads[1] == (0, 0)
    if is_column:  # The phases of a signal are the columns of a view.
        batch_size, length, _, channel_count = padded.shape
        phase_length = length // dilations[0]
        phases = build.reshape(padded, batch_size, phase_length, dilations[0], channel_count)
    else:
        phases = decompositions.space_to_batch(padded, dilations)
    phase_conv = Conv(Window.create(window.kernel, pads=phase_pads))(phases, weights, bias)

    copied_elements = get_size_hint(phases.type.size + phase_conv.type.size)
    copy_cycles = target.costs.copy_cycles * copied_elements / target.lane_count
    winograd_op = select_winograd_op(phase_conv, target, direct_cycles - copy_cycles)
    if winograd_op is None:
        return None
    result = winograd_op(*phase_conv.inputs)
    if is_column:
        batch_size, height, width, filter_count = result.shape
        result = build.reshape(result, batch_size, height * width, 1, filter_count)
    else:
        result = decompositions.batch_to_space(result, dilations)
    return Slice(1, 0, node.shape[1])(Slice(2, 0, node.shape[2])(result))
