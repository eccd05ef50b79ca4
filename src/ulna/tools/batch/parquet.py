"""A Parquet table. Parquet has no append, so rows are saved in shards and merged at the end."""

import math
import time
from collections.abc import Iterable, Iterator, Set
from itertools import chain
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ulna.ir.types import TensorSpec
from ulna.tools.batch.json_lines import encode_json
from ulna.tools.batch.table import (
    ERROR_COLUMN,
    FILE_COLUMN,
    SHARD_PATTERN,
    Columns,
    Row,
    get_state_directory,
    make_foreign_file_error,
    replace_atomically,
)

_MAX_SHARD_BYTES: Final = 8 << 20
_MAX_SHARD_ROWS: Final = 1024
_MAX_SHARD_SECONDS: Final = 5
"""Bounds the work that is repeated after a crash."""
_IDENTITY_KEY: Final = b"ulna.job"
_PREDICTION_TYPE: Final = pa.struct(
    {
        "index": pa.int64(),
        "label": pa.string(),
        "score": pa.float64(),
        "box": pa.list_(pa.float64()),
    }
)


class ParquetTable:
    """Implements `Table`."""

    def __init__(self, path: Path, columns: Columns, identity_json: str) -> None:
        self._path = path
        self._state_directory = get_state_directory(path)
        self._columns = columns
        fields = {FILE_COLUMN: pa.string(), ERROR_COLUMN: pa.string()}
        fields |= {name: _get_arrow_type(spec) for name, spec in columns.items()}
        self._schema = pa.schema(fields, {_IDENTITY_KEY: identity_json})
        self.recorded_files: set[str] = set()
        self.failed_files: set[str] = set()
        for source in self._list_sources():
            errors = self._read_errors(source)
            if errors and self.recorded_files.isdisjoint(errors):
                self.recorded_files.update(errors)
                self.failed_files.update(file for file in errors if errors[file] is not None)
            elif source == path:
                raise make_foreign_file_error(path)
            else:  # The shard is truncated, or was merged just before a crash.
                source.unlink()
        self._pending_rows: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        self._last_flush_time = time.monotonic()

    def remove_rows(self, files: Set[str]) -> None:
        def filter_rows(group: pa.Table) -> pa.Table:
            return group.filter([file not in files for file in group[FILE_COLUMN].to_pylist()])

        for source in self._list_sources():
            source_files = self._read_errors(source).keys()
            if source_files <= files:
                source.unlink()
            elif not source_files.isdisjoint(files):
                self._write_file(source, filter(len, map(filter_rows, _read_row_groups(source))))

    def add_row(self, row: Row) -> None:
        cells = [
            _make_cell(row[field.name], self._columns.get(field.name), field.type)
            for field in self._schema
        ]
        record_batch = pa.record_batch(cells, self._schema)
        self._pending_rows.append(record_batch)
        self._pending_bytes += record_batch.nbytes
        if (
            self._pending_bytes >= _MAX_SHARD_BYTES
            or len(self._pending_rows) >= _MAX_SHARD_ROWS
            or time.monotonic() >= self._last_flush_time + _MAX_SHARD_SECONDS
        ):
            self._flush_rows()

    def commit_rows(self) -> None:
        self._flush_rows()
        if not (shards := self._list_shards()):
            return
        row_groups = chain.from_iterable(map(_read_row_groups, self._list_sources()))
        self._write_file(self._path, row_groups)
        for shard in shards:
            shard.unlink()

    def close(self) -> None:
        self._flush_rows()

    def _flush_rows(self) -> None:
        """Write the pending rows to a new shard."""
        rows = self._pending_rows
        self._pending_rows = []
        if rows:
            indices = [int(shard.stem.split("-")[1]) for shard in self._list_shards()]
            name = SHARD_PATTERN.replace("*", f"{max(indices, default=0) + 1:08}")
            row_group = pa.Table.from_batches(rows).combine_chunks()
            self._write_file(self._state_directory / name, [row_group])
        self._pending_bytes = 0
        self._last_flush_time = time.monotonic()

    def _write_file(self, path: Path, row_groups: Iterable[pa.Table]) -> None:
        with (
            replace_atomically(path, self._state_directory) as temporary_path,
            temporary_path.open("wb") as stream,
            pq.ParquetWriter(stream, self._schema, use_dictionary=False) as writer,
        ):
            for row_group in row_groups:
                writer.write_table(row_group)

    def _list_shards(self) -> list[Path]:
        return sorted(self._state_directory.glob(SHARD_PATTERN))

    def _list_sources(self) -> list[Path]:
        """List the files that hold saved rows: the output, unless it is empty, then the shards."""
        has_output = self._path.exists() and self._path.stat().st_size
        return [self._path, *self._list_shards()] if has_output else self._list_shards()

    def _read_errors(self, path: Path) -> dict[str, str | None]:
        """Map each row's file to its error. Empty if `path` is corrupt or from another job."""
        with path.open("rb") as stream:
            try:
                file = pq.ParquetFile(stream)
                schema = file.schema_arrow
                identity_json = (schema.metadata or {}).get(_IDENTITY_KEY)
                if schema != self._schema or identity_json != self._schema.metadata[_IDENTITY_KEY]:
                    return {}
                columns = file.read([FILE_COLUMN, ERROR_COLUMN]).to_pydict()
                return dict(zip(columns[FILE_COLUMN], columns[ERROR_COLUMN], strict=True))
            except pa.ArrowException, OSError:
                return {}


def _read_row_groups(path: Path) -> Iterator[pa.Table]:
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream)
        yield from map(file.read_row_group, range(file.num_row_groups))


def _is_numeric(spec: TensorSpec) -> bool:
    return not spec.opaque and spec.dtype.kind in "biuf" and spec.dtype.isbuiltin == 1


def _get_arrow_type(spec: TensorSpec | None) -> pa.DataType:
    """A tensor is a nested list per axis. A value that Parquet cannot represent is JSON text."""
    if spec is None:
        return pa.list_(_PREDICTION_TYPE)
    if not _is_numeric(spec):
        return pa.string()
    arrow_type = pa.from_numpy_dtype(spec.dtype)
    for _ in spec.shape:
        arrow_type = pa.list_(arrow_type)
    return arrow_type


def _make_cell(value: Any, spec: TensorSpec | None, arrow_type: pa.DataType) -> pa.Array:
    """Convert `value` to an Arrow array of length 1."""
    if value is None or spec is None:
        return pa.array([value], arrow_type)
    if not _is_numeric(spec):
        return pa.array([encode_json(value)], arrow_type)
    cell = pa.array(value.ravel())
    for axis in reversed(range(value.ndim)):
        offsets = np.arange(math.prod(value.shape[:axis]) + 1) * value.shape[axis]
        cell = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), cell)
    return cell
