"""The compiler's output: a model compiled for one family of input shapes, as plain data.

The runtime imports this module on a warm start, so it must not import the rest of the compiler.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulna.backends.protocol import Executable
from ulna.ir.dims import (
    Dim,
    DimBindings,
    DimEvaluator,
    Expr,
    collect_symbols,
    format_input_value_name,
)
from ulna.ir.guards import Guard
from ulna.ir.nodes import SourceLocation
from ulna.ir.source import Subgraph
from ulna.ir.types import Array, OpaqueType, TensorType


@dataclass(frozen=True)
class Step:
    """One kernel of an inference, including the layers that are fused into it."""

    id: int
    name: str
    backend: str
    layers: tuple[SourceLocation, ...]
    """The layers of the model file that the step computes, in file order."""
    reason: str | None
    """The reason that a preferred backend does not support the step."""
    kernel: str
    tile: str
    stage: int | None
    """The pipeline's index. A backend pipelines the steps with equal `stage` over row tiles."""
    parameters: tuple[str, ...]
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    multiply_adds: Dim
    sources: tuple[int, ...]
    """The ids of the steps that produce the step's inputs."""

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(layer.op_type for layer in self.layers)

    @property
    def is_integer(self) -> bool:
        """Whether the first input has an integer dtype."""
        return bool(self.inputs) and self.inputs[0].dtype.kind in "iu"


class CompiledPartition(NamedTuple):
    """Consecutive steps on one backend.

    Values are indexed in definition order: the model's inputs, then each partition's results.
    """

    executable: Executable
    first_step: int
    operands: tuple[int, ...]
    results: tuple[TensorType, ...]
    dynamic_dims: tuple[str, ...]
    """The names of the dimensions that `executable.bind` requires."""


class CompiledSubgraph(NamedTuple):
    """A branch or a loop body, compiled for the operand types that the importer inferred."""

    subgraph: Subgraph
    """The attribute through which the control-flow op calls the subgraph."""
    source_index: int
    """The index among the subgraphs of the unoptimized graph."""
    specialization: Specialization | None
    """`None` if the inferred types are insufficient. The first call then compiles the subgraph."""


@dataclass(frozen=True)
class Specialization:
    """The compiled partitions of a model, valid for inputs that satisfy `inputs` and `guards`."""

    inputs: tuple[TensorType, ...]
    guards: tuple[Guard, ...]
    partitions: tuple[CompiledPartition, ...]
    outputs: tuple[int, ...]
    """The value index of each output."""
    output_types: tuple[TensorType, ...]
    steps: tuple[Step, ...]
    missed_rewrites: tuple[tuple[str, str, str], ...]
    """The rule, the layer and the reason of each match failure."""
    subgraphs: tuple[CompiledSubgraph, ...]
    example_sizes: DimBindings
    """The sizes that decided the importer's branches. With `inputs`, they reproduce the graph."""

    @property
    def selectors(self) -> list[int]:
        """The indices of the inputs whose values, not only shapes, the guards test."""
        symbols = collect_symbols(guard.value for guard in self.guards)
        return sorted(symbol.input_index for symbol in symbols if symbol.input_index is not None)

    @cached_property
    def dead_values(self) -> list[list[int]]:
        """For each partition, the indices of the values whose last use is in that partition."""
        last_uses: dict[int, int] = {}
        value_count = len(self.inputs)
        for partition_index, partition in enumerate(self.partitions):
            results = range(value_count, value_count + len(partition.results))
            last_uses.update(dict.fromkeys([*partition.operands, *results], partition_index))
            value_count = results.stop
        dead_values: list[list[int]] = [[] for _ in self.partitions]
        for value_index in last_uses.keys() - set(self.outputs):
            dead_values[last_uses[value_index]].append(value_index)
        return dead_values

    @cached_property
    def guards_by_dim(self) -> dict[str, list[Guard]]:
        guards_by_dim = defaultdict(list)
        for guard in self.guards:
            for symbol in guard.value.symbols:
                guards_by_dim[symbol.name].append(guard)
        return guards_by_dim

    def match_inputs(self, values: Sequence[object]) -> dict[str, int] | None:
        """Return the dimension bindings for `values`, or `None` if a type or a guard fails."""
        dim_bindings = infer_dim_bindings(self.inputs, values)
        if dim_bindings is None or not are_guards_satisfied(self.guards, dim_bindings):
            return None
        return dim_bindings


def can_be_selector(array: Array) -> bool:
    """Return whether guards may test the value of `array`: a single integer or boolean."""
    return array.size == 1 and array.dtype.kind in "iub"


def infer_dim_bindings(
    types: Sequence[TensorType], values: Sequence[object]
) -> dict[str, int] | None:
    """Bind the dynamic dimensions of `types` to the shapes of `values`, or return `None`.

    The result also binds the value symbol of each input that can be a selector.
    """
    dim_bindings: dict[str, int] = {}
    for index, (input_type, value) in enumerate(zip(types, values, strict=True)):
        if isinstance(input_type, OpaqueType):
            if isinstance(value, np.ndarray):
                return None
            continue
        if not isinstance(value, np.ndarray):
            return None
        if value.dtype != input_type.dtype or value.ndim != input_type.rank:
            return None
        for dim, size in zip(input_type.shape, value.shape, strict=True):
            expected = dim_bindings.setdefault(str(dim), size) if isinstance(dim, Expr) else dim
            if size != expected:
                return None
        if can_be_selector(value):
            dim_bindings[format_input_value_name(index)] = int(value.item())
    return dim_bindings


def are_guards_satisfied(guards: Sequence[Guard], dim_bindings: DimBindings) -> bool:
    """Test `guards`, except those on data-dependent dimensions that are not bound yet."""
    evaluator = DimEvaluator(dim_bindings)
    return all(
        guard.is_satisfied(evaluator) for guard in guards if is_guard_bound(guard, dim_bindings)
    )


def is_guard_bound(guard: Guard, dim_bindings: DimBindings) -> bool:
    return all(symbol.name in dim_bindings for symbol in guard.value.symbols)
