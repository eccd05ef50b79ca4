"""Lists the benchmark cases in a model directory, and builds realistic feeds for them."""

import csv
import dataclasses
import os
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL.Image import Image

import ulna
from ulna.ir.types import TensorSpec
from ulna.tools.io import arrays, audio, images, random_inputs
from ulna.tools.io.feeds import InputLoader
from ulna.tools.io.preprocessing import Preprocessing
from ulna.tools.io.random_inputs import Feed

DATA_DIRECTORY = Path(os.environ.get("ULNA_DATA", Path(__file__).parents[2] / "shared"))
FEED_COUNT = 4
"""The number of distinct feeds per case. Repeating one input would inflate cache hit rates."""
_IMAGE_NAMES = ("parrot.jpg", "owl.jpg", "pets.jpg", "chelsea.png")


@dataclass(frozen=True)
class Case:
    """A model and its inputs: one row of an `index.tsv`, whose columns are given below."""

    path: Path
    """Column `file`."""
    group: str = ""
    """Column `class`: the cases that share a geometric mean."""
    input_source: str = ""
    """Column `input`: `photo`, `photo:SCALE`, `speech` or `random`. By default, by the shape."""
    shape: tuple[int, ...] = ()
    """Column `shape`: the shape of the first input."""
    feeds_path: Path | None = None
    """Column `feeds`: a .npz file with each input's values stacked along a new first axis."""
    label: str = ""
    """Distinguishes the cases that share a model."""

    @property
    def name(self) -> str:
        return f"{self.path.name} [{self.label}]" if self.label else self.path.name

    def make_feeds(self, model: ulna.Model) -> list[Feed]:
        if self.feeds_path:
            return read_stacked_feeds(self.feeds_path, model)
        if self.shape:
            generator = np.random.default_rng(0)
            example = {spec.name: _make_random_input(spec, generator) for spec in model.inputs}
        else:
            example = random_inputs.make_random_feed(model)
        if not model.inputs:
            return [example]
        first_name = model.inputs[0].name
        spec = dataclasses.replace(model.inputs[0], shape=self.shape or example[first_name].shape)
        # Other float inputs are usually recurrent state, which starts at zero.
        defaults = {
            name: np.zeros_like(array) if array.dtype.kind == "f" else array
            for name, array in example.items()
        }
        return [defaults | {spec.name: array} for array in self._make_first_inputs(model, spec)]

    def _make_first_inputs(self, model: ulna.Model, spec: TensorSpec) -> list[np.ndarray]:
        source, _, scale = self.input_source.partition(":")
        if source == "speech":
            samples = audio.read_audio(DATA_DIRECTORY / "inputs" / "speech.wav")
            offsets = np.linspace(len(samples) / 8, len(samples) / 2, FEED_COUNT, dtype=int)
            waveforms = [audio.to_input_tensor(samples[offset:], spec) for offset in offsets]
            return [arrays.encode_input(waveform, spec) for waveform in waveforms]
        if source == "photo" or (not source and images.ImageLayout.from_spec(spec)):
            loader = InputLoader(model, Preprocessing(scale=scale or None))
            try:
                loader.get_normalization(spec)
            except ulna.InputError:  # Neither the index nor the model specifies a normalization.
                loader = InputLoader(model, Preprocessing(scale="0..1"))
            return [loader.preprocess_image(image, spec) for image in read_sample_images()]
        return [_make_random_input(spec, np.random.default_rng(seed)) for seed in range(FEED_COUNT)]


def list_cases(directory: Path) -> list[Case]:
    """Return the rows of the directory's `index.tsv` in order, and then its unlisted models."""
    rows = []
    if (directory / "index.tsv").exists():
        with (directory / "index.tsv").open(encoding="utf-8-sig", newline="") as stream:
            rows = list(csv.DictReader(stream, delimiter="\t", restval=""))
    row_counts = Counter(row["file"] for row in rows)
    cases = [_parse_row(row, directory, is_repeated=row_counts[row["file"]] > 1) for row in rows]
    indexed_paths = {case.path for case in cases}
    return cases + [
        Case(path)
        for path in sorted(directory.iterdir())
        if path.suffix in (".onnx", ".tflite") and path not in indexed_paths
    ]


def read_stacked_feeds(path: Path, model: ulna.Model) -> list[Feed]:
    """Split the arrays of a .npz file along their first axis, into one feed per index."""
    names = [spec.name for spec in model.inputs]
    with np.load(path) as archive:
        if missing := [name for name in names if name not in archive]:
            raise ulna.InputError(f"{path} has the arrays {list(archive)}, but not {missing}")
        stacks = [archive[name] for name in names]
    feed_counts = {len(stack) if stack.ndim else 0 for stack in stacks}
    if len(feed_counts) != 1 or 0 in feed_counts:
        shapes = [stack.shape for stack in stacks]
        raise ulna.InputError(f"the arrays in {path} must share a first axis, but are {shapes}")
    return [
        dict(zip(names, map(np.array, values), strict=True)) for values in zip(*stacks, strict=True)
    ]


@cache
def read_sample_images() -> list[Image]:
    paths = [DATA_DIRECTORY / "inputs" / name for name in _IMAGE_NAMES]
    if missing := [path for path in paths if not path.exists()]:
        raise SystemExit(
            f"error: {missing[0]} does not exist; set ULNA_DATA (docs/internals/test-models.md)"
        )
    return list(map(images.read_image, paths))


def _parse_row(row: dict[str, str], directory: Path, *, is_repeated: bool) -> Case:
    feeds_name = row.get("feeds", "")
    label = Path(feeds_name).stem.rpartition(".")[2] or row.get("shape") or row.get("input", "")
    return Case(
        path=directory / row["file"],
        group=row.get("class", ""),
        input_source=row.get("input", ""),
        shape=tuple(int(dim) for dim in row.get("shape", "").split(",") if dim),
        feeds_path=directory / feeds_name if feeds_name else None,
        label=label if is_repeated else "",
    )


def _make_random_input(spec: TensorSpec, generator: np.random.Generator) -> np.ndarray:
    return random_inputs.make_random_array(spec, random_inputs.make_concrete_shape(spec), generator)
