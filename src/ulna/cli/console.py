"""Writes results to standard output, and progress, notes and errors to standard error."""

import dataclasses
import io
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from ulna._text import escape_control_characters
from ulna.errors import UlnaError


class _NoteHandler(logging.Handler):
    """Prints log records as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time, since rich replaces it while progress is shown.
        print("note:", escape_control_characters(record.getMessage()), file=sys.stderr)


@contextmanager
def report_diagnostics() -> Iterator[None]:
    """Print log records as notes, and convert an exception to one message and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _NoteHandler()
    logger = logging.getLogger("ulna")
    logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        if os.environ.get("ULNA_TRACEBACK"):
            raise
        exit_with_error(_format_error(error))
    finally:
        logger.removeHandler(handler)


def exit_with_error(message: str) -> NoReturn:
    print("error:", "\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)
    raise SystemExit(1)


def print_result(result: object, *, as_json: bool = False) -> None:
    """Print `str(result)`, or its fields as JSON.

    A dataclass field's JSON key is the `json_key` in its metadata, or else its name.
    """
    print(json.dumps(_convert_to_json(result), indent=2) if as_json else result, flush=True)


@contextmanager
def show_progress(message: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner if standard error is a terminal, and yield a function that sets its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    # Each refresh takes the GIL, so a low rate keeps it out of most timed calls.
    initial_text = Text(escape_control_characters(message))
    with Console(stderr=True).status(initial_text, refresh_per_second=4) as status:
        yield lambda text: status.update(Text(escape_control_characters(text)))


def _format_error(error: Exception) -> str:
    match error:
        case UlnaError():
            return str(error)
        case OSError(filename=filename, strerror=str(reason)):
            return f"{filename}: {reason}" if filename else reason
        case MemoryError():
            return "out of memory"
    return (
        f"internal error in Ulna: {type(error).__name__}: {error}\n"
        "  help: please report it, with the traceback that ULNA_TRACEBACK=1 prints"
    )


def _convert_to_json(value: object) -> object:
    """Convert `value` to JSON types. NaN and infinity, which JSON lacks, become strings."""
    if dataclasses.is_dataclass(value):
        return {
            field.metadata.get("json_key", field.name): _convert_to_json(getattr(value, field.name))
            for field in dataclasses.fields(value)
        }
    match value:
        case dict():
            return {key: _convert_to_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_convert_to_json(item) for item in value]
        case float() if not math.isfinite(value):
            return str(value)
        case None | str() | int() | float():
            return value
    return str(value)
