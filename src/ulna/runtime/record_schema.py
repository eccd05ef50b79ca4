"""The stable names under which `.ulna` files store classes, fields and enum members.

Each line of `record_schema.txt` has a tag, the class as `module:name`, and its fields. A field is
`stored_name`, or `stored_name=python_name` once it has been renamed. Tags and stored names never
change, so code can be renamed and moved without affecting existing files.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final, NamedTuple, override

from ulna.errors import ModelError, UnsupportedError
from ulna.runtime.serialization import RecordType, Schema, import_class

SCHEMA_PATH: Final = Path(__file__).with_suffix(".txt")


class SchemaEntry(NamedTuple):
    tag: str
    qualified_name: str
    fields: Sequence[str]

    @property
    def python_names(self) -> dict[str, str]:
        """The Python name of each field, by stored name."""
        return {field.partition("=")[0]: field.rpartition("=")[2] for field in self.fields}


def parse_entries(lines: Iterable[str]) -> list[SchemaEntry]:
    return [SchemaEntry(tag, name, fields) for tag, name, *fields in map(str.split, lines)]


class StableSchema(Schema):
    """Stores only the classes that `SCHEMA_PATH` lists, and imports each when it is needed."""

    def __init__(self) -> None:
        entries = parse_entries(SCHEMA_PATH.read_text(encoding="utf-8").splitlines())
        self._entries_by_tag = {entry.tag: entry for entry in entries}
        self._entries_by_name = {entry.qualified_name: entry for entry in entries}

    @override
    def find_by_class(self, record_class: type) -> RecordType | None:
        entry = self._entries_by_name.get(f"{record_class.__module__}:{record_class.__name__}")
        return RecordType(entry.tag, record_class, entry.python_names) if entry else None

    @override
    def get_by_tag(self, tag: str, stored_names: Sequence[str]) -> RecordType:
        entry = self._entries_by_tag.get(tag)
        if entry is None or not set(stored_names) <= entry.python_names.keys():
            raise ModelError(
                f"the file has a record {tag!r} with the fields {list(stored_names)}, from a later"
                " release\n  help: upgrade ulna"
            )
        try:
            return RecordType(tag, import_class(entry.qualified_name), entry.python_names)
        except ModuleNotFoundError as error:
            raise UnsupportedError(
                f"the model's {tag!r} needs the module {error.name!r}, which is not installed\n"
                "  help: install ulna with its dependencies"
            ) from error
