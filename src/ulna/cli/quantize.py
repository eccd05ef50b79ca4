"""`ulna quantize`."""

from pathlib import Path
from typing import Any

import click

import ulna
from ulna.cli import console, options
from ulna.cli.options import ModelOptions
from ulna.errors import InputError
from ulna.tools.io.preprocessing import Preprocessing


@click.command("quantize")
@click.argument("model", type=options.PATH)
@click.argument(
    "calibration",
    nargs=-1,
    type=click.Path(readable=False),
    metavar="[DIRECTORY|FILE|NAME=FILE|NAME=NUMBER]...",
)
@options.file_option("-o", "--output", required=True, help="The quantized ONNX model to write.")
@click.option(
    "--mode",
    type=click.Choice(["static", "dynamic", "blockwise"]),
    default="static",
    help="Only static requires calibration data.",
)
@click.option(
    "--float-budget",
    type=float,
    default=0.15,
    metavar="X",
    help="The fraction of the time and size that sensitive layers may add by staying in float.",
)
@click.option("--exclude", multiple=True, metavar="LAYER", help="Leave it in float. Repeatable.")
@click.option("--bits", type=int, default=4, metavar="N", help="For blockwise weights: 4 or 8.")
@click.option("--block-size", type=int, default=32, metavar="N", help="For blockwise weights.")
@options.threads_option
@options.shape_option
@options.preprocessing_options
@options.file_option("--html", help="Write a plot of each layer's error.")
@options.json_option
def quantize_model(
    model: Path,
    calibration: tuple[str, ...],
    output: Path,
    threads: int | None,
    shape: tuple[str, ...],
    preprocessing: Preprocessing,
    html: Path | None,
    as_json: bool,
    **quantize_options: Any,
) -> None:
    """Quantize a float ONNX model, and report the error of each layer."""
    from ulna.quantization.feed_files import FeedFiles
    from ulna.quantization.files import validate_destination

    feeds = None
    if calibration:
        model_options = ModelOptions(model, "cpu", threads, "float32", shape, signature=None)
        feeds = FeedFiles(model_options.load_model(), calibration, preprocessing)
    if html:
        validate_destination(model, html)
        if html.resolve() == output.resolve():
            raise InputError(f"--html and --output are the same file, {output}")
    report = ulna.quantize(model, output, feeds, threads=threads, **quantize_options)
    if html:
        html.write_text(report.to_html(), encoding="utf-8")
    console.print_result(report, as_json=as_json)
