"""`ulna bench`."""

from typing import Final

import click

from ulna.cli import console, options
from ulna.cli.options import InputOptions, ModelOptions
from ulna.errors import InputError

_RANDOM_FEED_COUNT: Final = 4
"""Repeating a single input would give unrealistic cache hit and branch prediction rates."""


@click.command("bench")
@options.model_options
@options.input_options
@click.option(
    "--against",
    default="",
    metavar="ENGINES",
    help="Also time any of onnxruntime,litert,openvino,mnn.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2,
    metavar="S",
    help="The measurement time per engine.",
)
@options.json_option
def benchmark_model(
    model_options: ModelOptions,
    input_options: InputOptions,
    against: str,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure a model's load time, latency and memory."""
    from ulna.tools.benchmark.comparison import BenchmarkConfig
    from ulna.tools.benchmark.peers import get_peer
    from ulna.tools.benchmark.report import measure_model
    from ulna.tools.io.random_inputs import make_random_feed

    peer_names = options.split_list(against)
    for name in peer_names:
        get_peer(name)  # Rejects an unknown name before the model is compiled.
    if peer_names and model_options.signature:
        raise InputError("--against supports only a file's first signature; omit --signature")
    model = model_options.load_model()
    feeds = [sample.feed for sample in input_options.read_samples(model)]
    if not input_options.inputs:
        feeds += [make_random_feed(model, seed) for seed in range(1, _RANDOM_FEED_COUNT)]
    if len({tuple(array.shape for array in feed.values()) for feed in feeds}) > 1:
        raise InputError("the inputs have different shapes\n  help: select one with --shape")
    config = BenchmarkConfig(seconds_per_round=seconds / BenchmarkConfig.rounds)
    with console.show_progress("Timing") as on_progress:
        report = measure_model(
            model,
            path=model_options.model,
            load_options=model_options.load_options,
            feeds=feeds,
            peer_names=peer_names,
            config=config,
            on_progress=on_progress,
        )
    console.print_result(report, as_json=as_json)
