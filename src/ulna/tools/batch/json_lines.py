"""A JSON Lines table. Each row is appended immediately, and is valid once its newline is."""

import json
import os
from collections.abc import Set
from pathlib import Path

import numpy as np

from ulna.tools.batch.table import (
    ERROR_COLUMN,
    FILE_COLUMN,
    Columns,
    Row,
    get_state_directory,
    make_foreign_file_error,
    replace_atomically,
)


class JsonLinesTable:
    """Implements `Table`."""

    def __init__(self, path: Path, columns: Columns, identity_json: str) -> None:
        self._path = path
        self.recorded_files: set[str] = set()
        self.failed_files: set[str] = set()
        if path.exists():
            os.truncate(path, self._scan_rows([FILE_COLUMN, ERROR_COLUMN, *columns]))
        self._stream = path.open("ab")

    def remove_rows(self, files: Set[str]) -> None:
        self._stream.close()
        with (
            replace_atomically(self._path, get_state_directory(self._path)) as temporary_path,
            self._path.open("rb") as source,
            temporary_path.open("wb") as destination,
        ):
            destination.writelines(
                line for line in source if json.loads(line)[FILE_COLUMN] not in files
            )
        self._stream = self._path.open("ab")

    def add_row(self, row: Row) -> None:
        self._stream.write(f"{encode_json(row)}\n".encode())
        self._stream.flush()

    def commit_rows(self) -> None:
        os.fsync(self._stream)

    def close(self) -> None:
        self._stream.close()

    def _scan_rows(self, column_names: list[str]) -> int:
        """Record the files that have a complete row, and return those rows' size in bytes."""
        byte_count = 0
        row_prefix = f'{{"{FILE_COLUMN}":'.encode()
        with self._path.open("rb") as stream:
            for line in stream:
                is_job_output = byte_count > 0 or row_prefix.startswith(line[: len(row_prefix)])
                if is_job_output and not line.endswith(b"\n"):
                    break  # A crash truncated the last row.
                try:
                    row = json.loads(line)
                except ValueError:
                    raise make_foreign_file_error(self._path) from None
                if not isinstance(row, dict) or list(row) != column_names:
                    raise make_foreign_file_error(self._path)
                self.recorded_files.add(str(row[FILE_COLUMN]))
                if row[ERROR_COLUMN] is not None:
                    self.failed_files.add(str(row[FILE_COLUMN]))
                byte_count += len(line)
        return byte_count


def encode_json(value: object) -> str:
    """Encode `value` compactly. NaN and infinity become strings, as in `--json` output."""
    return json.dumps(_convert_arrays(value), separators=(",", ":"), default=str)


def _convert_arrays(value: object) -> object:
    if isinstance(value, dict):
        return {key: _convert_arrays(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_arrays(item) for item in value]
    if not isinstance(value, np.ndarray | float):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
        array = np.where(is_finite, array.astype(object), array.astype(str))
    return array.tolist()
