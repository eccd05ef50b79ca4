"""Benchmark Ulna against its peers on a directory of models."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import ulna
from benchmarks import cases, harness
from ulna.tools.benchmark import comparison, peers
from ulna.tools.io.images import ImageLayout


def measure_case(
    case: cases.Case, session: harness.Session, precision: str
) -> tuple[str, comparison.BenchmarkResult]:
    """Return the group of `case`, and its timings on each peer that supports it."""
    model = ulna.load(case.path, threads=session.threads, precision=precision)
    feeds = case.make_feeds(model)
    is_quantized = comparison.is_quantized(model, feeds[0])
    model_format = peers.get_model_format(model.engine.file)
    peer_names = [
        name
        for name in session.peer_names
        if model_format in peers.get_peer(name).formats
        and (name != "mnn" or (is_image_classifier(model) and not is_quantized))
    ]
    group = case.group or ("quantized" if is_quantized else "float")
    return group, comparison.run_benchmark(model, case.path, feeds, peer_names, session.config)


def is_image_classifier(model: ulna.Model) -> bool:
    match model.inputs, model.outputs:
        case [image], [scores]:
            return bool(ImageLayout.from_spec(image)) and len(scores.shape) == 2
    return False


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = harness.make_parser(__doc__, default_peers=",".join(peers.PEERS))
    parser.add_argument("directory", nargs="?", type=Path, default=cases.DATA_DIRECTORY / "models")
    parser.add_argument(
        "--precision",
        default="float32",
        help="Ulna's; with any but float32, peers use their default and the error is reported",
    )
    options = parser.parse_args(arguments)
    if not options.directory.is_dir():
        parser.error(f"{options.directory} is not a directory")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    session = harness.Session(options, reduced_precision=options.precision != "float32")
    for case in cases.list_cases(options.directory):
        if session.is_selected(case.name, case.group):
            session.run_case(case.name, partial(measure_case, case, session, options.precision))
    session.report_results()


if __name__ == "__main__":
    main()
