"""Converts files and command-line arguments to the feeds of one model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple

import numpy as np
from PIL.Image import Image

from ulna.errors import InputError
from ulna.ir.types import INT8, UINT8, Array, TensorSpec
from ulna.runtime.model import Model
from ulna.tools.io import arrays, audio, images, random_inputs
from ulna.tools.io.images import ImageLayout, SourceRegion
from ulna.tools.io.metadata import read_tflite_metadata
from ulna.tools.io.preprocessing import SCALES, Normalization, Preprocessing
from ulna.tools.io.random_inputs import Feed

if TYPE_CHECKING:
    from ulna.formats.tflite.metadata import TfliteMetadata

_logger: Final = logging.getLogger(__name__)
_NETWORK_STRIDE: Final = 32
"""Networks that downsample and upsample commonly require image sides that are multiples of this."""


class Sample(NamedTuple):
    """The inputs of one inference."""

    name: str
    feed: Feed
    source_region: SourceRegion | None = None
    """The region of the first image that its tensor covers, if it was cropped or letterboxed."""


class InputLoader:
    """Reads images, audio and arrays into the shapes and dtypes that a model takes."""

    def __init__(self, model: Model, preprocessing: Preprocessing | None = None) -> None:
        self._model = model
        self._preprocessing = preprocessing or Preprocessing()
        self._specs = {spec.name: spec for spec in model.inputs}

    def read_arguments(self, arguments: Sequence[str]) -> list[Sample]:
        """Return one sample for each inference that the command-line `arguments` specify.

        An argument is `FILE`, `NAME=FILE` or `NAME=NUMBER`. Unnamed files are assigned to the
        remaining inputs in order. If only one input remains, each file is a separate sample.
        """
        named_values = {}
        paths = []
        for argument in arguments:
            name, separator, value = argument.partition("=")
            if separator and name in self._specs:
                named_values[name] = value
            elif separator and not Path(argument).exists():
                raise InputError(f"the model has no input {name!r}; it has {list(self._specs)}")
            else:
                paths.append(Path(argument))
        if paths and len(self._specs) - len(named_values) == 1:
            return [self._assemble_sample(str(path), [path], named_values) for path in paths]
        sample_name = " ".join(map(str, paths or arguments))
        return [self._assemble_sample(sample_name, paths, named_values)]

    def read_file(self, path: Path, spec: TensorSpec) -> Feed:
        """Return the value of input `spec`, or of each input that a .npz file names."""
        return self.read_sample(path, spec).feed

    def read_sample(self, path: Path, spec: TensorSpec) -> Sample:
        """Like `read_file`, but also return the source region of an image."""
        try:
            if path.suffix.lower() in audio.SUFFIXES:
                return Sample(str(path), {spec.name: self._read_waveform(path, spec)})
            if path.suffix.lower() in arrays.SUFFIXES:
                return Sample(str(path), self._read_arrays(path, spec))
            tensor, source_region = self._convert_image(images.read_image(path), spec)
            return Sample(str(path), {spec.name: tensor}, source_region)
        except InputError as error:
            raise InputError(f"cannot use {path}: {error}") from error.__cause__

    def preprocess_image(self, image: Image, spec: TensorSpec) -> Array:
        """Resize, normalize and quantize `image` for input `spec`."""
        tensor, _ = self._convert_image(image, spec)
        return tensor

    def get_normalization(self, spec: TensorSpec) -> Normalization | None:
        """Return the mapping from pixels to real values, or `None` if `spec` takes raw pixels."""
        if spec.dtype.kind != "f" and not spec.quantization:
            if self._preprocessing.mean or self._preprocessing.std:
                raise InputError(
                    f"input {spec.name!r} takes raw {spec.dtype} pixels; omit --mean and --std"
                )
            return None
        if normalization := self._preprocessing.compute_normalization():
            return normalization
        if spec.dtype == UINT8:  # TFLite's task libraries ignore the metadata for uint8 too.
            return None
        if self._metadata and (values := self._metadata.normalizations.get(self._get_index(spec))):
            return Normalization(*values)
        if spec.dtype == INT8:
            return None
        raise InputError(
            f"the model does not specify the normalization of {spec.dtype} input {spec.name!r}\n"
            f"  help: pass the --scale that it was trained with ({', '.join(SCALES)}), "
            "or --mean and --std"
        )

    def get_sample_rate(self, spec: TensorSpec) -> int:
        """Return the rate in Hz that audio is resampled to: the option's, or the metadata's."""
        if sample_rate := self._preprocessing.sample_rate or self.get_metadata_sample_rate(spec):
            return sample_rate
        raise InputError(
            f"the model does not specify the sample rate of input {spec.name!r}\n"
            "  help: pass the --sample-rate that it was trained with, such as 16000"
        )

    def get_metadata_sample_rate(self, spec: TensorSpec) -> int | None:
        return self._metadata.sample_rates.get(self._get_index(spec)) if self._metadata else None

    @cached_property
    def _metadata(self) -> TfliteMetadata | None:
        return read_tflite_metadata(self._model)

    def _get_index(self, spec: TensorSpec) -> int:
        return list(self._specs).index(spec.name)

    def _assemble_sample(
        self, sample_name: str, paths: Sequence[Path], named_values: Mapping[str, str]
    ) -> Sample:
        feed: Feed = {}
        samples = []
        for path in paths:
            unset_names = [name for name in self._specs if name not in feed | dict(named_values)]
            if not unset_names:
                raise InputError(f"{path} is one file too many: the inputs are {list(self._specs)}")
            samples.append(self.read_sample(path, self._specs[unset_names[0]]))
            feed |= samples[-1].feed
        for name, value in named_values.items():
            samples.append(self._read_named_value(value, self._specs[name]))
            feed[name] = samples[-1].feed[name]
        if missing := [name for name in self._specs if name not in feed]:
            raise InputError(
                f"the model also needs the inputs {missing}\n"
                f"  help: add {missing[0]}=FILE, or {missing[0]}=NUMBER to fill it with a constant"
            )
        source_region = next(filter(None, (sample.source_region for sample in samples)), None)
        return Sample(sample_name, {name: feed[name] for name in self._specs}, source_region)

    def _read_named_value(self, text: str, spec: TensorSpec) -> Sample:
        """Fill input `spec` with `text` if it is a number, and otherwise read it as a path."""
        with suppress(ValueError), np.errstate(all="ignore"):
            values = np.full(random_inputs.make_concrete_shape(spec), float(text))
            tensor = arrays.encode_input(values, spec)
            if spec.dtype.kind == "f" or spec.quantization or np.array_equal(tensor, values):
                return Sample(text, {spec.name: tensor})
            raise InputError(f"input {spec.name!r} is {spec.dtype}, which cannot hold {text}")
        sample = self.read_sample(Path(text), spec)
        if spec.name not in sample.feed:
            raise InputError(f"{text} has no array named {spec.name!r}")
        return sample

    def _read_arrays(self, path: Path, spec: TensorSpec) -> Feed:
        content = arrays.read_arrays(path)
        if isinstance(content, np.ndarray):
            content = {spec.name: content}
        elif content.keys().isdisjoint(self._specs):
            if len(content) != 1:
                raise InputError(
                    f"the file has the arrays {list(content)}, "
                    f"but the inputs are {list(self._specs)}"
                )
            content = {spec.name: next(iter(content.values()))}
        return {
            name: arrays.adapt_array(array, self._specs[name])
            for name, array in content.items()
            if name in self._specs
        }

    def _read_waveform(self, path: Path, spec: TensorSpec) -> Array:
        audio.require_time_axis(spec)
        samples = audio.read_audio(path, self.get_sample_rate(spec))
        tensor = audio.to_input_tensor(samples, spec)
        if tensor.size < samples.size:
            _logger.warning("the model takes the first %d of %d samples", tensor.size, samples.size)
        if spec.dtype.kind == "i" and not spec.quantization:
            tensor = tensor * -np.iinfo(spec.dtype).min
        return arrays.encode_input(tensor, spec)

    def _convert_image(self, image: Image, spec: TensorSpec) -> tuple[Array, SourceRegion | None]:
        """Convert `image`, rounding dynamic sides to the network stride if the model needs it."""
        layout = ImageLayout.from_spec(spec)
        if layout is None:
            raise InputError(
                f"input {spec.name!r} has the shape {spec.shape}, which is not that of an image"
            )
        tensor, source_region = self._encode_image(image, layout, spec)
        is_static = layout.height and layout.width
        if is_static or len(self._specs) > 1:
            return tensor, source_region
        if random_inputs.is_feed_valid(self._model, {spec.name: tensor}):
            return tensor, source_region
        height = layout.height or _round_to_stride(image.height)
        width = layout.width or _round_to_stride(image.width)
        layout = layout._replace(height=height, width=width)
        tensor, source_region = self._encode_image(image, layout, spec)
        if not random_inputs.is_feed_valid(self._model, {spec.name: tensor}):
            raise InputError(
                f"the model does not accept an image of {image.width}x{image.height} pixels\n"
                f"  help: pass a size that it accepts with --shape; it declares {spec.shape}"
            )
        _logger.warning("the image is resized to %dx%d, which the model accepts", width, height)
        return tensor, source_region

    def _encode_image(
        self, image: Image, layout: ImageLayout, spec: TensorSpec
    ) -> tuple[Array, SourceRegion | None]:
        normalization = self.get_normalization(spec)
        resized, source_region = images.resize_image(image, layout, self._preprocessing)
        values = images.to_input_tensor(
            resized, layout, normalization or SCALES["0..255"], bgr=self._preprocessing.bgr
        )
        if normalization:
            return arrays.encode_input(values, spec), source_region
        if spec.dtype == INT8:
            values = values - 128
        return values.astype(spec.dtype), source_region


def _round_to_stride(size: int) -> int:
    return _NETWORK_STRIDE * max(round(size / _NETWORK_STRIDE), 1)
