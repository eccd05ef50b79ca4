"""The options, progress output and reports that the benchmark scripts share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import ulna
from benchmarks.cases import DATA_DIRECTORY
from benchmarks.results import CaseResult, Report
from ulna._text import escape_control_characters, format_duration
from ulna.tools.benchmark.comparison import ULNA, BenchmarkConfig, BenchmarkResult


def make_parser(description: str, default_peers: str) -> argparse.ArgumentParser:
    """Return a parser for the options that `Session` takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=parse_count, default=1)
    parser.add_argument("--against", default=default_peers, help="peers, by default %(default)s")
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of names, or groups")
    parser.add_argument("--exclude", nargs="+", default=[], help="substrings of names, or groups")
    parser.add_argument("--rounds", type=parse_count, default=BenchmarkConfig.rounds)
    parser.add_argument(
        "--round-seconds",
        type=float,
        default=BenchmarkConfig.seconds_per_round,
        help="the minimum time per engine and round",
    )
    parser.add_argument(
        "--min-calls",
        type=parse_count,
        default=BenchmarkConfig.min_calls_per_round,
        help="the minimum number of timed calls per engine and round",
    )
    parser.add_argument(
        "--budget",
        type=float,
        default=30,
        metavar="SECONDS",
        help="per case; once it is spent, rounds after the second are skipped",
    )
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the table")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="write a chart of the ratios")
    return parser


def make_single_model_parser(description: str, default_model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default_path = DATA_DIRECTORY / "models" / default_model
    parser.add_argument("model", nargs="?", type=Path, default=default_path)
    parser.add_argument("--threads", type=parse_count, default=1)
    return parser


def parse_count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, not {text}")
    return int(text)


class Session:
    """Selects and runs cases, and collects their results."""

    def __init__(self, options: argparse.Namespace, *, reduced_precision: bool = False) -> None:
        self.threads = options.threads
        self.peer_names = [name for name in options.against.split(",") if name]
        self.config = BenchmarkConfig(
            rounds=options.rounds,
            seconds_per_round=options.round_seconds,
            min_calls_per_round=options.min_calls,
            time_budget_seconds=options.budget,
            reduced_precision=reduced_precision,
        )
        self._options = options
        self._results: list[CaseResult] = []
        self._failed_names: list[str] = []

    def is_selected(self, name: str, group: str) -> bool:
        def is_matched(patterns: list[str]) -> bool:
            return any(pattern in name or pattern == group for pattern in patterns)

        return is_matched(self._options.only) and not is_matched(self._options.exclude)

    def run_case(self, name: str, measure: Callable[[], tuple[str, BenchmarkResult]]) -> None:
        """Record the group and the timings that `measure` returns, or its failure."""
        try:
            group, timings = measure()
        except (ulna.UlnaError, OSError) as error:
            self._failed_names.append(name)
            print(escape_control_characters(f"{name}: FAILED: {error}"), file=sys.stderr)
            return
        self._results.append(CaseResult(name, group, timings))
        line = f"{name}: {format_duration(timings.seconds[ULNA])}"
        if timings.ratio:
            line += f", {timings.ratio:.2f} times as fast as {timings.fastest_peer}"
        print(escape_control_characters(line), file=sys.stderr)

    def report_results(self) -> None:
        """Print and write the report. Exit with an error if a case failed, or none ran."""
        if self._results:
            report = Report(self._results, self.threads)
            print(f"\n{report}")
            if self._options.markdown:
                self._options.markdown.write_text(report.format_markdown(), encoding="utf-8")
            if self._options.svg:
                self._options.svg.write_text(report.format_svg(), encoding="utf-8")
        if self._failed_names:
            names = escape_control_characters(", ".join(self._failed_names))
            sys.exit(f"error: these cases failed, and are not in the results: {names}")
        if not self._results:
            sys.exit("error: no case was selected")
