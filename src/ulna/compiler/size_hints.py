"""Calibrates the size hints of a graph's dynamic dimensions against the graph's own strides.

A model that divides its input's length by 320 is not run on 256 samples. Kernels that were tuned
for that size would compute the later layers one pixel at a time.
"""

from typing import Final

from ulna.ir.dims import Dim, SymbolOrigin, collect_symbols, get_size_hint, multiply_dims
from ulna.ir.graph import Graph
from ulna.ops.linear import LinearOp

_MIN_PIXEL_COUNT: Final = 32
"""The dynamic dimensions of each convolution and matrix product should multiply to this."""
_MAX_DOUBLING_COUNT: Final = 10


def calibrate_size_hints(graph: Graph) -> None:
    """Double the hints of the input dimensions, other than the batch, until no layer is tiny."""
    pixel_counts = dict.fromkeys(
        multiply_dims(dim for dim in node.shape if not isinstance(dim, int))
        for node in graph.nodes
        if isinstance(node.op, LinearOp)
    )
    for pixel_count in pixel_counts:
        _raise_size_hints(pixel_count)


def _raise_size_hints(pixel_count: Dim) -> None:
    """Raise the hint of `pixel_count` to the minimum, or change nothing if that is impossible."""
    initial_hints = {
        symbol: symbol.size_hint
        for symbol in collect_symbols([pixel_count])
        if symbol.origin is SymbolOrigin.INPUT_SHAPE and symbol.size_hint > 1
    }
    for shift in range(_MAX_DOUBLING_COUNT + 1):
        for symbol, hint in initial_hints.items():
            symbol.size_hint = hint << shift
        if get_size_hint(pixel_count) >= _MIN_PIXEL_COUNT:
            return
    for symbol, hint in initial_hints.items():
        symbol.size_hint = hint
