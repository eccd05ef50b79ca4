"""`ulna compile`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from ulna._text import escape_control_characters, format_bytes
from ulna.cli import console, options
from ulna.errors import InputError

type _Shape = tuple[int, ...]


@click.command("compile")
@click.argument("model", type=options.PATH)
@options.file_option("--output", "-o", help="By default, the model's name with the suffix .ulna.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["ulna", "c"]),
    default="ulna",
    help="c writes an object file and a header, for one target and static shapes.",
)
@click.option(
    "--target",
    metavar="NAMES",
    help="The CPUs, such as avx2,avx512-vnni,cortex-a76. By default, this machine's.",
)
@options.shape_option
@click.option("--threads", type=int, metavar="N", help="The thread count to tune for.")
@options.precision_option
@options.signature_option
def compile_model(
    model: Path,
    output: Path | None,
    output_format: str,
    target: str | None,
    shape: tuple[str, ...],
    threads: int | None,
    precision: str,
    signature: str | None,
) -> None:
    """Compile a model ahead of time, to a file that runs without the compiler."""
    targets = None if target is None else options.split_list(target)
    shape_sets = _parse_shape_sets(shape, lambda: options.read_input_names(model, signature))
    if output_format == "c":
        from ulna.tools.c_export.api import export_c

        if (targets is not None and len(targets) != 1) or len(shape_sets) > 1:
            raise InputError("--format c takes one --target, and one --shape per input")
        paths: Sequence[Path] = export_c(
            model,
            output or Path(model.stem),
            target=targets[0] if targets else None,
            shapes=shape_sets[0] if shape_sets else None,
            threads=threads,
            precision=precision,
            signature=signature,
        )
    else:
        from ulna.tools.aot.api import compile_file

        paths = [output or Path(f"{model.stem}.ulna")]
        compile_file(
            model,
            paths[0],
            targets=targets,
            shapes=shape_sets,
            threads=threads,
            precision=precision,
            signature=signature,
        )
    for path in paths:
        _report_file(path)


def _report_file(path: Path) -> None:
    size = format_bytes(path.stat().st_size)
    console.print_result(f"wrote {escape_control_characters(str(path))} ({size})")


def _parse_shape_sets(
    arguments: Sequence[str], read_input_names: Callable[[], list[str]]
) -> list[dict[str, _Shape]]:
    """Group `--shape` arguments. Set n has each input's nth shape, or else its only one.

    Unnamed shapes go to the inputs that have no named one, in order and then again from the first.
    """
    shapes_by_name: dict[str, list[_Shape]] = defaultdict(list)
    unnamed_shapes: list[_Shape] = []
    for argument in arguments:
        name, separator, dims = argument.rpartition("=")
        (shapes_by_name[name] if separator else unnamed_shapes).append(options.parse_shape(dims))
    if unnamed_shapes:
        remaining_names = [name for name in read_input_names() if name not in shapes_by_name]
        if not remaining_names:
            raise InputError("--shape gives an unnamed shape, but every input has a named one")
        for index, shape in enumerate(unnamed_shapes):
            shapes_by_name[remaining_names[index % len(remaining_names)]].append(shape)
    counts = {name: len(shapes) for name, shapes in shapes_by_name.items()}
    set_count = max(counts.values(), default=0)
    if not set(counts.values()) <= {1, set_count}:
        raise InputError(f"--shape must give each input 1 or {set_count} shapes, not {counts}")
    return [
        {name: shapes[index % len(shapes)] for name, shapes in shapes_by_name.items()}
        for index in range(set_count)
    ]
