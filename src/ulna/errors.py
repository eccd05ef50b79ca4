"""The exceptions of the public API."""


class UlnaError(Exception):
    """The base class of Ulna's exceptions."""


class ModelError(UlnaError):
    """A model is corrupt, or violates the specification of its format."""


class ShapeError(ModelError):
    """A layer's operands have incompatible shapes or types."""


class UnsupportedError(UlnaError):
    """A valid model uses a feature that Ulna does not implement."""


class InputError(UlnaError):
    """An argument or an input array is invalid."""


class BackendError(UlnaError):
    """A backend is unavailable on this machine, or has failed."""


class LimitError(UlnaError):
    """A model or an input exceeds one of `ulna.limits`."""
