"""Runs a model on every feed that ONNX Runtime accepts, including those that `Model` rejects."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulna.compat.errors import CompatValueError
from ulna.compat.onnxruntime import errors
from ulna.compat.onnxruntime.initializers import InitializerPromotion
from ulna.compat.onnxruntime.model_info import ModelInfo, NodeArg
from ulna.compat.onnxruntime.options import SessionOptions
from ulna.compat.settings import resolve_load_options
from ulna.errors import InputError, ModelError, UlnaError
from ulna.formats.file import ModelFile
from ulna.ir.types import TensorSpec
from ulna.runtime.model import Model
from ulna.runtime.origin import FileOrigin, Shapes

type Feed = Mapping[str, Any]


class _ModelKey(NamedTuple):
    """The differences between a feed and the file's declarations. Each needs its own `Model`."""

    scalar_shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()
    """The name and the shape of each input that is declared as a scalar, but has a higher rank."""
    initializer_names: tuple[str, ...] = ()
    """The overridable initializers that the feed contains."""


class FeedRunner:
    """Owns the `Model` for the declared inputs, and compiles others when a feed requires them."""

    def __init__(self, file: ModelFile, info: ModelInfo, options: SessionOptions) -> None:
        self._file = file
        self._info = info
        self._settings = resolve_load_options(threads=max(options.intra_op_num_threads, 0) or None)
        self._shapes = _override_dims(info.inputs, options.dim_overrides)
        self.model = self._load_model(_ModelKey())
        self._models = {_ModelKey(): self.model}
        # `Model` would interpret a nested list for an input of unknown rank as a sequence.
        self._always_converts = any(spec.opaque for spec in self.model.inputs)

    def run_feed(self, feed: Feed) -> dict[str, Any]:
        """Return all outputs by name. A feed that needs no conversion goes directly to `model`."""
        if not self._always_converts:
            try:
                return self.model.run(feed)
            except InputError:
                pass
        model, converted_feed = self.prepare_call(feed)
        return model.run(converted_feed)

    def prepare_call(self, feed: Feed) -> tuple[Model, Feed]:
        """Return the model that accepts `feed`, and `feed` converted to its input types."""
        missing_names = [
            arg.name
            for arg in self._info.inputs
            if arg.name not in feed and not arg.type.startswith("optional")
        ]
        if missing_names:
            raise CompatValueError(
                f"the required inputs {missing_names} are missing from the feed {list(feed)}"
            )
        inputs = zip(self._info.inputs, self.model.inputs, strict=True)
        converted_feed = dict(feed)
        for arg, spec in inputs:
            is_sequence = "seq(" in arg.type
            value = feed.get(arg.name)
            converted_feed[arg.name] = value if is_sequence else _convert_list(value, spec)
        key = self._compute_model_key(converted_feed)
        if key not in self._models:
            self._models[key] = self._load_model(key)
        return self._models[key], converted_feed

    def _compute_model_key(self, feed: Feed) -> _ModelKey:
        # ONNX Runtime does not check the shape of a scalar input, and programs rely on that.
        scalar_shapes = []
        for spec in self.model.inputs:
            value = feed[spec.name]
            if not spec.shape and not spec.opaque and np.ndim(value):
                dim = 1 if np.size(value) == 1 else None
                scalar_shapes.append((spec.name, (dim,) * np.ndim(value)))
        names = (arg.name for arg in self._info.overridable_initializers if arg.name in feed)
        return _ModelKey(tuple(scalar_shapes), tuple(names))

    def _load_model(self, key: _ModelKey) -> Model:
        names = key.initializer_names
        origin = FileOrigin(
            self._file,
            signature=None,
            shapes={**self._shapes, **dict(key.scalar_shapes)},
            transform=InitializerPromotion(names) if names else None,
        )
        try:
            return Model(origin, self._settings)
        except UlnaError as error:
            error_type = errors.InvalidGraph if isinstance(error, ModelError) else errors.Fail
            raise error_type(f"cannot load {self._file.name}: {error}") from error


def _override_dims(inputs: Sequence[NodeArg], sizes: Mapping[str, int]) -> Shapes:
    """Return the shape of each input that has a dimension whose name is in `sizes`."""
    return {
        arg.name: tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in arg.dims)
        for arg in inputs
        if not sizes.keys().isdisjoint(arg.dims)
    }


def _convert_list(value: Any, spec: TensorSpec) -> Any:
    """Cast a nested list to the dtype of `spec`, even if that is lossy. Return others unchanged."""
    if not isinstance(value, list):
        return value
    try:
        return np.array(value, spec.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise errors.InvalidArgument(f"input {spec.name!r} is not an array: {error}") from error
