"""Formats benchmark results as text, as a Markdown table and as a chart."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from importlib.metadata import version

from ulna._text import (
    escape_control_characters,
    format_count,
    format_duration,
    format_si,
    format_table,
)
from ulna.backends.cpu import CpuBackend, peak
from ulna.backends.protocol import Options
from ulna.codegen.llvm import jit
from ulna.platform.threads import count_available_cores
from ulna.tools.benchmark.comparison import ULNA, BenchmarkResult
from ulna.tools.benchmark.peers import PEERS

_MAX_TICKS = 8
_LABEL_WIDTH_PX = 270
_PLOT_WIDTH_PX = 470
_ROW_HEIGHT_PX = 19
# These colors are legible on both light and dark pages.
_TEXT_COLOR = "#7d8596"
_FASTER_COLOR = "#4470e0"
_SLOWER_COLOR = "#e8872b"


@dataclass(frozen=True)
class CaseResult:
    name: str
    group: str
    timings: BenchmarkResult


@dataclass(frozen=True)
class Report:
    """The results of all the cases of one run."""

    results: Sequence[CaseResult]
    threads: int

    def __str__(self) -> str:
        notes = map(escape_control_characters, self._generate_notes())
        return "\n".join([format_table(self._make_header(), self._generate_rows()), "", *notes])

    def format_markdown(self) -> str:
        header = self._make_header()
        rows = [
            [heading.removeprefix(">") for heading in header],
            ["--:" if heading.startswith(">") else "---" for heading in header],
            *(list(map(_escape_markdown, row)) for row in self._generate_rows()),
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([table, *map(_escape_markdown, self._generate_notes())]) + "\n"

    def format_svg(self) -> str:
        """Return a bar chart of the ratios, by group."""
        max_ratio = max((result.timings.ratio or 0 for result in self.results), default=0)
        interval = next(x for x in (0.5, 1, 2, 5, 10, 100, 1e6) if max_ratio <= x * _MAX_TICKS)
        ticks = [interval * index for index in range(int(max(max_ratio, 1) / interval) + 2)]
        pixels_per_unit = _PLOT_WIDTH_PX / ticks[-1]
        y = 44
        bars = []
        for group, results in self._group_results().items():
            y += _ROW_HEIGHT_PX + 8
            heading = f"{group}: geometric mean {_compute_mean_ratio(results):.2f}x"
            bars.append(
                _format_text(
                    _LABEL_WIDTH_PX - 8, y, heading, 'text-anchor="end" font-weight="bold"'
                )
            )
            for result in sorted(results, key=lambda result: -result.timings.ratio):
                y += _ROW_HEIGHT_PX
                bars += _format_bar(result, y, pixels_per_unit)
        gridlines = []
        for tick in sorted({*ticks, 1}):
            x = _LABEL_WIDTH_PX + tick * pixels_per_unit
            opacity = 1 if tick == 1 else 0.2
            gridlines += [
                f'<path d="M{x:.1f} 54V{y + 8}" stroke="{_TEXT_COLOR}" opacity="{opacity}"/>',
                _format_text(x, 48, f"{tick:g}x", 'text-anchor="middle"'),
            ]
        start_tag = (
            '<svg xmlns="http://www.w3.org/2000/svg" '
            f'viewBox="0 0 {_LABEL_WIDTH_PX + _PLOT_WIDTH_PX + 50} {y + 16}" '
            f'font-family="system-ui, sans-serif" font-size="12" fill="{_TEXT_COLOR}">'
        )
        title = f"Ulna's speedup over the fastest peer, on {format_count(self.threads, 'thread')}"
        title_element = _format_text(
            _LABEL_WIDTH_PX, 20, title, 'font-size="14" font-weight="bold"'
        )
        return "\n".join([start_tag, title_element, *gridlines, *bars, "</svg>\n"])

    @property
    def _peer_names(self) -> list[str]:
        timed_names = {name for result in self.results for name in result.timings.seconds}
        return [name for name in PEERS if name in timed_names]

    @property
    def _has_errors(self) -> bool:
        return any(result.timings.relative_errors for result in self.results)

    def _group_results(self) -> dict[str, list[CaseResult]]:
        """Group the results that have a ratio."""
        groups: dict[str, list[CaseResult]] = {}
        for result in self.results:
            if result.timings.ratio:
                groups.setdefault(result.group, []).append(result)
        return groups

    def _make_header(self) -> list[str]:
        peer_titles = [f">{PEERS[name].title}" for name in self._peer_names]
        error_headings = [">Ulna error", ">peer error"] if self._has_errors else []
        return ["model", ">Ulna", *peer_titles, ">ratio", ">peak", *error_headings]

    def _generate_rows(self) -> Iterator[list[str]]:
        for result in self.results:
            timings = result.timings
            row = [result.name]
            for name in ULNA, *self._peer_names:
                row.append(
                    format_duration(timings.seconds[name]) if name in timings.seconds else ""
                )
            row.append(f"{timings.ratio:.2f}" if timings.ratio else "")
            row.append(f"{timings.peak_utilization:.0%}" if timings.peak_utilization else "")
            if self._has_errors:
                errors = map(timings.relative_errors.get, (ULNA, timings.fastest_peer))
                row += ["" if error is None else f"{error:.1e}" for error in errors]
            yield row

    def _generate_notes(self) -> Iterator[str]:
        for group, results in self._group_results().items():
            worst = min(results, key=lambda result: result.timings.ratio)
            yield (
                f"{group}: a geometric mean of {_compute_mean_ratio(results):.2f} over "
                f"{len(results)}; the lowest is {worst.timings.ratio:.2f}, for {worst.name}."
            )
        for result in self.results:
            for reason in result.timings.skipped_peers.values():
                yield f"Skipped for {result.name}: {reason.splitlines()[0]}"
        if self._has_errors:
            yield (
                "Peers use their default precision. "
                "Errors are relative L2 norms against float32, for Ulna and the fastest peer."
            )
        peers = [PEERS[name] for name in self._peer_names]
        versions = ", ".join(f"{peer.title} {version(peer.package)}" for peer in peers)
        yield f"{describe_host(self.threads)} Peers: {versions or 'none'}."


def describe_host(threads: int) -> str:
    """Name the processor and the target, and measure their peak throughput."""
    target = CpuBackend(Options(threads)).compiler.target
    throughput = peak.measure_peak(target, min(threads, count_available_cores()))
    return (
        f"{format_count(threads, 'thread')} of {jit.get_host_cpu_name()} ({target.name}), "
        f"peaking at {format_si(throughput.float_multiply_adds)}MAC/s in float32 and "
        f"{format_si(throughput.integer_multiply_adds)}MAC/s in int8."
    )


def _compute_mean_ratio(results: Sequence[CaseResult]) -> float:
    return statistics.geometric_mean(result.timings.ratio for result in results)


def _format_bar(result: CaseResult, y: int, pixels_per_unit: float) -> list[str]:
    ratio = result.timings.ratio
    width = ratio * pixels_per_unit
    color = _FASTER_COLOR if ratio >= 1 else _SLOWER_COLOR
    return [
        _format_text(_LABEL_WIDTH_PX - 8, y, result.name, 'text-anchor="end"'),
        f'<rect x="{_LABEL_WIDTH_PX}" y="{y - 11}" width="{width:.1f}" height="14" rx="2" '
        f'fill="{color}"/>',
        _format_text(_LABEL_WIDTH_PX + width + 6, y, f"{ratio:.2f}x"),
    ]


def _format_text(x: float, y: float, text: str, attributes: str = "") -> str:
    content = escape(escape_control_characters(text))
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{content}</text>'


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|\b_|_\b)", r"\\\1", escape_control_characters(text))
