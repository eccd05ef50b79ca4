"""Finds the kernels of repeated layers, whose code is equal, before any IR is emitted for them.

A kernel's key is its entire object graph, with buffers and nodes numbered in order of first visit.
It omits only what code cannot depend on: the content of buffers, and so the values of tensors.
"""

import dataclasses
import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from ulna.backends.cpu.kernels.base import Kernel, is_scalar_constant
from ulna.backends.cpu.kernels.block_gemm.kernel import BlockGemmKernel
from ulna.backends.cpu.kernels.elementwise import ElementwiseKernel
from ulna.backends.cpu.kernels.gemm.kernel import GemmKernel
from ulna.backends.cpu.kernels.relocations import SymbolicArgument
from ulna.backends.cpu.kernels.views import Buffer
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import Dim, Expr
from ulna.ir.nodes import Constant, Node

_SHAREABLE_KERNELS: Final = (BlockGemmKernel, ElementwiseKernel, GemmKernel)
"""The kernels whose `emit` reads no constant's value from the graph, except that of a scalar."""
_MAX_KEY_ARRAY_BYTES: Final = 4096
_ATOMIC_TYPES: Final = frozenset({int, bool, str, bytes, type(None), range})


class KernelStructure(NamedTuple):
    key: Hashable
    buffers: Sequence[Buffer]
    """Kernels with equal keys use the buffers at equal indices in the same way."""

    def map_arguments(
        self, arguments: Sequence[SymbolicArgument], other: KernelStructure
    ) -> list[SymbolicArgument] | None:
        """Convert this kernel's `arguments` to those of `other`, which has the same key.

        Return `None` if they refer to a buffer that was created during emission.
        """
        counterparts = dict(zip(self.buffers, other.buffers, strict=True))
        mapped: list[SymbolicArgument] = []
        for argument in arguments:
            if isinstance(argument, int | Expr):
                mapped.append(argument)
            elif argument.buffer in counterparts:
                mapped.append(dataclasses.replace(argument, buffer=counterparts[argument.buffer]))
            else:
                return None
        return mapped


def describe_kernel(
    kernel: Kernel, ring_row_strides: Mapping[Buffer, Dim], may_flush_denormals: bool
) -> KernelStructure | None:
    """Return the structure of `kernel`, or `None` if its code may depend on more than that."""
    if not isinstance(kernel, _SHAREABLE_KERNELS):
        return None
    builder = _KeyBuilder(kernel, ring_row_strides)
    builder.visit(kernel)
    return KernelStructure((may_flush_denormals, *builder.tokens), builder.buffers)


class _KeyBuilder:
    """Flattens an object graph to `tokens`. An unknown object is equal only to itself."""

    def __init__(self, kernel: Kernel, ring_row_strides: Mapping[Buffer, Dim]) -> None:
        self.tokens: list[Hashable] = []
        self.buffers: list[Buffer] = []
        self._allocator = kernel.allocator
        self._group_nodes = set(kernel.group.nodes)
        self._ring_row_strides = ring_row_strides
        self._visit_indices: dict[int, int] = {}

    def visit(self, value: Any) -> None:
        value_type: Any = type(value)
        self.tokens.append(value_type)
        if value_type in _ATOMIC_TYPES:
            self.tokens.append(value)
        elif isinstance(value, tuple | list):
            self.tokens.append(len(value))
            for item in value:
                self.visit(item)
        elif isinstance(value, Expr | np.dtype | enum.Enum | type):
            self.tokens.append(value)
        elif isinstance(value, float):
            self.tokens.append(value.hex())  # Distinguishes the two zeros.
        elif isinstance(value, dict):
            self.visit([*value, *value.values()])
        elif isinstance(value, np.ndarray | np.generic) and value.nbytes <= _MAX_KEY_ARRAY_BYTES:
            self.tokens.append((value.dtype, value.shape, value.tobytes()))
        elif value is not self._allocator and not isinstance(value, Target):
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        """Visit the attributes of `value` once. A repeated visit records only the aliasing."""
        # Whether equal values are one object is incidental, unless the class compares by identity.
        value_type: Any = type(value)
        if value_type.__eq__ is object.__eq__:
            is_first_visit = id(value) not in self._visit_indices
            self.tokens.append(self._visit_indices.setdefault(id(value), len(self._visit_indices)))
            if not is_first_visit:
                return
        if isinstance(value, Node):
            self._visit_node(value)
        elif isinstance(value, Buffer):
            self.buffers.append(value)
            self.visit(vars(value) | {"content": self._ring_row_strides.get(value)})
        elif value_type.__module__.startswith("ulna.") and hasattr(value, "__dict__"):
            self.tokens.append(tuple(vars(value)))
            for attribute in vars(value).values():
                self.visit(attribute)
        else:
            self.tokens.append(id(value))

    def _visit_node(self, node: Node) -> None:
        self.visit(node.type)
        if node in self._group_nodes:
            self.visit((node.op, node.inputs))
        elif isinstance(node, Constant) and is_scalar_constant(node):
            self.visit(node.value)
