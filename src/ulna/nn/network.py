"""The `Source` of a network that was built with `ulna.nn`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ulna.errors import InputError
from ulna.ir import nodes
from ulna.ir.graph import assign_source_location
from ulna.ir.nodes import Constant, Node, SourceLocation
from ulna.ir.source import Signature
from ulna.ir.types import Array, DType, Quantization, TensorSpec
from ulna.nn.tensor import Input, Layer, Tensor

Outputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


class Network:
    """A list of tensors that refer to each other by index: the inputs, then constants and layers.

    `definition` is its pickled form, and holds only built-in types and NumPy's.
    """

    def __init__(self, definition: Mapping[str, Any]) -> None:
        self.definition = definition
        self.signature = Signature(
            tuple(_decode_spec(*fields) for fields in definition["inputs"]),
            tuple(_decode_spec(*fields) for fields in definition["outputs"]),
        )

    @staticmethod
    def from_outputs(outputs: Outputs, inputs: Sequence[Input] | None) -> Network:
        named_outputs = _name_outputs(outputs)
        tensors = _sort_by_creation(list(named_outputs.values()))
        used_inputs = [x for x in tensors if isinstance(x, Input)]
        inputs = used_inputs if inputs is None else inputs
        names = [x.spec.name for x in inputs if isinstance(x, Input)]
        if len(set(names)) != len(inputs) or not set(used_inputs) <= set(inputs):
            raise InputError(
                f"the inputs must have different names and include"
                f" {[x.spec.name for x in used_inputs]}, but are {names}"
            )
        inner_tensors = [x for x in tensors if not isinstance(x, Input)]
        indices = {tensor: index for index, tensor in enumerate([*inputs, *inner_tensors])}
        definition = {
            "inputs": [_encode_spec(x.spec.name, x.spec.shape, x) for x in inputs],
            "outputs": [_encode_spec(name, x.shape, x) for name, x in named_outputs.items()],
            "output_indices": {name: indices[tensor] for name, tensor in named_outputs.items()},
            "tensors": [_encode_tensor(tensor, indices) for tensor in inner_tensors],
        }
        return Network(definition)

    def read(self, inputs: Sequence[nodes.Input], output_names: Sequence[str]) -> list[Node]:
        nodes_by_index: list[Node] = list(inputs)
        nodes_by_name: dict[str, Node] = {node.name: node for node in inputs}
        for tensor_index, fields in enumerate(self.definition["tensors"]):
            if not isinstance(fields, dict):
                nodes_by_index.append(Constant(fields))
                continue
            layer = _decode_layer(fields)
            operands = [nodes_by_index[index] for index in fields["operand_indices"]]
            node = layer(*operands)
            name = f"{layer.name}_{tensor_index}"
            location = SourceLocation(tensor_index, layer.name, name, name)
            assign_source_location([node], operands, location)
            nodes_by_index.append(node)
            nodes_by_name[name] = node
        for name, index in self.definition["output_indices"].items():
            nodes_by_name[name] = nodes_by_index[index]
        if unknown_names := [name for name in output_names if name not in nodes_by_name]:
            raise InputError(f"the network has no tensors called {unknown_names}")
        return [nodes_by_name[name] for name in output_names]


def _encode_tensor(tensor: Tensor, indices: Mapping[Tensor, int]) -> dict[str, Any] | Array:
    layer = tensor.layer
    if layer is None:
        assert isinstance(tensor.node, Constant)
        return tensor.node.value
    quantization, dtype = layer.result_quantization or (None, None)
    return {
        "name": layer.name,
        "attributes": layer.attributes,
        "operand_indices": [indices[operand] for operand in tensor.operands],
        "operand_quantizations": [_encode_quantization(x) for x in layer.operand_quantizations],
        "quantization": _encode_quantization(quantization),
        "dtype": dtype,
    }


def _decode_layer(fields: Mapping[str, Any]) -> Layer:
    operands = tuple(map(_decode_quantization, fields["operand_quantizations"]))
    quantization = _decode_quantization(fields["quantization"])
    result = (quantization, fields["dtype"]) if quantization else None
    return Layer(fields["name"], fields["attributes"], operands, result)


def _encode_spec(name: str, shape: Sequence[int | str | None], tensor: Tensor) -> tuple[Any, ...]:
    return name, shape, tensor.dtype, _encode_quantization(tensor.quantization)


def _decode_spec(
    name: str, shape: Sequence[int | str | None], dtype: DType, quantization: tuple[Any, ...] | None
) -> TensorSpec:
    return TensorSpec(name, tuple(shape), dtype, _decode_quantization(quantization))


def _encode_quantization(quantization: Quantization | None) -> tuple[Any, ...] | None:
    if quantization is None:
        return None
    return quantization.scale, quantization.zero_point, quantization.axis


def _decode_quantization(fields: tuple[Any, ...] | None) -> Quantization | None:
    return Quantization(*fields) if fields else None


def _name_outputs(outputs: Outputs) -> dict[str, Tensor]:
    if isinstance(outputs, list | tuple):
        outputs = {f"output_{index}": tensor for index, tensor in enumerate(outputs)}
    named_outputs = dict(outputs) if isinstance(outputs, Mapping) else {"output": outputs}
    tensors = {name: tensor for name, tensor in named_outputs.items() if isinstance(tensor, Tensor)}
    if not tensors or len(tensors) < len(named_outputs):
        raise InputError("ulna.compile takes a tensor made with ulna.nn, or a list or dict of them")
    return tensors


def _sort_by_creation(roots: list[Tensor]) -> list[Tensor]:
    """Return `roots` and their dependencies in creation order, which is a topological order."""
    visited: set[Tensor] = set()
    while roots:
        tensor = roots.pop()
        if tensor not in visited:
            visited.add(tensor)
            roots.extend(tensor.operands)
    return sorted(visited, key=lambda tensor: tensor.serial_number)
