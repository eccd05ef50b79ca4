"""Table formatting."""

from ulna._text import format_table


def test_columns_are_aligned_by_display_width():
    table = format_table((">count", "name", ""), [(1, "\u732b", "a"), (100, "mouse", "b")])
    assert table.splitlines() == ["count  name", "    1  \u732b     a", "  100  mouse  b"]


def test_cells_are_neither_styled_nor_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    cell = "[bold]:smile:[/bold] " * 50 + "1"
    assert format_table(("[red]",), [(cell,)]) == f"[red]\n{cell}"
