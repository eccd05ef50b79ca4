"""The binary container of `.ulna` files and cache entries: a header, blobs and a JSON index.

`docs/internals/file-format.md` specifies the layout.
"""

import json
import mmap
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, BinaryIO, Final, NamedTuple

import numpy as np

from ulna.errors import ModelError
from ulna.formats.extent import OpenFile
from ulna.ir.types import UINT8, Array
from ulna.platform.memory import allocate_aligned

FORMAT_VERSION: Final = 1
READ_FLAGS: Final = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
"""The flags for `os.open`. Without `O_NONBLOCK`, opening a FIFO would block."""
_MAGIC: Final = b"\x89ULNA\r\n\x1a"
_HEADER: Final = struct.Struct("<8sIIQQ32s")
"""The magic, the version, the index's CRC-32, the index's offset, the file size and zeros."""
_ALIGNMENT_BYTES: Final = 64
_READ_CHUNK_BYTES: Final = 1 << 22


class BlobLocation(NamedTuple):
    offset: int
    size: int
    checksum: int
    """The CRC-32 of the blob and of the zeros that pad it to the alignment."""


class ContainerWriter:
    """Appends blobs to the empty, seekable `stream`. `finish` completes the file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.locations: list[BlobLocation] = []
        self._indices_by_checksum: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._end_offset = stream.write(bytes(_HEADER.size))

    def add_blob(self, blob: Array) -> int:
        """Write the bytes `blob`, unless an equal blob is already written. Return its index."""
        padding = bytes(-blob.size % _ALIGNMENT_BYTES)
        checksum = zlib.crc32(padding, zlib.crc32(blob.data))
        candidates = self._indices_by_checksum[blob.size, checksum]
        for index in candidates:
            if self._has_content(self.locations[index].offset, blob):
                return index
        candidates.append(len(self.locations))
        self.locations.append(BlobLocation(self._end_offset, blob.size, checksum))
        self._stream.seek(self._end_offset)
        self._stream.writelines([blob.data, padding])
        self._end_offset += blob.size + len(padding)
        return candidates[-1]

    def finish(self, properties: Mapping[str, object]) -> None:
        """Write the index, which holds the JSON object `properties`, and then the header."""
        index = json.dumps({**properties, "blobs": self.locations}).encode()
        self._stream.seek(self._end_offset)
        self._stream.write(index)
        file_size = self._end_offset + len(index)
        fields = FORMAT_VERSION, zlib.crc32(index), self._end_offset, file_size
        self._stream.seek(0)
        self._stream.write(_HEADER.pack(_MAGIC, *fields, b""))

    def _has_content(self, offset: int, blob: Array) -> bool:
        self._stream.seek(offset)
        for start in range(0, blob.size, _READ_CHUNK_BYTES):
            expected = blob[start : start + _READ_CHUNK_BYTES].tobytes()
            if self._stream.read(len(expected)) != expected:
                return False
        return True


class Container:
    """A container in memory. Its constructor and methods raise `ModelError` if it is damaged."""

    def __init__(self, content: Array, mapping: FileMapping | None = None) -> None:
        self.content = content
        self.mapping = mapping
        self.properties: dict[str, Any] = json.loads(_read_index(content))
        self.locations = [BlobLocation(*fields) for fields in self.properties["blobs"]]
        self.verifies_blobs = True
        """Whether `get_blob` compares checksums, which reads each blob entirely."""
        self._verified_indices: set[int] = set()

    @staticmethod
    def from_bytes(data: bytes) -> Container:
        content = allocate_aligned(len(data))
        content[:] = np.frombuffer(data, UINT8)
        return Container(content)

    @staticmethod
    def from_file(file: OpenFile, min_mapped_bytes: int) -> Container:
        """Map `file`, or read it if it has fewer than `min_mapped_bytes` bytes."""
        file_size = os.fstat(file.descriptor).st_size
        if file_size < max(min_mapped_bytes, _HEADER.size):
            content = allocate_aligned(file_size)
            with os.fdopen(file.descriptor, "rb", closefd=False) as stream:
                return Container(content[: stream.readinto(content.data)])
        mapping = FileMapping(file)
        container = Container(np.frombuffer(mapping, UINT8), mapping)
        mapping.locations = container.locations
        return container

    def get_blob(self, index: int) -> Array:
        """Return a view of the blob `index`."""
        location = self.locations[index]
        if self.verifies_blobs and index not in self._verified_indices:
            _verify_blob(self.content, location)
            self._verified_indices.add(index)
        return self.content[location.offset :][: location.size]


class FileMapping(mmap.mmap):
    """A private mapping of a container. Its pages still reflect later writes to the file.

    Renaming another file over the path, or deleting it, has no effect on the mapping.
    """

    def __new__(cls, file: OpenFile) -> FileMapping:
        return super().__new__(cls, file.descriptor, 0, access=mmap.ACCESS_COPY)

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self.locations: list[BlobLocation] = []
        self.intact_mtimes_ns = {os.fstat(file.descriptor).st_mtime_ns}
        """The modification times at which the file has the content that was loaded."""

    def check_unmodified(self) -> None:
        """Raise `ModelError` if the blobs have changed, or if reading them would raise SIGBUS."""
        status = os.fstat(self.file.descriptor)
        if status.st_size == len(self) and status.st_mtime_ns in self.intact_mtimes_ns:
            return
        # The file is read and not accessed through the mapping, as a writer may still truncate it.
        if status.st_size != len(self) or not all(map(self._is_blob_intact, self.locations)):
            raise ModelError(
                "the file that holds the model's weights was overwritten after it was loaded\n"
                "  help: load the model again; to replace a file in use, rename another over it"
            )
        self.intact_mtimes_ns.add(status.st_mtime_ns)

    def _is_blob_intact(self, location: BlobLocation) -> bool:
        checksum = 0
        end_offset = location.offset + _pad_size(location.size)
        for start in range(location.offset, end_offset, _READ_CHUNK_BYTES):
            length = min(_READ_CHUNK_BYTES, end_offset - start)
            checksum = zlib.crc32(self.file.read_range(start, length), checksum)
        return checksum == location.checksum


def _read_index(content: Array) -> bytes:
    """Validate the header of `content`, and return its index."""
    header = content[: _HEADER.size].tobytes()
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise ModelError(
            "the file is not a compiled model\n  help: only 'ulna compile' writes .ulna files"
        )
    if len(header) < _HEADER.size:
        raise ModelError(f"the file is truncated: it has only {content.size} bytes")
    _, version, checksum, index_offset, file_size, reserved = _HEADER.unpack(header)
    if version != FORMAT_VERSION:
        raise ModelError(
            f"the file has format version {version}; this release reads version {FORMAT_VERSION}\n"
            "  help: upgrade ulna, unless the file is damaged"
        )
    if content.size < file_size:
        raise ModelError(f"the file is truncated: it has {content.size:,} of {file_size:,} bytes")
    index = content[index_offset:].tobytes()
    if content.size > file_size or any(reserved) or zlib.crc32(index) != checksum:
        raise ModelError("the file is damaged: the checksum of its index does not match")
    return index


def _verify_blob(content: Array, location: BlobLocation) -> None:
    padded_blob = content[location.offset :][: _pad_size(location.size)]
    if zlib.crc32(padded_blob.data) != location.checksum:
        raise ModelError(
            f"the file is damaged: the checksum of the {location.size:,} bytes at offset"
            f" {location.offset:,} does not match"
        )


def _pad_size(size: int) -> int:
    return size + -size % _ALIGNMENT_BYTES
