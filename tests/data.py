"""Access to the trained models and sample inputs, which are stored outside the repository."""

import csv
import os
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

DATA_DIRECTORY = Path(os.environ.get("ULNA_DATA", Path(__file__).parents[2] / "shared"))
ORACLE_ERROR = 3e-7
"""The absolute error of ONNX Runtime's sigmoid, which dominates where all outputs are tiny."""
_SPEECH_START_SAMPLE = 8000


def get_path(name):
    """Return the path of the file `name` in `models/` or `inputs/`, or skip the test."""
    paths = (DATA_DIRECTORY / subdirectory / name for subdirectory in ("models", "inputs"))
    reason = f"{name} is not under {DATA_DIRECTORY}; set ULNA_DATA to the test data directory"
    return require(next(filter(Path.exists, paths), None), reason)


def require(value, reason):
    """Return `value` if it is truthy. Otherwise skip the test, or fail it in CI."""
    if value:
        return value
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def list_models(suffix="", *classes):
    """Return the names of the models that end in `suffix` and have one of `classes`, if any.

    Without the data directory, return one name that makes a parametrized test skip.
    """
    rows = _read_model_index() if (DATA_DIRECTORY / "models/index.tsv").exists() else {}
    names = [name for name, row in rows.items() if not classes or row["class"] in classes]
    return [name for name in names if name.endswith(suffix)] or ["index.tsv"]


def make_feed(name, input_specs, image_name="parrot.jpg"):
    """Return a realistic array for each input of model `name`, as `models/index.tsv` specifies."""
    row = _read_model_index()[name]
    main_spec, *other_specs = input_specs
    if row["shape"]:
        shape = [int(size) for size in row["shape"].split(",")]
    else:
        shape = [size if isinstance(size, int) else 1 for size in main_spec.shape]
    modality, _, normalization = row["input"].partition(":")
    if modality == "photo":
        array = _load_image(image_name, shape, main_spec.dtype, normalization)
    elif modality == "speech":
        array = load_speech()[_SPEECH_START_SAMPLE:][: np.prod(shape)].reshape(shape)
    else:
        array = np.random.default_rng(0).uniform(-100, 100, shape).astype(main_spec.dtype)
    other_arrays = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    return {main_spec.name: array} | {spec.name: other_arrays[spec.name] for spec in other_specs}


def load_speech():
    """Return the samples of `speech.wav` as float32 values between -1 and 1."""
    with wave.open(str(get_path("speech.wav"))) as audio:
        return np.frombuffer(audio.readframes(audio.getnframes()), "<i2") / np.float32(32768)


def assert_close(actual, expected):
    """Check the float bound of docs/numerics.md without its floor of 1.

    Probabilities are also checked elementwise, since most are far below the maximum.
    """
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=max(1e-4 * max_magnitude, ORACLE_ERROR)
    )
    if _is_probability_distribution(expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-30)


def _is_probability_distribution(array):
    if array.dtype != np.float32 or array.size < 2 or not np.all(array > 0):
        return False
    return any(np.allclose(array.sum(axis), 1, atol=1e-4) for axis in range(array.ndim))


def _read_model_index():
    with (DATA_DIRECTORY / "models/index.tsv").open() as lines:
        return {row["file"]: row for row in csv.DictReader(lines, delimiter="\t")}


def _load_image(name, shape, dtype, normalization):
    """Return the image `name`, resized to an NCHW or NHWC `shape` and normalized."""
    is_channels_first = shape[1] in (1, 3)
    if is_channels_first:
        _, channel_count, height, width = shape
    else:
        _, height, width, channel_count = shape
    image = Image.open(get_path(name)).convert("RGB" if channel_count == 3 else "L")
    pixels = np.asarray(image.resize((width, height)), np.float32).reshape(1, height, width, -1)
    normalized = {
        "": pixels - 128 if dtype == np.int8 else pixels,
        "0..255": pixels,
        "0..1": pixels / 255,
        "-1..1": pixels / 127.5 - 1,
        "imagenet": (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    }[normalization]
    if is_channels_first:
        normalized = normalized.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(normalized, dtype)
