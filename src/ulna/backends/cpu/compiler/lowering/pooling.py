"""Rewrites pools to forms that need fewer taps or no transposes."""

import dataclasses
import math
from typing import Final

from ulna.backends.common.lowering import extract_window_axis
from ulna.backends.cpu.kernels.conv.pooling import is_separable
from ulna.ir.dims import get_size_hint
from ulna.ir.nodes import Node
from ulna.ir.rewrite import UseCounts
from ulna.ops import build
from ulna.ops.movement import Transpose
from ulna.ops.pooling import Pool

_MAX_UNSEPARATED_TAPS: Final = 30
_MIN_PLANE_WIDTH: Final = 32


def keep_pool_channels_first(node: Node, uses: UseCounts) -> Node | None:
    """to_nchw(pool(to_nhwc(x)))  ->  a pool over each plane of `x`, as an image of one channel."""
    match node:
        case Node(
            Transpose((0, 3, 1, 2)), [Node(Pool(), [Node(Transpose((0, 2, 3, 1)), [x])]) as pool]
        ):
            if not uses.is_shared(pool) and get_size_hint(node.shape[-1]) >= _MIN_PLANE_WIDTH:
                batch, channels, height, width = x.shape
                planes = build.reshape(x, batch * channels, height, width, 1)
                return build.reshape(pool.op(planes), *node.shape)
    return None


def separate_pool_axes(node: Node, uses: UseCounts) -> Node | None:
    """Rewrite a pool with a large window to a vertical pool followed by a horizontal one."""
    match node:
        case Node(Pool(window) as op, [x]) if node.rank == 4 and is_separable(node):
            if min(window.kernel) > 1 and math.prod(window.kernel) > _MAX_UNSEPARATED_TAPS:
                for axis in (0, 1):
                    axis_window = extract_window_axis(window, axis, target_axis=axis)
                    x = dataclasses.replace(op, window=axis_window)(x)
                return x
    return None
