"""The base class of CPU kernels, and the interfaces that they configure and emit code with.

A kernel's constructor requests views from a `BufferAllocator`, and declares what it reads. Its
`emit` method later writes code to a `KernelBuilder`, and changes nothing else.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple, Protocol

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.kernels.relocations import (
    AddressRelocation,
    RingCapacityRelocation,
    RingOffsetRelocation,
    SymbolicArgument,
)
from ulna.backends.cpu.kernels.strided_pointer import LaneMap, StridedPointer
from ulna.backends.cpu.kernels.views import (
    NO_CONSTRAINT,
    Buffer,
    IterationView,
    LayoutConstraint,
    View,
)
from ulna.backends.cpu.runtime.program import MemorySpace, RowMap
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.math import VectorMath, get_register_dtype
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.dims import Dim, Shape, get_size_hint
from ulna.ir.nodes import Constant, Node, Op
from ulna.ir.types import INT32, INT64, Array, TensorType
from ulna.ops.activation import Elu, Gelu, Sigmoid, Silu, Softplus
from ulna.ops.elementwise import Function

_POLYNOMIAL_FUNCTIONS: Final = frozenset({"erf", "exp", "exp2", "expm1", "log", "log1p", "tanh"})
_MAX_INTERLEAVED_VECTORS: Final = 6
"""The temporaries of this many polynomials fit in 16 registers."""


class BufferAllocator(Protocol):
    """Provides the views of one kernel, during its construction. Its copies run before it."""

    target: Target
    use_float16_storage: bool
    """Whether float32 tensors and weights may be rounded to float16 in memory."""

    def get_view(self, node: Node, constraint: LayoutConstraint = ..., /) -> View:
        """Return a view of the operand `node` that satisfies `constraint`, copying if needed."""

    def satisfy_constraint(self, view: View, constraint: LayoutConstraint, /) -> View:
        """Return `view` if it satisfies `constraint`, and otherwise a copy that does."""

    def copy_view(self, view: View, constraint: LayoutConstraint = ..., /) -> View:
        """Return a row-major copy of `view` that satisfies `constraint`."""

    def reshape_view(self, view: View, shape: Shape, /) -> View:
        """Reshape `view`, copying it if its strides cannot express `shape`."""

    def get_output_view(self, node: Node, /) -> View:
        """Return the view to write the group's result `node` to, or the tuple's first member."""

    def get_output_views(self, node: Node, /) -> Sequence[View]:
        """Return the view to write each result of `node` to: one, unless `node` is a tuple."""

    def allocate_weights(self, tensor_type: TensorType, pack: Callable[[], Array], /) -> View:
        """Return a view of the array that `pack` returns when the program is linked."""

    def allocate_generated(self, op: Op, /) -> View:
        """Return a view of the result of `op`, which has no operands."""


class BufferAccess(NamedTuple):
    """A kernel's read of a view."""

    iteration_view: IterationView
    row_map: RowMap | None = None
    """The rows that each output row reads, or `None` for the row with the same index."""
    is_streamable: bool = True
    """Whether the kernel may run before all the rows of the view are written."""


class Kernel(ABC):
    """Generates the function that computes any work item of one fusion group.

    A work item is a range of the kernel's `rows` and a range of its channel blocks.
    """

    name: str
    """The label in profiles, and the prefix of the function's symbol."""
    tile = ""
    """The register tile, as profiles show it."""
    channel_block_count: Dim = 1
    row_granularity = 1
    """The kernel is most efficient on a multiple of this number of rows."""
    workspace_bytes: Dim = 0
    """The size of the thread-private memory that the kernel uses at `KernelBuilder.scratch`."""
    weight_bytes = 0
    """The size of the weights that every row reads, for the cache model."""
    donatable_input: View | None = None
    """A graph input whose memory may also be that of the output, which is a graph output."""

    def __init__(
        self,
        group: FusionGroup,
        allocator: BufferAllocator,
        to_iteration_space: Callable[[View], View] = lambda view: view,
        /,
    ) -> None:
        """`to_iteration_space` rearranges each output and epilogue operand for the kernel."""
        self.group = group
        self.allocator = allocator
        self.target = allocator.target
        self.reads: list[BufferAccess] = []
        self.operands: dict[Node, IterationView] = {}
        """The views of the epilogue's operands. Scalar constants are immediates instead."""
        for node in group.operands:
            if not is_scalar_constant(node):
                view = allocator.get_view(node).broadcast(group.result.shape)
                self.operands[node] = self.add_read(to_iteration_space(view))
        output_views = allocator.get_output_views(group.result)
        self.outputs = tuple(IterationView(to_iteration_space(view)) for view in output_views)
        """One view per result. The kernel can be pipelined only if each has `rows` rows."""
        self.output = self.outputs[0]

    @classmethod
    def is_applicable(cls, node: Node, target: Target, /) -> bool:
        """Whether to select this kernel for `node`, and not a later one in the registry."""
        return True

    @classmethod
    def get_unsupported_reason(cls, node: Node, target: Target, /) -> str | None:
        """Return why the kernel cannot compute `node`, which then runs on another backend."""
        return None

    @classmethod
    def get_layout_constraint(
        cls, node: Node, operand_index: int, target: Target, /
    ) -> LayoutConstraint:
        """Return the layout that the kernel requires of `node.inputs[operand_index]`."""
        return NO_CONSTRAINT

    @property
    def rows(self) -> Dim:
        return self.output.rows

    @property
    def epilogue_views(self) -> list[IterationView]:
        """The output, and the operands of the epilogue."""
        return [self.output, *self.operands.values()]

    def estimate_cycles(self) -> float:
        """Estimate the cycles for all rows at the size hints, for pipelining and threading."""
        return self.estimate_vector_count() * (1 + len(self.group.epilogue) / 2)

    def estimate_vector_count(self) -> float:
        """Estimate the number of vectors in the output, at the size hints."""
        return get_size_hint(self.output.view.type.size) / self.target.lane_count

    def add_read(
        self, view: View, row_map: RowMap | None = None, /, *, is_streamable: bool = True
    ) -> IterationView:
        """Declare a read of `view`. Unless `is_streamable`, any row may need all of `view`."""
        iteration_view = IterationView(view)
        self.reads.append(BufferAccess(iteration_view, row_map, is_streamable))
        return iteration_view

    def get_operand(self, index: int) -> View:
        """Return an operand of the group's first node, in the layout that the kernel requires."""
        node = self.group.nodes[0]
        constraint = self.get_layout_constraint(node, index, self.target)
        return self.allocator.get_view(node.inputs[index], constraint)

    def make_epilogue(self, builder: KernelBuilder, row: Index) -> Epilogue:
        """Return the epilogue that stores to `output`, positioned at the start of `row`."""
        operands = {
            node: builder.get_row_pointer(view, row) for node, view in self.operands.items()
        }
        return Epilogue(builder, self.group, builder.get_row_pointer(self.output, row), operands)

    @abstractmethod
    def emit(self, builder: KernelBuilder, /) -> None:
        """Emit the code that computes the work item of `builder`."""


@dataclass(frozen=True)
class Epilogue:
    """Applies a group's elementwise nodes to vectors of the anchor's result, and stores them."""

    builder: KernelBuilder
    group: FusionGroup
    output: StridedPointer
    operands: Mapping[Node, StridedPointer]

    def advance(self, pixels: Index = 0, channels: Index = 0) -> Epilogue:
        operands = {
            node: pointer.advance(pixels, channels) for node, pointer in self.operands.items()
        }
        return Epilogue(self.builder, self.group, self.output.advance(pixels, channels), operands)

    def store(self, lane_maps: Sequence[LaneMap], anchor_values: Sequence[Value] = (), /) -> None:
        """Compute and store a vector for each of `lane_maps`, from those of the anchor, if any."""
        if not any(map(_has_long_latency, self.group.epilogue)):
            emitters = self._list_emitters(lane_maps, anchor_values)
            self.output.store(lane_maps, [emit() for emit in emitters])
        elif len(anchor_values) <= _MAX_INTERLEAVED_VECTORS:
            emitters = self._list_emitters(lane_maps, anchor_values)
            self.output.store(lane_maps, self.builder.emit_interleaved(emitters))
        else:
            self._store_in_batches(lane_maps, anchor_values)

    def _store_in_batches(self, lane_maps: Sequence[LaneMap], values: Sequence[Value]) -> None:
        """Spill `values` first. Under register pressure, LLVM would undo the interleaving."""
        slots = [self.builder.allocate_slot(value.type) for value in values]
        for slot, value in zip(slots, values, strict=True):
            slot.store(value)
        batch_count = math.ceil(len(values) / _MAX_INTERLEAVED_VECTORS)
        batch_size = math.ceil(len(values) / batch_count)
        for batch in itertools.batched(range(len(values)), batch_size, strict=False):
            reloaded = [slots[index].load_volatile(values[index]) for index in batch]
            self.store([lane_maps[index] for index in batch], reloaded)

    def _list_emitters(
        self, lane_maps: Sequence[LaneMap], anchor_values: Sequence[Value]
    ) -> list[Callable[[], Value]]:
        """Load the operands, and return a function per lane map that emits the formulas."""
        builder = self.builder
        vectors = {node: pointer.load(lane_maps) for node, pointer in self.operands.items()}
        if self.group.anchor:
            vectors[self.group.anchor] = list(anchor_values)
        immediates = {
            node: builder.make_constant(
                node.value.item(), get_register_dtype(node.dtype), builder.lane_count
            )
            for node in self.group.operands
            if isinstance(node, Constant) and node not in vectors
        }
        emitters: list[Callable[[], Value]] = []
        for index in range(len(lane_maps)):
            input_values = immediates | {node: values[index] for node, values in vectors.items()}
            emitters.append(partial(self.group.evaluate, builder.math, input_values))
        return emitters


def _has_long_latency(node: Node) -> bool:
    """Whether the formula of `node` is a long chain of dependent instructions."""
    if isinstance(node.op, Function):
        return node.op.name in _POLYNOMIAL_FUNCTIONS
    return isinstance(node.op, Elu | Gelu | Sigmoid | Silu | Softplus)


class KernelBuilder(IRBuilder):
    """Builds `void kernel(i64 *arguments, ptr *base_pointers, ptr scratch, i32 *work_item)`.

    Dynamic dimensions and buffer addresses become entries of `arguments`, so that kernels which
    differ only in them share one function. `ring_row_strides` maps each ring buffer to the number
    of elements in one of its rows.
    """

    def __init__(self, target: Target, ring_row_strides: Mapping[Buffer, Dim]) -> None:
        super().__init__(target, ["ptr"] * 4)
        self.math = VectorMath(target, self._get_table_pointer)
        self.scratch = Pointer(self, "%p2")
        self._ring_row_strides = ring_row_strides
        self._argument_values: dict[SymbolicArgument, Value] = {}
        self._table_pointers: dict[bytes, Pointer] = {}
        self.first_row = self._load_work_item_field(0)
        self.end_row = self._load_work_item_field(1)
        self.first_channel_block = self._load_work_item_field(2)
        self.end_channel_block = self._load_work_item_field(3)

    @property
    def arguments(self) -> tuple[SymbolicArgument, ...]:
        """What the emitted code expects in its argument array."""
        return tuple(self._argument_values)

    def is_ring_buffer(self, buffer: Buffer) -> bool:
        return buffer in self._ring_row_strides

    def load_dim(self, dim: Dim) -> Index:
        return dim if isinstance(dim, int) else self._load_argument(dim)

    def load_base_pointer(self, space: int) -> Pointer:
        """Load the start address of the memory space `space`."""
        if space == MemorySpace.SCRATCH:
            return self.scratch
        # The index of an input or an output is an argument, so that layers share one function.
        index = self._load_argument(space) if space >= MemorySpace.FIRST_IO else space
        return (Pointer(self, "%p1") + INT64.itemsize * index).load_pointer()

    def get_pointer(self, view: View) -> Pointer:
        """Return a pointer to the first element of `view`, valid in the entire function."""
        byte_offset = view.offset * view.storage_format.dtype.itemsize
        offset = self._load_argument(AddressRelocation(view.buffer, byte_offset))
        space = MemorySpace.SCRATCH if self.is_ring_buffer(view.buffer) else view.buffer.space
        with self.insert_at_entry():
            return self.load_base_pointer(space) + offset

    def get_row_pointer(self, iteration_view: IterationView, row: Index = 0) -> StridedPointer:
        """Return a pointer to the start of `row`, which wraps around in a ring buffer."""
        view = iteration_view.view
        row_offset = self._emit_row_offset(iteration_view, row)
        return StridedPointer(
            pointer=self.get_pointer(view) + row_offset * view.storage_format.dtype.itemsize,
            dtype=view.dtype,
            storage_format=view.storage_format,
            pixel_stride=self.load_dim(iteration_view.pixel_stride),
            channel_stride=self.load_dim(iteration_view.channel_stride),
        )

    def emit_divmod(self, dividend: Index, divisor: Index) -> tuple[Index, Index]:
        """Emit `divmod` with the faster 32-bit division, which suffices for row indices."""
        if isinstance(dividend, int) and isinstance(divisor, int):
            return divmod(dividend, divisor)
        dividend32 = self.make_index(dividend).convert(INT32)
        divisor32 = self.make_index(divisor).convert(INT32)
        return (dividend32 // divisor32).convert(INT64), (dividend32 % divisor32).convert(INT64)

    @contextmanager
    def restrict_rows(self, first_row: Value, end_row: Value) -> Iterator[None]:
        """Emit the `with` block as if the work item had only these rows."""
        work_item_rows = self.first_row, self.end_row
        self.first_row, self.end_row = first_row, end_row
        yield
        self.first_row, self.end_row = work_item_rows

    def emit_row_loop(self) -> Iterator[Index]:
        """Emit a loop over the rows of the work item."""
        return self.emit_for(self.first_row, self.end_row)

    def emit_row_run_loop(self, views: Sequence[IterationView]) -> Iterator[tuple[Index, Index]]:
        """Emit a loop over the longest runs of rows that are contiguous in all of `views`.

        Yields the first row and the pixel count of a run.
        """
        width = self.load_dim(views[0].width)
        if views[0].rows == 1:
            yield 0, width
        elif not all(view.has_contiguous_rows for view in views):
            for row in self.emit_row_loop():
                yield row, width
        else:
            next_row = self.make_variable(self.first_row)
            with self.emit_while(lambda: next_row.value < self.end_row, at_least_once=True):
                first_row = next_row.value
                row_count = self._emit_run_length(views, first_row)
                yield first_row, row_count * width
                next_row.value = first_row + row_count

    def emit_channel_block_loop(
        self, kernel: Kernel, channel_count: Dim, block_sizes: Sequence[int]
    ) -> Iterator[tuple[Index, int]]:
        """Emit a blocked loop over the work item's channel blocks, of `block_sizes[0]` channels."""
        bounds = self.first_channel_block * block_sizes[0], self.end_channel_block * block_sizes[0]
        is_split = kernel.channel_block_count != 1
        return self.emit_blocked_loop(
            self.load_dim(channel_count), block_sizes, bounds if is_split else None
        )

    def _emit_row_offset(self, view: IterationView, row: Index) -> Index:
        """Emit the offset of `row` from the first row of `view`, in elements."""
        if self.is_ring_buffer(view.buffer):
            slot = self._emit_ring_slot(view.buffer, row)
            return slot * self.load_dim(self._ring_row_strides[view.buffer])
        offset: Index = 0
        (_, outer_stride), *inner_axes = view.axes
        for size, stride in reversed(inner_axes):
            row, index = self.emit_divmod(row, self.load_dim(size))
            offset += self.emit_mul(index, self.load_dim(stride))
        return offset + self.emit_mul(row, self.load_dim(outer_stride))

    def _emit_run_length(self, views: Sequence[IterationView], first_row: Value) -> Index:
        """Emit the row count from `first_row` until the work item ends or one of `views` wraps."""
        row_count: Index = self.end_row - first_row
        for view in views:
            if self.is_ring_buffer(view.buffer):
                capacity = self._load_argument(RingCapacityRelocation(view.buffer))
                slot = self._emit_ring_slot(view.buffer, first_row)
                row_count = self.emit_min(row_count, capacity - slot)
            elif len(view.axes) > 1:
                inner_size = self.load_dim(view.axes[-1][0])
                _, inner_index = self.emit_divmod(first_row, inner_size)
                row_count = self.emit_min(row_count, inner_size - inner_index)
        return row_count

    def _emit_ring_slot(self, buffer: Buffer, row: Index) -> Index:
        shifted_row = self._load_argument(RingOffsetRelocation(buffer)) + row
        capacity = self._load_argument(RingCapacityRelocation(buffer))
        _, slot = self.emit_divmod(shifted_row, capacity)
        return slot

    def _load_work_item_field(self, index: int) -> Value:
        return (Pointer(self, "%p3") + INT32.itemsize * index).load(INT32).convert(INT64)

    def _load_argument(self, argument: SymbolicArgument) -> Value:
        if argument not in self._argument_values:
            byte_offset = INT64.itemsize * len(self._argument_values)
            with self.insert_at_entry():
                self._argument_values[argument] = (Pointer(self, "%p0") + byte_offset).load()
        return self._argument_values[argument]

    def _get_table_pointer(self, table: Array) -> Pointer:
        """Return a pointer to a lookup table, in a weight buffer private to this function."""
        key = table.tobytes()
        if key not in self._table_pointers:
            table_type = TensorType(table.shape, table.dtype)
            view = View.allocate(MemorySpace.WEIGHTS, table_type, content=lambda: table)
            self._table_pointers[key] = self.get_pointer(view)
        return self._table_pointers[key]


def is_scalar_constant(node: Node) -> bool:
    return isinstance(node, Constant) and node.value.size == 1
