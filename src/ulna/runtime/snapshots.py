"""Keeps a large model's source bytes in the cache directory, so only packed weights are resident.

The source is needed again for pickling and for each new specialization. The user's file cannot
be reread, since it may have been overwritten in place by then. A snapshot is never modified, and
all processes that load the model share it. A manifest links the versions of a very large model's
files to their snapshot, so that a warm start neither reads nor hashes them.
"""

import ctypes
import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from ulna._limits import limits
from ulna.formats.extent import Extent, OpenFile
from ulna.formats.file import ExternalRange, ModelFile, ResidentPart
from ulna.formats.file_version import FileVersion, find_version
from ulna.ir.types import UINT8
from ulna.platform.background import BackgroundCall
from ulna.runtime import disk_cache
from ulna.runtime.container import ContainerWriter

MIN_SNAPSHOT_BYTES: Final = 4 << 20
"""A smaller model stays in memory, and takes no file descriptor."""

type _PartDigests = Sequence[tuple[ExternalRange | None, str]]
type _Extents = dict[ExternalRange | None, Extent]


class Manifest(NamedTuple):
    """The content that a model's files have at `versions`, which is keyed by location."""

    versions: dict[str, FileVersion | None]
    part_digests: _PartDigests
    is_tflite: bool


def open_model_file(source: str | os.PathLike[str] | bytes, cache: bool | None) -> ModelFile:
    """Return `ModelFile.open(source, cache)`, without reading the files if they have a manifest."""
    if isinstance(source, str | os.PathLike) and (cache is None or cache is True):
        with suppress(disk_cache.CacheMissError):
            return _open_from_manifest(Path(source).absolute())
    return ModelFile.open(source, cache)


def offload_source(file: ModelFile) -> None:
    """Move `file` out of memory if it is large and may be cached."""
    file.move_parts(_create_snapshot(file))


@contextmanager
def offload_source_afterward(file: ModelFile) -> Iterator[None]:
    """Hash and write the snapshot during the block, and move `file` out of memory after it."""
    if not _needs_snapshot(file):
        yield
        return
    with BackgroundCall(lambda: _create_snapshot(file)) as snapshot_call:
        yield
    file.move_parts(snapshot_call.get_result())


def release_free_memory(file: ModelFile) -> None:
    """Free a compilation's copies of the weights, which reference cycles and glibc's heap keep."""
    if file.get_size() < MIN_SNAPSHOT_BYTES:
        return
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Return the free pages of the C heap to the system."""
    if os.name == "posix":
        with suppress(AttributeError):  # Other C libraries have no `malloc_trim`.
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _needs_snapshot(file: ModelFile) -> bool:
    return file.use_cache and file.get_resident_size() >= max(MIN_SNAPSHOT_BYTES, 1)


def _create_snapshot(file: ModelFile) -> _Extents:
    """Find or write the snapshot of the resident parts of `file`. A failure returns no extents."""
    if not _needs_snapshot(file):
        return {}
    parts = file.get_resident_parts()
    part_digests = [(part.external_range, part.digest) for part in parts]
    try:
        extents = _open_snapshot(part_digests)
    except disk_cache.CacheMissError:
        try:
            extents = _write_snapshot(parts, part_digests)
        except OSError:
            return {}
    is_complete = len(parts) == len(file.external_ranges) + 1
    has_versions = file.name in file.versions and None not in file.versions.values()
    if is_complete and has_versions and file.get_size() >= disk_cache.MIN_MAPPED_BYTES:
        manifest = Manifest(dict(file.versions), part_digests, file.is_tflite)
        with suppress(OSError):  # The cache may be read-only, and still have the compiled model.
            disk_cache.write_value(_get_manifest_key(file.versions[file.name]), manifest)
    return extents


def _open_from_manifest(path: Path) -> ModelFile:
    version = find_version(path)
    if version is None:
        raise disk_cache.CacheMissError("the file has no version")
    manifest: Manifest = disk_cache.load_entry(_get_manifest_key(version))
    for location, expected_version in manifest.versions.items():
        if find_version(path.parent / location) != expected_version:
            raise disk_cache.CacheMissError(f"{location!r} has changed")
    file = ModelFile(path.name, b"", path.parent, use_cache=True)
    file.is_tflite = manifest.is_tflite
    file.move_parts(_open_snapshot(manifest.part_digests))
    return file


def _open_snapshot(part_digests: _PartDigests) -> _Extents:
    snapshot = disk_cache.open_entry(_get_snapshot_key(part_digests), always_map=True)
    assert snapshot.mapping is not None
    ranges = [snapshot.locations[index][:2] for index in snapshot.properties["parts"]]
    return _make_extents(snapshot.mapping.file, ranges, part_digests)


def _write_snapshot(parts: Sequence[ResidentPart], part_digests: _PartDigests) -> _Extents:
    ranges: list[tuple[int, int]] = []

    def write_parts(writer: ContainerWriter) -> dict[str, object]:
        indices = [writer.add_blob(np.frombuffer(part.data, UINT8)) for part in parts]
        ranges.extend(writer.locations[index][:2] for index in indices)
        return {"parts": indices}

    snapshot = disk_cache.write_entry(_get_snapshot_key(part_digests), write_parts)
    return _make_extents(snapshot, ranges, part_digests)


def _make_extents(
    snapshot: OpenFile, ranges: Sequence[tuple[int, int]], part_digests: _PartDigests
) -> _Extents:
    return {
        external_range: Extent(snapshot, offset, size, digest)
        for (offset, size), (external_range, digest) in zip(ranges, part_digests, strict=True)
    }


def _get_snapshot_key(part_digests: _PartDigests) -> str:
    return "source-" + disk_cache.compute_key([digest for _, digest in part_digests])


def _get_manifest_key(version: FileVersion | None) -> str:
    return disk_cache.compute_key("manifest", version, limits)
