"""Opens a job's output table: a new one, or the one that an earlier run of the job started."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

from filelock import FileLock, Timeout

from ulna.errors import InputError, UnsupportedError
from ulna.tools.batch.identity import Identity, compute_identity, find_conflicts, verify_sample_rate
from ulna.tools.batch.job import Job
from ulna.tools.batch.json_lines import JsonLinesTable
from ulna.tools.batch.table import (
    SHARD_PATTERN,
    Table,
    get_state_directory,
    make_foreign_file_error,
    replace_atomically,
)

_IDENTITY_FILE: Final = "job.json"
"""The identity that the job started with. It never changes, since Parquet files embed it."""
_REVISED_IDENTITY_FILE: Final = "revised.json"
"""If it exists, a later identity that was verified to produce the same rows."""


def get_table_class(path: Path) -> type[Table]:
    """Select the table's format by the suffix of `path`."""
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return JsonLinesTable
    if path.suffix.lower() != ".parquet":
        raise InputError(f"the output must be a .parquet or a .jsonl file, not {path}")
    try:
        from ulna.tools.batch.parquet import ParquetTable
    except ImportError as error:
        raise UnsupportedError(
            f"writing Parquet requires pyarrow: {error}\n"
            "  help: install Ulna with its 'parquet' extra, or write a .jsonl file"
        ) from error
    return ParquetTable


@contextmanager
def open_table(path: Path, job: Job) -> Iterator[Table]:
    """Lock and open the table at `path`. Refuse one that holds the rows of a different job."""
    table_class = get_table_class(path)
    state_directory = get_state_directory(path)
    identity_path = state_directory / _IDENTITY_FILE
    revised_path = state_directory / _REVISED_IDENTITY_FILE
    if path.exists() and not (path.is_file() and (identity_path.exists() or _is_empty(path))):
        raise make_foreign_file_error(path)
    identity = compute_identity(job)
    state_directory.mkdir(exist_ok=True)
    try:
        lock = FileLock(state_directory / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"another job is writing {path}") from None
    with lock:
        if _is_empty(path) and not any(state_directory.glob(SHARD_PATTERN)):
            revised_path.unlink(missing_ok=True)
            _write_identity(identity_path, identity)
        initial_identity = _read_identity(identity_path)
        recorded = _read_identity(revised_path) if revised_path.exists() else initial_identity
        if conflicts := find_conflicts(job, identity, recorded):
            raise InputError(
                f"{path} is from a job with another {' and '.join(conflicts)}\n"
                f"  help: choose another output, or delete it and {state_directory.name} to restart"
            )
        table = table_class(path, job.columns, json.dumps(initial_identity, indent=2))
        with closing(table):
            if recorded != identity:
                verify_sample_rate(job, recorded, table.recorded_files - table.failed_files)
                _write_identity(revised_path, identity)
            yield table


def _is_empty(path: Path) -> bool:
    return not path.exists() or path.stat().st_size == 0


def _read_identity(path: Path) -> Identity:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError, TypeError, ValueError:
        raise make_foreign_file_error(path.parent) from None


def _write_identity(path: Path, identity: Identity) -> None:
    with replace_atomically(path, path.parent) as temporary_path:
        temporary_path.write_text(json.dumps(identity, indent=2))
