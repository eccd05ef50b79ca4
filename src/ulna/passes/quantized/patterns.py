"""Matchers that the quantized passes share."""

from typing import NamedTuple

from ulna.ir.nodes import Constant, Node
from ulna.ir.types import Array
from ulna.ops.quantization import Dequantize


class QuantizedTensor(NamedTuple):
    """The operands of a per-tensor `Dequantize`. The scale and the zero point have rank 0."""

    values: Node
    scale: Array
    zero_point: Array


def match_per_tensor_dequantize(node: Node) -> QuantizedTensor | None:
    """Match a `Dequantize` with one constant scale and one constant zero point.

    The scale must be positive: callers rely on dequantization preserving order.
    """
    match node:
        case Node(Dequantize(), [x, Constant(scale), Constant(zero_point)]):
            if scale.size == zero_point.size == 1 and x.shape == node.shape and scale.item() > 0:
                return QuantizedTensor(x, scale.reshape(()), zero_point.reshape(()))
    return None
