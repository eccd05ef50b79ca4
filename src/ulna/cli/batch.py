"""`ulna batch`."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ulna.cli import console, options
from ulna.cli.options import ModelOptions
from ulna.errors import InputError
from ulna.tools.io.preprocessing import Preprocessing

if TYPE_CHECKING:
    from ulna.tools.batch.runner import JobSummary


@click.command("batch")
@options.model_options
@options.preprocessing_options
@click.argument("source", type=options.PATH)
@options.file_option(
    "--output", "-o", required=True, help="A .parquet or .jsonl table to create or resume."
)
@options.file_option("--labels", help="Write the top classes with these labels, not the outputs.")
@options.count_option("--top", help="Write the top N classes, not the outputs.")
@click.option("--ray", metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT, or auto.")
@options.json_option
def run_batch(
    model_options: ModelOptions,
    preprocessing: Preprocessing,
    source: Path,
    output: Path,
    labels: Path | None,
    top: int | None,
    ray: str | None,
    as_json: bool,
) -> None:
    """Run a model on each file in a directory, and write a table."""
    from ulna.tools.batch.job import Job
    from ulna.tools.batch.output import get_table_class
    from ulna.tools.batch.runner import run_job
    from ulna.tools.io.labels import read_labels

    get_table_class(output)  # Rejects an unsupported suffix before the model is compiled.
    if ray is not None and model_options.threads is None:  # Ray runs one worker per core.
        model_options = dataclasses.replace(model_options, threads=1)
    class_labels = read_labels(labels) if labels else None
    if labels and top is None:
        top = options.DEFAULT_TOP_K
    job = Job(model_options.load_model(), source.resolve(), preprocessing, class_labels, top)
    # Ray logs to standard output, which is reserved for the result.
    with redirect_stdout(sys.stderr), _show_progress_bar() as on_progress, _deduplicate_notes():
        summary = run_job(job, output, ray, on_progress)
    if summary.failed_count == summary.file_count:
        raise InputError(f"every file failed; the first error is {summary.first_error}")
    console.print_result(summary, as_json=as_json)


@contextmanager
def _show_progress_bar() -> Iterator[Callable[[JobSummary], None]]:
    """Show a progress bar if standard error is a terminal, and yield its update function."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, "{task.description}", console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)

        def update_bar(summary: JobSummary) -> None:
            if not summary.written_count:  # Resumed rows must not count toward the throughput.
                bar.reset(task, total=summary.file_count, completed=summary.resumed_count)
            description = f"{summary.failed_count:,} failed" if summary.failed_count else ""
            completed_count = summary.resumed_count + summary.written_count
            bar.update(task, completed=completed_count, description=description)

        yield update_bar


@contextmanager
def _deduplicate_notes() -> Iterator[None]:
    """Log each preprocessing warning once per job, instead of once per file."""
    logger = logging.getLogger("ulna.tools.io.feeds")
    logged_templates = set[object]()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        is_first = record.msg not in logged_templates
        logged_templates.add(record.msg)
        return is_first

    logger.addFilter(is_first_occurrence)
    try:
        yield
    finally:
        logger.removeFilter(is_first_occurrence)
