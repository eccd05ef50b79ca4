"""Parses the flatbuffer into immutable records, in which every index has been validated."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final, NamedTuple

import numpy as np
import tflite

from ulna._limits import limits
from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite.flatbuffer import (
    EMPTY_VECTOR,
    BoundedReader,
    Table,
    convert_to_vector,
    get_checked_item,
    get_enum_names,
    report_invalid_offsets,
)
from ulna.formats.tflite.tensor import Tensor
from ulna.ir.types import UINT8, Array

_BUILTIN_NAMES: Final = get_enum_names(tflite.BuiltinOperator)
_CALLEE_FIELDS: Final[Mapping[str, tuple[type, Sequence[str]]]] = {
    "CALL_ONCE": (tflite.CallOnceOptions, ["InitSubgraphIndex"]),
    "IF": (tflite.IfOptions, ["ThenSubgraphIndex", "ElseSubgraphIndex"]),
    "STABLEHLO_COMPOSITE": (tflite.StableHLOCompositeOptions, ["DecompositionSubgraphIndex"]),
    "WHILE": (tflite.WhileOptions, ["CondSubgraphIndex", "BodySubgraphIndex"]),
}
"""For each operator that calls subgraphs: its options class, and the fields that hold indices."""
_EMPTY_TABLE_BYTES: Final = bytes([4, 0, 4, 0, 4, 0, 0, 0])
"""A vtable without fields, followed at `_EMPTY_TABLE_OFFSET` by a table that refers to it."""
_EMPTY_TABLE_OFFSET: Final = 4
_OMITTED_TENSOR_INDEX: Final = -1
_SCHEMA_VERSION: Final = 3


@dataclass(frozen=True, eq=False)
class Operator:
    """One node of a subgraph. An omitted optional input is `None`."""

    index: int
    name: str
    """The schema's name of a builtin operator, or the code of a custom operator."""
    is_custom: bool
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    custom_options: Array
    table: Table

    @cached_property
    @report_invalid_offsets()
    def callee_indices(self) -> tuple[int, ...]:
        """The indices of the subgraphs that the operator calls."""
        if self.name not in _CALLEE_FIELDS:
            return ()
        options_class, fields = _CALLEE_FIELDS[self.name]
        options = self.get_options(options_class)
        return tuple(getattr(options, field)() for field in fields)

    @cached_property
    def has_side_effects(self) -> bool:
        """Whether the operator may modify a variable."""
        if self.name in _CALLEE_FIELDS or self.name == "ASSIGN_VARIABLE":
            return True
        return any(tensor.is_variable for tensor in (*self.inputs, *self.outputs) if tensor)

    def get_options(self, options_class: type) -> Table:
        """Return the builtin options, or the defaults if the file has none of `options_class`."""
        table = self.table
        member_name = options_class.__name__
        union = None
        if table.BuiltinOptionsType() == vars(tflite.BuiltinOptions).get(member_name):
            union = table.BuiltinOptions()
        elif table.BuiltinOptions2Type() == vars(tflite.BuiltinOptions2).get(member_name):
            union = table.BuiltinOptions2()
        options = options_class()
        if union:
            options.Init(union.Bytes, union.Pos)
        else:
            options.Init(_EMPTY_TABLE_BYTES, _EMPTY_TABLE_OFFSET)
        return options


@dataclass(frozen=True, eq=False)
class Subgraph:
    """An entry point, a branch or a loop body. `operators` are in execution order."""

    index: int
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]

    @cached_property
    def names(self) -> dict[Tensor, str]:
        """A unique name for each tensor. Inputs and outputs have priority for a duplicate name."""
        owners: dict[str, Tensor] = {}
        for tensor in (*self.inputs, *self.outputs, *self.tensors):
            owners.setdefault(tensor.name, tensor)
        names = {tensor: name for name, tensor in owners.items() if name}
        for tensor in self.tensors:
            if tensor not in names:
                name = f"{tensor.name or 'tensor'}#{tensor.index}"
                while name in owners:
                    name += "'"
                names[tensor] = name
        return names

    def get_operator_name(self, operator: Operator) -> str:
        """Return the name of the operator's first output, since operators have no names."""
        return self.names[operator.outputs[0]] if operator.outputs else ""

    def find_live_operators(self, outputs: Iterable[Tensor]) -> list[Operator]:
        """Return the operators that `outputs` or a variable depend on, in execution order."""
        live_tensors: set[Tensor | None] = set(outputs)
        live_operators = []
        for operator in reversed(self.operators):
            if operator.has_side_effects or not live_tensors.isdisjoint(operator.outputs):
                live_tensors.update(operator.inputs)
                live_operators.append(operator)
        return live_operators[::-1]


class SignatureDef(NamedTuple):
    """A named entry point: a subgraph index, and tensor indices by the signature's names."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class ParsedModel:
    """The contents of a .tflite file. Each section is parsed once, at its first access."""

    @report_invalid_offsets()
    def __init__(self, content: bytes) -> None:
        self._bytes = np.frombuffer(content, UINT8)
        self._root = tflite.Model.GetRootAs(content)
        self._reader = BoundedReader(content)
        self._subgraphs: dict[int, Subgraph] = {}
        if (version := self._root.Version()) != _SCHEMA_VERSION:
            raise UnsupportedError(
                f"the file's schema is version {version}, but must be version {_SCHEMA_VERSION}"
            )
        self.subgraph_count: int = self._root.SubgraphsLength()
        self._buffer_count: int = self._root.BuffersLength()

    @report_invalid_offsets()
    def get_subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            checked_index = get_checked_item(range(self.subgraph_count), index, "subgraph")
            self._subgraphs[index] = self._parse_subgraph(
                index, self._root.Subgraphs(checked_index)
            )
        return self._subgraphs[index]

    @cached_property
    @report_invalid_offsets()
    def signature_defs(self) -> dict[str, SignatureDef]:
        """The file's signatures, by key."""
        reader = self._reader

        def parse_tensor_map(entries: Iterable[Table]) -> dict[str, int]:
            return {reader.read_string(entry.Name()): entry.TensorIndex() for entry in entries}

        tables = reader.read_tables(self._root.SignatureDefs, self._root.SignatureDefsLength())
        return {
            reader.read_string(table.SignatureKey()): SignatureDef(
                subgraph=table.SubgraphIndex(),
                inputs=parse_tensor_map(reader.read_tables(table.Inputs, table.InputsLength())),
                outputs=parse_tensor_map(reader.read_tables(table.Outputs, table.OutputsLength())),
            )
            for table in tables
        }

    @cached_property
    @report_invalid_offsets()
    def metadata(self) -> dict[str, bytes]:
        reader = self._reader
        return {
            reader.read_string(table.Name()): reader.read_bytes(self._get_buffer(table.Buffer()))
            for table in reader.read_tables(self._root.Metadata, self._root.MetadataLength())
        }

    @cached_property
    def _operator_codes(self) -> list[tuple[str, bool]]:
        """The name of each operator code, and whether the code is custom."""
        root = self._root
        codes = []
        for table in self._reader.read_tables(root.OperatorCodes, root.OperatorCodesLength()):
            code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
            if code == tflite.BuiltinOperator.CUSTOM:
                codes.append((self._reader.read_string(table.CustomCode()), True))
            else:
                codes.append((_BUILTIN_NAMES.get(code, f"number {code}"), False))
        return codes

    def _parse_subgraph(self, index: int, table: Table) -> Subgraph:
        reader = self._reader
        limits.enforce("nodes", table.OperatorsLength(), "the number of nodes")
        tensor_tables = reader.read_tables(table.Tensors, table.TensorsLength())
        tensors = tuple(
            Tensor.from_table(tensor_index, entry, self._get_buffer(entry.Buffer()), reader)
            for tensor_index, entry in enumerate(tensor_tables)
        )
        operator_tables = reader.read_tables(table.Operators, table.OperatorsLength())
        return Subgraph(
            index=index,
            tensors=tensors,
            inputs=self._parse_tensor_list(table.InputsAsNumpy(), tensors),
            outputs=self._parse_tensor_list(table.OutputsAsNumpy(), tensors),
            operators=tuple(
                self._parse_operator(operator_index, entry, tensors)
                for operator_index, entry in enumerate(operator_tables)
            ),
        )

    def _parse_operator(self, index: int, table: Table, tensors: Sequence[Tensor]) -> Operator:
        codes = self._operator_codes
        name, is_custom = get_checked_item(codes, table.OpcodeIndex(), "operator code")
        inputs = tuple(
            None if entry == _OMITTED_TENSOR_INDEX else get_checked_item(tensors, entry, "tensor")
            for entry in self._reader.read_numbers(table.InputsAsNumpy())
        )
        return Operator(
            index=index,
            name=name,
            is_custom=is_custom,
            inputs=inputs,
            outputs=self._parse_tensor_list(table.OutputsAsNumpy(), tensors),
            custom_options=self._get_custom_options(table) if is_custom else EMPTY_VECTOR,
            table=table,
        )

    def _parse_tensor_list(
        self, field: Array | int, tensors: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        indices = self._reader.read_numbers(field)
        return tuple(get_checked_item(tensors, index, "tensor") for index in indices)

    def _get_custom_options(self, table: Table) -> Array:
        options = convert_to_vector(table.CustomOptionsAsNumpy())
        if options.size:
            return options
        offset = table.LargeCustomOptionsOffset()
        return self._get_appended_data(offset, table.LargeCustomOptionsSize())

    def _get_buffer(self, index: int) -> Array:
        if index == 0:  # The schema reserves this empty buffer for tensors without data.
            return self._bytes[:0]
        table = self._root.Buffers(get_checked_item(range(self._buffer_count), index, "buffer"))
        data = convert_to_vector(table.DataAsNumpy())
        return data if data.size else self._get_appended_data(table.Offset(), table.Size())

    def _get_appended_data(self, offset: int, byte_count: int) -> Array:
        """Return bytes that are stored after the flatbuffer, whose size cannot exceed 2 GiB."""
        if offset <= 1:  # The offsets 0 and 1 both mean that there is no data.
            return self._bytes[:0]
        end = offset + byte_count
        if end > self._bytes.size:
            raise ModelError(
                f"the file is truncated: it has {self._bytes.size} bytes,"
                f" but refers to data up to offset {end}"
            )
        return self._bytes[offset:end]
