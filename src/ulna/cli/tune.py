"""`ulna tune`."""

import click

from ulna.cli import console, options
from ulna.cli.options import InputOptions, ModelOptions


@click.command("tune")
@options.model_options
@options.input_options
@click.option(
    "--timeout", type=float, default=60, metavar="SECONDS", help="Limit the time of the search."
)
@options.json_option
def tune_model(
    model_options: ModelOptions, input_options: InputOptions, timeout: float, as_json: bool
) -> None:
    """Find a model's fastest GPU kernels, and keep them for later loads."""
    from ulna.tools.tuning import tune

    model = model_options.load_model()
    report = tune(model, input_options.read_feed(model), timeout=timeout)
    console.print_result(report, as_json=as_json)
