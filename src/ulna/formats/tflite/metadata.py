"""Parses TFLite Model Metadata: input normalization, audio sample rates and output labels.

The metadata is a second flatbuffer, whose schema is not in the `tflite` package. Label files are
in a zip archive that is appended to the model.
"""

import io
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import flatbuffers
from flatbuffers.number_types import Float32Flags, Uint8Flags, Uint32Flags, UOffsetTFlags

from ulna.errors import ModelError
from ulna.formats.error_context import locate_errors
from ulna.formats.tflite.flatbuffer import BoundedReader, Table
from ulna.formats.tflite.model import ParsedModel

# The vtable offset of each field that is read, named after its table and field.
_MODEL_SUBGRAPHS: Final = 10
_SUBGRAPH_INPUTS: Final = 8
_SUBGRAPH_OUTPUTS: Final = 10
_TENSOR_CONTENT: Final = 10
_TENSOR_PROCESS_UNITS: Final = 12
_TENSOR_FILES: Final = 16
_CONTENT_PROPERTIES_TYPE: Final = 4
_CONTENT_PROPERTIES: Final = 6
_AUDIO_SAMPLE_RATE: Final = 4
_UNIT_OPTIONS_TYPE: Final = 4
_UNIT_OPTIONS: Final = 6
_NORMALIZATION_MEAN: Final = 4
_NORMALIZATION_STD: Final = 6
_FILE_NAME: Final = 4
_FILE_TYPE: Final = 8

# Union type ids and values of `AssociatedFileType`.
_NORMALIZATION_OPTIONS: Final = 1
_AUDIO_PROPERTIES: Final = 4
_TENSOR_AXIS_LABELS: Final = 2
_TENSOR_VALUE_LABELS: Final = 3

_MAX_LABEL_FILE_BYTES: Final = 64 << 20


class Normalization(NamedTuple):
    """The float input is `(pixel - mean) / std`. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Labels(NamedTuple):
    """The class names of one output."""

    names: tuple[str, ...]
    by_value: bool
    """Whether an element's value selects the name, as in a detector, instead of its index."""


@dataclass(frozen=True)
class TfliteMetadata:
    """The metadata of subgraph 0, by input or output index. A tensor without any has no entry."""

    normalizations: dict[int, Normalization] = field(default_factory=dict)
    labels: dict[int, Labels] = field(default_factory=dict)
    sample_rates: dict[int, int] = field(default_factory=dict)


def parse_metadata(content: bytes) -> TfliteMetadata:
    """Parse the metadata in the .tflite file `content`."""
    with locate_errors("the metadata"):
        buffer = ParsedModel(content).metadata.get("TFLITE_METADATA")
        return _MetadataParser(content, buffer).parse_model() if buffer else TfliteMetadata()


class _MetadataParser:
    """Parses the flatbuffer `buffer`, which is embedded in the model file `content`."""

    def __init__(self, content: bytes, buffer: bytes) -> None:
        self._content = content
        self._buffer = buffer
        self._reader = BoundedReader(content)

    def parse_model(self) -> TfliteMetadata:
        metadata = TfliteMetadata()
        root = flatbuffers.Table(self._buffer, flatbuffers.Table(self._buffer, 0).Indirect(0))
        subgraph = next(self._read_tables(root, _MODEL_SUBGRAPHS), None)
        if subgraph is None:
            return metadata
        for index, tensor in enumerate(self._read_tables(subgraph, _SUBGRAPH_INPUTS)):
            if normalization := self._parse_normalization(tensor):
                metadata.normalizations[index] = normalization
            if sample_rate := self._parse_sample_rate(tensor):
                metadata.sample_rates[index] = sample_rate
        for index, tensor in enumerate(self._read_tables(subgraph, _SUBGRAPH_OUTPUTS)):
            if labels := self._parse_labels(tensor):
                metadata.labels[index] = labels
        return metadata

    def _parse_sample_rate(self, tensor: Table) -> int | None:
        if not (offset := tensor.Offset(_TENSOR_CONTENT)):
            return None
        content = flatbuffers.Table(self._buffer, tensor.Indirect(tensor.Pos + offset))
        if content.GetSlot(_CONTENT_PROPERTIES_TYPE, 0, Uint8Flags) != _AUDIO_PROPERTIES:
            return None
        properties = self._read_union(content, _CONTENT_PROPERTIES)
        return int(properties.GetSlot(_AUDIO_SAMPLE_RATE, 0, Uint32Flags))

    def _parse_normalization(self, tensor: Table) -> Normalization | None:
        for unit in self._read_tables(tensor, _TENSOR_PROCESS_UNITS):
            if unit.GetSlot(_UNIT_OPTIONS_TYPE, 0, Uint8Flags) == _NORMALIZATION_OPTIONS:
                options = self._read_union(unit, _UNIT_OPTIONS)
                mean = self._read_floats(options, _NORMALIZATION_MEAN)
                std = self._read_floats(options, _NORMALIZATION_STD)
                if not mean or not std or 0 in std:
                    raise ModelError(
                        f"an input has the mean {mean} and the std {std},"
                        " but neither may be empty and the std must be nonzero"
                    )
                return Normalization(mean, std)
        return None

    def _parse_labels(self, tensor: Table) -> Labels | None:
        """If there are label files for several languages, the first is the default."""
        for file in self._read_tables(tensor, _TENSOR_FILES):
            file_type = file.GetSlot(_FILE_TYPE, 0, Uint8Flags)
            if file_type in (_TENSOR_AXIS_LABELS, _TENSOR_VALUE_LABELS):
                name_offset = file.Pos + _get_field_offset(file, _FILE_NAME)
                name = self._reader.read_string(file.String(name_offset))
                if lines := self._read_label_file(name).decode("utf-8-sig", "replace").splitlines():
                    return Labels(tuple(lines), by_value=file_type == _TENSOR_VALUE_LABELS)
        return None

    def _read_label_file(self, name: str) -> bytes:
        """Return no bytes if there is no archive: tools that rewrite a model often drop it."""
        stream = io.BytesIO(self._content)
        if not zipfile.is_zipfile(stream):
            return b""
        try:
            with zipfile.ZipFile(stream) as archive, archive.open(name) as file:
                data = file.read(_MAX_LABEL_FILE_BYTES + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError) as error:
            raise ModelError(f"the labels in {name!r} cannot be read: {error}") from error
        if len(data) > _MAX_LABEL_FILE_BYTES:
            raise ModelError(f"the labels in {name!r} are over {_MAX_LABEL_FILE_BYTES:,} bytes")
        return data

    def _read_union(self, table: Table, slot: int) -> Table:
        member = flatbuffers.Table(self._buffer, 0)
        table.Union(member, _get_field_offset(table, slot))
        return member

    def _read_floats(self, table: Table, slot: int) -> tuple[float, ...]:
        values = table.GetVectorAsNumpy(Float32Flags, _get_field_offset(table, slot))
        return self._reader.read_numbers(values)

    def _read_tables(self, table: Table, slot: int) -> Iterator[Table]:
        field_offset = table.Offset(slot)

        def get_entry(index: int) -> Table:
            entry_offset = table.Vector(field_offset) + index * UOffsetTFlags.bytewidth
            return flatbuffers.Table(self._buffer, table.Indirect(entry_offset))

        count = table.VectorLen(field_offset) if field_offset else 0
        return self._reader.read_tables(get_entry, count)


def _get_field_offset(table: Table, slot: int) -> int:
    """Return the offset of a required field, relative to its table."""
    if offset := table.Offset(slot):
        return int(offset)
    raise ModelError(f"the required field at vtable offset {slot} is missing")
