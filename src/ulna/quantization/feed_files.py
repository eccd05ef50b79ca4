"""Feeds that are read from files one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import PIL.Image

from ulna.errors import InputError
from ulna.ir.types import Array
from ulna.runtime.model import Model
from ulna.tools.io import arrays, audio
from ulna.tools.io.feeds import InputLoader
from ulna.tools.io.preprocessing import Preprocessing

type Feed = Mapping[str, Array]


class FeedFiles:
    """One feed for each file. A directory stands for the images, audio and arrays below it.

    An argument may also be `NAME=FILE` or `NAME=NUMBER`, for an input that all feeds share.
    """

    def __init__(
        self, model: Model, arguments: Sequence[str], preprocessing: Preprocessing | None = None
    ) -> None:
        prefixes = tuple(f"{spec.name}=" for spec in model.inputs)
        self._loader = InputLoader(model, preprocessing)
        self._shared_arguments = [x for x in arguments if x.startswith(prefixes)]
        paths = [Path(x) for x in arguments if not x.startswith(prefixes)]
        self._paths = [file for path in paths for file in _list_files(path)]

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[Feed]:
        for path in self._paths:
            (sample,) = self._loader.read_arguments([str(path), *self._shared_arguments])
            yield sample.feed

    def get_path(self, index: int) -> Path:
        return self._paths[index]


def _list_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"cannot use {path}: no such file or directory")
    if not path.is_dir():
        return [path]
    readable_formats = PIL.Image.registered_extensions().items()
    image_suffixes = {suffix for suffix, name in readable_formats if name in PIL.Image.OPEN}
    suffixes = {*arrays.SUFFIXES, *audio.SUFFIXES, *image_suffixes}
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not file.is_dir()
    ]
    if not files:
        raise InputError(f"the directory {path} has no image, audio, .npy or .npz file")
    return files
