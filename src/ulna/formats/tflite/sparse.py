"""Decodes sparse constants, which are trees with one dense or compressed level for each axis."""

import math
from dataclasses import dataclass
from typing import Final, NamedTuple, Self

import numpy as np
import tflite

from ulna._limits import limits
from ulna.errors import ModelError
from ulna.formats.tflite.flatbuffer import EMPTY_VECTOR, BoundedReader, Table, convert_to_vector
from ulna.ir.types import INT64, Array

_INDEX_VECTOR_CLASSES: Final = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


class Level(NamedTuple):
    """If `is_compressed`, the children of parent `p` are `indices[segments[p]:segments[p+1]]`."""

    is_compressed: bool
    dense_size: int
    segments: Array
    indices: Array


@dataclass(frozen=True)
class Sparsity:
    """The schema's `SparsityParameters`."""

    traversal_order: tuple[int, ...]
    """The axis of each level. The axes within a block are numbered after the tensor's axes."""
    block_map: tuple[int, ...]
    """For each axis of a block, the axis of the tensor that it subdivides."""
    levels: tuple[Level, ...]

    @classmethod
    def from_table(cls, table: Table, reader: BoundedReader) -> Self:
        limits.enforce("rank", table.DimMetadataLength() // 2, "a sparse tensor's rank")
        levels = tuple(
            Level(
                is_compressed=level.Format() == tflite.DimensionType.SPARSE_CSR,
                dense_size=level.DenseSize(),
                segments=_read_index_vector(level.ArraySegmentsType(), level.ArraySegments()),
                indices=_read_index_vector(level.ArrayIndicesType(), level.ArrayIndices()),
            )
            for level in reader.read_tables(table.DimMetadata, table.DimMetadataLength())
        )
        return cls(
            traversal_order=reader.read_numbers(table.TraversalOrderAsNumpy()),
            block_map=reader.read_numbers(table.BlockMapAsNumpy()),
            levels=levels,
        )

    @property
    def value_count(self) -> int:
        """The number of elements that the file stores."""
        count = 1
        for level in self.levels:
            count = level.indices.size if level.is_compressed else count * max(level.dense_size, 0)
        return count

    def densify(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Return a dense array of `shape` that holds `values`, and zeros elsewhere."""
        sizes, strides = self._compute_axes(shape)
        element_count = math.prod(shape)
        offsets = np.zeros(1, INT64)
        for axis, level in zip(self.traversal_order, self.levels, strict=True):
            if level.is_compressed:
                offsets = _expand_compressed_level(offsets, level, sizes[axis], strides[axis])
                continue
            if level.dense_size != sizes[axis] or offsets.size * sizes[axis] > element_count:
                raise ModelError(
                    f"a sparse constant's dense_size={level.dense_size} does not fit axis {axis}"
                    f" of its shape {shape}"
                )
            offsets = np.add.outer(offsets, np.arange(sizes[axis]) * strides[axis]).ravel()
        dense = np.zeros(element_count, values.dtype)
        dense[offsets] = values
        return dense.reshape(shape)

    def _compute_axes(self, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """Return the size of each axis, including block axes, and its stride in the dense array."""
        rank = len(shape)
        axis_count = rank + len(self.block_map)
        is_permutation = sorted(self.traversal_order) == list(range(axis_count))
        if not is_permutation or len(self.levels) != axis_count:
            raise ModelError(
                f"a sparse constant's {len(self.levels)} levels with traversal_order="
                f"{list(self.traversal_order)} do not fit the {axis_count} axes of its shape"
                f" {shape} and its blocks"
            )
        sizes = list(shape)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
        for block_axis, axis in enumerate(self.block_map, start=rank):
            block_size = self.levels[self.traversal_order.index(block_axis)].dense_size
            if not 0 <= axis < rank or block_size < 1 or sizes[axis] % block_size:
                raise ModelError(f"blocks of {block_size} do not divide axis {axis} of {shape}")
            sizes.append(block_size)
            strides.append(strides[axis])
            sizes[axis] //= block_size
            strides[axis] *= block_size
        return sizes, strides


def _expand_compressed_level(parent_offsets: Array, level: Level, size: int, stride: int) -> Array:
    """Return the offsets in the dense array of the children of each parent."""
    child_counts = np.diff(level.segments.astype(INT64))
    indices = level.indices.astype(INT64)
    is_partition = child_counts.sum() == indices.size and np.all(child_counts >= 0)
    if not is_partition or child_counts.size != parent_offsets.size:
        raise ModelError(
            f"a sparse constant's array_segments do not divide its {indices.size} array_indices"
            f" among {parent_offsets.size} parents"
        )
    if np.any((indices < 0) | (indices >= size)):
        raise ModelError(f"a sparse constant has an index outside an axis of size {size}")
    offsets: Array = np.repeat(parent_offsets, child_counts) + indices * stride
    return offsets


def _read_index_vector(type_id: int, union: Table) -> Array:
    """Return the values of a `SparseIndexVector` union."""
    if type_id not in _INDEX_VECTOR_CLASSES or union is None:
        return EMPTY_VECTOR
    table = _INDEX_VECTOR_CLASSES[type_id]()
    table.Init(union.Bytes, union.Pos)
    return convert_to_vector(table.ValuesAsNumpy())
