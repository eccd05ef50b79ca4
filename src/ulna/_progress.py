"""Shows the phase and the elapsed time of a slow compilation on a terminal.

The `ulna` command enables this with `ULNA_PROGRESS=1`, which a script under `ulna exec` inherits.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final, TextIO

from ulna._text import escape_control_characters

VARIABLE: Final = "ULNA_PROGRESS"
DELAY_SECONDS: Final = 0.5
"""The time before the first update, and between updates."""
_DEFAULT_COLUMN_COUNT: Final = 80

_status_lines: Final[list[_StatusLine]] = []
"""The active line, if any. Compilations are serialized, so there is at most one."""


class _StatusLine:
    def __init__(self, title: str, stream: TextIO) -> None:
        self.phase = "parsing"
        self.is_finished = threading.Event()
        self._title = escape_control_characters(title)
        self._stream = stream

    def update_until_finished(self) -> None:
        start = time.monotonic()
        length = 0
        with suppress(OSError, ValueError):  # The terminal was closed.
            column_count = os.get_terminal_size(self._stream.fileno()).columns
            max_length = (column_count or _DEFAULT_COLUMN_COUNT) - 1
            while not self.is_finished.wait(DELAY_SECONDS):
                text = f"[{time.monotonic() - start:.1f} s] {self._title}: {self.phase}"
                length = max(length, min(len(text), max_length))
                self._overwrite(text.ljust(length)[:length])
            if length:
                self._overwrite(" " * length + "\r")

    def _overwrite(self, text: str) -> None:
        print("\r" + text, end="", file=self._stream, flush=True)


@contextmanager
def show_compilation(model_name: str) -> Iterator[None]:
    """Show a status line during the block, unless one is shown or standard error is redirected."""
    stream = sys.stderr
    is_terminal = stream is not None and stream is sys.__stderr__ and os.isatty(2)
    if _status_lines or not is_terminal or os.environ.get(VARIABLE) != "1":
        yield
        return
    line = _StatusLine(f"Compiling {model_name}", stream)
    thread = threading.Thread(target=line.update_until_finished, daemon=True)
    thread.start()
    _status_lines.append(line)
    try:
        yield
    finally:
        _status_lines.clear()
        line.is_finished.set()
        thread.join()


def report_phase(description: str) -> None:
    """Set the phase that the status line shows, if there is one."""
    for line in _status_lines:
        line.phase = description
