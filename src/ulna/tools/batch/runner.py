"""Runs a job on each file that has no row, or whose row holds an error."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ulna._text import escape_control_characters, format_count
from ulna.errors import InputError
from ulna.tools.batch import cluster
from ulna.tools.batch.files import escape_file_name, list_files
from ulna.tools.batch.job import Job
from ulna.tools.batch.output import open_table
from ulna.tools.batch.table import ERROR_COLUMN, FILE_COLUMN, Row, get_state_directory


@dataclass
class JobSummary:
    """The progress of a job, and the result of `ulna batch`."""

    output: Path
    file_count: int = field(metadata={"json_key": "files"})
    resumed_count: int = field(metadata={"json_key": "earlier"})
    """The number of files that already had a row without an error."""
    written_count: int = field(default=0, metadata={"json_key": "written"})
    failed_count: int = field(default=0, metadata={"json_key": "failed"})
    """The number of written rows that hold an error."""
    first_error: str | None = None

    def record_row(self, row: Row) -> None:
        self.written_count += 1
        if row[ERROR_COLUMN]:
            self.failed_count += 1
            self.first_error = self.first_error or f"{row[FILE_COLUMN]}: {row[ERROR_COLUMN]}"

    def __str__(self) -> str:
        output = escape_control_characters(str(self.output))
        text = f"{format_count(self.written_count, 'row')} written to {output}"
        if self.resumed_count:
            text += f", after {self.resumed_count:,} from earlier runs"
        if self.first_error:
            first_error = escape_control_characters(self.first_error)
            text += f"\n{format_count(self.failed_count, 'file')} failed, first {first_error}"
        return text


def run_job(
    job: Job,
    output: Path,
    ray_address: str | None = None,
    on_progress: Callable[[JobSummary], None] = lambda _: None,
) -> JobSummary:
    """Start or resume `job`. Only this process writes to `output`, so no row is duplicated."""
    path = output.resolve()
    file_names = list_files(job.input_directory, excluded={path, get_state_directory(path)})
    if not file_names:
        raise InputError(f"there are no files in {job.input_directory}")
    job.validate_options(file_names)
    with open_table(path, job) as table:
        if retried_files := table.failed_files.intersection(map(escape_file_name, file_names)):
            table.remove_rows(retried_files)
        succeeded_files = table.recorded_files - table.failed_files
        pending = [name for name in file_names if escape_file_name(name) not in succeeded_files]
        summary = JobSummary(output, len(file_names), resumed_count=len(file_names) - len(pending))
        on_progress(summary)
        if ray_address is not None and pending:
            rows = cluster.generate_rows(job, pending, ray_address)
        else:
            rows = job.generate_rows(pending)
        for row in rows:
            table.add_row(row)
            summary.record_row(row)
            on_progress(summary)
        table.commit_rows()
    return summary
