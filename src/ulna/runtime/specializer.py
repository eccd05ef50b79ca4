"""Produces an origin's specializations, from the disk cache or by invoking the compiler."""

import time
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Final

from ulna._diagnostics import log_debug
from ulna._limits import limits
from ulna._progress import report_phase, show_compilation
from ulna.compiler.specialization import Specialization
from ulna.errors import UlnaError
from ulna.ir.source import Signature, Source
from ulna.runtime import snapshots
from ulna.runtime.cache_client import DiskCacheClient
from ulna.runtime.container import FileMapping
from ulna.runtime.origin import (
    ModelOrigin,
    OutputNames,
    find_model_file,
    get_signature,
    open_origin,
    start_compilation,
)
from ulna.runtime.settings import BackendList

_MAX_PARSES_PER_SUBGRAPH: Final = 3
"""A loop body may need a specialization per iteration. After this many, its source is retained."""


class Specializer:
    """The runtime's only caller of the compiler. `depth` is the subgraph nesting depth."""

    def __init__(self, origin: ModelOrigin, backend_list: BackendList, depth: int) -> None:
        limits.enforce("nesting", depth, "the depth of subgraphs")
        self.load_seconds: dict[str, float] = {}
        """The duration of each phase of the first specialization."""
        self.mappings: weakref.WeakSet[FileMapping] = weakref.WeakSet()
        """The cache entries that hold the weights of live specializations."""
        self._origin = origin
        self._backend_list = backend_list
        self._depth = depth
        self._compilation_count = 0
        self._parse_seconds = 0.0
        self._retained_source: Source | None = None

    @cached_property
    def signature(self) -> Signature:
        return get_signature(self._origin, self.open_source())

    def open_source(self) -> Source:
        """Parse the file again. A parsed file is a copy of the weights, so it is not kept."""
        return self._retained_source or open_origin(self._origin)

    def specialize(
        self, values: Sequence[object] | None, output_names: OutputNames
    ) -> Specialization:
        """Return a specialization for `values`, or for the declared shapes if they are `None`."""
        file = find_model_file(self._origin)
        if file is None:
            return self._compile(self._parse_source(), values, output_names)
        start = time.perf_counter()
        client = DiskCacheClient(file, self._origin, self._backend_list, values, output_names)
        if entry := client.load_entry():
            self.signature = entry.signature
            if client.mapping is not None:
                self.mappings.add(client.mapping)
            snapshots.offload_source(file)
            self.load_seconds = self.load_seconds or {"cache": time.perf_counter() - start}
            return entry.specialization
        with show_compilation(file.name):
            source = self._parse_source()
            with snapshots.offload_source_afterward(file):
                specialization = self._compile(source, values, output_names)
                del source
                report_phase("writing the cache")
                client.store_entry(self.signature, specialization)
            snapshots.release_free_memory(file)
        return specialization

    def compile_generic(self, selector_values: Mapping[int, int]) -> Specialization:
        """Compile for the declared shapes, where the inputs at some indices have these values."""
        return self._compile(self._parse_source(), None, None, selector_values)

    def _parse_source(self) -> Source:
        start = time.perf_counter()
        source = self.open_source()
        self._compilation_count += 1
        if self._depth > 0 and self._compilation_count >= _MAX_PARSES_PER_SUBGRAPH:
            self._retained_source = source
        self.signature = get_signature(self._origin, source)
        self._parse_seconds = time.perf_counter() - start
        log_debug("phase parse took %.1f ms", self._parse_seconds * 1e3)
        return source

    def _compile(
        self,
        source: Source,
        values: Sequence[object] | None,
        output_names: OutputNames,
        selector_values: Mapping[int, int] | None = None,
    ) -> Specialization:
        compilation = start_compilation(source, self.signature, output_names)
        backends = self._backend_list.backends
        reasons = self._backend_list.unavailable_reasons
        if values is None:
            graph, guards = compilation.import_generic(selector_values)
        else:
            graph, guards = compilation.import_for_inputs(values)
        result = compilation.finish(graph, guards, backends, reasons, self._compile_subgraph)
        if values is not None and result.match_inputs(values) is None:
            log_debug("the inputs fail a rewrite's guard; recompiling for static shapes")
            graph, guards = compilation.import_static(values)
            result = compilation.finish(graph, guards, backends, reasons, self._compile_subgraph)
        if not self.load_seconds:
            self.load_seconds = {"parse": self._parse_seconds, **compilation.phase_seconds}
        return result

    def _compile_subgraph(self, source: Source) -> Specialization | None:
        try:
            return Specializer(source, self._backend_list, self._depth + 1).compile_generic({})
        except UlnaError as error:
            # The subgraph may never run. If it does, it is compiled for the actual operands.
            log_debug("a subgraph's compilation is deferred to its first call: %s", error)
            return None
