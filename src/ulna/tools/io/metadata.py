"""Reads the labels and preprocessing parameters that a TFLite file embeds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ulna.formats.file import ModelFile
from ulna.runtime.model import Model

if TYPE_CHECKING:
    from ulna.formats.tflite.metadata import TfliteMetadata


def read_tflite_metadata(model: Model) -> TfliteMetadata | None:
    """Return `None` unless `model` comes from a TFLite file that has metadata."""
    if (compiled_file := model.engine.compiled_file) is not None:
        metadata: TfliteMetadata | None = compiled_file.read_input_metadata()
        return metadata
    file = model.engine.file
    return None if file is None else parse_file_metadata(file, model.metadata)


def parse_file_metadata(
    file: ModelFile, model_metadata: Mapping[str, str]
) -> TfliteMetadata | None:
    """Return `None` unless `file` is a TFLite file whose `model_metadata` announces any."""
    if not file.is_tflite or "TFLITE_METADATA" not in model_metadata:
        return None
    from ulna.formats.tflite.metadata import parse_metadata  # Imports the entire TFLite importer.

    return parse_metadata(file.content)
