"""Imports a subgraph by calling the reader of each operator, in execution order."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.deferred import import_at_run_time
from ulna.formats.error_context import locate_errors
from ulna.formats.tflite.blockwise import read_blockwise_weights
from ulna.formats.tflite.context import (
    FileContext,
    ImportContext,
    NodeContext,
    convert_result,
    is_user_defined,
)
from ulna.formats.tflite.model import Operator, Subgraph
from ulna.formats.tflite.tensor import Tensor
from ulna.ir.graph import assign_source_location
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Node, Op, SourceLocation, unpack_tuple
from ulna.ir.types import Array, OpaqueType, TensorType, TupleType


def import_subgraph(
    import_context: ImportContext,
    subgraph: Subgraph,
    operands: Sequence[Node],
    outputs: Sequence[Tensor],
) -> list[Node]:
    """Inline `subgraph` with `operands` as its inputs, and return a node for each of `outputs`."""
    if len(operands) != len(subgraph.inputs):
        raise ModelError(
            f"subgraph {subgraph.index} has {len(subgraph.inputs)} inputs,"
            f" but is called with {len(operands)} operands"
        )
    values = dict(zip(subgraph.inputs, operands, strict=True))

    def get_value(tensor: Tensor) -> Node:
        if tensor in import_context.state:
            return import_context.state[tensor]
        if tensor not in values:
            if not tensor.is_constant and 0 not in tensor.shape:
                raise ModelError(f"{subgraph.names[tensor]!r} is used before it has a value")
            if tensor.blockwise and not tensor.unsupported_feature:
                values[tensor] = read_blockwise_weights(tensor, subgraph.tensors)
            else:
                values[tensor] = Constant(tensor.read_value())
        return values[tensor]

    for operator in subgraph.find_live_operators(outputs):
        name = subgraph.get_operator_name(operator)
        location = f"{operator.name} at node {operator.index} {name!r}"
        try:
            with locate_errors(location), np.errstate(all="ignore"):
                inputs = [get_value(tensor) if tensor else None for tensor in operator.inputs]
                results = _import_or_defer(NodeContext(operator, inputs, import_context))
        except UnsupportedError as error:
            raise UnsupportedError(f"{location}: {error}") from None
        source_location = SourceLocation(operator.index, operator.name, name, name)
        assign_source_location(results, filter(None, inputs), source_location)
        for tensor, result in zip(operator.outputs, results, strict=True):
            if tensor in import_context.state:
                import_context.state[tensor] = result
            else:
                values[tensor] = result
            import_context.shape_dependencies.record_producer(result)
    return [get_value(tensor) for tensor in outputs]


@dataclass(frozen=True, eq=False)
class RuntimeImportedOp(Op):
    """An operator that is imported at each call, when all of its operands are constants."""

    name: str
    import_and_fold: Callable[..., Sequence[Array]] = field(repr=False)
    result_types: tuple[TensorType, ...] = field(repr=False)
    foldable = False
    label = "Deferred"

    def infer(self, *operands: TensorType) -> TensorType:
        return TupleType.from_members(*self.result_types)

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        import_and_fold = partial(self.import_and_fold, *operands)
        return import_at_run_time(self.name, import_and_fold, self.result_types)


def _import_or_defer(context: NodeContext) -> list[Node]:
    """Import an operator now if its result shapes are inferable, and otherwise at run time."""
    context.import_context.unroll_budget -= 1
    operator = context.operator
    if operator.has_side_effects or is_user_defined(operator):
        return _import_operator(context)
    operands = list(filter(None, context.operands))
    if not any(isinstance(operand.type, OpaqueType) for operand in operands):
        with suppress(NotStaticError):
            return _import_operator(context)
    file = context.import_context.file
    result_types = tuple(
        tensor.make_conservative_type(is_stale=file.is_resized) for tensor in operator.outputs
    )
    op = RuntimeImportedOp(operator.name, partial(_import_and_fold, operator, file), result_types)
    return unpack_tuple(op(*operands))


def _import_operator(context: NodeContext) -> list[Node]:
    """Call the operator's reader, and convert its results to the outputs' storage types."""
    read = context.import_context.file.registry.get_reader(context.operator)
    results = read(context)
    if isinstance(results, Node):
        results = [results]
    outputs = context.operator.outputs
    if len(results) != len(outputs):
        raise ModelError(
            f"the operator produces {len(results)} results, but has {len(outputs)} outputs"
        )
    return list(map(convert_result, results, outputs, strict=True))


def _import_and_fold(operator: Operator, file: FileContext, *arrays: Array) -> list[Array]:
    """Evaluate `operator` on `arrays`, which has one entry for each input that is not omitted."""
    import_context = ImportContext(file, {})
    remaining_arrays = iter(arrays)
    operands = [Constant(next(remaining_arrays)) if tensor else None for tensor in operator.inputs]
    results = _import_operator(NodeContext(operator, operands, import_context))
    return [import_context.folder.fold_to_array(result) for result in results]
