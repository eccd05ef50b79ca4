"""Identifies the content of a file without reading all of it."""

import os
import time
import zlib
from pathlib import Path
from typing import BinaryIO, Final

type FileVersion = tuple[int, ...]

_MIN_AGE_NS: Final = 2 * 10**9
"""The coarsest timestamp resolution. A write to an older file always changes its timestamps."""
_SAMPLE_COUNT: Final = 32
_SAMPLE_BYTES: Final = 1024


def read_version(stream: BinaryIO) -> FileVersion | None:
    """Return a value that changes with the content of `stream`, or `None` if it might not.

    The status change time cannot be set back, except in a file system image. The samples of the
    content distinguish the files of such images. Windows reports no status change time.
    """
    status = os.fstat(stream.fileno())
    is_recent = time.time_ns() - status.st_ctime_ns < _MIN_AGE_NS
    if os.name == "nt" or is_recent or not stream.seekable():
        return None
    checksum = 0
    for index in range(_SAMPLE_COUNT):
        offset = status.st_size * index // _SAMPLE_COUNT
        checksum = zlib.crc32(os.pread(stream.fileno(), _SAMPLE_BYTES, offset), checksum)
    times = status.st_mtime_ns, status.st_ctime_ns
    return status.st_dev, status.st_ino, status.st_size, *times, checksum


def find_version(path: Path) -> FileVersion | None:
    """Return the version of `path`, or `None` if it is not a readable regular file."""
    try:
        if not path.is_file():  # Opening a FIFO would consume its writer.
            return None
        with path.open("rb") as stream:
            return read_version(stream)
    except OSError:
        return None
