"""Decides which nodes the GPU backend supports."""

from typing import Final

from ulna.backends.common.buffer_assignment import VIEW_OPS
from ulna.backends.common.lowering import get_excessive_expansion_reason
from ulna.backends.gpu.compiler.assembly import collect_requirements
from ulna.backends.gpu.compiler.denormals import may_compute_denormal_epsilon
from ulna.backends.gpu.compiler.plan import build_plan
from ulna.backends.gpu.kernels.selection import find_kernel
from ulna.backends.gpu.runtime.program import find_static_violation
from ulna.backends.gpu.target import Target
from ulna.errors import UlnaError
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Input, Node
from ulna.ir.types import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT16
from ulna.ops.linear import Conv, ConvTranspose
from ulna.ops.movement import Pad
from ulna.ops.pooling import AveragePool, Pool
from ulna.ops.reduction import ArgExtreme

_SUPPORTED_DTYPES: Final = {BOOL, INT8, UINT8, INT16, UINT16, INT32, INT64, FLOAT32}
_LOWERED_OPS: Final = (*VIEW_OPS, ArgExtreme, ConvTranspose, Pad)
"""Supported ops that need no kernel of their own."""
_VOLUME_RANK: Final = 5


def get_unsupported_reason(node: Node, target: Target) -> str | None:
    """Check the types, and then plan `node` alone, so that its kernel reports any restriction."""
    if reason := _check_op_and_types(node) or _check_window(node):
        return reason
    if may_compute_denormal_epsilon(node):
        return "the device may flush a denormal epsilon to zero"
    inputs = {
        operand: Input("operand", operand.type)
        for operand in node.inputs
        if not isinstance(operand, Constant)
    }
    isolated_node = node.with_inputs(inputs.get(operand, operand) for operand in node.inputs)
    try:
        graph = Graph(list(inputs.values()), [isolated_node])
        plan = build_plan(graph, target, use_float16_storage=False)
    except UlnaError as error:
        return str(error).splitlines()[0]
    return find_static_violation(collect_requirements(plan.codes))


def _check_op_and_types(node: Node) -> str | None:
    if not find_kernel(node) and not isinstance(node.op, _LOWERED_OPS):
        return f"there is no kernel for {type(node.op).__name__}"
    for tensor in node, *node.inputs:
        if tensor.dtype not in _SUPPORTED_DTYPES:
            return f"shaders have no {tensor.dtype}"
        if 0 in tensor.shape:
            return f"the tensor {tensor.type} is empty"
    return None


def _check_window(node: Node) -> str | None:
    op = node.op
    if not isinstance(op, Conv | ConvTranspose | Pool):
        return None
    if not all(isinstance(operand, Constant) for operand in node.inputs[1:]):
        return "the weights or the bias are not constant"
    if node.rank > _VOLUME_RANK:
        return f"the window has {node.rank - 2} dimensions, and the maximum is 3"
    is_volume = node.rank == _VOLUME_RANK
    if isinstance(op, AveragePool) and is_volume and node.inputs[0].dtype != FLOAT32:
        return f"a 3-D average pool requires float32, not {node.inputs[0].dtype}"
    if isinstance(op, ConvTranspose) or (isinstance(op, Conv) and is_volume):
        return get_excessive_expansion_reason(node)
    return None
