"""The `ulna` command. Each subcommand has a module, and imports its dependencies when it runs."""

import os
from collections.abc import Sequence

import click

import ulna
from ulna import _progress
from ulna.cli import (
    batch,
    bench,
    cache,
    compare,
    compile,
    console,
    devices,
    exec,
    generate,
    inspect,
    profile,
    quantize,
    run,
    tune,
)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_completion_script(shell: str) -> None:
    """Print the completion script for a shell."""
    from click.shell_completion import shell_complete

    shell_complete(dispatch_command, {}, "ulna", "_ULNA_COMPLETE", f"{shell}_source")


@click.group(
    commands=[
        run.run_model,
        generate.generate_text,
        inspect.inspect_model,
        bench.benchmark_model,
        profile.profile_model,
        compare.compare_outputs,
        compile.compile_model,
        quantize.quantize_model,
        tune.tune_model,
        devices.list_devices,
        cache.manage_cache,
        batch.run_batch,
        exec.execute_script,
        print_completion_script,
    ],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(ulna.__version__, message="ulna %(version)s")
def dispatch_command() -> None:
    """Run, inspect and benchmark ONNX and TFLite models."""


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault(_progress.VARIABLE, "1")
    with console.report_diagnostics():
        dispatch_command(arguments, prog_name="ulna")
