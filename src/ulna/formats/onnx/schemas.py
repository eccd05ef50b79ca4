"""The ONNX standard's constraints on the inputs and outputs of each op."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from onnx import defs

from ulna.errors import ModelError
from ulna.ir.nodes import Node
from ulna.ir.types import DType, OpaqueType

MIN_OPSET: Final = 7
_DTYPE_KINDS: Final = {"bool": "b", "string": "O", "int": "iu", "uint": "iu", "complex": "c"}


@dataclass(frozen=True)
class Schema:
    """An `OpSchema`, with the properties that every node consults extracted once."""

    definition: defs.OpSchema
    input_type_variables: tuple[str, ...]
    input_dtype_kinds: tuple[str, ...]
    """For each input, the allowed values of `dtype.kind`."""
    output_type_variables: tuple[str, ...]
    is_obsolete: bool
    """Whether the op's semantics changed between this version and `MIN_OPSET`."""

    def validate_node(self, inputs: Sequence[Node | None], output_count: int) -> None:
        definition = self.definition
        if len(inputs) < definition.min_input:
            raise ModelError(
                f"the node has {len(inputs)} inputs, but needs at least {definition.min_input}"
            )
        if len(inputs) > definition.max_input:
            raise ModelError(
                f"the node has {len(inputs)} inputs, but the limit is {definition.max_input}"
            )
        if output_count > definition.max_output:
            raise ModelError(
                f"the node has {output_count} outputs, but the limit is {definition.max_output}"
            )
        for index, x in enumerate(inputs):
            if x is None or isinstance(x.type, OpaqueType):
                continue
            formal_index = min(index, len(self.input_dtype_kinds) - 1)  # The last may be variadic.
            if x.dtype.kind not in self.input_dtype_kinds[formal_index]:
                allowed_types = ", ".join(sorted(definition.inputs[formal_index].types))
                raise ModelError(f"input {index} is {x.type}, but must be one of {allowed_types}")

    def get_result_dtype(self, index: int, inputs: Sequence[Node | None]) -> DType | None:
        """Return the element type of output `index`, if it shares an input's type variable."""
        formal_index = min(index, len(self.output_type_variables) - 1)
        output_variable = self.output_type_variables[formal_index]
        for variable, x in zip(self.input_type_variables, inputs, strict=False):
            if x and variable == output_variable:
                return x.dtype
        return None


@lru_cache(1024)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """Return the schema of `op_type` in `opset`, or `None` if the standard does not define it."""
    if not defs.has(op_type, domain):
        return None
    definition = _get_definition(domain, op_type, opset)
    inputs = definition.inputs
    oldest_version = _get_definition(domain, op_type, MIN_OPSET).since_version
    return Schema(
        definition=definition,
        input_type_variables=tuple(formal.type_str for formal in inputs),
        input_dtype_kinds=tuple(
            "".join(set(map(_get_dtype_kinds, formal.types))) for formal in inputs
        ),
        output_type_variables=tuple(formal.type_str for formal in definition.outputs),
        is_obsolete=not domain and opset < oldest_version <= MIN_OPSET,
    )


def _get_definition(domain: str, op_type: str, opset: int) -> defs.OpSchema:
    """Exporters use some ops before the opset that introduced them. Those get the newest schema."""
    try:
        return defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return defs.get_schema(op_type, domain)


def _get_dtype_kinds(type_name: str) -> str:
    """Return the values of `dtype.kind` that match a `type_name` such as `tensor(uint8)`."""
    return _DTYPE_KINDS.get(type_name.rpartition("(")[2].rstrip(")0123456789"), "f")
