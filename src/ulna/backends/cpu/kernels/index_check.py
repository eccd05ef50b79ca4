"""The bounds check of indices that are tensor data."""

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.codegen.llvm.shuffles import reduce_lanes
from ulna.codegen.llvm.values import Value
from ulna.ir.dims import Dim
from ulna.ir.types import INT64
from ulna.ops.reduction import get_lowest_value


def emit_index_check(
    builder: KernelBuilder, indices: Value, axis_size: Dim, *, allow_negative: bool
) -> Value:
    """Wrap negative int64 `indices` if that is allowed. Report an invalid one, and use 0 for it."""
    size = builder.make_index(builder.load_dim(axis_size))
    sizes = size.splat(builder.lane_count)
    wrapped = (indices < 0).select(indices + sizes, indices) if allow_negative else indices
    is_invalid = (wrapped < 0) | (wrapped >= sizes)
    with builder.emit_if(builder.emit_any(is_invalid)):
        invalid_indices = is_invalid.select(indices, get_lowest_value(INT64))
        reported = reduce_lanes(invalid_indices, builder.math.maximum).extract_lane(0)
        for word_index, word in enumerate([builder.make_index(1), reported, size]):
            error_status = builder.load_base_pointer(MemorySpace.ARENA)
            (error_status + word_index * INT64.itemsize).store(word)
    return is_invalid.select(0, wrapped)
