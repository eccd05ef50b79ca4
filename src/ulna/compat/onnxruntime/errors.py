"""ONNX Runtime's exceptions. Programs catch the load errors in order to download a model again."""

from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError


class Fail(UlnaError):
    """A valid model cannot be compiled or run."""


class NoSuchFile(ModelError):
    """The model file cannot be read."""


class InvalidProtobuf(ModelError):
    """The file is truncated, or is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model violates the ONNX specification."""


class InvalidArgument(InputError):
    """The inputs or the output names of a call do not match the model."""


class RuntimeException(UlnaError):
    """A backend failed during a call."""


class NotImplemented(UnsupportedError):
    """The compatibility layer does not implement this feature of the API."""


class EPFail(UlnaError):
    """An execution provider failed. Programs catch it, but Ulna never raises it."""
