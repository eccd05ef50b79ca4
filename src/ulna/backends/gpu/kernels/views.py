"""Device buffers, and tensors as strided views of them.

Kernels address a tensor as rows (all leading axes) of channels (the last axis), one `vec4` at a
time. They pad each row that they write to a multiple of four channels, so that no two invocations
store to one word. The padding has unspecified contents.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ulna.backends.common.strided_view import StridedView, coalesce_axes, compute_contiguous_strides
from ulna.codegen.wgsl.values import LANE_COUNT, get_compute_dtype
from ulna.ir.dims import Dim, ceil_div, multiply_dims
from ulna.ir.types import Array, DType, TensorType
from ulna.ops.generators import Generator


@dataclass(frozen=True, eq=False)
class Buffer:
    """A logical buffer. Buffers with disjoint lifetimes may share device memory."""

    storage_dtype: DType
    vec4_count: Dim

    @property
    def nbytes(self) -> Dim:
        return self.vec4_count * LANE_COUNT * self.storage_dtype.itemsize


@dataclass(frozen=True, eq=False)
class ConstantBuffer(Buffer):
    """Values that the host computes. Each shader that reads them gets its own copy."""

    content: Callable[[], Array] | Generator
    """A function, so that only the plans that run pay for packing; or an op without operands."""


@dataclass(frozen=True)
class View(StridedView):
    """A tensor in a device buffer."""

    buffer: Buffer

    @staticmethod
    def allocate_contiguous(tensor_type: TensorType) -> View:
        """Allocate a buffer with NumPy's layout, in which rows are not padded."""
        buffer = Buffer(tensor_type.dtype, ceil_div(tensor_type.size, LANE_COUNT))
        strides = compute_contiguous_strides(tensor_type.shape)
        return View(tensor_type.shape, strides, 0, buffer, tensor_type.dtype)

    @staticmethod
    def allocate_padded(tensor_type: TensorType, storage_dtype: DType | None = None) -> View:
        """Allocate a buffer with the layout that kernels write."""
        buffer = Buffer(storage_dtype or tensor_type.dtype, _count_padded_vec4s(tensor_type))
        return _make_padded_view(tensor_type, buffer)

    @staticmethod
    def from_content(tensor_type: TensorType, content: Callable[[], Array] | Generator) -> View:
        storage_dtype = get_compute_dtype(tensor_type.dtype)
        buffer = ConstantBuffer(storage_dtype, _count_padded_vec4s(tensor_type), content)
        return _make_padded_view(tensor_type, buffer)

    @staticmethod
    def from_array(values: Array) -> View:
        return View.from_content(TensorType(values.shape, values.dtype), lambda: values)

    @staticmethod
    def from_generator(op: Generator) -> View:
        return View.from_content(op.infer(), op)

    @property
    def row_count(self) -> Dim:
        return multiply_dims(self.shape[:-1])

    @property
    def channel_count(self) -> Dim:
        return self.shape[-1] if self.shape else 1

    @property
    def vec4_count(self) -> Dim:
        """The length of a row in `vec4` units, rounded up."""
        return ceil_div(self.channel_count, LANE_COUNT)

    @property
    def channel_stride(self) -> Dim:
        return 1 if self.channel_count == 1 else self.strides[-1]

    @property
    def row_axes(self) -> list[tuple[Dim, Dim]]:
        """The `(size, stride)` of the leading axes, coalesced."""
        return coalesce_axes(list(zip(self.shape[:-1], self.strides[:-1], strict=True)))

    @property
    def is_aligned(self) -> bool:
        """Whether each row is contiguous, and starts at a `vec4` boundary of the buffer."""
        offsets = [self.offset, *(stride for _, stride in self.row_axes)]
        return self.channel_stride == 1 and all(offset % LANE_COUNT == 0 for offset in offsets)


def _count_padded_vec4s(tensor_type: TensorType) -> Dim:
    *row_shape, channel_count = tensor_type.shape or (1,)
    return multiply_dims(row_shape) * ceil_div(channel_count, LANE_COUNT)


def _make_padded_view(tensor_type: TensorType, buffer: Buffer) -> View:
    *row_shape, channel_count = tensor_type.shape or (1,)
    padded_shape = [*row_shape, ceil_div(channel_count, LANE_COUNT) * LANE_COUNT]
    strides = compute_contiguous_strides(padded_shape)[: tensor_type.rank]
    return View(tensor_type.shape, strides, 0, buffer, tensor_type.dtype)
