"""`ulna inspect`."""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ulna.cli import console, options
from ulna.cli.options import InputOptions, ModelOptions
from ulna.errors import InputError

if TYPE_CHECKING:
    from ulna.ir.dims import DimBindings


@click.command("inspect")
@options.model_options
@options.input_options
@click.option("--target", metavar="NAME", help="Compile for another CPU, such as cortex-a76.")
@click.option("--asm", is_flag=True, help="Print only the generated assembly.")
@click.option("--memory", is_flag=True, help="List each tensor's allocation.")
@options.file_option("--dot", help="Write the graph of steps, for Graphviz.")
@options.json_option
def inspect_model(
    model_options: ModelOptions,
    input_options: InputOptions,
    target: str | None,
    asm: bool,
    memory: bool,
    dot: Path | None,
    as_json: bool,
) -> None:
    """Show a model's inputs, outputs, steps, placement and memory."""
    from ulna.tools.inspection import cross_compilation
    from ulna.tools.inspection.report import describe_model
    from ulna.tools.io import random_inputs

    if asm and (memory or dot or as_json):
        raise InputError("--asm cannot be combined with --memory, --dot or --json")
    is_cross_compiled = asm or target is not None
    if is_cross_compiled:
        if model_options.backend != "cpu":
            raise InputError(
                f"--target and --asm require the cpu backend, not {model_options.backend!r}"
            )
        model_options = dataclasses.replace(model_options, backend="reference")
    model = model_options.load_model()
    try:
        arguments = random_inputs.prepare_arguments(model, input_options.read_feed(model))
    except random_inputs.UnknownShapesError:
        logging.getLogger(__name__).warning("dynamic dimensions are unbound; set them with --shape")
        arguments = None
    with console.show_progress("Compiling"):
        engine = model.engine
        if is_cross_compiled:
            engine = cross_compilation.create_engine(engine, target)
        if arguments is None:
            specialization = engine.get_generic_specialization()
            bound_dims: DimBindings = {}
        else:
            specialization, bound_dims = engine.get_specialization(arguments)
        if asm:
            assembly = cross_compilation.emit_assembly(specialization)
        else:
            report = describe_model(model, specialization, bound_dims)
    if asm:
        console.print_result(assembly)
        return
    if dot:
        dot.write_text(report.format_graphviz(), encoding="utf-8")
    console.print_result(report, as_json=as_json)
    if memory and not as_json:
        console.print_result(f"\n{report.format_memory_table()}")
