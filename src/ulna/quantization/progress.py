"""Progress bars on standard error, if it is a terminal."""

import sys
from collections.abc import Iterable, Iterator
from operator import length_hint

import rich.console
import rich.progress


def track_progress[T](items: Iterable[T], activity: str) -> Iterator[T]:
    yield from rich.progress.track(
        items,
        activity,
        total=length_hint(items) or None,
        console=rich.console.Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
