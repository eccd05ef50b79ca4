"""Folds explicit padding into the window of the convolution that reads it."""

import dataclasses

from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import MatchFailure, UseCounts
from ulna.ops.linear import Conv
from ulna.ops.movement import Pad


def fold_pad_into_conv(node: Node, uses: UseCounts) -> Node | MatchFailure | None:
    """conv(pad(x), w, b)  ->  conv(x, w, b), with the pads added to those of the window."""
    match node:
        case Node(Conv() as conv, [Node(Pad(pads, "constant"), [x, Constant(fill)]), *parameters]):
            pass
        case _:
            return None
    if pads[0] != (0, 0) or pads[-1] != (0, 0):
        return MatchFailure("the batch axis or the channel axis is padded")
    if fill != conv.zero_point:
        return MatchFailure(f"the padding value is {fill}, but must be {conv.zero_point}")
    if 0 in x.shape:
        return MatchFailure(f"the unpadded image {x.type} is empty")
    merged_pads = [
        (window_pad[0] + explicit_pad[0], window_pad[1] + explicit_pad[1])
        for window_pad, explicit_pad in zip(conv.window.pads, pads[1:-1], strict=True)
    ]
    return dataclasses.replace(conv, window=conv.window.with_pads(merged_pads))(x, *parameters)
