"""The bytes of a model file, and of the external data that the file refers to."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from ulna._limits import limits
from ulna.errors import InputError, ModelError
from ulna.formats.extent import Extent, compute_digest
from ulna.formats.file_version import FileVersion, read_version


class ExternalRange(NamedTuple):
    """A byte range of the file at `location`, relative to the model's directory."""

    location: str
    offset: int
    length: int | None


class ResidentPart(NamedTuple):
    """The model file or one external range, while its bytes are in memory."""

    external_range: ExternalRange | None
    """`None` for the model file itself."""
    data: bytes
    digest: str


class ModelFile:
    """A model file that retains all bytes read, so that a model outlives its files on disk.

    `use_cache` is whether derived data may be read from and written to the disk cache.
    """

    def __init__(
        self,
        name: str,
        content: bytes,
        directory: Path | None = None,
        external_ranges: Mapping[ExternalRange, bytes] | None = None,
        *,
        use_cache: bool = False,
    ) -> None:
        self.name = name
        self.directory = directory
        self.use_cache = use_cache
        self.is_tflite = content[4:8] == b"TFL3"
        self.external_ranges: dict[ExternalRange, bytes | Extent] = dict(external_ranges or {})
        self.versions: dict[str, FileVersion | None] = {}
        """The version of each file on disk before it was first read, by location."""
        self._content: bytes | Extent = content
        self._range_digests: dict[ExternalRange, str] = {}
        # A Hugging Face cache links both the model and its data into another directory.
        self._data_directories = (
            [Path(os.path.realpath(directory)), Path(os.path.realpath(directory / name)).parent]
            if directory
            else []
        )

    @staticmethod
    def open(
        source: str | os.PathLike[str] | bytes | bytearray | memoryview, cache: bool | None = None
    ) -> ModelFile:
        """Read `source`. By default only a path is cached, since bytes may have been decrypted."""
        if cache is not None and not isinstance(cache, bool):
            raise InputError(f"cache must be None, True or False, not {cache!r}")
        if isinstance(source, bytes | bytearray | memoryview):
            return ModelFile("the model", bytes(source), use_cache=cache is True)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a model is a path or bytes, not {type(source).__name__}")
        path = Path(source)
        try:
            limits.enforce("memory", path.stat().st_size, f"the size of {path} in bytes")
            # Not resolved: in a Hugging Face cache a link and its target have different siblings.
            directory = path.absolute().parent
            with path.open("rb") as stream:
                version = read_version(stream)
                file = ModelFile(path.name, stream.read(), directory, use_cache=cache is not False)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load {path}: {_get_reason(error)}") from error
        file.versions[path.name] = version
        return file

    @property
    def content(self) -> bytes:
        """The bytes of the model file. After `move_parts`, each access reads them from disk."""
        return bytes(self._content)

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.content)

    def read_external(self, external_range: ExternalRange) -> bytes:
        """Return the bytes of `external_range`, which must be inside the model's directory."""
        self.load_external_range(external_range)
        return bytes(self.external_ranges[external_range])

    def load_external_range(self, external_range: ExternalRange) -> None:
        """Read `external_range` once, so that later changes to its file have no effect."""
        if external_range not in self.external_ranges:
            self.external_ranges[external_range] = self._read_range(*external_range)

    def get_range_digest(self, external_range: ExternalRange) -> str:
        if external_range not in self._range_digests:
            self._range_digests[external_range] = compute_digest(self.read_external(external_range))
        return self._range_digests[external_range]

    def compute_external_digest(self, external_ranges: Iterable[ExternalRange]) -> str:
        digest = hashlib.sha256()
        for external_range in external_ranges:
            digest.update(self.read_external(external_range))
        return digest.hexdigest()

    def get_size(self) -> int:
        """Return the number of bytes in the model file and in its external data."""
        return len(self._content) + sum(map(len, self.external_ranges.values()))

    def get_resident_size(self) -> int:
        """Return the part of `get_size` that is in memory."""
        parts = self._content, *self.external_ranges.values()
        return sum(len(part) for part in parts if isinstance(part, bytes))

    def get_resident_parts(self) -> list[ResidentPart]:
        parts = [
            ResidentPart(external_range, data, self.get_range_digest(external_range))
            for external_range, data in list(self.external_ranges.items())
            if isinstance(data, bytes)
        ]
        if isinstance(self._content, bytes):
            parts.append(ResidentPart(None, self._content, self.digest))
        return parts

    def move_parts(self, extents: Mapping[ExternalRange | None, Extent]) -> None:
        """Replace parts by `extents` of a snapshot. The key `None` is the model file itself."""
        for external_range, extent in extents.items():
            if external_range is None:
                self._content = extent
                self.digest = extent.digest
            else:
                self.external_ranges[external_range] = extent
                self._range_digests[external_range] = extent.digest

    def _read_range(self, location: str, offset: int, length: int | None) -> bytes:
        """Read external data from disk. A `length` of `None` extends to the end of the file."""
        try:
            path = self._resolve_location(location)
            file_bytes = path.stat().st_size
            if length is None:
                length = file_bytes - offset
            if not path.is_file() or not 0 <= offset <= offset + length <= file_bytes:
                raise ModelError(
                    f"the external data is bytes {offset} to {offset + length} of {location!r},"
                    f" which has {file_bytes} bytes"
                )
            limits.enforce("memory", length, "a tensor's size in bytes")
            with path.open("rb") as stream:
                if location not in self.versions:
                    self.versions[location] = read_version(stream)
                stream.seek(offset)
                return stream.read(length)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"the external data is in {location!r}, which cannot be read: {_get_reason(error)}"
            ) from error

    def _resolve_location(self, location: str) -> Path:
        """Return the real path of `location`, which must be inside the model's directory."""
        paths = PurePosixPath(location), PureWindowsPath(location)
        if not location or any(path.anchor or ".." in path.parts for path in paths):
            raise ModelError(
                f"the external data is at {location!r}, which is not inside the model's directory"
            )
        if self.directory is None:
            raise ModelError(
                f"the external data is in the file {location!r}\n"
                "  help: load the model by path, not as bytes"
            )
        real_path = Path(os.path.realpath(self.directory / location))
        if not any(map(real_path.is_relative_to, self._data_directories)):
            raise ModelError(
                f"the external data is at {location!r}, which resolves to a file outside the"
                " model's directory\n"
                "  help: replace the symbolic link with a copy of the file"
            )
        return real_path


def _get_reason(error: OSError | ValueError) -> str:
    """Return the cause of `error` without the path, which the caller's message already names."""
    return str(error.strerror if isinstance(error, OSError) else error)
