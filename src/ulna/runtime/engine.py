"""Dispatches each call to a binding of a specialization, creating either on a cache miss."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ulna._diagnostics import log_debug
from ulna.backends.protocol import Options, RunFunction, TraceEvent, Value
from ulna.compiler.specialization import Specialization
from ulna.errors import InputError, ModelError, ShapeError
from ulna.formats.file import ModelFile
from ulna.ir.dims import DimBindings
from ulna.ir.sequence import SharedSequence, copy_value
from ulna.ir.source import Signature, Source
from ulna.ir.types import OpaqueType
from ulna.runtime.compile_lock import hold_compile_lock
from ulna.runtime.executor import bind_specialization, resolve_all_dims
from ulna.runtime.fallback_monitor import FallbackMonitor
from ulna.runtime.input_validation import to_contiguous_array
from ulna.runtime.memory_caches import BindingCache, SpecializationCache
from ulna.runtime.origin import (
    FileOrigin,
    ModelOrigin,
    OutputNames,
    SubgraphOrigin,
    find_compiled_file,
    find_model_file,
)
from ulna.runtime.settings import BackendList
from ulna.runtime.specializer import Specializer

if TYPE_CHECKING:
    from ulna.runtime.compiled_file import CompiledFile
    from ulna.runtime.container import FileMapping
    from ulna.runtime.description import StepDescription
    from ulna.runtime.precompiled import PrecompiledSpecializer


class Engine:
    """Runs one graph as a pure function from inputs and state to outputs and state.

    Its public members are the runtime's whole interface to `tools`, `cli` and `compat`. Each
    subgraph has its own engine, whose `depth` is one greater than its parent's.
    """

    def __init__(self, origin: ModelOrigin, backend_list: BackendList, depth: int = 0) -> None:
        self.origin = origin
        self.backend_list = backend_list
        self._depth = depth
        self._specializations = SpecializationCache()
        self._bindings = BindingCache()
        self._fallback_monitor = FallbackMonitor()
        self._specializer: Specializer | PrecompiledSpecializer
        if (compiled_file := find_compiled_file(origin)) is None:
            self._specializer = Specializer(origin, backend_list, depth)
            return
        with hold_compile_lock():  # A fork must not interrupt the import.
            from ulna.runtime import precompiled

        self._specializer = precompiled.PrecompiledSpecializer(compiled_file, backend_list, depth)
        for specialization in self._specializer.specializations:
            self.add_specialization(specialization)

    @property
    def signature(self) -> Signature:
        return self._specializer.signature

    @property
    def source(self) -> Source:
        """The model's source. Each access parses the file again."""
        return self._specializer.open_source()

    @property
    def file(self) -> ModelFile | None:
        """The ONNX or TFLite file, or `None` for a compiled model or a Python network."""
        return find_model_file(self.origin)

    @property
    def compiled_file(self) -> CompiledFile | None:
        return find_compiled_file(self.origin)

    @property
    def file_origin(self) -> FileOrigin | None:
        """`file` with its load options."""
        return self.origin if isinstance(self.origin, FileOrigin) else None

    @property
    def options(self) -> Options:
        return self.backend_list.options

    @property
    def load_seconds(self) -> dict[str, float]:
        """The duration of each phase of the first specialization."""
        return self._specializer.load_seconds

    @property
    def has_selectors(self) -> bool:
        """Whether the value of an input, and not only its type, may select the specialization."""
        return bool(self._specializations.selectors)

    def with_backends(self, backend_list: BackendList) -> Engine:
        """Return a new engine for the same model on other backends."""
        return Engine(self.origin, backend_list, self._depth)

    def run(self, *values: Value) -> Sequence[Value]:
        """Compute the outputs from validated, C-ordered inputs."""
        return self.get_run_function(values)(*values)

    def get_run_function(
        self, values: Sequence[Value], output_names: OutputNames = None
    ) -> RunFunction:
        """Return the function that computes `output_names` from inputs like `values`."""
        selectors = self._specializations.selectors
        slot = self._bindings.get_slot(values, output_names, selectors)
        if slot.run is not None:
            return slot.run
        run = self.bind_specialization(*self.get_specialization(values, output_names))
        if selectors == self._specializations.selectors:  # Otherwise the slot's key lacks one.
            slot.run = run
        return run

    def bind_specialization(
        self,
        specialization: Specialization,
        dim_bindings: DimBindings,
        trace_events: list[TraceEvent] | None = None,
    ) -> RunFunction:
        """Return a new, uncached run function. It appends to `trace_events`, if provided."""
        mappings = list(self._specializer.mappings)
        _check_mappings(mappings)
        if trace_events is None and self._depth == 0:
            run = self._fallback_monitor.bind_specialization(specialization, dim_bindings)
        else:
            run = bind_specialization(specialization, dim_bindings, trace_events)
        if mappings:
            run = partial(_run_and_check_mappings, run, mappings)
        output_types = specialization.output_types
        if self._depth == 0 and any(isinstance(output, OpaqueType) for output in output_types):
            run = partial(_run_and_export_sequences, run)
        return run

    def get_generic_specialization(self) -> Specialization:
        """Load or compile the specialization for the shapes that the model declares."""
        with hold_compile_lock():
            return self._specialize(None, None)

    def get_specialization(
        self, values: Sequence[Value], output_names: OutputNames = None
    ) -> tuple[Specialization, dict[str, int]]:
        """Find or compile a specialization for `values`. Also return its dimension bindings."""
        if match := self._specializations.find_match(values, output_names):
            return match
        with hold_compile_lock():
            if match := self._specializations.find_match(values, output_names):
                return match  # Another thread compiled it while this one waited for the lock.
            try:
                self._specialize(values, output_names)
            except ShapeError as error:
                raise InputError(
                    f"the model cannot take inputs of shape {_format_shapes(values)}: {error}"
                ) from error
            if match := self._specializations.find_match(values, output_names):
                return match
        raise ModelError(
            f"the model has contradictory requirements for inputs of shape {_format_shapes(values)}"
        )

    def describe_steps(self, values: Sequence[Value]) -> list[StepDescription]:
        """Describe the steps for `values`. This runs the model if any shape depends on data."""
        from ulna.runtime.description import describe_steps  # A warm start does not import it.

        specialization, dim_bindings = self.get_specialization(values)
        all_bindings = resolve_all_dims(specialization, dim_bindings, values)
        return describe_steps(specialization.steps, all_bindings)

    def add_specialization(
        self, specialization: Specialization, output_names: OutputNames = None
    ) -> None:
        """Serve matching calls with the already compiled `specialization`."""
        self._link_subgraphs(specialization, output_names)
        self._specializations.add(specialization, output_names)

    def _specialize(
        self, values: Sequence[Value] | None, output_names: OutputNames
    ) -> Specialization:
        specialization = self._specializer.specialize(values, output_names)
        self.add_specialization(specialization, output_names)
        log_debug(
            "new specialization at subgraph depth %d for inputs [%s]: %d guards, %d steps",
            self._depth,
            ", ".join(map(str, specialization.inputs)),
            len(specialization.guards),
            len(specialization.steps),
        )
        return specialization

    def _link_subgraphs(self, specialization: Specialization, output_names: OutputNames) -> None:
        """Connect each control-flow op of `specialization` to a new engine for its subgraph."""
        for compiled in specialization.subgraphs:
            origin = SubgraphOrigin(
                parent=self.origin,
                input_types=specialization.inputs,
                example_sizes=specialization.example_sizes,
                output_names=output_names,
                source_index=compiled.source_index,
            )
            engine = Engine(origin, self.backend_list, self._depth + 1)
            if compiled.specialization is not None:
                engine.add_specialization(compiled.specialization)
            compiled.subgraph.link(engine._run_subgraph)

    def _run_subgraph(self, *values: Value) -> Sequence[Value]:
        return self.run(*map(to_contiguous_array, values))


def _format_shapes(values: Sequence[Value]) -> str:
    return ", ".join(str(value.shape) for value in values if isinstance(value, np.ndarray))


def _check_mappings(mappings: Sequence[FileMapping]) -> None:
    for mapping in mappings:
        mapping.check_unmodified()


def _run_and_check_mappings(
    run: RunFunction, mappings: Sequence[FileMapping], *values: Value
) -> Sequence[Value]:
    """Raise instead of reading truncated weights, or of returning a result of overwritten ones."""
    _check_mappings(mappings)
    results = run(*values)
    _check_mappings(mappings)
    return results


def _run_and_export_sequences(run: RunFunction, *values: Value) -> list[Value]:
    """Convert each sequence result to a list of arrays that the caller owns."""
    return [
        copy_value(list(result)) if isinstance(result, SharedSequence) else result
        for result in run(*values)
    ]
