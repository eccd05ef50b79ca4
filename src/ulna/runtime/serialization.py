"""Encodes plain data in a container, as a JSON document of records and a blob for each array.

Unlike `pickle`, the decoder constructs only built-in containers, NumPy arrays, and the dataclasses,
named tuples and enums that a `Schema` names.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, Flag
from importlib import import_module
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np

from ulna.backends.protocol import FieldOverrides
from ulna.ir.types import UINT8, Array
from ulna.runtime.container import Container

type Field = bool | int | float | str | list[int] | None
"""A JSON scalar, or a list whose only element is the index of an earlier record."""

type Record = list[Field]
"""A type tag, followed by the fields of one object."""


class NotSerializableError(TypeError):
    """`value`, such as a function or a device buffer, is not plain data that the schema names."""

    def __init__(self, value: object) -> None:
        super().__init__(str(value) if isinstance(value, np.dtype) else type(value).__name__)
        self.value = value


class BlobWriter(Protocol):
    def add_blob(self, blob: Array, /) -> int:
        """Store the bytes `blob`, and return its index."""


class RecordType(NamedTuple):
    """The stored form of a dataclass, a named tuple or an enum."""

    tag: str
    record_class: Any
    python_names: Mapping[str, str]
    """The Python name of each field or enum member, by stored name."""


class Schema:
    """Stores classes under their Python names, so only the same source code can read the data."""

    def find_by_class(self, record_class: type) -> RecordType | None:
        if not record_class.__module__.startswith("ulna.") or not is_record_class(record_class):
            return None
        names = {name: name for name in list_field_names(record_class)}
        return RecordType(f"{record_class.__module__}:{record_class.__name__}", record_class, names)

    def get_by_tag(self, tag: str, stored_names: Sequence[str]) -> RecordType:
        """Return the type `tag`, of which a document has the fields or members `stored_names`."""
        record_type = tag.startswith("ulna.") and self.find_by_class(import_class(tag))
        if not record_type:
            raise NotSerializableError(tag)
        return record_type


def encode(value: object, writer: BlobWriter, schema: Schema) -> int:
    """Write `value` and its arrays to `writer`. Return the blob index of the document."""
    encoder = _Encoder(writer, schema)
    encoder.encode_field([value])
    document = {"types": encoder.stored_names, "records": encoder.records}
    text = json.dumps(document, separators=(",", ":"))
    return writer.add_blob(np.frombuffer(text.encode(), UINT8))


class _Encoder:
    """Encodes each object once, which preserves sharing. Records are in dependency order."""

    def __init__(self, writer: BlobWriter, schema: Schema) -> None:
        self.records: list[Record] = []
        self.stored_names: dict[str, list[str]] = {}
        """For each tag, the names of the fields or the enum members, in record order."""
        self._writer = writer
        self._schema = schema
        self._record_types: dict[type, RecordType | None] = {}
        # Each entry keeps its object alive, so that no other object reuses the id.
        self._record_indices: dict[int, tuple[int, object]] = {}

    def encode_field(self, value: Any) -> Field:
        if value is None or type(value) in (bool, int, float, str):
            scalar: Field = value
            return scalar
        if isinstance(value, np.number | np.bool_):
            return self.encode_field(value.item())
        if id(value) not in self._record_indices:
            self.records.append(self._encode_record(value))
            self._record_indices[id(value)] = len(self.records) - 1, value
        return [self._record_indices[id(value)][0]]

    def _encode_record(self, value: Any) -> Record:
        value_type = type(value)
        if value_type in (tuple, list):
            return [value_type.__name__, *map(self.encode_field, value)]
        if value_type is dict:
            return ["dict", *(self.encode_field(item) for pair in value.items() for item in pair)]
        if value_type is bytes:
            return ["bytes", self._add_blob(np.frombuffer(value, UINT8))]
        if isinstance(value, np.dtype) and value.kind in "biufcOSU" and value.isbuiltin != 2:
            return ["dtype", value.str]  # `isbuiltin` is 2 for extension types, such as bfloat16.
        if value_type is np.ndarray and not value.dtype.hasobject:
            dtype = self.encode_field(value.dtype)
            return ["array", self._add_blob(value), dtype, *value.shape]
        if value_type is np.ndarray and value.dtype.kind == "O":
            return ["objects", self.encode_field(value.ravel().tolist()), *value.shape]
        return self._encode_instance(value)

    def _encode_instance(self, value: Any) -> Record:
        value_type = type(value)
        if value_type not in self._record_types:
            self._record_types[value_type] = self._schema.find_by_class(value_type)
        record_type = self._record_types[value_type]
        if record_type is None:
            raise NotSerializableError(value)
        tag, _, python_names = record_type
        if tag not in self.stored_names:
            self.stored_names[tag] = list(python_names)
        if isinstance(value, Flag):
            return [tag, *(value_type[name] in value for name in python_names.values())]
        if isinstance(value, Enum):
            return [tag, list(python_names.values()).index(value.name)]
        return [tag, *(self.encode_field(getattr(value, name)) for name in python_names.values())]

    def _add_blob(self, array: Array) -> int:
        return self._writer.add_blob(np.ascontiguousarray(array).reshape(-1).view(UINT8))


def decode(
    container: Container, blob_index: int, schema: Schema, overrides: FieldOverrides | None = None
) -> Any:
    """Invert `encode`. The decoded arrays are views of the blobs of `container`."""
    document = json.loads(container.get_blob(blob_index).tobytes())
    constructors = {
        tag: _make_constructor(schema.get_by_tag(tag, names), names, overrides or {})
        for tag, names in document["types"].items()
    }
    objects: list[Any] = []
    for tag, *encoded_fields in document["records"]:
        fields = [objects[field[0]] if type(field) is list else field for field in encoded_fields]
        if tag in constructors:
            objects.append(constructors[tag](fields))
        else:
            objects.append(_decode_builtin(tag, fields, container))
    (value,) = objects[-1]
    return value


def _decode_builtin(tag: str, fields: list[Any], container: Container) -> object:
    match tag:
        case "tuple":
            return tuple(fields)
        case "list":
            return fields
        case "dict":
            return dict(zip(fields[::2], fields[1::2], strict=True))
        case "bytes":
            return container.get_blob(fields[0]).tobytes()
        case "dtype":
            return np.dtype(fields[0])
        case "array":
            blob_index, dtype, *shape = fields
            return container.get_blob(blob_index).view(dtype).reshape(shape)
        case "objects":
            elements, *shape = fields
            return np.fromiter(elements, object).reshape(shape)
    raise NotSerializableError(tag)


def _make_constructor(
    record_type: RecordType, stored_names: Sequence[str], overrides: FieldOverrides
) -> Callable[[list[Any]], object]:
    """Return a function from a record's fields to its object. An absent field takes its default."""
    _, record_class, python_names = record_type
    names = [python_names[name] for name in stored_names]
    if issubclass(record_class, Flag):
        values = [record_class[name].value for name in names]
        return lambda fields: record_class(sum(compress(values, fields)))
    if issubclass(record_class, Enum):
        return lambda fields: record_class[names[fields[0]]]
    replacements = dict(overrides.get(record_class, {}))
    if not replacements and names == list(getattr(record_class, "__match_args__", ())):
        return lambda fields: record_class(*fields)  # Positional arguments are twice as fast.
    return lambda fields: record_class(**dict(zip(names, fields, strict=True)) | replacements)


def import_class(qualified_name: str) -> type:
    """Return the class that `module:name` identifies."""
    module_name, class_name = qualified_name.split(":")
    record_class: type = getattr(import_module(module_name), class_name)
    return record_class


def is_record_class(candidate: type) -> bool:
    is_named_tuple = issubclass(candidate, tuple) and hasattr(candidate, "_fields")
    return is_named_tuple or issubclass(candidate, Enum) or dataclasses.is_dataclass(candidate)


def list_field_names(record_class: Any) -> list[str]:
    """Return the names of an enum's members, or of the fields that a constructor takes."""
    if issubclass(record_class, Enum):
        return [member.name for member in record_class]
    if issubclass(record_class, tuple):
        return list(getattr(record_class, "_fields", ()))
    return [field.name for field in dataclasses.fields(record_class) if field.init]
