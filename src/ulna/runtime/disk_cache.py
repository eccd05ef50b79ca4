"""Stores plain data on disk by key. A damaged entry or directory only causes a cache miss.

An entry is a container, which is written under a temporary name and then renamed. A small entry is
read and verified at each load. A large one is mapped, and is verified only until it is sealed:
once its content is on the disk, its modification time is set to a past time that its index records.
A power failure before that, an incomplete copy or a later write leaves another modification time.
"""

import hashlib
import io
import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, Final

import numpy as np

from ulna._diagnostics import log_debug, log_warning
from ulna.backends.protocol import FieldOverrides
from ulna.errors import ModelError
from ulna.formats.extent import OpenFile
from ulna.platform.background import BackgroundCall
from ulna.runtime import serialization
from ulna.runtime.container import READ_FLAGS, Container, ContainerWriter

MAX_CACHE_BYTES: Final = 2 << 30
MAX_ENTRIES: Final = 1000
MIN_MAPPED_BYTES: Final = 32 << 20
"""A smaller entry is read into huge pages, on which inference is faster."""
_LARGEST_ENTRY_MULTIPLE: Final = 4
"""The cache may exceed `MAX_CACHE_BYTES` up to this many times the size of its largest entry."""
_SEAL_AGE_SECONDS: Final = 10
"""Exceeds the timestamp resolution of any file system."""
_SUFFIX: Final = ".entry"
_ENTRY_NAME_PATTERN: Final = r"(source-)?[0-9a-f]{64}\..+"
"""Also matches the temporary file of a writer that crashed, so that it is evicted."""

_unusable_directories: Final[set[Path]] = set()


class CacheMissError(Exception):
    """No usable entry exists. The message gives the reason."""


def get_directory() -> Path:
    """Return `ULNA_CACHE_DIR`, or else Ulna's directory in the user's cache."""
    if directory := os.environ.get("ULNA_CACHE_DIR"):
        return Path(directory).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("ulna")


def compute_key(*components: object) -> str:
    """Hash the representations of `components` with Ulna's source and the interpreter's ABI."""
    environment = _compute_source_digest(), _get_interpreter_abi(), np.__version__
    return hashlib.sha256(ascii((environment, *components)).encode()).hexdigest()


def get_size_limit(largest_entry_bytes: int) -> int:
    """Return the total size beyond which entries are evicted."""
    return max(MAX_CACHE_BYTES, _LARGEST_ENTRY_MULTIPLE * largest_entry_bytes)


def list_entries() -> list[Path]:
    paths = get_directory().glob("*")
    return sorted(path for path in paths if re.fullmatch(_ENTRY_NAME_PATTERN, path.name))


def clear_entries() -> None:
    for path in list_entries():
        path.unlink(missing_ok=True)


def load_entry(key: str) -> Any:
    """Return the value that was stored under `key`, or raise `CacheMissError`."""
    return decode_entry(open_entry(key))


def decode_entry(entry: Container, overrides: FieldOverrides | None = None) -> Any:
    """Return the value in an entry that `write_value` wrote."""
    document_index = entry.properties["document"]
    return serialization.decode(entry, document_index, serialization.Schema(), overrides)


def store_entry(key: str, value: object, **properties: object) -> None:
    """Store `value` and the JSON `properties` under `key`. A failure is only logged."""
    try:
        write_value(key, value, **properties)
    except serialization.NotSerializableError as error:
        log_debug("cache entry %s is not stored: %s is not serializable", key, error)
    except OSError as error:
        _warn_unusable(f"cannot write an entry: {error.strerror}")


def write_value(key: str, value: object, **properties: object) -> None:
    """Store `value` under `key`, or raise `OSError` or `NotSerializableError`."""

    def write_document(writer: ContainerWriter) -> dict[str, object]:
        return properties | {
            "document": serialization.encode(value, writer, serialization.Schema())
        }

    write_entry(key, write_document)


def open_entry(key: str, *, always_map: bool = False) -> Container:
    """Return an intact entry and mark it as recently used, or raise `CacheMissError`."""
    path = _get_entry_path(key)
    try:
        file = OpenFile(os.open(path, READ_FLAGS))
        status = os.fstat(file.descriptor)
        if not _is_trusted(status):
            raise PermissionError(None, "it is not a file that only this user or root can write")
        entry = Container.from_file(file, 0 if always_map else MIN_MAPPED_BYTES)
        _verify_entry(entry, key, status)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise CacheMissError("no entry has this key") from error
    except OSError as error:
        _warn_unusable(f"cannot read an entry: {error.strerror}")
        raise CacheMissError(str(error.strerror)) from error
    except ModelError as error:
        raise CacheMissError(str(error)) from error
    return entry


def write_entry(key: str, write_blobs: Callable[[ContainerWriter], dict[str, object]]) -> OpenFile:
    """Write an entry atomically, and return it. `write_blobs` returns its properties."""
    import tempfile  # A warm start does not import it.

    get_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = _get_entry_path(key)
    seal_seconds = (int(time.time()) - _SEAL_AGE_SECONDS) // 2 * 2  # FAT stores even seconds.
    descriptor, temporary_name = tempfile.mkstemp(".temporary", f"{key}.", get_directory())
    try:
        with os.fdopen(descriptor, "w+b") as stream:
            writer = ContainerWriter(stream)
            writer.finish(write_blobs(writer) | {"key": key, "seal_seconds": seal_seconds})
        Path(temporary_name).replace(path)
    finally:
        Path(temporary_name).unlink(missing_ok=True)
    file = OpenFile(os.open(path, READ_FLAGS))
    _seal_in_background(path, file, seal_seconds * 10**9)
    _evict_entries(path)
    return file


def _get_entry_path(key: str) -> Path:
    return get_directory() / f"{key}{_SUFFIX}"


def _verify_entry(entry: Container, key: str, status: os.stat_result) -> None:
    """Verify the blobs of `entry` unless it is sealed, and update its access time."""
    if entry.properties.get("key") != key:
        raise CacheMissError("the entry was stored under another key")
    path = _get_entry_path(key)
    seal_ns = entry.properties["seal_seconds"] * 10**9
    is_sealed = status.st_mtime_ns == seal_ns and status.st_size >= MIN_MAPPED_BYTES
    for index in range(len(entry.locations)):
        if not is_sealed or index == entry.properties.get("document"):
            entry.get_blob(index)
    entry.verifies_blobs = False
    with suppress(OSError):
        if path.stat().st_mtime_ns == status.st_mtime_ns:
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
    if entry.mapping is not None and not is_sealed:
        entry.mapping.intact_mtimes_ns.add(seal_ns)
        _seal_in_background(path, entry.mapping.file, seal_ns, status)


def _seal_in_background(
    path: Path, file: OpenFile, seal_ns: int, intact_status: os.stat_result | None = None
) -> None:
    """Seal `file` if it is large. It was intact at `intact_status`, by default its current one."""
    status = intact_status or os.fstat(file.descriptor)

    def seal_entry() -> None:
        with suppress(OSError):  # An entry without a seal is only slower to load.
            os.fsync(file.descriptor)
            current = path.stat()
            if os.path.samestat(current, status) and current.st_mtime_ns == status.st_mtime_ns:
                os.utime(path, ns=(time.time_ns(), seal_ns))

    if status.st_size >= MIN_MAPPED_BYTES:
        BackgroundCall(seal_entry)


def _evict_entries(new_path: Path) -> None:
    """Delete the least recently used entries, except `new_path`, until the limits are met."""
    entries = []
    for path in list_entries():
        with suppress(OSError):  # Another process may be evicting concurrently.
            status = path.stat()
            entries.append((path == new_path, status.st_atime_ns, status.st_size, path))
    total_size = 0
    largest_size = 0
    for entry_count, (_, _, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total_size += size
        largest_size = max(largest_size, size)
        if total_size > get_size_limit(largest_size) or entry_count > MAX_ENTRIES:
            with suppress(OSError):  # Another user may own it.
                path.unlink()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry contains machine code, so only this user or root may be able to write it."""
    if not stat.S_ISREG(status.st_mode):
        return False
    if os.name == "nt":  # Windows has no mode bits; the directory's access control list applies.
        return True
    is_writable_by_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and not is_writable_by_others


def _warn_unusable(reason: str) -> None:
    """Log a warning, once per process and cache directory."""
    directory = get_directory()
    if directory not in _unusable_directories:
        _unusable_directories.add(directory)
        log_warning(
            "the cache in %s cannot be used (%s), so the model is compiled again; set"
            " ULNA_CACHE_DIR to a private, writable directory, or use 'ulna compile'",
            directory,
            reason,
        )


def _get_interpreter_abi() -> tuple[str, int]:
    """Generated code calls the C API and reads array objects, so it depends on the ABI.

    The first extension suffix holds the version, the free-threading and debug flags, and the
    platform. Some build options change the object header without changing the suffix.
    """
    return EXTENSION_SUFFIXES[0], object.__basicsize__


@cache
def _compute_source_digest() -> str:
    """Hash Ulna's source files, so that any change to the compiler invalidates all entries."""
    digest = hashlib.sha256()
    # Every warm start reads hundreds of files here, and `pathlib` has a high cost per file.
    for directory, subdirectory_names, file_names in os.walk(Path(__file__).parents[1]):
        subdirectory_names[:] = sorted(set(subdirectory_names) - {"__pycache__"})
        for name in sorted(file_names):
            if name.endswith((".py", ".wgsl")):
                with io.FileIO(f"{directory}/{name}") as stream:
                    digest.update(stream.readall())
    return digest.hexdigest()
