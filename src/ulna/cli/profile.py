"""`ulna profile`."""

from pathlib import Path

import click

from ulna.cli import console, options
from ulna.cli.options import InputOptions, ModelOptions


@click.command("profile")
@options.model_options
@options.input_options
@options.count_option("--top", help="List only the N slowest steps.")
@options.count_option("--runs", help="By default, as many as fit in a second.")
@options.file_option("--trace", help="Write a Chrome trace, which Perfetto opens.")
@options.file_option("--html", help="Write an interactive page.")
@options.json_option
def profile_model(
    model_options: ModelOptions,
    input_options: InputOptions,
    top: int | None,
    runs: int | None,
    trace: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Time each step of a model."""
    model = model_options.load_model()
    feed = input_options.read_feed(model)
    with console.show_progress("Profiling"):
        profile = model.profile(feed, runs)
    if trace:
        trace.write_text(profile.trace(), encoding="utf-8")
    if html:
        html.write_text(profile.html(), encoding="utf-8")
    console.print_result(profile.to_dict() if as_json else profile.table(top), as_json=as_json)
