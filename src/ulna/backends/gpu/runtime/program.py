"""A compiled graph as plain data, which the disk cache can store."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, NamedTuple

import numpy as np

from ulna.ir.dims import Dim, DimEvaluator, Shape
from ulna.ir.types import INT32, Array, DType

if TYPE_CHECKING:
    from ulna.ops.generators import Generator

_ROW_ALIGNMENT_ELEMENTS: Final = 4


class Requirement(NamedTuple):
    """A shader is valid only if `amount`, which `quantity` describes, is at most `limit`."""

    quantity: str
    amount: Dim
    limit: int

    def describe_violation(self, evaluate: DimEvaluator) -> str | None:
        amount = evaluate(self.amount)
        if amount <= self.limit:
            return None
        return f"{self.quantity} is {amount:,}, which exceeds the device's limit of {self.limit:,}"


class GeneratedConstant(NamedTuple):
    """A constant that depends on dynamic dimensions, so that each binding computes it."""

    generator: Generator
    storage_dtype: DType

    def pack(self, evaluate: DimEvaluator) -> Array:
        values = np.asarray(self.generator.resolve_dims(evaluate).evaluate())
        return pack_constant(values, self.storage_dtype)


class CompiledShader(NamedTuple):
    """Its bindings are the pool's `slots`, then the concatenated `constants`, then the dims."""

    source: str
    slots: tuple[int, ...]
    constants: tuple[Array | GeneratedConstant, ...]
    uniform_dims: tuple[Dim, ...]
    workgroup_count: Dim
    operation_count: Dim


class TensorLocation(NamedTuple):
    """A view of the first `buffer_bytes` of a slot. `strides` and `offset` count elements."""

    slot: int
    buffer_bytes: Dim
    shape: Shape
    strides: Shape
    offset: Dim
    dtype: DType


class IndexCheck(NamedTuple):
    """Indices that a shader has clamped to an axis of `axis_size`, and that the host validates."""

    indices: TensorLocation
    axis_size: Dim
    allow_negative: bool


@dataclass(frozen=True)
class Program:
    """The shaders and packed constants of a graph, and its use of the buffer pool."""

    tasks: tuple[tuple[CompiledShader, ...], ...]
    slot_sizes: dict[int, tuple[Dim, ...]]
    """For each slot of the pool, the sizes in bytes of the tensors that occupy it."""
    input_slots: dict[int, int]
    """The slot of each input that a shader reads, by the input's index."""
    outputs: tuple[TensorLocation, ...]
    index_checks: tuple[IndexCheck, ...]
    requirements: tuple[Requirement, ...]
    max_submission_operations: int | None


def pack_constant(values: Array, storage_dtype: DType) -> Array:
    """Convert `values`, pad each row to a multiple of a `vec4`, and return the 32-bit words."""
    rows = np.atleast_1d(values).astype(storage_dtype, copy=False)
    if padding := -rows.shape[-1] % _ROW_ALIGNMENT_ELEMENTS:
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, padding)])
    return rows.ravel().view(INT32)


def find_violation(requirements: Iterable[Requirement], evaluate: DimEvaluator) -> str | None:
    """Describe the first of `requirements` that fails, if any."""
    violations = (requirement.describe_violation(evaluate) for requirement in requirements)
    return next(filter(None, violations), None)


def find_static_violation(requirements: Iterable[Requirement]) -> str | None:
    """Like `find_violation`, but ignore the requirements on dynamic dimensions."""
    static_requirements = (item for item in requirements if isinstance(item.amount, int))
    return find_violation(static_requirements, DimEvaluator({}))
