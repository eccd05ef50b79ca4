"""`ulna run`."""

import logging
from pathlib import Path

import click

from ulna._text import escape_control_characters
from ulna.cli import console, options
from ulna.cli.options import InputOptions, ModelOptions
from ulna.errors import InputError


@click.command("run")
@options.model_options
@options.input_options
@options.file_option("--labels", help="The class labels, as text, JSON or CSV.")
@options.count_option("--top", default=options.DEFAULT_TOP_K, help="Print the top N classes.")
@options.file_option("--output", "-o", help="Save the outputs, as .npy or .npz.")
@options.json_option
def run_model(
    model_options: ModelOptions,
    input_options: InputOptions,
    labels: Path | None,
    top: int,
    output: Path | None,
    as_json: bool,
) -> None:
    """Run a model on images, audio or arrays."""
    from ulna.tools.io import arrays
    from ulna.tools.io.labels import read_labels
    from ulna.tools.io.outputs import OutputDecoder

    if output and output.suffix.lower() not in arrays.SUFFIXES:
        raise InputError(f"--output must be a .npy or .npz file, not {output}")
    class_labels = read_labels(labels) if labels else None
    model = model_options.load_model()
    if output and output.suffix.lower() == ".npy" and len(model.outputs) != 1:
        raise InputError(f"the model has {len(model.outputs)} outputs: save them as .npz")
    samples = input_options.read_samples(model)
    if output and len(samples) > 1:
        raise InputError(f"{output} can hold the outputs of 1 inference, not of {len(samples)}")
    if model.inputs and not input_options.inputs:
        logging.getLogger(__name__).warning("no inputs were provided, so random inputs are used")

    decoder = OutputDecoder(model, class_labels, top)
    results = []
    for sample in samples:
        with console.show_progress(f"Running on {sample.name}"):
            model.reset()
            outputs = model.run(sample.feed)
        reports = decoder.describe_outputs(outputs, sample.source_region)
        results.append({"input": sample.name, "outputs": reports})
        if output:
            arrays.write_arrays(output, outputs)
        if not as_json:
            if len(samples) > 1:
                console.print_result(f"== {escape_control_characters(sample.name)}")
            console.print_result("\n".join(map(str, reports)))
    if as_json:
        console.print_result(results if len(results) > 1 else results[0], as_json=True)
