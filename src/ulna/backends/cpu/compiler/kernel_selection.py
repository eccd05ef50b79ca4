"""The registry of CPU kernels, and the pass that selects one for each node."""

from collections.abc import Mapping
from typing import Final, NamedTuple

from ulna.backends.common.normalization import Normalize
from ulna.backends.cpu.kernels.attention.cache_update import CacheUpdateKernel
from ulna.backends.cpu.kernels.attention.kernel import AttentionKernel
from ulna.backends.cpu.kernels.base import Kernel
from ulna.backends.cpu.kernels.block_gemm.kernel import BlockGemmKernel
from ulna.backends.cpu.kernels.conv.depthwise import DepthwiseKernel
from ulna.backends.cpu.kernels.conv.large_pooling import LargePoolingKernel
from ulna.backends.cpu.kernels.conv.pooling import PoolingKernel
from ulna.backends.cpu.kernels.conv.winograd import WinogradConv
from ulna.backends.cpu.kernels.conv.winograd_kernel import WinogradKernel
from ulna.backends.cpu.kernels.dynamic_quantization import (
    QuantizationParameters,
    QuantizationParametersKernel,
    RowRange,
    RowRangeKernel,
)
from ulna.backends.cpu.kernels.elementwise import ElementwiseKernel
from ulna.backends.cpu.kernels.gather import GatherKernel
from ulna.backends.cpu.kernels.gemm.kernel import GemmKernel
from ulna.backends.cpu.kernels.ml.svm import PairwiseCouplingKernel, SquaredDistancesKernel
from ulna.backends.cpu.kernels.ml.trees import TreeEnsembleKernel
from ulna.backends.cpu.kernels.normalization import NormalizationKernel
from ulna.backends.cpu.kernels.recurrence import RecurrenceKernel
from ulna.backends.cpu.kernels.reduction import ReductionKernel, Variance
from ulna.backends.cpu.kernels.scatter import CumulativeKernel, ScatterKernel
from ulna.backends.cpu.kernels.softmax import SoftmaxKernel
from ulna.codegen.llvm.target import Target
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op
from ulna.ir.switches import is_disabled
from ulna.ops.attention import Attention
from ulna.ops.block_quantization import BlockDense
from ulna.ops.cache_update import CacheUpdate
from ulna.ops.elementwise import Elementwise
from ulna.ops.indexing import Gather
from ulna.ops.linear import Conv, Dense, MatMul
from ulna.ops.ml.svm import PairwiseCoupling, SquaredDistances
from ulna.ops.ml.trees import TreeEnsemble
from ulna.ops.pooling import Pool
from ulna.ops.recurrent import Recurrence
from ulna.ops.reduction import ArgExtreme, Reduce, Softmax
from ulna.ops.resize import Resize
from ulna.ops.scatter import Cumulative, ScatterND

type KernelSelection = Mapping[Node, type[Kernel]]
"""The kernel class of each node that has one. A group uses that of its first node."""


class Registration(NamedTuple):
    """`kernel` computes the nodes of `op_types` for which its `is_applicable` holds."""

    kernel: type[Kernel]
    op_types: tuple[type[Op], ...]


KERNELS: Final = [
    Registration(WinogradKernel, (WinogradConv,)),
    Registration(DepthwiseKernel, (Conv,)),
    Registration(GemmKernel, (Conv, Dense, MatMul)),
    Registration(BlockGemmKernel, (BlockDense,)),
    Registration(PoolingKernel, (Pool,)),
    Registration(LargePoolingKernel, (Pool,)),
    Registration(ReductionKernel, (Reduce, ArgExtreme, Variance)),
    Registration(SoftmaxKernel, (Softmax,)),
    Registration(NormalizationKernel, (Normalize,)),
    Registration(RowRangeKernel, (RowRange,)),
    Registration(QuantizationParametersKernel, (QuantizationParameters,)),
    Registration(AttentionKernel, (Attention,)),
    Registration(CacheUpdateKernel, (CacheUpdate,)),
    Registration(GatherKernel, (Gather, Resize)),
    Registration(ScatterKernel, (ScatterND,)),
    Registration(CumulativeKernel, (Cumulative,)),
    Registration(RecurrenceKernel, (Recurrence,)),
    Registration(TreeEnsembleKernel, (TreeEnsemble,)),
    Registration(SquaredDistancesKernel, (SquaredDistances,)),
    Registration(PairwiseCouplingKernel, (PairwiseCoupling,)),
    Registration(ElementwiseKernel, (Elementwise,)),
]
"""In order of preference. `ULNA_DISABLE` skips a kernel by its class name."""


def has_kernel(op: Op) -> bool:
    return any(isinstance(op, registration.op_types) for registration in KERNELS)


def select_kernel(node: Node, target: Target) -> type[Kernel] | None:
    """Return the first enabled kernel that applies to `node`, or else the last disabled one.

    The support check rejects a node with a disabled kernel, but lowering may still create one.
    """
    selected = None
    for kernel, op_types in KERNELS:
        if isinstance(node.op, op_types) and kernel.is_applicable(node, target):
            selected = kernel
            if not is_disabled(kernel.__name__):
                break
    return selected


def select_kernels(graph: Graph, target: Target) -> KernelSelection:
    """Select a kernel class for each node of `graph` that is not a view."""
    return {node: kernel for node in graph.nodes if (kernel := select_kernel(node, target))}
