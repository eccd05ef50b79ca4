"""How a second version of a model differs from the first, as text and as an HTML page."""

import math
from dataclasses import dataclass
from typing import Final

import jinja2

from ulna._text import (
    format_bytes,
    format_count,
    format_duration,
    format_key_values,
    format_table,
    truncate_name,
)

_MAX_PLOTTED_DB: Final = 80


@dataclass(frozen=True)
class ModelSummary:
    path: str
    size_bytes: int
    seconds: float | None
    """The median time of one inference on Ulna, or `None` without feeds."""


@dataclass(frozen=True)
class OutputReport:
    name: str
    relative_error: float
    """The Euclidean norm of the difference over that of the reference."""
    snr_db: float


@dataclass(frozen=True)
class LayerReport:
    name: str
    op_type: str
    is_float: bool
    snr_db: float | None
    """The signal-to-noise ratio of the layer's output, with the errors of earlier layers."""
    isolated_snr_db: float | None = None
    """That of the model's outputs if only the layers that read this layer's input are quantized."""


@dataclass(frozen=True)
class ComparisonReport:
    """The result of `ulna.quantize`. `print` shows it as tables."""

    reference: ModelSummary
    candidate: ModelSummary
    feed_count: int
    """The number of feeds that the errors were measured on."""
    outputs: list[OutputReport]
    layers: list[LayerReport]
    float_layers: list[str]

    def __str__(self) -> str:
        sections = [
            format_table(_LAYER_HEADER, self._list_layer_rows()) if self.layers else "",
            format_table(_OUTPUT_HEADER, self._list_output_rows()) if self.outputs else "",
            format_key_values(self._list_summary_rows()),
        ]
        return "\n\n".join(filter(None, sections))

    def to_html(self) -> str:
        """Return a self-contained page that plots the signal-to-noise ratio of each layer."""
        loader = jinja2.PackageLoader("ulna.quantization", ".")
        template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
        return template.render(
            report=self,
            summary_rows=self._list_summary_rows(),
            output_rows=self._list_output_rows(),
            format_decibels=_format_decibels,
            to_percent=_to_plot_percent,
            max_decibels=_MAX_PLOTTED_DB,
        )

    def _list_layer_rows(self) -> list[tuple[str, ...]]:
        return [
            (
                truncate_name(layer.name),
                layer.op_type,
                "float" if layer.is_float else "integer",
                _format_decibels(layer.snr_db),
                _format_decibels(layer.isolated_snr_db),
            )
            for layer in self.layers
        ]

    def _list_output_rows(self) -> list[tuple[str, ...]]:
        return [
            (truncate_name(x.name), f"{x.relative_error:.3%}", _format_decibels(x.snr_db))
            for x in self.outputs
        ]

    def _list_summary_rows(self) -> list[tuple[str, str]]:
        before, after = self.reference, self.candidate
        rows = [
            ("models", f"{before.path} -> {after.path}"),
            ("size", f"{format_bytes(before.size_bytes)} -> {format_bytes(after.size_bytes)}"),
        ]
        if before.seconds and after.seconds:
            times = f"{format_duration(before.seconds)} -> {format_duration(after.seconds)}"
            rows.append(("time", f"{times} ({before.seconds / after.seconds:.2f}x)"))
        if self.layers:
            rows.append(("float layers", f"{len(self.float_layers)} of {len(self.layers)}"))
        rows.append(("measured on", format_count(self.feed_count, "feed")))
        return rows


_LAYER_HEADER: Final = ("layer", "op", "weights", ">SNR", ">isolated SNR")
_OUTPUT_HEADER: Final = ("output", ">relative error", ">SNR")


def to_decibels(squared_relative_error: float) -> float:
    if squared_relative_error == 0:
        return math.inf
    return -10 * math.log10(squared_relative_error)


def _format_decibels(decibels: float | None) -> str:
    return "" if decibels is None else f"{decibels:.1f} dB"


def _to_plot_percent(decibels: float) -> float:
    return round(100 * min(decibels / _MAX_PLOTTED_DB, 1), 1) if decibels > 0 else 0
