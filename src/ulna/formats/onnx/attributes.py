"""Typed access to the attributes of a node."""

from collections.abc import Mapping
from typing import Any, TypeAliasType, get_args

from onnx import AttributeProto, GraphProto, NodeProto, helper

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.file import ModelFile
from ulna.formats.onnx.tensors import decode_text, to_array
from ulna.ir.types import Array


def get_literal_choices(literal: TypeAliasType) -> Mapping[str, Any]:
    """Return `choices` for `get_choice` that map each string of a `Literal` type to itself."""
    return {name: name for name in get_args(literal.__value__)}


class NodeAttributes:
    """The attributes of one node, with a record of those that have not been read.

    A scalar attribute that is requested without a `default` is required. An absent list is empty.
    """

    def __init__(self, node: NodeProto, file: ModelFile) -> None:
        self.node = node
        self.file = file
        self.op_type = decode_text(node.op_type)
        self._attributes = {decode_text(attribute.name): attribute for attribute in node.attribute}
        # ONNX reserves the prefix `__` for annotations, which have no effect on the result.
        self._unread_names = {name for name in self._attributes if not name.startswith("__")}

    def has_attribute(self, name: str) -> bool:
        return name in self._attributes

    def ignore_attributes(self, *names: str) -> None:
        """Accept the attributes `names` even if the reader does not read them."""
        self._unread_names.difference_update(names)

    def ignore_unread_attributes(self) -> None:
        self._unread_names.clear()

    def get_bool(self, name: str, default: bool = False) -> bool:
        return bool(self.get_int(name, default))

    def get_int(self, name: str, default: int | None = None) -> int:
        return int(self._get_value(name, AttributeProto.INT, default))

    def get_float(self, name: str, default: float | None = None) -> float:
        return float(self._get_value(name, AttributeProto.FLOAT, default))

    def get_string(self, name: str, default: str | None = None) -> str:
        return str(self._get_value(name, AttributeProto.STRING, default))

    def get_ints(self, name: str) -> list[int]:
        return list(self._get_value(name, AttributeProto.INTS, ()))

    def get_floats(self, name: str) -> list[float]:
        return list(self._get_value(name, AttributeProto.FLOATS, ()))

    def get_strings(self, name: str) -> list[str]:
        return list(self._get_value(name, AttributeProto.STRINGS, ()))

    def get_tensor(self, name: str, default: Array | None = None) -> Array:
        array: Array = self._get_value(name, AttributeProto.TENSOR, default)
        return array

    def get_graph(self, name: str) -> GraphProto:
        graph: GraphProto = self._get_value(name, AttributeProto.GRAPH, None)
        return graph

    def get_choice[Value](
        self, name: str, default: str | None, choices: Mapping[str, Value]
    ) -> Value:
        """Return the entry of `choices` that the string attribute `name` selects."""
        key = self.get_string(name, default) or str(default)
        if key not in choices:
            raise UnsupportedError(
                f"{self.op_type} with {name}={key!r}\n"
                f"  help: the supported values are {', '.join(choices)}"
            )
        return choices[key]

    def get_all_attributes(self) -> dict[str, Any]:
        self._unread_names.clear()
        return {name: self._decode_value(attribute) for name, attribute in self._attributes.items()}

    def check_all_attributes_read(self) -> None:
        """Reject an attribute that the reader did not read, and so cannot have implemented."""
        if self._unread_names:
            raise UnsupportedError(f"{self.op_type} with the attribute {min(self._unread_names)!r}")

    def _get_value(
        self, name: str, expected_type: AttributeProto.AttributeType, default: Any
    ) -> Any:
        attribute = self._attributes.get(name)
        if attribute is None:
            if default is None:
                raise ModelError(f"the required attribute {name!r} is missing")
            return default
        if attribute.type != expected_type:
            expected = AttributeProto.AttributeType.Name(expected_type)
            actual = AttributeProto.AttributeType.Name(attribute.type)
            raise ModelError(f"attribute {name!r} must be {expected}, but is {actual}")
        self._unread_names.discard(name)
        return self._decode_value(attribute)

    def _decode_value(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return decode_text(value)
            case AttributeProto.STRINGS:
                return list(map(decode_text, value))
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return to_array(value, self.file)
            case AttributeProto.TENSORS | AttributeProto.SPARSE_TENSORS:
                return [to_array(tensor, self.file) for tensor in value]
        return value
