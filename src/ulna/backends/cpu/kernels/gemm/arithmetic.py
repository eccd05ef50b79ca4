"""Selects the dot instruction of a GEMM, and the storage format of its left operand."""

from dataclasses import dataclass

import numpy as np

from ulna.backends.cpu.kernels.views import StorageFormat
from ulna.codegen.llvm.target import F32, I32, I64, DotInstruction, Target
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT8, INT16, INT64, Array, DType
from ulna.ops.linear import LinearOp


@dataclass(frozen=True)
class GemmArithmetic:
    """A dot instruction, and the representation of the input that the instruction requires."""

    instruction: DotInstruction
    storage_format: StorageFormat
    """The storage format of the left operand."""
    zero_point: int
    """The stored value that represents zero. Padding holds this value."""

    @staticmethod
    def from_instruction(instruction: DotInstruction, node: Node) -> GemmArithmetic:
        """Derive the storage of `node`'s input from the operand dtype of `instruction`.

        Integers of the same width are only shifted between the signed and the unsigned range.
        A conversion to any other dtype also subtracts the zero point.
        """
        assert isinstance(node.op, LinearOp)
        input_dtype = node.inputs[0].dtype
        stored_dtype = instruction.lhs_dtype
        zero_point = node.op.zero_point
        offset = zero_point
        are_integers = input_dtype.kind in "iu" and stored_dtype.kind in "iu"
        if are_integers and input_dtype.itemsize == stored_dtype.itemsize:
            offset = int(np.iinfo(input_dtype).min - np.iinfo(stored_dtype).min)
        return GemmArithmetic(instruction, StorageFormat(stored_dtype, offset), zero_point - offset)

    def compensate_bias(self, bias: Array, weights: Array) -> Array:
        """Fold `-zero_point * sum(weights)` into `bias`. Partial sums may wrap around."""
        if self.zero_point:
            bias = bias - self.zero_point * weights.reshape(len(weights), -1).sum(1, INT64)
        return bias.astype(self.instruction.accumulator_dtype)


def select_arithmetic(node: Node, target: Target) -> GemmArithmetic:
    """Select the fastest exact arithmetic for a `Conv`, `Dense` or `MatMul` node."""
    return GemmArithmetic.from_instruction(_select_instruction(node, target), node)


def _select_instruction(node: Node, target: Target) -> DotInstruction:
    lhs, weights, *_ = node.inputs
    if node.dtype.kind == "f":
        return F32
    if node.dtype == INT64:
        return I64
    if target.int8_dot and lhs.dtype.itemsize == 1 and fits_dtype(weights, INT8):
        return target.int8_dot
    if lhs.dtype.itemsize <= 2 and fits_dtype(weights, INT16):
        return target.int16_dot
    return I32


def fits_dtype(node: Node, dtype: DType) -> bool:
    """Return whether `node` is a constant whose values are all in the range of integer `dtype`."""
    if not isinstance(node, Constant):
        return False
    limits = np.iinfo(dtype)
    return bool(limits.min <= node.value.min() and node.value.max() <= limits.max)
