"""Decodes an audio file, and converts it to an input tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Final

import numpy as np

from ulna._limits import limits
from ulna.errors import InputError
from ulna.ir.types import Array, TensorSpec

if TYPE_CHECKING:
    from soundfile import SoundFile

SUFFIXES: Final = frozenset(
    {".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"}
)
_MAX_RESAMPLING_RATIO: Final = 1000
"""The resampler's buffers grow with the ratio, which a corrupt header can make enormous."""


def read_audio(path: Path, sample_rate: int | None = None) -> Array:
    """Decode to one channel between -1 and 1, at `sample_rate` or else at the file's rate."""
    import soxr

    with _open_audio(path) as file:
        file_rate = file.samplerate
        samples: Array = file.read(file.frames, dtype="float32", always_2d=True).mean(axis=1)
    if sample_rate not in (None, file_rate):
        ratio = sample_rate / file_rate
        if not 1 / _MAX_RESAMPLING_RATIO <= ratio <= _MAX_RESAMPLING_RATIO:
            raise InputError(
                f"cannot resample from {file_rate} Hz to {sample_rate} Hz: "
                f"the rates differ by a factor over {_MAX_RESAMPLING_RATIO}"
            )
        limits.enforce("memory", int(samples.nbytes * ratio), "the resampled audio's size in bytes")
        samples = soxr.resample(samples, file_rate, sample_rate)
    if not samples.size:
        raise InputError("the audio has no samples")
    return samples


def read_sample_rate(path: Path) -> int:
    """Return the sample rate in Hz from the header of an audio file."""
    with _open_audio(path) as file:
        return int(file.samplerate)


def find_time_axis(spec: TensorSpec) -> int | None:
    """Return the axis of `spec` that holds samples, or `None` if it does not take a waveform."""
    static_axes = [
        axis for axis, size in enumerate(spec.shape) if isinstance(size, int) and size != 1
    ]
    dynamic_axes = [axis for axis, size in enumerate(spec.shape) if not isinstance(size, int)]
    candidates = static_axes or dynamic_axes
    return candidates[-1] if candidates and len(static_axes) <= 1 else None


def require_time_axis(spec: TensorSpec) -> int:
    if (time_axis := find_time_axis(spec)) is None:
        raise InputError(
            f"input {spec.name!r} has the shape {spec.shape}, which is not that of a waveform\n"
            "  help: compute the features that the model expects, and save them as .npy"
        )
    return time_axis


def to_input_tensor(samples: Array, spec: TensorSpec) -> Array:
    """Reshape `samples` for `spec`, truncating or zero-padding them if its length is static."""
    time_axis = require_time_axis(spec)
    length = size if isinstance(size := spec.shape[time_axis], int) else samples.size
    padded = np.pad(samples[:length], (0, max(length - samples.size, 0)))
    return padded.reshape([length if axis == time_axis else 1 for axis in range(len(spec.shape))])


@contextmanager
def _open_audio(path: Path) -> Iterator[SoundFile]:
    import soundfile

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            yield file
    except OSError as error:
        raise InputError(error.strerror) from error
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"the file is not audio in a supported format: {error.error_string}"
        ) from error
