"""Decides whether, and under which key, a specialization is stored in the disk cache."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulna._diagnostics import get_dump_directory, log_debug
from ulna._limits import limits
from ulna.backends.protocol import PortableBackend
from ulna.compiler.specialization import Specialization, can_be_selector
from ulna.errors import UlnaError
from ulna.formats.file import ExternalRange, ModelFile
from ulna.ir.source import Signature
from ulna.platform.cpu_features import find_missing_features
from ulna.runtime import disk_cache
from ulna.runtime.container import FileMapping
from ulna.runtime.origin import FileOrigin, ModelOrigin, OutputNames, SubgraphOrigin
from ulna.runtime.settings import BackendList


class CacheEntry(NamedTuple):
    signature: Signature
    specialization: Specialization
    external_digests: dict[ExternalRange, str]
    """The key covers only the model file, so each load compares its external data to these."""


class DiskCacheClient:
    """Loads and stores the entry for one compilation request. `file` contains `origin`."""

    def __init__(
        self,
        file: ModelFile,
        origin: ModelOrigin,
        backend_list: BackendList,
        values: Sequence[object] | None,
        output_names: OutputNames,
    ) -> None:
        self._file = file
        self.mapping: FileMapping | None = None
        """The mapping that holds the arrays of the loaded entry, if it is large."""
        self._key: str | None = None
        self._thread_count = backend_list.options.threads
        self._pinned_backend = _find_pinned_backend(backend_list)
        if reason := _get_bypass_reason(file, backend_list):
            log_debug("cache bypassed for %r: %s", file.name, reason)
            return
        options = backend_list.options
        self._key = disk_cache.compute_key(
            _describe_origin(origin),
            output_names,
            values and [_describe_value(value) for value in values],
            {backend.name: backend.fingerprint for backend in backend_list.backends},
            dataclasses.replace(options, threads=0) if self._pinned_backend else options,
            backend_list.unavailable_reasons,
            limits,
            os.environ.get("ULNA_DISABLE", ""),
        )

    def load_entry(self) -> CacheEntry | None:
        """Return the entry, if caching is enabled and the entry is intact and current."""
        if self._key is None:
            return None
        try:
            container = disk_cache.open_entry(self._key)
            self._check_portability(container.properties)
            overrides = self._pinned_backend.get_field_overrides() if self._pinned_backend else {}
            entry: CacheEntry = disk_cache.decode_entry(container, overrides)
            self._check_external_data(entry)
        except disk_cache.CacheMissError as error:
            log_debug("cache miss for %r (key %s): %s", self._file.name, self._key, error)
            return None
        log_debug("cache hit for %r (key %s)", self._file.name, self._key)
        self.mapping = container.mapping
        return entry

    def store_entry(self, signature: Signature, specialization: Specialization) -> None:
        if self._key is None:
            return
        digests = {
            external_range: self._file.get_range_digest(external_range)
            for external_range in self._file.external_ranges
        }
        features = self._pinned_backend.list_required_features() if self._pinned_backend else ()
        entry = CacheEntry(signature, specialization, digests)
        disk_cache.store_entry(self._key, entry, features=features, threads=self._thread_count)

    def _check_portability(self, properties: Mapping[str, Any]) -> None:
        """A pinned target's key omits the processor and the thread count, so check them here."""
        if self._pinned_backend is None:
            return
        if missing_features := find_missing_features(properties["features"]):
            raise disk_cache.CacheMissError(f"this CPU lacks {', '.join(missing_features)}")
        if properties["threads"] == 1 and self._thread_count > 1:
            raise disk_cache.CacheMissError("the entry's pipelines are planned for one thread")

    def _check_external_data(self, entry: CacheEntry) -> None:
        for external_range, expected_digest in entry.external_digests.items():
            try:
                digest = self._file.get_range_digest(external_range)
            except UlnaError as error:  # The importer will name the tensor that lacks its data.
                raise disk_cache.CacheMissError(str(error)) from error
            if digest != expected_digest:
                raise disk_cache.CacheMissError(
                    f"the external data in {external_range.location!r} has changed"
                )


def _find_pinned_backend(backend_list: BackendList) -> PortableBackend | None:
    for backend in backend_list.backends:
        if isinstance(backend, PortableBackend) and backend.pinned_target_name is not None:
            return backend
    return None


def _get_bypass_reason(file: ModelFile, backend_list: BackendList) -> str | None:
    if not file.use_cache:
        return "caching is disabled for this model"
    if get_dump_directory() is not None:
        return "ULNA_DUMP is set"
    for backend in backend_list.backends:
        if backend.fingerprint is None:
            return f"the backend {backend.name!r} has no fingerprint"
    return None


def _describe_origin(origin: ModelOrigin) -> tuple[object, ...]:
    """Return the fields of `origin`, with the file replaced by its digest."""
    if isinstance(origin, SubgraphOrigin):
        return _describe_origin(origin.parent), *origin[1:]
    assert isinstance(origin, FileOrigin)
    return origin.file.digest, *origin[1:]


def _describe_value(value: object) -> tuple[object, ...] | None:
    """Return the properties of an input that can select a specialization."""
    if not isinstance(value, np.ndarray):
        return None
    return value.shape, str(value.dtype), value.item() if can_be_selector(value) else None
