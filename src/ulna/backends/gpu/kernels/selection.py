"""Maps each op to its kernel."""

from collections.abc import Mapping
from typing import Final

from ulna.backends.common.normalization import Normalize
from ulna.backends.gpu.kernels.attention import emit_attention
from ulna.backends.gpu.kernels.context import Kernel, KernelContext, KernelLabel
from ulna.backends.gpu.kernels.depthwise import emit_depthwise_conv
from ulna.backends.gpu.kernels.elementwise import emit_elementwise
from ulna.backends.gpu.kernels.gather import emit_gather, emit_resize
from ulna.backends.gpu.kernels.gemm import emit_dense, emit_direct_conv, emit_matmul
from ulna.backends.gpu.kernels.normalization import emit_normalization
from ulna.backends.gpu.kernels.pooling import emit_pooling
from ulna.backends.gpu.kernels.reduction import emit_reduction, emit_softmax
from ulna.backends.gpu.kernels.winograd import try_emit_winograd_conv
from ulna.ir.nodes import Node
from ulna.ops.attention import Attention
from ulna.ops.elementwise import Elementwise
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, Dense, MatMul, is_depthwise
from ulna.ops.pooling import Pool
from ulna.ops.reduction import Reduce, Softmax
from ulna.ops.resize import Resize


def _emit_conv(context: KernelContext) -> KernelLabel:
    conv = context.node.op
    assert isinstance(conv, Conv)
    if is_depthwise(context.node):
        return emit_depthwise_conv(context)
    if conv.window.is_pointwise and conv.groups == 1:
        return emit_dense(context)
    return try_emit_winograd_conv(context) or emit_direct_conv(context)


_KERNELS: Final[Mapping[type, Kernel]] = {
    Conv: _emit_conv,
    Dense: emit_dense,
    MatMul: emit_matmul,
    Attention: emit_attention,
    Normalize: emit_normalization,
    Pool: emit_pooling,
    Reduce: emit_reduction,
    Softmax: emit_softmax,
    Gather: emit_gather,
    Resize: emit_resize,
    Elementwise: emit_elementwise,
}


def find_kernel(node: Node) -> Kernel | None:
    kernels = (kernel for op_class, kernel in _KERNELS.items() if isinstance(node.op, op_class))
    return next(kernels, None)
