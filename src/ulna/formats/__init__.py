"""Importers of model files. Each one is loaded only when a file of its format must be parsed."""

from ulna.formats.file import ModelFile
from ulna.ir.source import Source


def open_source(
    file: ModelFile, signature: str | None = None, shares_variables: bool = False
) -> Source:
    """Return the importer for `file`. The other parameters apply to `TfliteSource` only."""
    if file.is_tflite:
        from ulna.formats.tflite import TfliteSource

        return TfliteSource(file, signature, shares_variables)
    from ulna.formats.onnx import OnnxSource

    return OnnxSource(file)
