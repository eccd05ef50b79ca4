"""CPU buffers, strided views of them, and the layouts that kernels require of their operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, NamedTuple

from ulna.backends.common.strided_view import StridedView, coalesce_axes, compute_contiguous_strides
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.ir.dims import Dim, Shape, is_nonnegative, maximum, multiply_dims
from ulna.ir.nodes import Op
from ulna.ir.types import Array, DType, TensorType

type BufferContent = Callable[[], Array] | Op
"""A function that packs weights at compile time, or an op that is evaluated for each binding."""


class StorageFormat(NamedTuple):
    """A tensor is stored as `value - offset` in `dtype`. Its consumers select the format."""

    dtype: DType
    offset: int = 0


class RowPadding(NamedTuple):
    """Extra pixels `before` and `after` each row, which a convolution sets to `fill`."""

    before: Dim
    after: Dim
    fill: int

    def try_merge(self, other: RowPadding) -> RowPadding | None:
        """Return the smallest padding that covers both, or `None` if their `fill` differs."""
        if self.fill != other.fill:
            return None
        before = maximum(self.before, other.before)
        after = maximum(self.after, other.after)
        return RowPadding(before, after, self.fill)


@dataclass(frozen=True)
class LayoutConstraint:
    """What a kernel requires of an operand's layout. An operand that violates it is copied."""

    storage_format: StorageFormat | None = None
    contiguous: bool = False
    """Whether the channel stride must be 1 and the pixel stride nonnegative."""
    row_padding: RowPadding | None = None
    overread: bool = False
    """Whether the kernel reads a few bytes past the last element, which graph I/O forbids."""
    pixel_multiple: int = 1
    """The preferred multiple of the pixel stride, in elements. Violating it causes no copy."""


NO_CONSTRAINT: Final = LayoutConstraint()


@dataclass(frozen=True, eq=False)
class Buffer:
    """The storage of a tensor, and of its views. Buffers compare by identity."""

    space: int
    """A `MemorySpace`, or `FIRST_IO + n` for the nth of the graph's inputs and outputs."""
    storage_format: StorageFormat
    size: Dim
    """The number of elements, with padding."""
    shape: Shape
    """The shape of the tensor that the buffer was allocated for."""
    strides: Shape
    row_padding: RowPadding | None = None
    content: BufferContent | None = None

    @property
    def is_graph_io(self) -> bool:
        return self.space >= MemorySpace.FIRST_IO

    @property
    def data_offset(self) -> Dim:
        """The offset of the tensor's first element, past the padding of the first row."""
        return self.row_padding.before * self.strides[-2] if self.row_padding else 0


@dataclass(frozen=True)
class View(StridedView):
    """A strided view of a CPU buffer."""

    buffer: Buffer

    @staticmethod
    def allocate(
        space: int,
        tensor_type: TensorType,
        constraint: LayoutConstraint = NO_CONSTRAINT,
        content: BufferContent | None = None,
    ) -> View:
        """Return a view of a new buffer whose layout satisfies `constraint`."""
        padded_shape = list(tensor_type.shape)
        if constraint.row_padding:
            padded_shape[-2] += constraint.row_padding.before + constraint.row_padding.after
        elif padded_shape and isinstance(padded_shape[-1], int):
            padded_shape[-1] += -padded_shape[-1] % constraint.pixel_multiple
        buffer = Buffer(
            space=space,
            storage_format=constraint.storage_format or StorageFormat(tensor_type.dtype),
            size=multiply_dims(padded_shape),
            shape=tensor_type.shape,
            strides=compute_contiguous_strides(padded_shape),
            row_padding=constraint.row_padding,
            content=content,
        )
        return View(buffer.shape, buffer.strides, buffer.data_offset, buffer, tensor_type.dtype)

    @property
    def storage_format(self) -> StorageFormat:
        return self.buffer.storage_format

    @property
    def storage_bytes(self) -> Dim:
        """The size of the view's elements in their storage format."""
        return self.type.size * self.storage_format.dtype.itemsize

    def satisfies(self, constraint: LayoutConstraint) -> bool:
        return (
            constraint.storage_format in (None, self.storage_format)
            and (not constraint.contiguous or self._is_contiguous())
            and (not constraint.row_padding or self._has_row_padding(constraint.row_padding))
            and not (constraint.overread and self.buffer.is_graph_io)
        )

    def _has_row_padding(self, required: RowPadding) -> bool:
        buffer = self.buffer
        if buffer.row_padding is None:
            return False
        has_same_axes = _list_row_axes(self) == _list_row_axes(buffer)
        covers_buffer = has_same_axes and self.offset == buffer.data_offset
        return covers_buffer and buffer.row_padding.try_merge(required) == buffer.row_padding

    def _is_contiguous(self) -> bool:
        has_ascending_pixels = len(self.shape) < 4 or is_nonnegative(self.strides[-2])
        return has_ascending_pixels and (self.shape[-1] == 1 or self.strides[-1] == 1)


def _list_row_axes(tensor: View | Buffer) -> list[tuple[Dim, Dim]]:
    """Return the `(size, stride)` of the coalesced outer axes, and then of the last two."""
    axes = list(zip(tensor.shape, tensor.strides, strict=True))
    return coalesce_axes(axes[:-2]) + axes[-2:]


class IterationView:
    """A view in the form that kernels iterate over: `rows` x `width` pixels x `channels`.

    The rows are all the axes but the last two. Below rank 4, the last axis is the channels, all
    the others are the rows, and a row has one pixel.
    """

    def __init__(self, view: View) -> None:
        shape = list(view.shape)
        strides = list(view.strides)
        while len(shape) < 4:
            pixel_axis = max(len(shape) - 1, 0)
            shape.insert(pixel_axis, 1)
            strides.insert(pixel_axis, 0)
        self.view = view
        *row_shape, self.width, self.channels = shape
        self.rows = multiply_dims(row_shape)
        self.axes = coalesce_axes(list(zip(row_shape, strides[:-2], strict=True))) or [(1, 0)]
        """The coalesced row axes, as `(size, stride)`."""
        self.pixel_stride = strides[-2] if self.width != 1 else self.axes[-1][1]
        self.channel_stride = strides[-1] if self.channels != 1 else 0

    @property
    def buffer(self) -> Buffer:
        return self.view.buffer

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether the first pixel of a row is one `pixel_stride` past the previous row's last."""
        return self.rows == 1 or self.axes[-1][1] == self.width * self.pixel_stride

    @property
    def row_stride(self) -> Dim | None:
        """The stride between rows if they divide the entire buffer evenly, and otherwise `None`."""
        if self.rows == 1:
            return self.buffer.size
        (_, stride), *inner_axes = self.axes
        if inner_axes or stride * self.rows != self.buffer.size:
            return None
        return stride
