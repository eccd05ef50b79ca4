"""The arguments and options that commands share."""

import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import click

import ulna
from ulna.cli import console
from ulna.errors import InputError
from ulna.formats.file import ModelFile
from ulna.runtime.model import is_compiled_path
from ulna.tools.io.preprocessing import Preprocessing, ResizeMode

if TYPE_CHECKING:
    from ulna.tools.io.feeds import Sample
    from ulna.tools.io.random_inputs import Feed

type Command = Callable[..., None]
type CommandDecorator = Callable[[Command], Command]

DEFAULT_TOP_K: Final = 5
PATH: Final = click.Path(readable=False, path_type=Path)
"""Enables shell completion only. The code that opens the path reports any error."""

file_option: Final = functools.partial(click.option, type=PATH, metavar="FILE")
count_option: Final = functools.partial(click.option, type=click.IntRange(1), metavar="N")
json_option: Final = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as JSON."
)
threads_option: Final = click.option(
    "--threads", type=int, metavar="N", help="By default, one per available core."
)
backend_option: Final = click.option(
    "--backend",
    default="cpu",
    metavar="NAME",
    help="cpu, gpu, reference or a plug-in; or a list, such as gpu,cpu.",
)
precision_option: Final = click.option(
    "--precision",
    default="float32",
    metavar="TYPE",
    help="float16 allows half-precision storage, and mixed16 16-bit products.",
)
signature_option: Final = click.option(
    "--signature", metavar="NAME", help="One of a TFLite file's signatures."
)
shape_option: Final = click.option(
    "--shape",
    multiple=True,
    metavar="[NAME=]SIZES",
    help="Set an input's shape, such as 1,3,480,640. Repeatable.",
)


@dataclass(frozen=True)
class ModelOptions:
    """The model's path, and the options that determine how it is compiled."""

    model: Path
    backend: str
    threads: int | None
    precision: str
    shape: tuple[str, ...]
    signature: str | None

    def load_model(self) -> ulna.Model:
        return ulna.load(self.model, **self.load_options)

    @functools.cached_property
    def load_options(self) -> dict[str, Any]:
        """The keyword arguments for `ulna.load`."""
        return {
            "backend": split_list(self.backend),
            "threads": self.threads,
            "precision": self.precision,
            "shapes": self._parse_shapes(),
            "signature": self.signature,
        }

    def _parse_shapes(self) -> dict[str, tuple[int, ...]]:
        """Map input names to shapes. Unnamed shapes go to the remaining inputs, in order."""
        shapes = {}
        unnamed_shapes = []
        for argument in self.shape:
            name, separator, dims = argument.rpartition("=")
            if separator:
                shapes[name] = parse_shape(dims)
            else:
                unnamed_shapes.append(parse_shape(dims))
        if unnamed_shapes:
            input_names = read_input_names(self.model, self.signature)
            remaining_names = [name for name in input_names if name not in shapes]
            if len(unnamed_shapes) > len(remaining_names):
                raise InputError(
                    f"--shape gives {len(unnamed_shapes)} unnamed shapes, "
                    f"but the remaining inputs are {remaining_names}"
                )
            shapes.update(zip(remaining_names, unnamed_shapes, strict=False))
        return shapes


@dataclass(frozen=True)
class InputOptions:
    """The input arguments of a command, and their preprocessing."""

    preprocessing: Preprocessing
    inputs: tuple[str, ...]

    def read_samples(self, model: ulna.Model) -> list[Sample]:
        """Return one sample per inference, or one random sample if there are no arguments."""
        from ulna.tools.io.feeds import InputLoader, Sample
        from ulna.tools.io.random_inputs import make_random_feed

        with console.show_progress("Preparing the inputs"):
            if self.inputs:
                return InputLoader(model, self.preprocessing).read_arguments(self.inputs)
            return [Sample("random inputs", make_random_feed(model))]

    def read_feed(self, model: ulna.Model) -> Feed:
        """Return the feed for a command that runs a single inference."""
        samples = self.read_samples(model)
        if len(samples) > 1:
            raise InputError(f"this command takes the inputs of 1 inference, not of {len(samples)}")
        return samples[0].feed


def read_input_names(path: Path, signature: str | None) -> list[str]:
    """Return the input names of the model file `path`, without compiling it."""
    from ulna.formats import open_source

    if is_compiled_path(path):
        return [spec.name for spec in ulna.load(path).inputs]
    file = ModelFile.open(path)
    try:
        return [spec.name for spec in open_source(file, signature).signature.inputs]
    except ulna.UlnaError as error:
        raise type(error)(f"cannot load {file.name}: {error}") from error


def split_list(text: str) -> list[str]:
    """Split a comma-separated option value."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _split_numbers(text: str) -> list[str]:
    return re.split(r"\s*[,x]\s*|\s+", text.strip("[](), "))


def parse_shape(text: str) -> tuple[int, ...]:
    dims = _split_numbers(text)
    if not all(re.fullmatch(r"[0-9]{1,12}", dim) for dim in dims):
        raise InputError(f"--shape must be a list of integers, such as 1,3,224,224, not {text!r}")
    return tuple(map(int, dims))


def _parse_channel_values(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, _split_numbers(text)))
    except ValueError:
        raise click.BadParameter(
            f"expected a number or one per channel, such as 0.485,0.456,0.406, not {text!r}"
        ) from None


def _group_parameters(name: str, group_class: type, *decorators: Any) -> CommandDecorator:
    """Return a decorator that adds parameters to a command, and passes them as one object.

    The parameters must match the fields of the dataclass `group_class`. The command receives the
    instance as the keyword argument `name`.
    """

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_command(**values: Any) -> None:
            field_names = [field.name for field in dataclasses.fields(group_class)]
            group = group_class(**{key: values.pop(key) for key in field_names})
            command(**{name: group}, **values)

        decorated: Command = invoke_command
        for decorator in reversed(decorators):
            decorated = decorator(decorated)
        return decorated

    return decorate_command


model_options: Final = _group_parameters(
    "model_options",
    ModelOptions,
    click.argument("model", type=PATH),
    backend_option,
    threads_option,
    precision_option,
    shape_option,
    signature_option,
)
preprocessing_options: Final = _group_parameters(
    "preprocessing",
    Preprocessing,
    click.option("--scale", metavar="RANGE", help="Map pixels to 0..1, -1..1, 0..255 or imagenet."),
    click.option(
        "--mean",
        type=_parse_channel_values,
        metavar="VALUES",
        help="Subtract this from the pixels: one value, or one per channel.",
    ),
    click.option(
        "--std",
        type=_parse_channel_values,
        metavar="VALUES",
        help="Then divide by this standard deviation.",
    ),
    click.option(
        "--resize",
        type=click.Choice(ResizeMode, case_sensitive=False),
        default="stretch",
        help="How an image is fitted to the input's height and width.",
    ),
    click.option(
        "--crop-fraction",
        type=float,
        metavar="X",
        help="The fraction of each side that --resize crop keeps, such as 0.875.",
    ),
    click.option("--bgr", is_flag=True, help="Order an image's channels as blue, green, red."),
    count_option("--sample-rate", metavar="HZ", help="The audio sample rate of the model."),
)
input_options: Final = _group_parameters(
    "input_options",
    InputOptions,
    preprocessing_options,
    click.argument(
        "inputs",
        nargs=-1,
        type=click.Path(readable=False),
        metavar="[FILE|NAME=FILE|NAME=NUMBER]...",
    ),
)
