"""Bytes that were moved from memory to an open file, and are read back on demand."""

import hashlib
import os
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Final

from ulna.errors import ModelError

_MAX_READ_BYTES: Final = 1 << 30
"""Linux and macOS limit one read to less than 2 GiB."""

if sys.platform == "win32":  # It has no `pread`, but also no `fork`, so a lock suffices.
    _SEEK_LOCK: Final = threading.Lock()

    def _read_at_offset(descriptor: int, length: int, offset: int, /) -> bytes:
        with _SEEK_LOCK:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, length)

else:
    _read_at_offset = os.pread


class OpenFile:
    """Owns a file descriptor, which keeps the file readable after it is unlinked or replaced."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def read_range(self, offset: int, length: int) -> bytes:
        """Read at most `length` bytes. Threads and forked processes may do so concurrently."""
        end = offset + length
        return b"".join(
            _read_at_offset(self.descriptor, min(_MAX_READ_BYTES, end - start), start)
            for start in range(offset, end, _MAX_READ_BYTES)
        )


@dataclass(frozen=True)
class Extent:
    """A byte range of `file`, whose SHA-256 `digest` is verified at each read.

    The range is read and not mapped, because access to a truncated mapping raises SIGBUS.
    """

    file: OpenFile
    offset: int
    length: int
    digest: str

    def __len__(self) -> int:
        return self.length

    def __bytes__(self) -> bytes:
        problem = "the cache's copy of the model was damaged after the model was loaded"
        remedy = "help: load the model again"
        try:
            data = self.file.read_range(self.offset, self.length)
        except OSError as error:
            raise ModelError(f"{problem}: {error.strerror}\n  {remedy}") from error
        if compute_digest(data) != self.digest:
            raise ModelError(f"{problem}\n  {remedy}")
        return data

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
