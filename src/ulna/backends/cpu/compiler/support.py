"""Decides which nodes the CPU backend accepts, and says why it rejects the others.

A kernel reports its own limits in `Kernel.get_unsupported_reason`. The checks here cover data
types, and the families of ops that several kernels or lowering rules share.
"""

from typing import Final

import numpy as np

from ulna.backends.common.buffer_assignment import VIEW_OPS
from ulna.backends.common.lowering import get_excessive_expansion_reason
from ulna.backends.cpu.compiler.kernel_selection import has_kernel, select_kernel
from ulna.backends.cpu.compiler.lowering import fourier
from ulna.backends.cpu.kernels.conv.pooling import is_separable
from ulna.codegen.llvm.math import FUNCTIONS
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import is_static
from ulna.ir.nodes import Constant, Node, TupleGetItem
from ulna.ir.switches import is_disabled
from ulna.ir.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    DType,
    TupleType,
)
from ulna.ops import elementwise
from ulna.ops.activation import Activation, Clip
from ulna.ops.linear import Conv, ConvTranspose, LinearOp, MatMul, is_depthwise
from ulna.ops.ml.trees import TreeEnsemble
from ulna.ops.movement import Movement, Pad
from ulna.ops.pooling import Pool
from ulna.ops.quantization import DynamicZeroPoint, Lookup, Quantize, Requantize
from ulna.ops.reduction import Reduce
from ulna.ops.spectral import RealFourier

LOWERED_OPS: Final = (ConvTranspose, Pad, RealFourier)
"""The ops without a kernel that lowering rewrites to ops with one."""
MAX_WINDOW_RANK: Final = 3

_SUPPORTED_DTYPES: Final = {BOOL, INT8, UINT8, INT16, UINT16, INT32, INT64, FLOAT16, FLOAT32}
_BITWISE_OPS: Final = (elementwise.And, elementwise.Or, elementwise.Xor)
_TYPE_GENERIC_OPS: Final = (elementwise.Cast, elementwise.Copy, elementwise.Where, *_BITWISE_OPS)
_BOOLEAN_OPS: Final = (*_TYPE_GENERIC_OPS, elementwise.Compare, elementwise.Not)
_NON_OVERFLOWING_OPS: Final = (
    *_TYPE_GENERIC_OPS,
    Clip,
    elementwise.Max,
    elementwise.Min,
    DynamicZeroPoint,
    Lookup,
    Quantize,
    Requantize,
)
"""Kernels compute 8- and 16-bit integers in 32-bit lanes, where other ops would not wrap around."""
_INTEGER_FUNCTIONS: Final = ("abs", "sign")


def get_unsupported_reason(node: Node, target: Target) -> str | None:
    """Return why the CPU backend cannot compute `node` on `target`, or `None` if it can."""
    op = node.op
    if isinstance(op, TupleGetItem):  # It runs on the backend of its producer.
        return get_unsupported_reason(node.inputs[0], target)
    needs_kernel = not isinstance(op, (*VIEW_OPS, *LOWERED_OPS))
    if needs_kernel and not has_kernel(op):
        return f"{type(op).__name__} has no cpu kernel"
    if reason := _check_tensor_types(node, target) or _check_op_family(node):
        return reason
    return _check_kernel(node, target) if needs_kernel else None


def _check_kernel(node: Node, target: Target) -> str | None:
    kernel = select_kernel(node, target)
    if kernel is None:
        return f"no cpu kernel applies to this {type(node.op).__name__}"
    if is_disabled(kernel.__name__):
        return f"ULNA_DISABLE disables {kernel.__name__}"
    return kernel.get_unsupported_reason(node, target)


def _check_tensor_types(node: Node, target: Target) -> str | None:
    result_types = node.type.members if isinstance(node.type, TupleType) else (node.type,)
    allows_float16 = target.has_float16_conversion and isinstance(
        node.op, elementwise.Cast | Movement
    )
    # A forest's arrays are packed at compile time, and some of them may be empty.
    operands = node.inputs[:1] if isinstance(node.op, TreeEnsemble) else node.inputs
    for tensor_type in (*result_types, *(operand.type for operand in operands)):
        dtype = tensor_type.dtype
        if dtype not in _SUPPORTED_DTYPES or (dtype == FLOAT16 and not allows_float16):
            return f"kernels do not compute in {dtype}"
        if 0 in tensor_type.shape:
            return f"a tensor is empty: {tensor_type}"
    return None


def _check_op_family(node: Node) -> str | None:
    match node.op:
        case elementwise.Elementwise():
            return _check_elementwise(node)
        case Conv() | ConvTranspose():
            return _check_linear(node) or _check_convolution(node) or _check_window_rank(node)
        case LinearOp():
            return _check_linear(node)
        case Pool() if node.rank == MAX_WINDOW_RANK + 2 and not is_separable(node):
            return "kernels do not average integers over a three-dimensional window"
        case Pool():
            return _check_window_rank(node)
        case Reduce("sum" | "prod") if node.dtype.kind != "f" and node.dtype.itemsize < 4:
            return _describe_missing_wraparound(node.dtype)
        case RealFourier() if not fourier.factor_length(node):
            return "the cpu FFT needs a single axis, of a static length with small prime factors"
    return None


def _check_elementwise(node: Node) -> str | None:
    op = node.op
    operand_dtype = node.inputs[-1].dtype
    is_narrow_integer = node.dtype.kind in "iu" and node.dtype.itemsize < INT32.itemsize
    if is_narrow_integer and not isinstance(op, _NON_OVERFLOWING_OPS):
        return _describe_missing_wraparound(node.dtype)
    if isinstance(op, Quantize | Requantize) and node.dtype.itemsize > INT16.itemsize:
        return f"kernels quantize to at most 16 bits, not to {node.dtype}"
    if operand_dtype == BOOL and not isinstance(op, _BOOLEAN_OPS):
        return "kernels do no arithmetic on booleans"
    if isinstance(op, elementwise.Function):
        supports_dtype = operand_dtype == FLOAT32 or op.name in _INTEGER_FUNCTIONS
        if op.name not in FUNCTIONS or not supports_dtype:
            return f"{op.name} of {operand_dtype} has no cpu kernel"
    if isinstance(op, Activation) and not isinstance(op, Clip) and operand_dtype != FLOAT32:
        return f"{type(op).__name__} of {operand_dtype} has no cpu kernel"
    return None


def _check_linear(node: Node) -> str | None:
    assert isinstance(node.op, LinearOp)
    weights = node.inputs[1]
    if node.dtype not in (FLOAT32, INT32, INT64):
        return f"kernels do not accumulate in {node.dtype}"
    if node.dtype != FLOAT32 and not _has_constant_parameters(node):
        if is_depthwise(node) or node.op.zero_point != 0:
            return "the integer weights are not constants"
    if not isinstance(node.op, MatMul) and not is_static(weights.shape):
        return f"the weights have a dynamic shape: {weights.type}"
    return None


def _check_convolution(node: Node) -> str | None:
    weights = node.inputs[1]
    if isinstance(weights, Constant) and _has_constant_parameters(node):
        if not np.isfinite(weights.value).all():
            return "the weights are not finite, so their products with padding are not zero"
    elif isinstance(node.op, ConvTranspose):
        return "the weights are not constants"
    return get_excessive_expansion_reason(node)


def _check_window_rank(node: Node) -> str | None:
    window_rank = node.rank - 2
    if window_rank > MAX_WINDOW_RANK:
        return f"the window has {window_rank} dimensions; the cpu limit is {MAX_WINDOW_RANK}"
    return None


def _has_constant_parameters(node: Node) -> bool:
    """Whether the weights and the bias, if any, are constants."""
    return all(isinstance(operand, Constant) for operand in node.inputs[1:])


def _describe_missing_wraparound(dtype: DType) -> str:
    return f"kernels do not wrap around on overflow of {dtype}"
