"""Binds a specialization to concrete dimensions, and runs its partitions in order."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Final

import numpy as np

from ulna.backends.protocol import Executable, RunFunction, TraceEvent, Value
from ulna.compiler.specialization import CompiledPartition, Specialization, is_guard_bound
from ulna.errors import InputError, ModelError
from ulna.ir.dims import DimBindings, DimEvaluator, Expr, collect_symbols, depends_on_data
from ulna.ir.types import OpaqueType, TensorType

_MAX_BINDINGS_PER_PARTITION: Final = 32

type _ValueFunction = Callable[[Sequence[Value], dict[str, int]], Sequence[Value]]
"""Computes values from earlier ones, and adds data-dependent dimensions to the bindings."""


def bind_specialization(
    specialization: Specialization,
    dim_bindings: DimBindings,
    trace_events: list[TraceEvent] | None = None,
) -> RunFunction:
    """Return the function that runs `specialization` at `dim_bindings`.

    Each run appends its timings to `trace_events`, if provided, with step ids as task indices.
    """
    if trace_events is None:
        executable = _find_direct_executable(specialization, dim_bindings)
        if executable is not None:
            return executable.bind(dim_bindings)
    compute_values = _bind_partitions(specialization, dim_bindings, trace_events)
    # Outputs must not alias, so all occurrences of a value except the last are copies.
    last_positions = {index: position for position, index in enumerate(specialization.outputs)}
    outputs = [
        (index, last_positions[index] != position)
        for position, index in enumerate(specialization.outputs)
    ]

    def run(*inputs: Value) -> list[Value]:
        values = compute_values(inputs, dict(dim_bindings))
        return [
            copy.deepcopy(values[index]) if is_duplicate else values[index]
            for index, is_duplicate in outputs
        ]

    return run


def resolve_all_dims(
    specialization: Specialization, dim_bindings: DimBindings, inputs: Sequence[Value]
) -> DimBindings:
    """Extend `dim_bindings` by the data-dependent dimensions, running the model if it has any."""
    all_bindings = dict(dim_bindings)
    results = (result for partition in specialization.partitions for result in partition.results)
    if any(depends_on_data(result.shape) for result in results):
        _bind_partitions(specialization, dim_bindings, None)(inputs, all_bindings)
    return all_bindings


def _find_direct_executable(
    specialization: Specialization, dim_bindings: DimBindings
) -> Executable | None:
    """Return the only partition's executable, if its operands and results are the model's."""
    if len(specialization.partitions) != 1:
        return None
    (partition,) = specialization.partitions
    input_count = len(specialization.inputs)
    result_indices = range(input_count, input_count + len(partition.results))
    is_direct = (
        partition.operands == tuple(range(input_count))
        and specialization.outputs == tuple(result_indices)
        and not _has_unbound_dims(partition.results, dim_bindings)
    )
    return partition.executable if is_direct else None


def _has_unbound_dims(types: Sequence[TensorType], dim_bindings: DimBindings) -> bool:
    symbols = collect_symbols(dim for tensor_type in types for dim in tensor_type.shape)
    return any(symbol.name not in dim_bindings for symbol in symbols)


def _bind_partitions(
    specialization: Specialization, dim_bindings: DimBindings, trace_events: list[TraceEvent] | None
) -> _ValueFunction:
    """Return a function from the inputs to all values, in which dead values are `None`."""
    partition_functions = [
        _bind_partition(specialization, partition, dim_bindings, trace_events)
        for partition in specialization.partitions
    ]
    schedule = list(zip(partition_functions, specialization.dead_values, strict=True))

    def compute_values(inputs: Sequence[Value], run_bindings: dict[str, int]) -> list[Value]:
        values = list(inputs)
        for run_partition, dead_values in schedule:
            values += run_partition(values, run_bindings)
            for index in dead_values:
                values[index] = None
        return values

    return compute_values


def _bind_partition(
    specialization: Specialization,
    partition: CompiledPartition,
    dim_bindings: DimBindings,
    trace_events: list[TraceEvent] | None,
) -> _ValueFunction:
    """Bind lazily, because an earlier partition may compute the dimensions of `partition`."""
    partition_events: list[TraceEvent] | None = None if trace_events is None else []
    has_data_dependent_dims = _has_unbound_dims(partition.results, dim_bindings)

    @lru_cache(_MAX_BINDINGS_PER_PARTITION)
    def bind_executable(*sizes: int) -> RunFunction:
        partition_bindings = dict(zip(partition.dynamic_dims, sizes, strict=True))
        return partition.executable.bind(partition_bindings, partition_events)

    def run_partition(values: Sequence[Value], run_bindings: dict[str, int]) -> Sequence[Value]:
        run = bind_executable(*map(run_bindings.__getitem__, partition.dynamic_dims))
        results = run(*map(values.__getitem__, partition.operands))
        if has_data_dependent_dims:
            new_dims = _bind_result_dims(partition.results, results, run_bindings)
            evaluator = DimEvaluator(run_bindings)
            _check_guards(specialization, new_dims, run_bindings, evaluator)
            _check_result_shapes(partition.results, results, evaluator)
        if trace_events is not None and partition_events:
            trace_events.extend(
                event._replace(task=partition.first_step + event.task) for event in partition_events
            )
            partition_events.clear()
        return results

    return run_partition


def _bind_result_dims(
    types: Sequence[TensorType], results: Sequence[Value], run_bindings: dict[str, int]
) -> list[str]:
    """Add the data-dependent dimensions of `results` to `run_bindings`, and return their names."""
    new_dims = []
    for result_type, result in zip(types, results, strict=True):
        shape = np.shape(result) if result_type.shape else ()
        for dim, size in zip(result_type.shape, shape, strict=False):
            if isinstance(dim, Expr) and dim.name and dim.name not in run_bindings:
                run_bindings[dim.name] = size
                new_dims.append(dim.name)
    return new_dims


def _check_guards(
    specialization: Specialization,
    dim_names: Sequence[str],
    run_bindings: DimBindings,
    evaluator: DimEvaluator,
) -> None:
    for name in dim_names:
        for guard in specialization.guards_by_dim.get(name, ()):
            if is_guard_bound(guard, run_bindings) and not guard.is_satisfied(evaluator):
                raise InputError(f"these inputs produce incompatible shapes: {guard.message}")


def _check_result_shapes(
    types: Sequence[TensorType], results: Sequence[Value], evaluator: DimEvaluator
) -> None:
    for result_type, result in zip(types, results, strict=True):
        if isinstance(result_type, OpaqueType):
            continue
        if result.shape != evaluator.evaluate_shape(result_type.shape):
            raise ModelError(
                f"a layer returned the shape {result.shape}, where {result_type} was expected"
            )
