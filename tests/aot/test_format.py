"""The files of released versions keep opening, and the schema covers every stored class."""

import dataclasses
import enum
import inspect
import io
from typing import NamedTuple

import numpy as np
import pytest

import ulna
from tests.aot import models, schema, write_sample
from tests.onnx import oracle
from ulna.runtime import record_schema, serialization
from ulna.runtime.container import Container, ContainerWriter

parametrize_releases = pytest.mark.parametrize(
    "release", sorted(write_sample.RELEASES_DIRECTORY.iterdir()), ids=lambda path: path.name
)


@parametrize_releases
@pytest.mark.parametrize("threads", [1, 3])
def test_released_sample_gives_the_stored_outputs(release, threads, monkeypatch):
    monkeypatch.delenv("ULNA_TARGET", raising=False)
    model = ulna.load(release / "sample.ulna", threads=threads)
    outputs = [output for feed in models.list_mixed_feeds() for output in model.run(feed).values()]
    oracle.assert_agrees(outputs, list(np.load(release / "outputs.npz").values()))


def test_schema_lists_every_stored_class_and_field():
    entries = schema.read_entries()
    assert schema.extend_entries(entries) == entries, "run python -m tests.aot.schema"
    assert len({entry.tag for entry in entries}) == len(entries)
    for entry in entries:
        field_names = serialization.list_field_names(
            serialization.import_class(entry.qualified_name)
        )
        assert sorted(entry.python_names.values()) == sorted(field_names), entry.tag


@parametrize_releases
def test_schema_reads_every_released_record(release):
    current_schema = record_schema.StableSchema()
    for entry in schema.read_entries(release / "record_schema.txt"):
        stored_names = list(entry.python_names)
        _, record_class, python_names = current_schema.get_by_tag(entry.tag, stored_names)
        if not issubclass(record_class, enum.Enum):  # An added field must have a default.
            inspect.signature(record_class).bind(**{python_names[x]: None for x in stored_names})


class Color(enum.Enum):
    RED = 1
    GREEN = 2


class Hue(enum.Enum):
    LIME = 1
    RED = 2


class Point(NamedTuple):
    x: int
    color: Color


@dataclasses.dataclass
class Vertex:
    hue: Hue
    left: int
    depth: int = 7


def make_schema(monkeypatch, path, *lines):
    path.write_text("\n".join(lines).replace("MODULE", __name__))
    monkeypatch.setattr(record_schema, "SCHEMA_PATH", path)
    return record_schema.StableSchema()


def test_records_survive_renaming_reordering_and_added_fields(monkeypatch, tmp_path):
    old_lines = "point MODULE:Point x color", "color MODULE:Color RED GREEN"
    new_lines = "point MODULE:Vertex color=hue x=left depth", "color MODULE:Hue GREEN=LIME RED"
    old_schema = make_schema(monkeypatch, tmp_path / "old", *old_lines)
    new_schema = make_schema(monkeypatch, tmp_path / "new", *new_lines)

    def convert(value, writer_schema, reader_schema):
        stream = io.BytesIO()
        writer = ContainerWriter(stream)
        document_index = serialization.encode(value, writer, writer_schema)
        writer.finish({})
        container = Container.from_bytes(stream.getvalue())
        return serialization.decode(container, document_index, reader_schema)

    assert convert(Point(3, Color.GREEN), old_schema, new_schema) == Vertex(Hue.LIME, 3, 7)
    with pytest.raises(ulna.ModelError, match=r"'point' with the fields .*'depth'.* later release"):
        convert(Vertex(Hue.RED, 1), new_schema, old_schema)


@parametrize_releases
def test_sample_names_no_python_module(release):
    assert b"ulna." not in (release / "sample.ulna").read_bytes()
