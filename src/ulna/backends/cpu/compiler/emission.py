"""Emission and linking: generates the kernels' functions, and builds the `Program` around them."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple

import numpy as np

from ulna._limits import limits
from ulna.backends.common.denormals import find_denormal_sensitive_nodes
from ulna.backends.cpu.compiler.kernel_sharing import KernelStructure, describe_kernel
from ulna.backends.cpu.compiler.pipelining import KernelSchedule
from ulna.backends.cpu.kernels.base import Kernel, KernelBuilder
from ulna.backends.cpu.kernels.relocations import (
    AddressRelocation,
    RingCapacityRelocation,
    RingOffsetRelocation,
    SymbolicArgument,
)
from ulna.backends.cpu.kernels.views import Buffer
from ulna.backends.cpu.runtime.program import (
    BufferAddress,
    BufferDescriptor,
    BufferRead,
    KernelArgument,
    KernelCall,
    MemorySpace,
    RingCapacity,
    RingOffset,
)
from ulna.backends.cpu.targets.thread_control import THREAD_CONTROLS
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import Dim, get_size_hint
from ulna.ir.graph import Graph
from ulna.ir.nodes import Op
from ulna.ir.switches import is_disabled, is_verification_enabled
from ulna.ir.types import UINT8, Array
from ulna.platform.background import BackgroundCall
from ulna.platform.memory import CACHE_LINE_BYTES, allocate_aligned
from ulna.platform.threads import count_available_cores

_SYMBOL_DIGEST_LENGTH: Final = 16
_MIN_PARALLEL_PACKING_BYTES: Final = 16 << 20
_MAX_PACKING_THREADS: Final = 4
"""Packing is bound by memory bandwidth, and each thread holds a layer's temporary arrays."""


@dataclass(frozen=True)
class EmittedModule:
    """The code of a schedule, and what the code refers to."""

    functions: Mapping[str, KernelBuilder]
    """By symbol. Kernels with identical code share one function."""
    calls: tuple[KernelCall, ...]
    buffers: tuple[Buffer, ...]
    """In order of first use, lookup tables included. The buffer indices in `calls` index this."""


type FunctionCallback = Callable[[str, KernelBuilder, int], None]
"""Receives a new function's symbol, its builder and the length of its definition."""


def emit_module(
    graph: Graph,
    schedule: KernelSchedule,
    target: Target,
    on_function: FunctionCallback = lambda *_: None,
) -> EmittedModule:
    """Emit LLVM IR for each kernel of `schedule`, which computes `graph`."""
    denormal_sensitive_nodes = find_denormal_sensitive_nodes(graph)
    emitter = _FunctionEmitter(target, schedule.ring_row_strides, on_function)
    linker = _Linker()
    calls = []
    for kernel in schedule.kernels:
        may_flush_denormals = denormal_sensitive_nodes.isdisjoint(kernel.group.nodes)
        symbol, arguments = emitter.get_or_emit_function(kernel, may_flush_denormals)
        calls.append(linker.link_call(kernel, symbol, arguments))
    return EmittedModule(emitter.functions, tuple(calls), tuple(linker.buffer_indices))


class _Invocation(NamedTuple):
    symbol: str
    arguments: Sequence[SymbolicArgument]


class _FunctionEmitter:
    """Emits one function per distinct kernel, and no IR for a repetition of an earlier layer."""

    def __init__(
        self, target: Target, ring_row_strides: Mapping[Buffer, Dim], on_function: FunctionCallback
    ) -> None:
        self.functions: dict[str, KernelBuilder] = {}
        self._target = target
        self._ring_row_strides = ring_row_strides
        self._on_function = on_function
        self._emitted_kernels: dict[Hashable, tuple[KernelStructure, _Invocation]] = {}

    def get_or_emit_function(self, kernel: Kernel, may_flush_denormals: bool) -> _Invocation:
        structure = describe_kernel(kernel, self._ring_row_strides, may_flush_denormals)
        if structure is None or is_disabled("share_kernels"):
            return self._emit_function(kernel, may_flush_denormals)
        if structure.key in self._emitted_kernels:
            earlier_structure, (symbol, earlier_arguments) = self._emitted_kernels[structure.key]
            arguments = earlier_structure.map_arguments(earlier_arguments, structure)
            if arguments is not None:
                shared = _Invocation(symbol, tuple(arguments))
                if is_verification_enabled():
                    assert shared == self._emit_function(kernel, may_flush_denormals), symbol
                return shared
        invocation = self._emit_function(kernel, may_flush_denormals)
        self._emitted_kernels[structure.key] = structure, invocation
        return invocation

    def _emit_function(self, kernel: Kernel, may_flush_denormals: bool) -> _Invocation:
        builder = KernelBuilder(self._target, self._ring_row_strides)
        thread_control = THREAD_CONTROLS[self._target.architecture](builder)
        with nullcontext() if may_flush_denormals else thread_control.preserve_denormals():
            kernel.emit(builder)
        definition = builder.format_definition("kernel")
        digest = hashlib.sha256(definition.encode()).hexdigest()
        symbol = f"{kernel.name.replace(' ', '_')}_{digest[:_SYMBOL_DIGEST_LENGTH]}"
        if symbol not in self.functions:
            self.functions[symbol] = builder
            self._on_function(symbol, builder, len(definition))
        return _Invocation(symbol, builder.arguments)


class _Linker:
    """Numbers buffers in order of first use, and replaces references to them with the indices."""

    def __init__(self) -> None:
        self.buffer_indices: dict[Buffer, int] = {}

    def link_call(
        self, kernel: Kernel, symbol: str, arguments: Sequence[SymbolicArgument]
    ) -> KernelCall:
        output_bytes = kernel.output.view.storage_bytes
        return KernelCall(
            function=symbol,
            arguments=tuple(map(self._resolve_argument, arguments)),
            reads=tuple(
                BufferRead(self._get_index(view.buffer), row_map)
                for view, row_map, _ in kernel.reads
            ),
            writes=tuple(self._get_index(output.buffer) for output in kernel.outputs),
            rows=kernel.rows,
            channel_block_count=kernel.channel_block_count,
            row_granularity=kernel.row_granularity,
            output_bytes=output_bytes,
            cycles_per_byte=kernel.estimate_cycles() / get_size_hint(output_bytes),
            workspace_bytes=kernel.workspace_bytes,
        )

    def _resolve_argument(self, argument: SymbolicArgument) -> KernelArgument:
        match argument:
            case AddressRelocation(buffer, byte_offset):
                return BufferAddress(self._get_index(buffer), byte_offset)
            case RingCapacityRelocation(buffer):
                return RingCapacity(self._get_index(buffer))
            case RingOffsetRelocation(buffer):
                return RingOffset(self._get_index(buffer))
            case _:
                return argument

    def _get_index(self, buffer: Buffer) -> int:
        return self.buffer_indices.setdefault(buffer, len(self.buffer_indices))


def pack_weights(
    buffers: Sequence[Buffer], ring_row_strides: Mapping[Buffer, Dim]
) -> tuple[Array, list[BufferDescriptor]]:
    """Pack the weights among `buffers` into one array, in order, and describe every buffer."""
    descriptors = []
    packers: list[tuple[BufferDescriptor, Callable[[], Array]]] = []
    end_offset = 0
    for buffer in buffers:
        itemsize = buffer.storage_format.dtype.itemsize
        size = buffer.size * itemsize
        if buffer in ring_row_strides:
            row_bytes = ring_row_strides[buffer] * itemsize
            descriptor = BufferDescriptor(int(MemorySpace.SCRATCH), row_bytes)
        elif buffer.content is None or isinstance(buffer.content, Op):
            descriptor = BufferDescriptor(int(buffer.space), size, content=buffer.content)
        else:
            descriptor = BufferDescriptor(int(buffer.space), size, end_offset)
            packers.append((descriptor, buffer.content))
            end_offset += -(-get_size_hint(size) // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        descriptors.append(descriptor)
    limits.enforce("memory", end_offset, "the size of the packed weights in bytes")
    weights = allocate_aligned(end_offset + CACHE_LINE_BYTES)

    def run_packers(first_index: int) -> None:
        for descriptor, pack in packers[first_index::thread_count]:
            packed_bytes = np.ascontiguousarray(pack()).reshape(-1).view(UINT8)
            weights[descriptor.offset :][: descriptor.size] = packed_bytes

    thread_count = 1
    if end_offset >= _MIN_PARALLEL_PACKING_BYTES:
        thread_count = min(count_available_cores(), _MAX_PACKING_THREADS)
    with ExitStack() as stack:
        calls = [
            stack.enter_context(BackgroundCall(partial(run_packers, index)))
            for index in range(1, thread_count)
        ]
        run_packers(0)
    for call in calls:
        call.get_result()
    return weights, descriptors
