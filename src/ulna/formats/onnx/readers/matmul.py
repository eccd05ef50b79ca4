"""Matrix products."""

from typing import Final

from ulna.errors import ShapeError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.elementwise import apply_scale, require_static_broadcast
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT64
from ulna.ops import build
from ulna.ops.dynamic_broadcast import apply_with_dynamic_broadcast
from ulna.ops.elementwise import Add
from ulna.ops.linear import Dense


def build_matmul(lhs: Node, rhs: Node) -> Node:
    """Return `lhs @ rhs`. If only `rhs` has a static reduction size, `lhs` is reshaped to it."""
    require_static_broadcast(lhs.shape[:-2], rhs.shape[:-2])
    if lhs.rank and rhs.rank > 1:
        k_size = rhs.shape[-2]
        if isinstance(k_size, int) and not isinstance(lhs.shape[-1], int):
            lhs = build.reshape(lhs, *lhs.shape[:-1], k_size)
    return build.matmul(lhs, rhs)


def transpose_matrix(x: Node) -> Node:
    """Swap the last two axes of `x`. A vector is returned unchanged."""
    return build.move_axis(x, -1, -2) if x.rank > 1 else x


def build_gemm(context: NodeContext, lhs: Node, rhs: Node, addend: Node | None) -> Node:
    """Return `alpha * lhs @ rhs + beta * addend`, with the node's factors and transposes."""
    alpha = context.get_float("alpha", 1)
    beta = context.get_float("beta", 1)
    if rhs.rank != 2:
        raise ShapeError(f"input B must be a matrix, but is {rhs.type}")
    if context.get_bool("transA"):
        lhs = transpose_matrix(lhs)
    if context.get_bool("transB"):
        rhs = transpose_matrix(rhs)
    product = build_matmul(lhs, rhs)
    if addend is None or not beta:
        return build.cast(apply_scale(product, alpha), lhs.dtype)

    column_count = product.shape[-1]
    is_bias = addend.shape in ((column_count,), (1, column_count))
    if isinstance(product.op, Dense) and alpha == 1 and is_bias:
        bias = apply_scale(build.reshape(addend, column_count), beta)
        return product.op(*product.inputs[:2], bias)

    product = apply_scale(product, alpha)
    addend = apply_scale(addend, beta)
    dtype = product.dtype if product.dtype == addend.dtype else FLOAT64
    y = apply_with_dynamic_broadcast(Add(), build.cast(product, dtype), build.cast(addend, dtype))
    return build.cast(y, lhs.dtype)


def read_gemm(context: NodeContext) -> Node:
    return build_gemm(
        context, context.get_input(0), context.get_input(1), context.get_optional_input(2)
    )


def read_matmul(context: NodeContext) -> Node:
    return build_matmul(context.get_input(0), context.get_input(1))


READERS: Final[ReaderTable] = {"Gemm": read_gemm, "MatMul": read_matmul}
