"""ONNX Runtime's `InferenceSession`."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ulna.compat.errors import CompatTypeError, CompatValueError, translate_errors
from ulna.compat.info_cache import load_model_info
from ulna.compat.onnxruntime import errors
from ulna.compat.onnxruntime.binding import BaseBinding, IOBinding
from ulna.compat.onnxruntime.environment import (
    CPU_PROVIDER,
    ProviderOptions,
    Providers,
    validate_providers,
)
from ulna.compat.onnxruntime.initializers import replace_initializers
from ulna.compat.onnxruntime.model_info import ModelMetadata, NodeArg, read_model_info
from ulna.compat.onnxruntime.options import RunOptions, SessionOptions
from ulna.compat.onnxruntime.runner import Feed, FeedRunner
from ulna.compat.onnxruntime.values import OrtValue
from ulna.errors import BackendError, InputError, UlnaError
from ulna.formats.file import ModelFile
from ulna.runtime.snapshots import open_model_file

if TYPE_CHECKING:
    from ulna.compat.onnxruntime.profiler import SessionProfiler

type _ModelSource = str | os.PathLike[str] | bytes
type _OutputNames = Sequence[str] | None


class InferenceSession:
    """A compiled ONNX model.

    Programs subclass it and read the original's private attributes, which therefore keep their
    names. All other attributes are name-mangled, so that they cannot collide with a subclass's.
    """

    def __init__(
        self,
        path_or_bytes: _ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **kwargs: Any,
    ) -> None:
        validate_providers(providers, provider_options)
        options = sess_options or SessionOptions()
        file = _open_model_file(path_or_bytes, options)
        with translate_errors(errors.InvalidProtobuf, f"cannot load {file.name}"):
            info = load_model_info(read_model_info, file)
        self.__profiler = _start_profiler(options)
        self.__profiling_start_ns = self.__profiler.start_time_ns if self.__profiler else 0
        self.__runner = FeedRunner(file, info, options)
        model = self.__runner.model
        self.__output_names = [spec.name for spec in model.outputs]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = options
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._model_meta = info.metadata
        self._overridable_initializers = list(info.overridable_initializers)
        merge = NodeArg.merge_inferred
        self._inputs_meta = list(map(merge, info.inputs, model.inputs, strict=True))
        self._outputs_meta = list(map(merge, info.outputs, model.outputs, strict=False))
        if options.optimized_model_filepath:
            _save_model(file, Path(options.optimized_model_filepath))
        if self.__profiler:
            self.__profiler.record_initialization()

    @cached_property
    def _sess(self) -> Self:
        """The session of `capi`, which programs pass to `SessionIOBinding`."""
        return self

    def run(
        self, output_names: _OutputNames, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """Return the outputs `output_names`, or all outputs if that is `None` or empty."""
        if run_options and run_options.terminate:
            raise errors.Fail("the call is rejected, because run_options.terminate is set")
        try:
            if (profiler := self.__profiler) is None:
                results = self.__runner.run_feed(input_feed)
            else:
                results = profiler.run_feed(self.__runner, input_feed)
        except CompatValueError:
            raise
        except InputError as error:
            raise errors.InvalidArgument(str(error)) from error
        except BackendError as error:
            raise errors.RuntimeException(str(error)) from error
        except UlnaError as error:
            raise errors.Fail(str(error)) from error
        try:
            return [results[name] for name in output_names or self.__output_names]
        except KeyError as error:
            raise errors.InvalidArgument(
                f"the model has no output {error}; its outputs are {self.__output_names}"
            ) from None

    def run_async(
        self,
        output_names: _OutputNames,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error_message)`."""
        from ulna.runtime import futures

        _, feed = self.__runner.prepare_call(input_feed)

        def run_and_notify() -> futures.Outputs:
            try:
                outputs = self.run(output_names, feed, run_options)
            except UlnaError as error:
                callback([], user_data, str(error))
            else:
                callback(outputs, user_data, "")
            return {}

        future = futures.submit(lambda: run_and_notify, in_order=False)
        future.add_done_callback(lambda done: done.result())  # Logs an exception of `callback`.

    def run_with_ort_values(
        self,
        output_names: _OutputNames,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: BaseBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding.compute_outputs(partial(self.run, run_options=run_options))

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the initializers that a feed may contain. Each set of them is compiled once."""
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        validate_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Do nothing: there is only one execution provider."""

    enable_fallback = disable_fallback

    def get_profiling_start_time_ns(self) -> int:
        return self.__profiling_start_ns

    def end_profiling(self) -> str:
        """Write the trace and return its file name, or return "" if profiling is not active."""
        profiler = self.__profiler
        self.__profiler = None
        return profiler.finish() if profiler else ""


def _open_model_file(source: _ModelSource, options: SessionOptions) -> ModelFile:
    """Open `source` as ONNX, whatever its suffix, and apply the initializers of `options`."""
    if not isinstance(source, str | os.PathLike | bytes):
        raise CompatTypeError(f"path_or_bytes must be a path or bytes, not {type(source).__name__}")
    with translate_errors(errors.NoSuchFile):
        file = open_model_file(source, cache=None)
    if not options.initializers and not options.external_initializers:
        return file
    directory = None if isinstance(source, bytes) else Path(source).absolute().parent
    return replace_initializers(file, directory, options)


def _start_profiler(options: SessionOptions) -> SessionProfiler | None:
    if not options.enable_profiling:
        return None
    from ulna.compat.onnxruntime.profiler import SessionProfiler  # Most sessions do not need it.

    return SessionProfiler(options.profile_file_prefix)


def _save_model(file: ModelFile, path: Path) -> None:
    """Copy `file`, which programs load from `path` later. The optimized form is in the cache."""
    if file.external_ranges or path.suffix == ".ort":
        raise errors.NotImplemented(
            f"Ulna cannot save the model as {path}\n  help: leave optimized_model_filepath empty"
        )
    path.write_bytes(file.content)
