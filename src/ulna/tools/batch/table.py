"""The interface of an output table, and the file operations that its formats share."""

import os
import shutil
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, Protocol

from ulna.errors import InputError
from ulna.ir.types import TensorSpec

FILE_COLUMN: Final = "file"
ERROR_COLUMN: Final = "error"
CLASSES_COLUMN: Final = "classes"
SHARD_PATTERN: Final = "part-*.parquet"
"""Matches the files in a job's state directory that hold rows not yet merged into the table."""

type Row = dict[str, Any]
type Columns = Mapping[str, TensorSpec | None]
"""The columns after the file and the error: an output each, or `None` for the top classes."""


class Table(Protocol):
    """An output file whose saved rows survive a crash at any point."""

    recorded_files: set[str]
    """The files that had a row when the table was opened."""
    failed_files: set[str]
    """The subset of `recorded_files` whose rows hold an error."""

    def __init__(self, path: Path, columns: Columns, identity_json: str) -> None: ...

    def remove_rows(self, files: Set[str]) -> None:
        """Delete the rows of `files` atomically. Call it before `add_row`."""

    def add_row(self, row: Row) -> None: ...

    def commit_rows(self) -> None:
        """Make the output file complete and durable, after the last row."""

    def close(self) -> None: ...


def get_state_directory(table_path: Path) -> Path:
    """Return the directory that holds the job's identity, lock and unmerged rows."""
    return table_path.with_name(f"{table_path.name}.job")


def make_foreign_file_error(path: Path) -> InputError:
    return InputError(
        f"{path} exists, but was created or modified by a program other than ulna batch\n"
        "  help: choose another output, or move this one"
    )


@contextmanager
def replace_atomically(path: Path, state_directory: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and then sync it to disk and rename it to `path`."""
    temporary_path = state_directory / "draft"
    yield temporary_path
    with temporary_path.open("r+b") as stream:
        os.fsync(stream)
    if path.exists():
        shutil.copymode(path, temporary_path)
    temporary_path.replace(path)
