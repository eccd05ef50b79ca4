"""Lists the input files of a job, and escapes their names for a table."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ulna.errors import InputError


def list_files(root: Path, excluded: Collection[Path]) -> list[str]:
    """Return the sorted relative paths of the non-hidden files below `root`."""

    def walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.name.startswith(".") or directory / entry.name in excluded:
                continue
            name = prefix + entry.name
            try:
                if not entry.is_dir():
                    yield name
                elif (target := Path(entry).resolve()) not in ancestors:  # Skips symlink cycles.
                    yield from walk_directory(target, f"{name}/", ancestors | {target})
            except OSError:  # Reading the entry will fail too, and record the error in its row.
                yield name

    if not root.is_dir():
        raise InputError(f"{root} is not a directory")
    return list(walk_directory(root, "", frozenset({root})))


def escape_file_name(name: str) -> str:
    r"""Replace each byte that is not UTF-8 with `\xNN`. Distinct names remain distinct."""
    unambiguous = re.sub(rb"\\(?=x[0-9a-f]{2})", rb"\\x5c", os.fsencode(name))
    return unambiguous.decode(errors="backslashreplace")


def unescape_file_name(escaped_name: str) -> str:
    """Invert `escape_file_name`."""
    escape = re.compile(rb"\\x([0-9a-f]{2})")
    return os.fsdecode(escape.sub(lambda match: bytes([int(match[1], 16)]), escaped_name.encode()))
