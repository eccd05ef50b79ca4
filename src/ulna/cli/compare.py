"""`ulna compare`."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import click

from ulna.backends import list_backend_names
from ulna.cli import console, options
from ulna.cli.options import InputOptions, ModelOptions
from ulna.errors import InputError


@click.command("compare")
@options.model_options
@options.input_options
@click.option(
    "--against",
    default="reference",
    metavar="NAME|FILE",
    help="Another backend, onnxruntime, litert, or another version of the model.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="X",
    help="For floats, relative to a tensor's maximum magnitude; for two models, to its norm.",
)
@options.file_option("--html", help="For two models, write a plot of each layer's error.")
@options.json_option
def compare_outputs(
    model_options: ModelOptions,
    input_options: InputOptions,
    against: str,
    tolerance: float | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Find where two backends, engines or versions of a model diverge."""
    if _is_model_path(against):
        _compare_models(model_options, input_options, Path(against), tolerance, html, as_json)
    elif html:
        raise InputError(f"--html requires --against to be a model file, not {against!r}")
    else:
        _compare_backends(model_options, input_options, against, tolerance, as_json)


def _is_model_path(against: str) -> bool:
    from ulna.tools.benchmark.peers import PEERS

    path = Path(against)
    if against in PEERS or against in list_backend_names():
        return False
    return path.exists() or path.suffix.lower() in (".onnx", ".tflite")


def _compare_models(
    model_options: ModelOptions,
    input_options: InputOptions,
    candidate_path: Path,
    tolerance: float | None,
    html: Path | None,
    as_json: bool,
) -> None:
    from ulna.quantization.comparison import LoadedModel, compare_models
    from ulna.quantization.feed_files import Feed, FeedFiles
    from ulna.quantization.files import validate_destination

    reference = LoadedModel(model_options.model, model_options.load_model())
    candidate_options = dataclasses.replace(model_options, model=candidate_path)
    candidate = LoadedModel(candidate_path, candidate_options.load_model())
    if html:
        validate_destination(reference.path, html)
        validate_destination(candidate.path, html)
    feeds: Iterable[Feed]
    if any(Path(argument).is_dir() for argument in input_options.inputs):
        feeds = FeedFiles(reference.model, input_options.inputs, input_options.preprocessing)
    else:
        feeds = [sample.feed for sample in input_options.read_samples(reference.model)]
    report = compare_models(reference, candidate, feeds)
    if html:
        html.write_text(report.to_html(), encoding="utf-8")
    console.print_result(report, as_json=as_json)
    for output in report.outputs:
        if tolerance is not None and not output.relative_error <= tolerance:
            console.exit_with_error(
                f"output {output.name!r} has a relative error of {output.relative_error:.3g}, "
                f"above the tolerance of {tolerance:g}"
            )


def _compare_backends(
    model_options: ModelOptions,
    input_options: InputOptions,
    against: str,
    tolerance: float | None,
    as_json: bool,
) -> None:
    from ulna.tools.benchmark.peers import PEERS
    from ulna.tools.compare import compare_steps

    backend = model_options.backend
    if backend in PEERS and against in PEERS:
        raise InputError(
            f"no format is supported by both engines, {backend} and {against}\n"
            "  help: compare each with one of Ulna's backends"
        )
    if backend == against:
        raise InputError(f"both sides are {against}\n  help: name another with --against")
    # The backend that fuses layers defines the steps, so it must be the one that loads the model.
    if backend in PEERS or (backend == "reference" and against not in PEERS):
        model_options = dataclasses.replace(model_options, backend=against)
        against = backend
    model = model_options.load_model()
    feed = input_options.read_feed(model)
    with console.show_progress("Comparing") as on_progress:
        comparison = compare_steps(model, feed, against, tolerance, on_progress)
    console.print_result(comparison, as_json=as_json)
    if comparison.first_divergence:
        console.exit_with_error(comparison.summary)
    if not as_json:
        console.print_result(f"\n{comparison.summary}")
