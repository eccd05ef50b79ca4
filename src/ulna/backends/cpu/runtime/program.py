"""A compiled graph as plain data: machine code, packed weights, and shape-generic kernel calls."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ulna.ir.dims import Dim, DimEvaluator
from ulna.ir.nodes import Op
from ulna.ir.types import Array, TensorType


class MemorySpace(enum.IntEnum):
    """The index of a buffer's base address. Inputs and then outputs follow from `FIRST_IO`."""

    SCRATCH = -1
    """Private to the running thread, for the duration of one pipeline."""
    COMMAND_BUFFER = 0
    WEIGHTS = 1
    ARENA = 2
    FIRST_IO = 3


class BufferDescriptor(NamedTuple):
    """A buffer of `size` bytes. In `SCRATCH` it is a ring buffer, and `size` is that of one row."""

    space: int
    size: Dim
    offset: int = 0
    """The byte offset, if the buffer is in `WEIGHTS`."""
    content: Op | None = None
    """The op that computes the content at binding time, if the buffer is in `COMMAND_BUFFER`."""


class BufferAddress(NamedTuple):
    """A kernel argument: the byte `offset` of a buffer, relative to its memory space."""

    buffer: int
    offset: Dim


class RingCapacity(NamedTuple):
    """A kernel argument: the number of rows that a ring buffer holds."""

    buffer: int


class RingOffset(NamedTuple):
    """A kernel argument: the row index bias that keeps each written row tile contiguous."""

    buffer: int


type KernelArgument = BufferAddress | RingCapacity | RingOffset | Dim


class RowMap(Protocol):
    """Maps each output row of a kernel to the input rows that it reads."""

    @property
    def height(self) -> Dim:
        """The number of rows in one input image."""

    def compute_input_rows(self, evaluator: DimEvaluator, /) -> tuple[Array, Array]:
        """Return the start and the exclusive end of the input rows, per output row of one image."""


@dataclass(frozen=True)
class WindowRows:
    """The row map of a sliding window."""

    height: Dim
    outputs: Dim
    """The number of rows in one output image."""
    stride: int
    span: int
    """The number of input rows that the window covers."""
    before: Dim
    """The number of padding rows above the input."""
    rows_per_tile: int = 1
    """The number of output rows that are computed together, from one window that covers all."""

    def compute_input_rows(self, evaluator: DimEvaluator) -> tuple[Array, Array]:
        rows: Array = np.arange(evaluator(self.outputs))
        starts: Array = (rows - rows % self.rows_per_tile) * self.stride - evaluator(self.before)
        height = evaluator(self.height)
        return _clamp_rows(starts, height), _clamp_rows(starts + self.span, height)


def _clamp_rows(rows: Array, height: int) -> Array:
    """Equivalent to `np.clip(rows, 0, height)`, with less overhead on short arrays."""
    nonnegative_rows: Array = np.maximum(rows, 0)
    clamped_rows: Array = np.minimum(nonnegative_rows, height)
    return clamped_rows


class BufferRead(NamedTuple):
    buffer: int
    rows: RowMap | None = None
    """`None` if each output row reads the input row with the same index."""


@dataclass(frozen=True)
class KernelCall:
    """A kernel with its arguments. A work item is any range of its rows and channel blocks."""

    function: str
    arguments: tuple[KernelArgument, ...]
    reads: tuple[BufferRead, ...]
    writes: tuple[int, ...]
    """The buffer index of each output. In a pipeline, every output has `rows` rows."""
    rows: Dim
    channel_block_count: Dim
    row_granularity: int
    """The kernel is most efficient on a multiple of this many rows."""
    output_bytes: Dim
    cycles_per_byte: float
    workspace_bytes: Dim
    """The size of the kernel's private memory, at the start of the thread's scratch."""

    @cached_property
    def accessed_buffers(self) -> tuple[int, ...]:
        return *(read.buffer for read in self.reads), *self.writes


@dataclass(frozen=True)
class Pipeline:
    """The calls `first` to `last` inclusive, interleaved over row tiles with no thread barrier."""

    first: int
    last: int
    row_tile_bytes: int | None
    """Bytes of the last call's output per row tile, or `None` if all rows form one tile."""
    weight_cycles: float
    """The cycles that each range of rows stalls to read all the weights."""
    input_fraction: float
    """The stalls of a thread that reads all the input, as a fraction of the calls' cycles."""
    packing_fraction: float
    """The fraction of the calls' cycles that each range of channel blocks repeats."""


class Donation(NamedTuple):
    """An output that is written over a donated input, if both have `element_count` elements."""

    input_index: int
    output_index: int
    element_count: Dim


@dataclass(frozen=True)
class Program:
    """All that the runtime needs to run a graph. `dispatcher_code` is an ELF object."""

    code: Sequence[bytes]
    """ELF objects that define the kernels, and do not refer to one another."""
    dispatcher_code: bytes
    weights: Array
    buffers: Sequence[BufferDescriptor]
    calls: Sequence[KernelCall]
    pipelines: Sequence[Pipeline]
    outputs: Sequence[TensorType]
    threads: int
    donations: Sequence[Donation] = ()
