"""Compiler dumps (`ULNA_DUMP`) and the `ulna` logger. Every layer may import this module."""

import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Final

from ulna.errors import InputError

_DUMP_SEQUENCE: Final = itertools.count()


def get_dump_directory() -> Path | None:
    """Return the directory that `ULNA_DUMP` names, or `None` if dumps are disabled."""
    directory = os.environ.get("ULNA_DUMP")
    return Path(directory).expanduser() if directory else None


def write_dump(name: str, format_text: Callable[[], str]) -> None:
    """Write `format_text()` to the file `PID-SEQUENCE-name` in the dump directory.

    The sequence number sorts the files in compilation order. `format_text` is not called when
    dumps are disabled.
    """
    directory = get_dump_directory()
    if directory is None:
        return
    path = directory / f"{os.getpid()}-{next(_DUMP_SEQUENCE):04d}-{name}"
    text = format_text()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write to ULNA_DUMP={directory}: {error.strerror}") from error


def log_debug(message: str, *arguments: object) -> None:
    """Log `message % arguments` to the `ulna` logger at level DEBUG.

    A program that has not imported `logging` has no handlers, so a warm start skips that import.
    """
    if "logging" in sys.modules:
        import logging

        logging.getLogger("ulna").debug(message, *arguments, stacklevel=2)


def log_warning(message: str, *arguments: object) -> None:
    """Log `message % arguments` to the `ulna` logger, which prints it unless it is configured."""
    import logging

    logging.getLogger("ulna").warning(message, *arguments, stacklevel=2)
