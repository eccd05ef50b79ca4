"""Generates random inputs, for inspecting and timing a model without real data."""

import math
from collections.abc import Iterator
from typing import Final

import numpy as np

from ulna._limits import limits
from ulna.errors import InputError
from ulna.ir.types import Array, TensorSpec
from ulna.runtime import input_validation
from ulna.runtime.model import Model

type Feed = dict[str, Array]

_CANDIDATE_DIM_SIZES: Final = (256, 512, 224, 128, 64, 48, 32, 16, 1)
_SAMPLE_RATE_INPUT_NAMES: Final = frozenset({"sr", "sample_rate", "sampling_rate"})
_SPEECH_SAMPLE_RATE_HZ: Final = 16000


class UnknownShapesError(InputError):
    """The model accepts none of the candidate sizes for its dynamic dimensions."""


def make_random_feed(model: Model, seed: int = 0) -> Feed:
    """Return random inputs, in the first candidate shapes that `model` accepts."""
    generator = np.random.default_rng(seed)
    for shapes in dict.fromkeys(_generate_candidate_shapes(model)):
        feed = {
            spec.name: make_random_array(spec, shape, generator)
            for spec, shape in zip(model.inputs, shapes, strict=True)
        }
        if is_feed_valid(model, feed):
            return feed
    declared_shapes = ", ".join(f"{spec.name!r} {spec.shape}" for spec in model.inputs)
    raise UnknownShapesError(
        f"cannot generate random inputs that the model accepts: it declares {declared_shapes}\n"
        "  help: pass input files, or their shapes with --shape"
    )


def make_random_array(
    spec: TensorSpec, shape: tuple[int, ...], generator: np.random.Generator
) -> Array:
    """Return random values. Wide integers are indices, masks or counts, so they are all 1."""
    limits.enforce("memory", 8 * math.prod(shape), f"the size of {spec.name!r}")
    dtype = spec.dtype
    if dtype.kind in "iu" and (spec.quantization or dtype.itemsize <= 2):
        bounds = np.iinfo(dtype)
        return np.asarray(generator.integers(bounds.min, bounds.max, shape, dtype, endpoint=True))
    if dtype.kind in "iub":
        value = _SPEECH_SAMPLE_RATE_HZ if spec.name in _SAMPLE_RATE_INPUT_NAMES else 1
        return np.full(shape, value, dtype)
    if dtype.hasobject:
        return np.full(shape, "text", object)
    return np.asarray(generator.uniform(-1, 1, shape), dtype)


def make_concrete_shape(spec: TensorSpec, dynamic_size: int = 1) -> tuple[int, ...]:
    """Replace a dynamic batch dimension with 1, and the other dynamic ones with `dynamic_size`."""
    shape = [dim if isinstance(dim, int) else dynamic_size for dim in spec.shape]
    if len(shape) > 1 and not isinstance(spec.shape[0], int):
        shape[0] = 1
    return tuple(shape)


def is_feed_valid(model: Model, feed: Feed) -> bool:
    """Return whether `model` accepts the shapes in `feed`, without running it."""
    try:
        model.engine.get_specialization(prepare_arguments(model, feed))
    except InputError:
        return False
    return True


def prepare_arguments(model: Model, feed: Feed) -> list[Array]:
    """Return the engine's arguments: the validated inputs in order, then the initial state."""
    inputs = input_validation.order_inputs(model.inputs, feed)
    return [*input_validation.validate_inputs(model.inputs, inputs), *model.engine.signature.state]


def _generate_candidate_shapes(model: Model) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Yield a shape per input. Later inputs match the first, like a mask, or are 1, like state."""
    for first_size in _CANDIDATE_DIM_SIZES:
        for other_size in first_size, 1:
            yield tuple(
                make_concrete_shape(spec, other_size if index else first_size)
                for index, spec in enumerate(model.inputs)
            )
