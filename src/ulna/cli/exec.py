"""`ulna exec`."""

import json
import os
import shutil
import sys
from pathlib import Path

import click

from ulna import compat
from ulna.cli.options import split_list
from ulna.compat.settings import OPTIONS_VARIABLE, resolve_load_options
from ulna.runtime.settings import BackendList


# Arguments after the script's name are passed to the script.
@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument(
    "command", nargs=-1, required=True, type=click.Path(readable=False), metavar="SCRIPT [ARG]..."
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module.")
@click.option("--backend", metavar="NAME", help="Use this backend or list, as in other commands.")
@click.option("--threads", type=int, metavar="N", help="Override the script's thread count.")
@click.option(
    "--precision",
    metavar="TYPE",
    help="float16 allows half-precision storage, and mixed16 16-bit products.",
)
def execute_script(
    command: tuple[str, ...],
    is_module: bool,
    backend: str | None,
    threads: int | None,
    precision: str | None,
) -> None:
    """Run an ONNX Runtime or LiteRT program on Ulna, unchanged.

    SCRIPT is a Python file, or else a command on PATH, such as uvicorn.
    """
    values = {
        "backend": backend and split_list(backend),
        "threads": threads,
        "precision": precision,
    }
    compat.overrides.update({name: value for name, value in values.items() if value is not None})
    if compat.overrides:
        # Validate the options here, since the script might catch and suppress the error.
        BackendList.from_settings(resolve_load_options())
    search_path = str(Path(compat.__file__).with_name("python-path")), os.environ.get("PYTHONPATH")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        OPTIONS_VARIABLE: json.dumps(compat.overrides),
    }
    # A new process gives the script its usual signal handlers, `__main__` and exit status.
    arguments = [sys.executable, "-m", *command] if is_module else _resolve_command(*command)
    if os.name == "posix":
        os.execve(arguments[0], arguments, environment)
    import subprocess

    raise SystemExit(subprocess.call(arguments, env=environment))


def _resolve_command(script: str, *arguments: str) -> list[str]:
    """Return the command line for a Python script, or else for the executable `script` on PATH."""
    path = Path(script)
    is_local_script = path.is_file() or (path / "__main__.py").is_file()
    if not is_local_script and (executable := shutil.which(script)):
        return [executable, *arguments]
    return [sys.executable, "--", script, *arguments]
