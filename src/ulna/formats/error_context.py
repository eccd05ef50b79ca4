"""Adds the location in the model file to each error that is raised during import."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from ulna.errors import LimitError, ModelError, UlnaError, UnsupportedError

_MALFORMED_NODE_ERRORS: Final = (
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
)
"""Readers assume a well-formed node, so a malformed one may raise any of these."""


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Raise each failure as a `UlnaError` whose message starts with `location`.

    An `UnsupportedError` propagates unchanged, because the importers report it separately.
    """
    try:
        yield
    except UnsupportedError:
        raise
    except UlnaError as error:
        raise type(error)(f"{location}: {error}") from error.__cause__
    except MemoryError as error:
        raise LimitError(f"{location}: the import needs more memory than is available") from error
    except _MALFORMED_NODE_ERRORS as error:
        raise ModelError(f"{location} is malformed: {error}") from error
