"""A job's identity: everything that its rows depend on, other than the input files' content.

A job resumes only if its identity matches the recorded one. The keys are a stored format.
"""

import hashlib
import json
from collections.abc import Set
from pathlib import PurePath
from typing import Final

from ulna.errors import InputError
from ulna.formats.file import ExternalRange, ModelFile
from ulna.runtime.model import Model
from ulna.runtime.origin import FileOrigin
from ulna.runtime.settings import Settings
from ulna.tools.batch import files
from ulna.tools.batch.job import Job
from ulna.tools.io import audio
from ulna.tools.io.preprocessing import ResizeMode

type Identity = dict[str, object]

_MODEL_KEY: Final = "model"
_DIRECTORY_KEY: Final = "folder"
_SAMPLE_RATE_KEY: Final = "--sample-rate"


def compute_identity(job: Job) -> Identity:
    """Return the identity of `job`, as it reads back from JSON."""
    backend_list = job.model.engine.backend_list
    preprocessing = job.preprocessing
    identity: Identity = {
        **_describe_model(job),
        _DIRECTORY_KEY: str(job.input_directory),
        "--backend": [backend.name for backend in backend_list.backends],
        "--precision": job.model.engine.options.precision,
        "--scale": preprocessing.scale,
        "--bgr": preprocessing.bgr,
        _SAMPLE_RATE_KEY: preprocessing.sample_rate,
        "--labels": hashlib.sha256(ascii(job.labels).encode()).hexdigest(),
        "--top": job.top_k,
    }
    optional_values = {
        "--mean": preprocessing.mean,
        "--std": preprocessing.std,
        "--resize": None if preprocessing.resize == ResizeMode.STRETCH else preprocessing.resize,
        "--crop-fraction": preprocessing.crop_fraction,
    }
    identity |= {key: value for key, value in optional_values.items() if value is not None}
    return dict(json.loads(json.dumps(identity)))


def find_conflicts(job: Job, identity: Identity, recorded: Identity) -> list[str]:
    """Name the settings in which `identity` is incompatible with the `recorded` identity.

    A sample rate that `recorded` lacks is not a conflict; `verify_sample_rate` checks it.
    """
    conflicts = [key for key in identity | recorded if identity.get(key) != recorded.get(key)]
    if _MODEL_KEY in conflicts and recorded.get(_MODEL_KEY) == _compute_live_digests(job):
        conflicts.remove(_MODEL_KEY)
    if _SAMPLE_RATE_KEY in conflicts and recorded.get(_SAMPLE_RATE_KEY) is None:
        metadata_rate = job.input_loader.get_metadata_sample_rate(job.model.inputs[0])
        if metadata_rate in (None, job.preprocessing.sample_rate):
            conflicts.remove(_SAMPLE_RATE_KEY)
    return ["input directory" if key == _DIRECTORY_KEY else key for key in conflicts]


def verify_sample_rate(job: Job, recorded: Identity, succeeded_files: Set[str]) -> None:
    """Raise unless the existing rows were computed at the sample rate of `job`.

    A job that has no sample rate, in its options or the model's metadata, used each file's rate.
    """
    sample_rate = job.preprocessing.sample_rate
    if sample_rate is None or recorded.get(_SAMPLE_RATE_KEY) is not None:
        return
    if job.input_loader.get_metadata_sample_rate(job.model.inputs[0]):
        return
    for name in sorted(succeeded_files):
        if PurePath(name).suffix.lower() not in audio.SUFFIXES:
            continue
        try:
            file_rate = audio.read_sample_rate(job.input_directory / files.unescape_file_name(name))
            if file_rate != sample_rate:
                raise InputError(f"it is {file_rate} Hz")
        except InputError as error:
            raise InputError(
                f"cannot resume with --sample-rate {sample_rate}: the row of {name} was computed "
                f"at that file's own sample rate ({error})\n"
                "  help: choose another output; the existing rows are unchanged"
            ) from error


class _TracingModelFile(ModelFile):
    """A copy of a model file that records the external ranges that the importer reads."""

    def __init__(self, file: ModelFile) -> None:
        external_data = {key: file.read_external(key) for key in file.external_ranges}
        super().__init__(file.name, file.content, file.directory, external_data)
        self.accessed_ranges: set[ExternalRange] = set()

    def read_external(self, external_range: ExternalRange, /) -> bytes:
        self.accessed_ranges.add(external_range)
        return super().read_external(external_range)


def _describe_model(job: Job) -> Identity:
    """Return the model's digests, and the options that select its inputs and its graph."""
    if (compiled_file := job.model.engine.compiled_file) is not None:
        digest = hashlib.sha256(compiled_file.read_content()).hexdigest()
        return {_MODEL_KEY: [digest], "--shape": compiled_file.shapes}
    origin = _get_origin(job)
    return {
        _MODEL_KEY: _compute_model_digests(origin.file, origin.file.external_ranges.keys()),
        "--shape": origin.shapes,
        "--signature": origin.signature,
    }


def _compute_live_digests(job: Job) -> list[str]:
    """Digest the model without its unused external tensors, as format version 1 records it."""
    if job.model.engine.compiled_file is not None:
        return []
    origin = _get_origin(job)
    if not origin.file.external_ranges:
        return _compute_model_digests(origin.file, set())
    traced_file = _TracingModelFile(origin.file)
    Model(origin._replace(file=traced_file), Settings(("reference",), 1, "float32"))
    return _compute_model_digests(origin.file, traced_file.accessed_ranges)


def _compute_model_digests(file: ModelFile, external_ranges: Set[ExternalRange]) -> list[str]:
    ordered_ranges = sorted(external_ranges, key=lambda key: repr(tuple(key)))
    return [file.digest, file.compute_external_digest(ordered_ranges)]


def _get_origin(job: Job) -> FileOrigin:
    origin = job.model.engine.file_origin
    assert origin is not None
    return origin
