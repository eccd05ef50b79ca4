"""Computes the initial values of a file's variables."""

from collections.abc import Iterator, Sequence

import numpy as np

from ulna.formats.tflite.context import FileContext, ImportContext, Variable
from ulna.formats.tflite.model import Subgraph
from ulna.formats.tflite.readers.control import get_resource_name
from ulna.formats.tflite.subgraph import import_subgraph
from ulna.formats.tflite.tensor import Tensor
from ulna.ir.types import Array


def compute_initial_values(
    file: FileContext, subgraphs: Sequence[Subgraph]
) -> tuple[dict[Variable, Array], dict[Variable, Array]]:
    """Return the values of the variables that `subgraphs` may modify, and of the constant ones."""
    initializers = dict.fromkeys(
        file.model.get_subgraph(index)
        for subgraph in subgraphs
        for operator in subgraph.operators
        if operator.name == "CALL_ONCE"
        for index in operator.callee_indices
    )
    values = _run_initializers(file, list(initializers))
    mutable_values: dict[Variable, Array] = {}
    for subgraph in subgraphs:
        if subgraph in initializers:
            continue
        for name, tensor in _find_assignments(subgraph):
            if name is None:  # A handle from another subgraph may refer to any resource.
                mutable_values |= values
            else:
                mutable_values[name] = values[name] if name in values else _make_zeros(tensor)
        for tensor in subgraph.tensors:
            if tensor.is_variable and tensor not in subgraph.inputs:
                mutable_values[tensor] = _make_zeros(tensor)
    constant_values = {name: value for name, value in values.items() if name not in mutable_values}
    return mutable_values, constant_values


def _run_initializers(file: FileContext, initializers: Sequence[Subgraph]) -> dict[Variable, Array]:
    """Return the values that the subgraphs of `CALL_ONCE` operators assign."""
    import_context = ImportContext(file, {}, is_initializer=True)
    for subgraph in initializers:
        import_subgraph(import_context, subgraph, [], subgraph.outputs)
    return {
        name: import_context.folder.fold_to_array(value)
        for name, value in import_context.state.items()
    }


def _find_assignments(subgraph: Subgraph) -> Iterator[tuple[str | None, Tensor]]:
    """Yield the resource name, or `None` if it is unknown, and the value of each assignment."""
    resource_names = {
        handle: get_resource_name(operator)
        for operator in subgraph.operators
        if operator.name == "VAR_HANDLE"
        for handle in operator.outputs
    }
    for operator in subgraph.operators:
        match operator.name, operator.inputs:
            case "ASSIGN_VARIABLE", (Tensor() as handle, Tensor() as value):
                yield resource_names.get(handle), value


def _make_zeros(tensor: Tensor) -> Array:
    """Return an array that dequantizes to zeros."""
    return np.full(tensor.compute_element_count(), tensor.quantized_zero).reshape(tensor.shape)
