"""Presents a .tflite file as a `Source`."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from ulna.errors import InputError, ModelError, ShapeError
from ulna.formats.error_context import locate_errors
from ulna.formats.file import ModelFile
from ulna.formats.tflite.context import FileContext, ImportContext, Variable
from ulna.formats.tflite.flatbuffer import get_checked_item
from ulna.formats.tflite.model import ParsedModel, Subgraph
from ulna.formats.tflite.readers import REGISTRY
from ulna.formats.tflite.subgraph import import_subgraph
from ulna.formats.tflite.tensor import Tensor
from ulna.formats.tflite.validation import validate_reachable_subgraphs
from ulna.formats.tflite.variables import compute_initial_values
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Input, Node
from ulna.ir.source import Signature
from ulna.ir.types import OpaqueType, TensorType
from ulna.ops.byte_strings import EncodeStrings

_MAX_UNROLLED_OPERATORS: Final = 4000
"""Above this count, compiling an unrolled loop is likely to take longer than unrolling saves."""


class TfliteSource:
    """Imports subgraph 0 with its tensors' names, or a `signature` with the signature's names.

    With `shares_variables`, the state includes the variables of every subgraph in the file, so that
    the sources of several signatures have the same state. `subgraph.names` has the name by which
    each tensor can be requested.
    """

    def __init__(
        self, file: ModelFile, signature: str | None = None, shares_variables: bool = False
    ) -> None:
        self.model = model = ParsedModel(file.content)
        self.subgraph, inputs, outputs = _resolve_signature(model, signature)
        subgraphs = validate_reachable_subgraphs(model, self.subgraph, self.subgraph.outputs)
        if shares_variables:
            subgraphs = [model.get_subgraph(index) for index in range(model.subgraph_count)]
        with locate_errors("the variable initialization"):
            self._state, constants = compute_initial_values(FileContext(model, REGISTRY), subgraphs)
        self._file_context = FileContext(model, REGISTRY, constant_resources=constants)
        self._inputs = [tensor for _, tensor in inputs]
        if Counter(self._inputs) != Counter(set(self.subgraph.inputs)):
            raise ModelError(
                f"the file does not list each input of subgraph {self.subgraph.index} exactly once"
            )
        self._tensors_by_name = {name: tensor for tensor, name in self.subgraph.names.items()}
        self._tensors_by_name.update([*inputs, *outputs])
        metadata = {
            key: value.rstrip(b"\0").decode(errors="backslashreplace")
            for key, value in model.metadata.items()
        }
        self.signature = Signature(
            tuple(tensor.to_spec(name) for name, tensor in inputs),
            tuple(tensor.to_spec(name) for name, tensor in outputs),
            metadata,
            tuple(self._state.values()),
            tuple(_get_variable_id(variable, subgraphs) for variable in self._state),
        )

    def read(self, inputs: Sequence[Input], output_names: Sequence[str]) -> list[Node]:
        """Import the tensors called `output_names`, as `Source.read` specifies."""
        if unknown_names := [name for name in output_names if name not in self._tensors_by_name]:
            raise InputError(f"the model has no tensors called {unknown_names}")
        output_tensors = [self._tensors_by_name[name] for name in output_names]
        validate_reachable_subgraphs(self.model, self.subgraph, output_tensors)

        input_count = len(self._inputs)
        input_nodes = dict(zip(self._inputs, inputs[:input_count], strict=True))
        state = dict(zip(self._state, inputs[input_count:], strict=True))
        is_resized = not all(
            tensor.is_compatible_shape(node.shape) for tensor, node in input_nodes.items()
        )
        file_context = dataclasses.replace(self._file_context, is_resized=is_resized)
        import_context = ImportContext(file_context, state, unroll_budget=_MAX_UNROLLED_OPERATORS)
        operands = [
            EncodeStrings()(input_nodes[tensor]) if tensor.type == "STRING" else input_nodes[tensor]
            for tensor in self.subgraph.inputs
        ]
        outputs = import_subgraph(import_context, self.subgraph, operands, output_tensors)
        for old_value, new_value in zip(state.values(), import_context.state.values(), strict=True):
            _require_same_type(old_value.type, new_value.type)
        return import_context.finalize_outputs(outputs)


type _NamedTensors = list[tuple[str, Tensor]]


def _resolve_signature(
    model: ParsedModel, key: str | None
) -> tuple[Subgraph, _NamedTensors, _NamedTensors]:
    """Return the subgraph, the inputs and the outputs of signature `key`, or of subgraph 0."""
    if key is None:
        subgraph = model.get_subgraph(0)
        inputs = [(subgraph.names[tensor], tensor) for tensor in subgraph.inputs]
        outputs = [(subgraph.names[tensor], tensor) for tensor in subgraph.outputs]
        return subgraph, inputs, outputs
    if key not in model.signature_defs:
        raise InputError(f"the file has no signature {key!r}, only {list(model.signature_defs)}")
    definition = model.signature_defs[key]
    subgraph = model.get_subgraph(definition.subgraph)
    inputs = _get_named_tensors(subgraph, definition.inputs)
    return subgraph, inputs, _get_named_tensors(subgraph, definition.outputs)


def _get_named_tensors(subgraph: Subgraph, indices: Mapping[str, int]) -> _NamedTensors:
    return [
        (name, get_checked_item(subgraph.tensors, index, "tensor"))
        for name, index in indices.items()
    ]


def _get_variable_id(variable: Variable, subgraphs: Sequence[Subgraph]) -> str | tuple[int, int]:
    """Return the name of a resource, or the subgraph index and tensor index of a tensor."""
    if isinstance(variable, str):
        return variable
    index = variable.index
    owner = next(graph for graph in subgraphs if variable in graph.tensors[index : index + 1])
    return owner.index, index


def _require_same_type(old_type: TensorType, new_type: TensorType) -> None:
    """Require that a variable has the same type after a call as before the call."""
    message = f"a variable cannot change from {old_type} to {new_type}"
    is_opaque = isinstance(new_type, OpaqueType)
    if is_opaque or old_type.rank != new_type.rank or old_type.dtype != new_type.dtype:
        raise ShapeError(message)
    for old_dim, new_dim in zip(old_type.shape, new_type.shape, strict=True):
        require_equal(old_dim, new_dim, message)
