"""Identifies the format of a file that is not a valid ONNX or TFLite model."""

import re
from typing import Final

from ulna.errors import ModelError

_DOWNLOAD_HELP: Final = "download it again"
_TORCH_HELP: Final = "export the model with torch.onnx.export"
_KERAS_HELP: Final = "export the model to ONNX or TFLite with Keras's model.export"
_MODEL_FILE_HELP: Final = "use the model's .onnx or .tflite file"

_FORMATS: Final = (
    (rb"\s*\Z", "empty", _DOWNLOAD_HELP),
    (rb"\0{64}", "zeros, as a download leaves it before the data arrives", _DOWNLOAD_HELP),
    (rb"version https://git-lfs", "a Git LFS pointer, not a model", "fetch it with 'git lfs pull'"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body)",
        "a web page, not a model",
        "download the raw file, and not the page that shows it",
    ),
    (rb"PK\x03\x04.*/(data\.pkl|constants\.pkl|archive_format)", "a PyTorch file", _TORCH_HELP),
    (rb"\x80[\x02-\x05]", "a pickle, such as a PyTorch checkpoint", _TORCH_HELP),
    (rb"PK\x03\x04.*(keras_version|model\.weights\.h5)", "a Keras file", _KERAS_HELP),
    (rb"\x89HDF", "an HDF5 file, such as Keras saves", _KERAS_HELP),
    (rb"PK\x03\x04|\x1f\x8b|.{257}ustar", "an archive", "unpack it, and load the model inside"),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file, which has weights but no graph", _MODEL_FILE_HELP),
    (
        rb"\x89ULNA",
        "a compiled model, which holds native code",
        "if you trust it, pass its path with the suffix .ulna to ulna.load",
    ),
    (rb"GGUF", "a GGUF file", _MODEL_FILE_HELP),
    (rb".{4}ORTM", "in ONNX Runtime's own format", _MODEL_FILE_HELP),
    (rb"\x08\x01\x12.{1,5}\n.*serve", "a TensorFlow SavedModel", "convert it to TFLite"),
    (
        rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]",
        "an incomplete or damaged ONNX file",
        _DOWNLOAD_HELP,
    ),
    (rb"[\t\n\r -~]+\Z", "text, not a model", _MODEL_FILE_HELP),
)
"""For each format: a pattern that matches its first bytes, a description and a remedy."""
_HEADER_BYTES: Final = 4096


def diagnose_non_model(content: bytes) -> ModelError:
    """Return an error that names the actual format of `content`, and a remedy."""
    header = content[:_HEADER_BYTES]
    for pattern, description, remedy in _FORMATS:
        if re.match(pattern, header, re.DOTALL):
            return ModelError(f"the file is {description}\n  help: {remedy}")
    return ModelError("the file is neither an ONNX nor a TFLite model")
