"""The public `Model` class, and the functions that create one."""

import copy
import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Self

import numpy as np

from ulna.backends.protocol import RunFunction, Value
from ulna.compiler.specialization import Step
from ulna.errors import InputError, UlnaError
from ulna.ir.dims import Dim
from ulna.ir.types import Array, OpaqueType, TensorSpec, TensorType
from ulna.runtime import pickling, snapshots
from ulna.runtime.compile_lock import hold_compile_lock
from ulna.runtime.engine import Engine
from ulna.runtime.input_validation import order_inputs, validate_inputs
from ulna.runtime.origin import CompiledOrigin, FileOrigin, ModelOrigin, OutputNames, Shapes
from ulna.runtime.settings import BackendList, Settings
from ulna.runtime.state import ModelState

if TYPE_CHECKING:
    from ulna.nn import Input
    from ulna.nn.network import Outputs
    from ulna.runtime.futures import Inference
    from ulna.runtime.profiling import Profile

COMPILED_SUFFIX: Final = ".ulna"
_get_layout: Final = operator.attrgetter("__class__", "shape", "strides", "dtype")
_EMPTY_INLINE_CACHE: Final = (None, None)


class Model:
    """A compiled network. It is thread-safe, can be pickled, and remains usable after `fork`."""

    def __init__(self, origin: ModelOrigin, settings: Settings) -> None:
        if pickling.is_version_1(origin):
            payload = pickling.upgrade_version_1(origin, settings)
            origin, settings = pickling.decode_model(pickling.VERSION, payload)
        engine = Engine(origin, BackendList.from_settings(settings))
        specialization = engine.get_generic_specialization()
        signature = engine.signature
        is_static = not engine.has_selectors and all(
            isinstance(dim, int) for spec in signature.inputs for dim in spec.shape
        )
        self.inputs: list[TensorSpec] = list(signature.inputs)
        self.outputs: list[TensorSpec] = [
            _refine_output_spec(spec, inferred, is_static=is_static)
            for spec, inferred in zip(signature.outputs, specialization.output_types, strict=False)
        ]
        self.metadata: dict[str, str] = dict(signature.metadata)
        self.steps: list[Step] = list(specialization.steps)
        self._settings = settings
        self._engine: Engine | None = engine
        self._input_specs = signature.inputs
        self._output_names = [spec.name for spec in self.outputs]
        self._state = ModelState(signature.state)
        self._inline_cache: tuple[object, RunFunction | None] = _EMPTY_INLINE_CACHE
        """The input layouts of the last call that needed no conversion, and its run function."""

    @property
    def engine(self) -> Engine:
        """The engine that runs the model. It serves Ulna's tools, and is not a stable interface."""
        if self._engine is None:
            raise UlnaError("the model is closed")
        return self._engine

    def __call__(self, *arrays: Any) -> Any:
        """Run on positional inputs. Return the output, or a tuple if there are several."""
        results = self._compute_outputs(arrays, None)
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Run on named inputs. `outputs` may name any tensors of the file."""
        values = order_inputs(self._input_specs, feed)
        if outputs is None:
            return self._name_outputs(self._compute_outputs(values, None))
        if isinstance(outputs, str) or not all(isinstance(name, str) for name in outputs):
            raise InputError(f"outputs must be a list of names, not {outputs!r}")
        if set(outputs) <= set(self._output_names):
            all_outputs = self.run(feed)
            return {name: all_outputs[name] for name in outputs}
        output_names = tuple(dict.fromkeys(outputs))
        return dict(zip(output_names, self._compute_outputs(values, output_names), strict=True))

    def submit(self, feed: Mapping[str, Any]) -> Inference:
        """Start `run` on another thread. The awaitable future receives the outputs or the error.

        The inputs are copied first. A model with variables runs its submissions in order.
        """
        submit = _import_submit()

        def prepare() -> Callable[[], dict[str, Array]]:
            copies = [
                value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)
                for value in self._validate_feed(feed)
            ]
            engine = self.engine  # This reference lets the inference finish after `close`.
            return lambda: self._name_outputs(self._compute_outputs(copies, None, engine))

        return submit(prepare, in_order=bool(self._state.variables))

    def profile(self, feed: Mapping[str, Any], runs: int | None = None) -> Profile:
        """Time each step over `runs` inferences, or for about a second. Variables do not change."""
        with hold_compile_lock():  # A fork must not interrupt the import.
            from ulna.runtime import profiling

        if runs is not None and (not isinstance(runs, int) or runs < 1):
            raise InputError(f"runs must be None or a positive integer, not {runs!r}")
        values = [*self._validate_feed(feed), *self._state.variables]
        return profiling.profile_engine(self.engine, values, runs)

    def reset(self) -> None:
        """Restore the initial values of the model's variables, if it has any."""
        self._state.assign_variables(self.engine.signature.state)

    def close(self) -> None:
        """Release the model's memory as soon as the calls in progress have finished."""
        self._engine = None
        self._inline_cache = _EMPTY_INLINE_CACHE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model's source and options. Unpickling loads it on the receiving machine."""
        payload = pickling.encode_model(self.engine.origin, self._settings)
        return restore_model, (pickling.VERSION, payload | {"state": self._state.variables})

    def __setstate__(self, attributes: Mapping[str, Any]) -> None:
        """Restore the variables of a version 1 pickle."""
        self._state.assign_variables(attributes["_state"])

    def _validate_feed(self, feed: Mapping[str, Value]) -> list[Value]:
        return validate_inputs(self._input_specs, order_inputs(self._input_specs, feed))

    def _name_outputs(self, results: Sequence[Value]) -> dict[str, Array]:
        names = self._output_names
        return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results, strict=True))

    def _compute_outputs(
        self, values: Sequence[Value], output_names: OutputNames, engine: Engine | None = None
    ) -> Sequence[Value]:
        # Small models run in microseconds, so inputs with the previous layouts skip validation.
        try:
            layouts = _get_layout(values[0]) if len(values) == 1 else [*map(_get_layout, values)]
        except AttributeError:
            layouts = None
        cached_layouts, run = self._inline_cache
        if run and layouts == cached_layouts and output_names is None:
            return run(*values)

        engine = engine or self.engine
        inputs = validate_inputs(self._input_specs, values)
        if self._state.variables:
            return self._state.run_and_update(engine, inputs, output_names)
        run = engine.get_run_function(inputs, output_names)
        is_cacheable = (
            layouts
            and output_names is None
            and not engine.has_selectors
            and all(map(operator.is_, inputs, values, strict=True))
        )
        if is_cacheable:  # After `close`, the cache must not keep the model's memory alive.
            self._inline_cache = (layouts, run) if self._engine else _EMPTY_INLINE_CACHE
        return run(*inputs)


def load(
    source: str | os.PathLike[str] | bytes,
    *,
    backend: str | Sequence[str] = "cpu",
    threads: int | None = None,
    precision: str = "float32",
    shapes: Shapes | None = None,
    signature: str | None = None,
    cache: bool | None = None,
) -> Model:
    """Compile an ONNX or TFLite model, given as a path or as bytes, or load a `.ulna` file.

    `backend` is a name, or a list in order of preference. `threads` follows the affinity mask and
    the container's quota by default. `precision="float16"` allows half-precision storage, and
    `"mixed16"` 16-bit products. `shapes` replaces the declared shapes of inputs by name, with
    `None` for a dynamic dimension. `signature` selects one of a TFLite file's entry points. `cache`
    enables or disables the disk cache; by default it is enabled for a path and disabled for bytes.
    """
    settings = Settings.from_options(backend, threads, precision)
    shape_overrides = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    # A compiled model holds native code, so only the suffix selects it, and never the content.
    if isinstance(source, str | os.PathLike) and is_compiled_path(source):
        return _load_compiled(Path(source), settings, shape_overrides, signature)
    file = snapshots.open_model_file(source, cache)
    try:
        return Model(FileOrigin(file, signature, shape_overrides), settings)
    except UlnaError as error:
        raise type(error)(f"cannot load {file.name}: {error}") from error.__cause__


def is_compiled_path(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == COMPILED_SUFFIX


def _load_compiled(path: Path, settings: Settings, shapes: Shapes, signature: str | None) -> Model:
    with hold_compile_lock():  # A fork must not interrupt the import.
        from ulna.runtime.compiled_file import CompiledFile

    try:
        file = CompiledFile.open(path, shapes)
        file.validate_options(settings.precision, signature)
        return Model(CompiledOrigin(file), dataclasses.replace(settings, precision=file.precision))
    except UlnaError as error:
        raise type(error)(f"cannot load {path}: {error}") from error.__cause__


def compile(
    outputs: Outputs,
    *,
    inputs: Sequence[Input] | None = None,
    backend: str | Sequence[str] = "cpu",
    threads: int | None = None,
    precision: str = "float32",
) -> Model:
    """Compile a network defined with `ulna.nn`. The options are those of `load`.

    The model takes its inputs in the order of `inputs`, or by default in creation order.
    """
    from ulna.nn.network import Network

    network = Network.from_outputs(outputs, inputs)
    return Model(network, Settings.from_options(backend, threads, precision))


def restore_model(version: int, payload: dict[str, Any]) -> Model:
    """Compile a pickled model. `pickle` calls this; `version` identifies the payload's format."""
    model = Model(*pickling.decode_model(version, payload))
    model._state.assign_variables(payload["state"])
    return model


@functools.cache
def _import_submit() -> Callable[..., Inference]:
    with hold_compile_lock():  # A fork during the import would leave the module's lock held.
        from ulna.runtime.futures import submit
    return submit


def _refine_output_spec(
    declared: TensorSpec, inferred: TensorType, *, is_static: bool
) -> TensorSpec:
    """Combine the declared and inferred types. Files often omit output shapes, or have stale ones.

    `is_static` is whether every call has the same input shapes and specialization.
    """
    if isinstance(inferred, OpaqueType):
        return declared

    def refine_dim(declared_dim: int | str | None, inferred_dim: Dim) -> int | str | None:
        name = declared_dim if isinstance(declared_dim, str) else None
        if isinstance(inferred_dim, int) and (is_static or name is None):
            return inferred_dim
        return name

    has_same_rank = len(declared.shape) == inferred.rank
    declared_shape = declared.shape if has_same_rank else (None,) * inferred.rank
    shape = tuple(map(refine_dim, declared_shape, inferred.shape, strict=True))
    return dataclasses.replace(declared, shape=shape, dtype=inferred.dtype, opaque=False)
