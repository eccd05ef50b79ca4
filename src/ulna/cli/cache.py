"""`ulna cache`."""

from contextlib import suppress

import click

from ulna._text import format_bytes, format_key_values
from ulna.cli import console, options
from ulna.runtime import disk_cache


@click.command("cache")
@click.option("--clear", is_flag=True, help="Delete every entry first.")
@options.json_option
def manage_cache(clear: bool, as_json: bool) -> None:
    """Show or clear the cache of compiled models."""
    if clear:
        disk_cache.clear_entries()
    entry_sizes = []
    for path in disk_cache.list_entries():
        with suppress(FileNotFoundError):  # Another process has just evicted the entry.
            entry_sizes.append(path.stat().st_size)
    directory = disk_cache.get_directory()
    if as_json:
        report = {"folder": directory, "entries": len(entry_sizes), "bytes": sum(entry_sizes)}
        console.print_result(report, as_json=True)
        return
    size_limit = format_bytes(disk_cache.get_size_limit(max(entry_sizes, default=0)))
    rows = [
        ("directory", directory),
        ("entries", f"{len(entry_sizes)}, of at most {disk_cache.MAX_ENTRIES}"),
        ("size", f"{format_bytes(sum(entry_sizes))}, of at most {size_limit}"),
    ]
    console.print_result(format_key_values(rows))
