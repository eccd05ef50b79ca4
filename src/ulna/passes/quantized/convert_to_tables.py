"""Converts functions of 8- and 16-bit integers to lookup tables, evaluated at compile time."""

from typing import Final

import numpy as np

from ulna.ir.graph import sort_topologically, substitute_nodes
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import UseCounts
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, DType
from ulna.ops.elementwise import Cast, Div, Elementwise, Sub
from ulna.ops.folding import ConstantFolder
from ulna.ops.quantization import Dequantize, Lookup, Quantize
from ulna.ops.reduction import Reduce, Softmax
from ulna.passes.quantized.patterns import match_per_tensor_dequantize

_SOFTMAX_ONE: Final = 1 << 30
"""The fixed-point representation of 1 in the table of exponentials, which are summed in int64."""


def convert_to_lookup_table(node: Node, uses: UseCounts) -> Node | None:
    """quantize(f(dequantize(x)))  ->  lookup(x), for any chain of elementwise ops on one tensor."""
    if not isinstance(node.op, Quantize):
        return None
    if isinstance(node.inputs[0].op, Dequantize) and node.inputs[0].inputs[0].dtype.itemsize > 1:
        return None  # Requantizing is cheaper than a lookup in a table of 65,536 entries.

    def is_leaf(x: Node) -> bool:
        is_quantized = x.dtype.kind in "iu" and x is not node and not isinstance(x.op, Lookup)
        return is_quantized or not isinstance(x.op, Elementwise)

    chain = sort_topologically([node], skip=is_leaf)
    leaves = {x for link in chain for x in link.inputs if is_leaf(x)}
    variable_leaves = [x for x in leaves if not (isinstance(x, Constant) and x.value.size == 1)]
    match variable_leaves:
        case [x] if x.dtype.kind in "iu" and x.dtype.itemsize <= 2 and x.shape == node.shape:
            table_node = substitute_nodes([node], {x: Constant(_list_all_values(x.dtype))})[node]
            return Lookup.from_table(ConstantFolder().fold_to_array(table_node).ravel(), x.dtype)(x)
    return None


def convert_softmax_to_lookup_table(node: Node, uses: UseCounts) -> Node | None:
    """softmax(dequantize(x))  ->  fixed-point exponentials from a table, over their exact sum."""
    match node:
        case Node(Softmax(axis), [dequantized]) if parameters := match_per_tensor_dequantize(
            dequantized
        ):
            x, scale, _ = parameters
        case _:
            return None
    if x.dtype.itemsize > 2:
        return None
    index_dtype = np.dtype(f"u{x.dtype.itemsize}")
    distances = _list_all_values(index_dtype).astype(FLOAT64)
    table = np.rint(np.exp(-distances * float(scale)) * _SOFTMAX_ONE).astype(INT32)
    distance_to_max = Sub()(Cast(INT32)(Reduce("max", (axis,))(x)), Cast(INT32)(x))
    exponentials = Lookup.from_table(table, index_dtype)(Cast(index_dtype)(distance_to_max))
    denominator = Reduce("sum", (axis,))(Cast(INT64)(exponentials))
    return Div()(Cast(FLOAT32)(exponentials), Cast(FLOAT32)(denominator))


def _list_all_values(dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    return np.arange(limits.min, limits.max + 1).astype(dtype)
