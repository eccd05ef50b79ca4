"""Formats numbers, names and tables for a terminal. Names from a model are never markup."""

import io
from collections.abc import Iterable, Sequence
from typing import Final
from unicodedata import category

_DEFAULT_NAME_WIDTH: Final = 40
_MAX_TABLE_WIDTH: Final = 1_000_000
"""In columns. It replaces the terminal's width, so that cells are never wrapped or cropped."""


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character, which a terminal might interpret, with an escape."""
    return "".join(
        character
        if character.isprintable() or category(character) == "Zs"
        else character.encode("unicode_escape").decode()
        for character in text
    )


def truncate_name(name: str, width: int = _DEFAULT_NAME_WIDTH) -> str:
    """Shorten `name` to `width` characters, keeping the suffix, which distinguishes layers."""
    if len(name) > width:
        name = name.partition(";")[0] or name  # TFLite joins the names of fused layers with `;`.
    name = escape_control_characters(name)
    return name if len(name) <= width else "..." + name[3 - width :]


def format_duration(seconds: float) -> str:
    return _format_with_unit(seconds * 1e6, 1000, ("us", "ms", "s"))


def format_bytes(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    return _format_with_unit(count / 1024, 1024, ("KiB", "MiB", "GiB"))


def format_si(count: float) -> str:
    if count < 1000:
        return f"{count:.0f}"
    return _format_with_unit(count / 1000, 1000, ("k", "M", "G", "T"))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Render aligned columns as unstyled text. A heading's `>` prefix right-aligns its column."""
    from rich.console import Console  # Importing rich would slow down every warm start.
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=any(header), pad_edge=False)
    for heading in header:
        title = Text(escape_control_characters(heading.removeprefix(">")))
        table.add_column(title, justify="right" if heading.startswith(">") else "left")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    lines = Console(file=io.StringIO(), width=_MAX_TABLE_WIDTH).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def format_key_values(pairs: Iterable[tuple[str, object]]) -> str:
    return format_table(("", ""), pairs)


def _format_with_unit(value: float, base: int, units: Sequence[str]) -> str:
    """Format `value` with three significant digits, in the first of `units` that allows it."""
    if value >= 999.5 and len(units) > 1:
        return _format_with_unit(value / base, base, units[1:])
    if value < 9.995:
        return f"{value:.2f} {units[0]}"
    if value < 99.95:
        return f"{value:.1f} {units[0]}"
    return f"{value:.0f} {units[0]}"
