"""Errors that are both an `UlnaError` and the built-in type that the original engine raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from ulna.errors import UlnaError


class CompatValueError(UlnaError, ValueError):
    """An argument has an invalid value."""


class CompatTypeError(UlnaError, TypeError):
    """An argument has an invalid type, or an unknown name."""


class CompatRuntimeError(UlnaError, RuntimeError):
    """An operation failed, or is invalid in the object's current state."""


@contextmanager
def translate_errors(error_type: type[UlnaError], prefix: str = "") -> Iterator[None]:
    """Raise each `UlnaError` of the block as `error_type`, with `prefix` before its message."""
    try:
        yield
    except UlnaError as error:
        raise error_type(f"{prefix}: {error}" if prefix else str(error)) from error
